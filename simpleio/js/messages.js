/**
 * Messages, acks and answers as they travel. A message or an ack is encoded once, when it is made, so a request is
 * only a join of texts, and a later change to a body is not sent.
 */

import { TransportError } from "./errors.js";
import { LONE_SURROGATES, bytesIn, fromJson, toJson } from "./values.js";

/**
 * @typedef {{id: string, event: string | null, body: any, date: string | null, attempt: number,
 *   headers: Record<string, string>}} Message
 * @typedef {{id: string, json: string, size: number}} Encoded A message or an ack, as it travels.
 * @typedef {{session?: string, cursor?: string, missed?: boolean, rewind?: boolean, pause?: number, retry?: number,
 *   clock?: number, login?: string, account?: string, latest?: number,
 *   offers?: string[], messages: any[], size: number}} Answer
 */

export const WINDOW = 2000; // messages that are received and not yet confirmed
export const WINDOW_BYTES = 16 << 20;
const TRACING = ["traceparent", "tracestate", "baggage"]; // headers that a server may ignore

/** @param {{id: string} & Record<string, any>} fields @param {string} [name] @param {any} [value] */
export function encode(fields, name, value) {
  const head = JSON.stringify(fields);
  const tail = name ? `,"${name}":${toJson(value)}}` : "}";
  return { id: fields.id, json: head.slice(0, -1) + tail, size: bytesIn(head) + bytesIn(tail) + 32 }; // and `expires`
}

/** Whether a message must not run without its headers. @param {Encoded} message */
export const needsHeaders = ({ json }) =>
  json.includes('"headers":') && Object.keys(JSON.parse(json).headers ?? {}).some(name => !TRACING.includes(name));

/** Whether it has anything that the application wrote: a message, a reply or an error. @param {Encoded} item */
export function hasBody({ json }) {
  const { type, body, error, outcome } = JSON.parse(json);
  return type === "user" || (!outcome && (body ?? error) != null);
}

/** @param {string} id @param {string} text @param {any} [data] */
export function refusal(id, text, data) {
  return encode({ type: "ack", id, error: text.slice(0, 4096).replace(LONE_SURROGATES, "?") }, "data", data);
}

/** The first items that fit in `bytes`, and at least one.
 * @template {Encoded} T @param {Iterable<T>} items @param {number} bytes */
export function batchOf(items, bytes) {
  const batch = [];
  for (const item of items) {
    bytes -= item.size;
    if (bytes < 0 && batch.length) break;
    batch.push(item);
  }
  return batch;
}

/** @param {Encoded[]} items */
export const sizeOf = items => items.reduce((sum, item) => sum + item.size, 0);

/** @param {string} text @param {Response} response @returns {Answer} */
export function parseAnswer(text, response) {
  try {
    const answer = fromJson(text);
    answer.size = text.length;
    if (answer.messages.every((/** @type {any} */ each) => typeof each.id === "string")) return answer;
  } catch {
    // reported below
  }
  throw notOurs(response);
}

/** @param {Response} response */
export function notOurs(response) {
  const type = response.headers.get("Content-Type");
  return new TransportError(`the answer (${type}) is not simpleio's: a captive portal or login page?`, response.status);
}
