/**
 * Which values may travel, and their JSON. A value arrives as it was sent or is refused with a TypeError: nothing
 * is rounded, dropped or turned into `{}` in silence.
 */

import { MessageTooLarge } from "./errors.js";

const MAX_MESSAGE = 1 << 20; // bytes of JSON in a body or a reply
const MAX_HEADERS = { count: 64, bytes: 16 << 10 }; // of one message
export const LONE_SURROGATES = /\p{Surrogate}/gu;

const utf8 = new TextEncoder();
export const bytesIn = (/** @type {string} */ text) => (/[^ -~]/.test(text) ? utf8.encode(text) : text).length;
export const token = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), n => n.toString(36)).join("-");

// JSON has integers of any size, but not every engine's JSON.stringify and JSON.parse can keep one exact. So a
// large integer passes through them as a string: a random mark, which no other string has, and then its digits.
const MAY_HAVE_LARGE_INTEGER = /[[:,\s]-?\d{16}/;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"?|-?\d[\d.eE+-]*/g;

/** Throws for what JSON.stringify would change in silence, or the server could not read. @param {any} body */
export function toJson(body) {
  const json = isPlain(body, 0) ? JSON.stringify(body) : toCheckedJson(body);
  if (json.length * 3 > MAX_MESSAGE && bytesIn(json) > MAX_MESSAGE) {
    throw new MessageTooLarge(`the body has ${bytesIn(json)} bytes; the limit is ${MAX_MESSAGE}`);
  }
  // JSON.stringify writes a lone surrogate as an escape, and a whole pair as it is.
  if (json.includes("\\ud") && json.replaceAll("\\\\", "").includes("\\ud")) {
    throw new TypeError("a lone surrogate is not JSON");
  }
  return json;
}

/** Whether JSON.stringify keeps all of it. It is twice as fast with no replacer.
 * @param {any} value @param {number} depth Ends a cycle. @returns {boolean} */
function isPlain(value, depth) {
  const type = typeof value;
  if (type === "number") return Math.abs(value) <= Number.MAX_SAFE_INTEGER;
  if (type !== "object" || !value) return type === "string" || type === "boolean" || value === null;
  const isBare = Array.isArray(value) || Object.getPrototypeOf(value) === Object.prototype;
  return isBare && depth < 20 && !value.toJSON && Object.values(value).every(each => isPlain(each, depth + 1));
}

/** @param {any} body */
function toCheckedJson(body) {
  let mark = "";
  /** @this {any} @param {string} key @param {any} value What `toJSON` gave, if `this[key]` has that method. */
  function replace(key, value) {
    if (value == null) {
      if (this[key] != null) throw new TypeError("an invalid Date, or whatever toJSON drops, is not JSON");
      return value;
    }
    const type = typeof value;
    if (type === "string") return value;
    if (type === "object") checkObject(value);
    else if (type === "function" || type === "symbol") throw new TypeError(`a ${type} is not JSON`);
    else if (type === "number" && !Number.isFinite(value)) throw new TypeError(`${value} is not JSON`);
    else if (type === "bigint" || hasRoundedDigits(value)) return (mark ||= token()) + BigInt(value);
    return value;
  }
  const json = JSON.stringify(body ?? null, replace);
  return mark ? json.replace(new RegExp(`"${mark}(-?\\d+)"`, "g"), "$1") : json;
}

/** Whether JSON.stringify may write it as a different integer. From 1e21 it writes a float. @param {number} number */
const hasRoundedDigits = number => Math.abs(number) > Number.MAX_SAFE_INTEGER && Math.abs(number) < 1e21;

/** JSON takes only an object's own enumerable properties, so this refuses one that has its data elsewhere.
 * @param {object} value */
function checkObject(value) {
  let prototype = Object.getPrototypeOf(value);
  if (prototype === Object.prototype || prototype === null || Array.isArray(value)) return;
  let hidesData = Object.prototype.toString.call(value) !== "[object Object]"; // as every built-in class does
  // The last prototype is Object's, perhaps of another frame.
  for (; !hidesData && Object.getPrototypeOf(prototype); prototype = Object.getPrototypeOf(prototype)) {
    const inherited = Object.values(Object.getOwnPropertyDescriptors(prototype));
    hidesData = !Object.keys(value).length || inherited.some(property => property.get);
  }
  if (hidesData) throw new TypeError(`a ${value.constructor?.name} is not JSON: send its data, or give it toJSON`);
}

/** Whether a handler returned this only because it is an arrow, as `m => list.appendChild(item)` does: a Response,
 * or an EventTarget of any frame. One with `toJSON`, or the application's own with fields, may be meant as data.
 * @param {any} value */
export function isNoReply(value) {
  if (!(value?.dispatchEvent || value instanceof Response) || value.toJSON) return false;
  return !Object.keys(value).length || !/\b(Object|EventTarget)\]/.test(Object.prototype.toString.call(value));
}

/** JSON.parse, except that an integer past Number.MAX_SAFE_INTEGER is a BigInt. @param {string} json */
export function fromJson(json) {
  if (!MAY_HAVE_LARGE_INTEGER.test(json)) return JSON.parse(json);
  const mark = token();
  const isLarge = (/** @type {string} */ text) => /^-?\d+$/.test(text) && !Number.isSafeInteger(Number(text));
  const marked = json.replace(STRING_OR_NUMBER, text => (isLarge(text) ? `"${mark}${text}"` : text));
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

/** @param {Record<string, string>} headers */
export function checkHeaders(headers) {
  const entries = Object.entries(headers);
  const isText = String(headers) === "[object Object]" && entries.every(([, value]) => typeof value === "string");
  if (!isText) throw new TypeError("headers must be a plain object of strings");
  for (const [name] of entries) checkName("a header's name", name);
  if (entries.length > MAX_HEADERS.count || bytesIn(toJson(headers)) > MAX_HEADERS.bytes) {
    throw new TypeError(`a message may have ${MAX_HEADERS.count} headers, of ${MAX_HEADERS.bytes} bytes in all`);
  }
}

/** @param {string} what @param {unknown} name */
export function checkName(what, name) {
  if (typeof name === "string" && name && name.length <= 256 && name.search(LONE_SURROGATES) < 0) return name;
  throw new TypeError(`${what} must be a string of 1 to 256 characters`);
}
