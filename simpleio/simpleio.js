/**
 * The simpleio client for browsers and Node. See docs/browser.rst, and docs/protocols.rst for the wire.
 *
 * Each message is handled once and in order, or its sender is told why not. Four loops share the work: one
 * sends batches, one keeps the session and sends acks, one polls, and one runs handlers. A message or an ack
 * leaves its queue only when a response in our session confirms it, so any request may be lost or repeated.
 * Times are seconds.
 */

const MAX_MESSAGE = 1 << 20; // bytes of JSON in a body or a reply
const MAX_HEADERS = { count: 64, bytes: 16 << 10 }; // of one message
const TRACING = ["traceparent", "tracestate", "baggage"]; // headers that a server may ignore
const MAX_QUEUE = 100_000; // unconfirmed messages
const MAX_QUEUE_BYTES = 64 << 20;
const BATCH = { small: 1000, first: 64_000, most: 990_000 }; // bytes; the most is under nginx's default limit
const KEEPALIVE_BYTES = 48_000; // a closing page has 64 KiB for all its requests, and the site may need some
const FILTER = { statuses: [403, 406], strikes: 3, inARow: 3 }; // see ContentFilter
const WINDOW = 2000; // messages that are received and not yet confirmed
const WINDOW_BYTES = 16 << 20;
const TIMEOUT = 10; // of silence, in a request that is not held
const HOLD = 25;
const FIRST_EVENT = 3; // a stream whose first event takes longer is being buffered by a proxy
const STREAM_AGAIN = 600;
const IDLE_POLL = 5; // between the polls of a client that holds no request
const HOLDERS = 2; // tabs that may hold a request, of a browser's six connections
const RETURN_WITHIN = 300; // after this, another tab may give up the place of a page that has left
const KNOWN_FOR = 3500; // a little under the hour after which the server forgets a page that has left

/** Throw this in a handler to refuse a message. The sender gets its text and `data`. */
export class Reject extends Error {
  name = "Reject";
  /** @param {string} [text] @param {{data?: any}} [options] */
  constructor(text, { data = null } = {}) {
    super(text);
    this.data = data;
  }
}

/** Throw this in a handler to run the message again in `after` seconds, still ahead of later ones. */
export class Retry extends Error {
  name = "Retry";
  /** @param {number | {after?: number}} [after] */
  constructor(after = 1) {
    super("the handler asked to run again");
    this.after = typeof after === "object" ? (after.after ?? 1) : after;
    if (!Number.isFinite(this.after) || this.after < 0) throw new RangeError("after must be 0 or more seconds");
  }
}

/** The server got the message, and it failed there. `data` is what a Reject carried, or null. */
export class RemoteError extends Error {
  name = "RemoteError";
  /** @param {string} text @param {any} [data] */
  constructor(text, data = null) {
    super(text);
    this.data = data;
  }
}

/** A request failed. `status` is its HTTP status, or null if there was no answer. */
export class TransportError extends Error {
  name = "TransportError";
  /** @param {string} text @param {number | null} [status] */
  constructor(text, status = null, retryAfter = 0) {
    super(text);
    this.status = status;
    this.retryAfter = retryAfter;
  }
}

/** The message was not confirmed within its ttl. */
export class Expired extends Error { name = "Expired"; }
/** The client was closed before the work was done. */
export class Closed extends Error { name = "Closed"; }
/** There is no room for the message. Nothing was queued. */
export class QueueFull extends Error { name = "QueueFull"; }
/** A body is past the limit of size, ours or a proxy's. */
export class MessageTooLarge extends Error { name = "MessageTooLarge"; }

/**
 * @typedef {{id: string, event: string | null, body: any, date: string | null, attempt: number,
 *   headers: Record<string, string>}} Message
 * @typedef {(message: Message) => any} Handler
 * @typedef {Message & {deadline: number, size: number, published: boolean}} Incoming
 * @typedef {{id: string, json: string, size: number}} Encoded A message or an ack, as it travels.
 * @typedef {{resolve: (reply: any) => void, reject: (error: Error) => void}} Promised
 * @typedef {Encoded & {deadline: number, doubt: number, timer?: any, promised?: Promised}} Outgoing
 * @typedef {Record<string, string> | Headers} HeaderList
 * @typedef {{session?: string, cursor?: string, missed?: boolean, rewind?: boolean,
 *   pause?: number, retry?: number,
 *   clock?: number, login?: string, offers?: string[], messages: any[], size: number}} Answer
 */

const inBrowser = typeof document !== "undefined";
let keepaliveBytes = 0; // in the unfinished goodbyes of all this page's clients
const utf8 = new TextEncoder();
const monotonic = () => performance.now() / 1000;
const token = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), n => n.toString(36)).join("-");
const LONE_SURROGATES = /\p{Surrogate}/gu;

/** @param {() => void} action @param {number} seconds */
const later = (action, seconds) => setTimeout(action, Math.min(seconds * 1000, 2 ** 31 - 1));

// JSON has integers of any size, but not every engine's JSON.stringify and JSON.parse can keep one exact. So a
// large integer passes through them as a string: a random mark, which no other string has, and then its digits.
const MAY_HAVE_LARGE_INTEGER = /[[:,\s]-?\d{16}/;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"?|-?\d[\d.eE+-]*/g;

/** Throws for what JSON.stringify would change in silence, or the server could not read. @param {any} body */
function toJson(body) {
  let mark = "";
  /** @this {any} @param {string} key @param {any} value What `toJSON` gave, if `this[key]` has that method. */
  function replace(key, value) {
    checkText(key);
    if (value == null) {
      if (this[key] != null) throw new TypeError("an invalid Date, or whatever toJSON drops, is not JSON");
      return value;
    }
    const type = typeof value;
    if (type === "string") checkText(value);
    else if (type === "object") checkObject(value);
    else if (type === "function" || type === "symbol") throw new TypeError(`a ${type} is not JSON`);
    else if (type === "number" && !Number.isFinite(value)) throw new TypeError(`${value} is not JSON`);
    else if (type === "bigint" || hasRoundedDigits(value)) return (mark ||= token()) + BigInt(value);
    return value;
  }
  let json = JSON.stringify(body ?? null, replace);
  if (mark) json = json.replace(new RegExp(`"${mark}(-?\\d+)"`, "g"), "$1");
  const size = utf8.encode(json).length;
  if (size > MAX_MESSAGE) throw new MessageTooLarge(`the body has ${size} bytes; the limit is ${MAX_MESSAGE}`);
  return json;
}

/** Whether JSON.stringify may write it as a different integer. From 1e21 it writes a float. @param {number} number */
const hasRoundedDigits = number => Math.abs(number) > Number.MAX_SAFE_INTEGER && Math.abs(number) < 1e21;

/** @param {string} text */
function checkText(text) {
  if (text.search(LONE_SURROGATES) >= 0) throw new TypeError("a lone surrogate is not JSON");
}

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

/** JSON.parse, except that an integer past Number.MAX_SAFE_INTEGER is a BigInt. @param {string} json */
function fromJson(json) {
  if (!MAY_HAVE_LARGE_INTEGER.test(json)) return JSON.parse(json);
  const mark = token();
  const isLarge = (/** @type {string} */ text) => /^-?\d+$/.test(text) && !Number.isSafeInteger(Number(text));
  const marked = json.replace(STRING_OR_NUMBER, text => (isLarge(text) ? `"${mark}${text}"` : text));
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

/** @param {{id: string} & Record<string, any>} fields @param {string} [name] @param {any} [value] */
function encode(fields, name, value) {
  let json = JSON.stringify(fields);
  if (name) json = `${json.slice(0, -1)},"${name}":${toJson(value)}}`;
  return { id: fields.id, json, size: utf8.encode(json).length + 32 }; // with room for `expires`
}

/** @param {Record<string, string>} headers */
function checkHeaders(headers) {
  const entries = Object.entries(headers);
  const isText = String(headers) === "[object Object]" && entries.every(([, value]) => typeof value === "string");
  if (!isText) throw new TypeError("headers must be a plain object of strings");
  for (const [name] of entries) checkName("a header's name", name);
  if (entries.length > MAX_HEADERS.count || utf8.encode(toJson(headers)).length > MAX_HEADERS.bytes) {
    throw new TypeError(`a message may have ${MAX_HEADERS.count} headers, of ${MAX_HEADERS.bytes} bytes in all`);
  }
}

/** Whether a message must not run without its headers. @param {Encoded} message */
const needsHeaders = ({ json }) =>
  json.includes('"headers":') && Object.keys(JSON.parse(json).headers ?? {}).some(name => !TRACING.includes(name));

/** Whether it has anything that the application wrote: a message, a reply or an error. @param {Encoded} item */
function hasBody({ json }) {
  const { type, body, error, outcome } = JSON.parse(json);
  return type === "user" || (!outcome && (body ?? error) != null);
}

/** @param {string} id @param {string} text @param {any} [data] */
function refusal(id, text, data) {
  return encode({ type: "ack", id, error: text.slice(0, 4096).replace(LONE_SURROGATES, "?") }, "data", data);
}

/** The first items that fit in `bytes`, and at least one.
 * @template {Encoded} T @param {Iterable<T>} items @param {number} bytes */
function batchOf(items, bytes) {
  const batch = [];
  for (const item of items) {
    bytes -= item.size;
    if (bytes < 0 && batch.length) break;
    batch.push(item);
  }
  return batch;
}

/** @param {Encoded[]} items */
const sizeOf = items => items.reduce((sum, item) => sum + item.size, 0);

/** @param {Response} response */
async function failureOf(response) {
  const { status, headers } = response;
  if (response.type === "opaqueredirect" || (status >= 300 && status < 400)) {
    const where = headers.get("Location") ?? "another URL";
    return new TransportError(`redirected to ${where}: is a login needed, or is the URL wrong?`, status || 302);
  }
  const cause = await response.json().then(body => body.error, () => null);
  const after = headers.get("Retry-After") ?? "0";
  const wait = /^\d+$/.test(after) ? Number(after) : (Date.parse(after) - Date.now()) / 1000;
  return new TransportError(`HTTP ${status}: ${cause ?? response.statusText}`, status, Math.min(wait || 0, 300));
}

/** Yields the text of a plain response, or of each whole event of a stream.
 * @param {Response} response @param {() => void} onProgress */
async function* textsOf(response, onProgress) {
  const isStream = response.headers.get("Content-Type")?.startsWith("text/event-stream");
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let part; (part = await reader?.read()) && !part.done; ) {
    onProgress();
    text += part.value;
    if (text.length > WINDOW_BYTES) throw new TransportError("the response is too large", response.status);
    if (!isStream) continue;
    const events = text.split(/\r?\n\r?\n/);
    text = events.pop() ?? "";
    for (const event of events) {
      const data = event.split("\n").filter(line => line.startsWith("data:"));
      if (data.length) yield data.map(line => line.slice(5)).join("\n");
    }
  }
  if (!isStream) yield text;
  else if (text.trim()) throw new TransportError("the stream was cut in the middle of an event");
}

/** @param {string} text @param {Response} response @returns {Answer} */
function parseAnswer(text, response) {
  try {
    const answer = fromJson(text);
    answer.size = text.length;
    if (answer.messages.every((/** @type {any} */ each) => typeof each.id === "string")) return answer;
  } catch {
    // reported below
  }
  const type = response.headers.get("Content-Type");
  throw new TransportError(`the answer (${type}) is not simpleio's: a captive portal or login page?`, response.status);
}

/**
 * Time for ttls. The monotonic clock may stop while the machine sleeps, and the wall clock may be stepped.
 * When the wall clock jumps ahead, the jump is in `doubt`, and no message starts until the server's clock has
 * shown how much of it really passed.
 */
class Clock {
  /** The server's clock minus ours. @type {number | null} */
  offset = null;
  #slept = 0;
  #doubt = 0;
  #lead = Date.now() / 1000 - monotonic();

  get now() { return monotonic() + this.#slept; }

  get doubt() {
    const lead = Date.now() / 1000 - monotonic();
    if (lead - this.#lead > 1) this.#doubt += lead - this.#lead;
    this.#lead = lead;
    return this.#doubt;
  }

  /** Takes the server's time, and returns the seconds that turn out to have been slept. @param {number} time */
  set(time) {
    const unseen = this.offset === null ? Infinity : time - this.now - this.offset;
    const slept = Math.max(0, Math.min(this.#doubt, unseen));
    this.#slept += slept;
    this.#doubt = 0;
    this.offset = time - this.now;
    return slept;
  }
}

/**
 * How many bytes one request can carry on this link. Messages and acks have one each, so that short batches of
 * one kind, which keep passing, do not undo the shrinking of the other's.
 */
class BatchSize {
  bytes = BATCH.first;

  /** A single item cannot be cut, so one that is larger than a batch gets more time. @param {Encoded[]} batch */
  timeout(batch) {
    return TIMEOUT * Math.max(1, sizeOf(batch) / Math.max(this.bytes, BATCH.first));
  }

  /** @param {Encoded[]} batch @param {number} seconds */
  answered(batch, seconds) {
    const hasTimeToSpare = sizeOf(batch) > this.bytes / 2 && seconds < TIMEOUT / 4;
    const isTiny = this.bytes < BATCH.small; // then its size is not what takes the time
    if (hasTimeToSpare || isTiny) this.bytes = Math.min(this.bytes * 2, BATCH.most);
  }

  /** Even tiny messages may have replies that are too long for the link, so this goes down to one.
   * That one gets the time that it would on a link of unknown speed. @param {Encoded[]} batch */
  unanswered(batch) {
    this.bytes = Math.min(this.bytes, batch.length > 1 ? sizeOf(batch) / 4 : BATCH.first);
  }

  /** It was too large, or a filter refused some of it. @param {Encoded[]} batch */
  refused(batch) {
    this.bytes = sizeOf(batch) / 2;
  }
}

/**
 * Tells a body that a firewall refuses, which would hold up all later ones, from an expired login, which must
 * fail nothing. Both get a 403. So a probe, an empty request, follows each refusal, and the refusal counts only
 * if the probe passes. A body is given up when it has been refused three times alone, with no empty request
 * refused meanwhile. After three in a row the filter is taken to refuse everything, until a body passes.
 */
class ContentFilter {
  /** @type {WeakMap<Encoded, number>} */ #strikes = new WeakMap();
  #givenUp = 0;

  /** Whether the batch's content may be why it got this status. @param {Encoded[]} batch @param {any} status */
  suspects(batch, status) {
    return FILTER.statuses.includes(status) && this.#givenUp < FILTER.inARow && batch.some(hasBody);
  }

  /** Counts a refusal of a lone item. Returns whether to give the item up. @param {Encoded} item */
  strike(item) {
    const strikes = (this.#strikes.get(item) ?? 0) + 1;
    this.#strikes.set(item, strikes);
    if (strikes < FILTER.strikes) return false;
    this.#givenUp++;
    return true;
  }

  /** Takes the status of any request. @param {Encoded[]} batch @param {number} status */
  note(batch, status) {
    if (FILTER.statuses.includes(status) && !batch.some(hasBody)) this.#strikes = new WeakMap();
    if (status !== 200) return;
    if (this.#givenUp && batch.some(hasBody)) this.#givenUp = 0;
    for (const item of batch) this.#strikes.delete(item);
  }
}

/** Reads a stored value, or with `value` writes it (null removes). Null if storage is absent, denied or full.
 * @param {"localStorage" | "sessionStorage"} area @param {string} key @param {any} [value] */
function stored(area, key, value) {
  try {
    if (value === null) globalThis[area].removeItem(key);
    else if (value !== undefined) globalThis[area].setItem(key, JSON.stringify(value));
    return JSON.parse(globalThis[area].getItem(key) ?? "null");
  } catch {
    return null;
  }
}

/** Takes one of the browser's few turns to hold a request to `origin`. Gives its release, or null.
 * @param {string} origin @param {() => void} onLoss @returns {Promise<(() => void) | null>} */
async function takeTurn(origin, onLoss) {
  if (!inBrowser) return () => {};
  for (let turn = 0; turn < HOLDERS; turn++) {
    const name = `simpleio turn ${turn} ${origin}`;
    const release = await (navigator.locks ? takeLock(name) : takeLease(name, onLoss));
    if (release) return release;
  }
  return null;
}

/** @param {string} name @returns {Promise<(() => void) | null>} */
function takeLock(name) {
  return new Promise(resolve => {
    const hold = (/** @type {Lock | null} */ lock) =>
      lock ? new Promise(release => resolve(() => release(null))) : resolve(null);
    navigator.locks.request(name, { ifAvailable: true }, hold).catch(() => resolve(null));
  });
}

/** Plain http has no Web Locks. Of tabs that write the lease at once, the last wins. On a busy machine the others
 * hear of that late, and then call `onLoss`. @param {string} name @param {() => void} onLoss */
async function takeLease(name, onLoss) {
  const lease = stored("localStorage", name);
  if (lease && Math.abs(Date.now() - lease.at) < (HOLD + TIMEOUT) * 1000) return null;
  const owner = token();
  const isOurs = () => stored("localStorage", name)?.owner === owner;
  const check = () => isOurs() || onLoss();
  const release = () => {
    removeEventListener("pagehide", release);
    removeEventListener("storage", check);
    if (isOurs()) stored("localStorage", name, null);
  };
  stored("localStorage", name, { owner, at: Date.now() });
  addEventListener("pagehide", release);
  await new Promise(resolve => later(() => resolve(null), 0.05));
  if (!isOurs()) {
    release();
    return null;
  }
  addEventListener("storage", check);
  return release;
}

/** Fires `connected`, `disconnected`, `missed` and `error`. An event's `error` is its cause, if it has one. */
export class Client extends EventTarget {
  #url;
  #options;
  #id;
  /** Running and hidden alternate; then flushing, draining and closed follow in that order.
   * @type {"new" | "running" | "hidden" | "flushing" | "draining" | "closed"} */
  #phase = "new";
  #connected = false;
  #clock = new Clock();
  #run = token();
  #stream = token();
  /** @type {string | undefined} */ #session;
  /** @type {string | undefined} */ #cursor;
  /** Whose messages those numbered below `below` are. @type {{name?: string, below: number}} */
  #login = { below: 0 };
  /** @type {Headers | undefined} */ #lastHeaders;
  #serverTakesHeaders = false;
  /** @type {Promise<void> | undefined} */ #closing;
  /** @type {Set<() => void>} */ #waiters = new Set();
  /** @type {Set<AbortController>} */ #requests = new Set();
  /** @type {BroadcastChannel | undefined} */ #tabs;
  #listeners = new AbortController();
  #isAway = false; // from `pagehide` until the page returns, whatever the phase
  #wakeups = 0; // counts the reasons to cut a backoff short

  /** Unconfirmed messages by id, oldest first. @type {Map<string, Outgoing>} */ #queue = new Map();
  #queueBytes = 0;
  #nextNumber = 1;
  #sendSize = new BatchSize();
  #ackSize = new BatchSize();
  #filter = new ContentFilter();

  /** @type {Map<string | null, Handler>} */ #handlers = new Map();
  /** Received and not answered, oldest first. @type {Map<string, Incoming>} */ #inbox = new Map();
  /** Unconfirmed acks, oldest first. @type {Set<Encoded>} */ #acks = new Set();
  /** The latest answers, to repeat if a message comes again. @type {Map<string, Encoded>} */ #answers = new Map();
  #answerBytes = 0;
  /** Events that were passed since the last rewind. @type {Set<string | null>} */ #passed = new Set();
  #poll = new AbortController();
  #pollWindow = WINDOW;
  #rewinding = false;
  #rewinds = 0;
  /** The latest Retry, which outlasts a rewind. @type {{id: string, due: number, attempt: number} | undefined} */
  #putOff;
  #handling = false;
  #hasNews = false;
  #streamsFrom = Infinity;

  /**
   * @param {string | URL} url In a page, it may be relative.
   * @param {object} [options]
   * @param {HeaderList | (() => HeaderList | Promise<HeaderList>)} [options.headers] For every request.
   * @param {RequestCredentials} [options.credentials] As for `fetch`.
   * @param {string} [options.clientId] An id whose place in the mailbox outlasts `close`.
   * @param {boolean} [options.stream] False never asks for streamed responses.
   */
  constructor(url, options = {}) {
    super();
    this.#url = new URL(url, inBrowser ? document.baseURI : undefined);
    if (!/^https?:$/.test(this.#url.protocol)) throw new TypeError("url must be http:// or https://");
    if (this.#url.username || this.#url.password) throw new TypeError("fetch takes no login in a url: use headers");
    if (options.clientId !== undefined) checkName("clientId", options.clientId);
    this.#options = { ...options };
    this.#id = options.clientId ?? token();
    if (inBrowser) this.#joinPage();
  }

  /** What the server sees as `message.client_id`. */
  get id() { return this.#id; }

  /** Whether the latest request was answered. */
  get connected() { return this.#connected; }

  /**
   * Sets the handler of one event or, with no event, of all the rest. Handlers run one at a time, and may be
   * async. What a handler returns is the reply.
   * @param {string | Handler} event @param {Handler} [handler]
   */
  on(event, handler) {
    const [name, action] = typeof event === "function" ? [null, event] : [checkName("event", event), handler];
    if (typeof action !== "function") throw new TypeError("a handler must be a function");
    this.#handlers.set(name, action);
    if (name === null ? this.#passed.size : this.#passed.has(name)) this.#beginRewind();
    return this;
  }

  /** Starts to connect, and returns at once. The client reconnects by itself until it is closed. */
  connect() {
    if (this.#closing) throw new Closed("the client is closed");
    if (this.#phase !== "new") return;
    this.#phase = this.#isAway ? "hidden" : "running";
    const needsRequest = () => !this.#session || this.#acks.size > 0 || this.#clock.doubt > 0;
    const isReady = () => Boolean(this.#session) && !this.#clock.doubt;
    this.#repeat(needsRequest, () => this.#sendAcks());
    this.#repeat(() => isReady() && this.#queue.size > 0, () => this.#sendBatch());
    this.#repeat(() => isReady() && this.#phase !== "draining", failures => this.#receive(failures));
    this.#repeat(() => this.#rewinding || this.#inbox.size > 0, () => this.#handleNext(), false);
  }

  /**
   * Queues a message, and connects if need be. The promise gives the handler's reply, and need not be awaited.
   * It rejects with RemoteError, Expired, Closed, QueueFull, MessageTooLarge, TransportError if a content filter
   * refuses the message, or TypeError for a bad argument.
   * @param {any} [body]
   * @param {{event?: string | null, ttl?: number | null, headers?: Record<string, string>}} [options]
   * @returns {Promise<any>}
   */
  send(body, { event, ttl, headers } = {}) {
    const delivery = new Promise((resolve, reject) => {
      if (event != null) checkName("event", event);
      if (ttl != null && !(Number.isFinite(ttl) && ttl > 0)) throw new TypeError("ttl must be seconds above 0");
      if (headers != null) checkHeaders(headers);
      const id = `${this.#stream}.${this.#nextNumber}`;
      const encoded = encode({ type: "user", id, event, headers }, "body", body);
      if (this.#queue.size >= MAX_QUEUE || this.#queueBytes + encoded.size > MAX_QUEUE_BYTES) {
        throw new QueueFull(`${this.#queue.size} messages of ${this.#queueBytes} bytes are unconfirmed`);
      }
      this.connect();
      this.#nextNumber++;
      this.#enqueue(encoded, ttl ?? Infinity, { resolve, reject });
      if (this.#phase === "hidden") this.#save(); // from a later `pagehide` listener
    });
    delivery.catch(error => this.#emit("error", error)); // so an unread failure is neither fatal nor silent
    return delivery;
  }

  /**
   * Waits up to `timeout` for queued messages and the running handler, and then says goodbye. Messages that
   * are still unconfirmed reject with Closed. It never rejects.
   * @param {{timeout?: number}} [options]
   */
  close({ timeout = 5 } = {}) {
    return (this.#closing ??= this.#close(timeout));
  }

  /** @param {number} timeout */
  async #close(timeout) {
    const deadline = monotonic() + timeout;
    if (this.#phase === "running") {
      this.#phase = "flushing";
      await this.#until(() => !this.#queue.size, timeout);
    }
    if (this.#phase === "flushing") {
      this.#phase = "draining";
      await this.#until(() => !this.#handling && !this.#acks.size, deadline - monotonic());
    }
    // `#hide` may have said goodbye. A second one could overtake it, and end the session before its messages run.
    const needsGoodbye = this.#session && !this.#hasLeft;
    this.#stop("the client was closed");
    if (!needsGoodbye) return;
    if (this.#isAway) return this.#sendLastRequest({ bye: true });
    const acks = batchOf(this.#acks, Math.max(this.#ackSize.bytes, KEEPALIVE_BYTES)); // there is no second try
    await this.#request({ bye: true }, acks, { timeout: 2 }).catch(error => this.#emit("error", error));
  }

  /** Whether the page has been left or the client closed, after which no ordinary request may begin. */
  get #hasLeft() {
    return this.#phase === "hidden" || this.#phase === "closed";
  }

  /** @param {string} why */
  #stop(why) {
    // With no session we cannot give up a place that we took over from an earlier page, so another tab must.
    const keepsPlace = this.#login.name && !this.#session && !this.#hasLeft;
    if (inBrowser && keepsPlace) stored("localStorage", this.#noteKey(this.#id), Date.now());
    this.#phase = "closed";
    this.#closing ??= Promise.resolve();
    this.#listeners.abort();
    this.#tabs?.close();
    this.#tabs = undefined;
    for (const id of this.#queue.keys()) this.#settle(id, new Closed(`${why}; the message may have run`));
    this.#disconnect();
  }

  #disconnect() {
    for (const request of this.#requests) request.abort();
    this.#setConnected(false);
    this.#changed();
  }

  // Loops and requests

  #changed() {
    for (const check of this.#waiters) check();
  }

  /** Waits until `condition` holds, `seconds` have passed or the client is closed.
   * @param {() => boolean} condition @returns {Promise<void>} */
  #until(condition, seconds = Infinity) {
    return new Promise(resolve => {
      if (this.#phase === "closed" || condition()) return resolve();
      const finish = () => {
        clearTimeout(timer);
        this.#waiters.delete(check);
        resolve();
      };
      const check = () => {
        if (this.#phase === "closed" || condition()) finish();
      };
      const timer = seconds === Infinity ? undefined : later(finish, seconds);
      this.#waiters.add(check);
    });
  }

  /** @param {number} seconds */
  async #pause(seconds) {
    const wakeups = this.#wakeups;
    if (seconds > 0) await this.#until(() => this.#wakeups !== wakeups, seconds);
  }

  /** Runs `step` whenever there is work, and backs off when it fails.
   * @param {() => boolean} hasWork @param {(failures: number) => Promise<void>} step */
  async #repeat(hasWork, step, whileDraining = true) {
    const mayRun = () => !this.#isAway && (whileDraining || this.#phase !== "draining");
    for (let failures = 0; ; ) {
      await this.#until(() => mayRun() && hasWork());
      if (this.#phase === "closed") return;
      if (!mayRun() || !hasWork()) continue;
      try {
        await step(failures);
        failures = 0;
      } catch (error) {
        const failure = /** @type {TransportError} */ (error);
        if (failure.status === 409) this.#stop(failure.message);
        this.#setConnected(false, failure);
        this.#emit("error", failure);
        const backoff = Math.min(0.05 * 2 ** failures++, 10) * (1 - Math.random() / 2);
        await this.#pause(Math.max(backoff, (failure.retryAfter || 0) * (1 + Math.random() / 4)));
      }
      this.#changed();
    }
  }

  /** @param {string} type @param {unknown} [error] */
  #emit(type, error) {
    this.dispatchEvent(Object.assign(new Event(type), { error, detail: error }));
  }

  /** @param {boolean} connected @param {Error} [cause] */
  #setConnected(connected, cause) {
    if (connected === this.#connected) return;
    this.#connected = connected;
    this.#emit(connected ? "connected" : "disconnected", cause);
  }

  /** @param {object} fields @param {(Encoded & {deadline?: number})[]} items @returns {RequestInit} */
  #build(fields, items, { wait = 0, stream = false } = {}) {
    const headers = new Headers(this.#lastHeaders);
    headers.set("Content-Type", "application/json;charset=UTF-8");
    headers.set("Accept", stream ? "text/event-stream, application/json" : "application/json");
    headers.set("Prefer", `wait=${wait}`);
    const [oldest] = this.#queue.keys();
    const head = JSON.stringify({
      client: this.#id,
      stream: this.#stream,
      run: this.#run,
      session: this.#session,
      cursor: this.#cursor,
      rewinds: this.#rewinds,
      floor: oldest ? Number(oldest.split(".")[1]) : this.#nextNumber,
      chosen: this.#options.clientId !== undefined,
      poll: false,
      ...fields,
    });
    const messages = items.map(({ json, deadline = Infinity }) =>
      deadline === Infinity ? json : `${json.slice(0, -1)},"expires":${deadline + (this.#clock.offset ?? 0)}}`,
    );
    const body = `${head.slice(0, -1)},"messages":[${messages.join(",")}]}`;
    return { method: "POST", headers, body, credentials: this.#options.credentials, redirect: "manual" };
  }

  /**
   * Makes one request, and calls `onAnswer` for each response that is in our session. It throws TransportError,
   * unless the client itself ended the request through `control`. `upload` is the time for sending the items.
   * @param {object} fields @param {Encoded[]} items
   * @param {{wait?: number, stream?: boolean, timeout?: number, upload?: number, control?: AbortController,
   *   onAnswer?: (answer: Answer) => void}} options
   */
  async #request(fields, items, options) {
    const { wait = 0, stream, timeout, upload = TIMEOUT, control = new AbortController(), onAnswer } = options;
    /** @type {any} */ let timer;
    const allow = (/** @type {number} */ seconds) => {
      clearTimeout(timer);
      timer = later(() => control.abort(new TransportError(`no answer within ${seconds} s`)), seconds);
    };
    const { signal } = control;
    this.#requests.add(control);
    try {
      signal.throwIfAborted();
      allow(timeout ?? TIMEOUT);
      const { headers } = this.#options;
      const aborted = new Promise(resolve => signal.addEventListener("abort", resolve));
      const fresh = await Promise.race([typeof headers === "function" ? headers() : headers, aborted]);
      signal.throwIfAborted();
      this.#lastHeaders = new Headers(/** @type {HeaderList | undefined} */ (fresh));
      const [session, doubt] = [this.#session, this.#clock.doubt];
      allow(timeout ?? (stream ? FIRST_EVENT : wait + upload));
      const response = await fetch(this.#url, { ...this.#build(fields, items, { wait, stream }), signal });
      if (inBrowser) this.#hideLast();
      this.#filter.note(items, response.status);
      if (response.status !== 200) throw await failureOf(response);
      for await (const text of textsOf(response, () => allow(timeout ?? wait + TIMEOUT))) {
        signal.throwIfAborted();
        const answer = parseAnswer(text, response);
        if (!session && !answer.session) throw new TransportError("the server does not offer sessions", 200);
        // A response that was on its way while the machine slept tells an old time.
        if (answer.clock != null && doubt === this.#clock.doubt) this.#setClock(answer.clock);
        if (answer.offers?.includes("stream") && this.#streamsFrom === Infinity) this.#streamsFrom = 0;
        this.#serverTakesHeaders = Boolean(answer.offers?.includes("headers"));
        if (answer.login && this.#session === session) this.#setLogin(answer.login); // not of a late greeting
        if (answer.session === session) onAnswer?.(answer);
        else if (this.#session === session) this.#session = answer.session;
        if (answer.session === session && !signal.aborted && this.#phase !== "closed") this.#setConnected(true);
        this.#changed();
        if (session && answer.session !== session) await this.#pause(0.1); // in case it forgets every session
      }
    } catch (error) {
      const cause = signal.aborted ? signal.reason : error;
      if (cause instanceof TransportError) throw cause;
      if (signal.aborted) return;
      const detail = cause?.cause?.message ?? cause?.message ?? cause;
      throw Object.assign(new TransportError(`no answer from ${this.#url.origin}: ${detail}`), { cause });
    } finally {
      clearTimeout(timer);
      this.#requests.delete(control);
      control.abort(); // frees the connection of a response that was not read to its end
    }
  }

  /** @param {number} time */
  #setClock(time) {
    const wasInDoubt = this.#clock.doubt > 0;
    const slept = this.#clock.set(time);
    if (!wasInDoubt) return;
    for (const message of this.#queue.values()) {
      message.deadline += Math.min(slept, message.doubt); // a sleep before it was sent does not count
      message.doubt = 0;
      this.#watchDeadline(message);
    }
  }

  // Sending

  /** @param {Encoded} encoded @param {number} ttl @param {Promised} [promised] */
  #enqueue(encoded, ttl, promised) {
    const message = { ...encoded, promised, deadline: this.#clock.now + ttl, doubt: this.#clock.doubt };
    this.#queue.set(message.id, message);
    this.#queueBytes += message.size;
    this.#watchDeadline(message);
    this.#changed();
  }

  /** @param {Outgoing} message */
  #watchDeadline(message) {
    clearTimeout(message.timer);
    const left = message.deadline - this.#clock.now;
    if (left <= 0) this.#settle(message.id, new Expired("not confirmed within its ttl; it may have run"));
    else if (left < Infinity) message.timer = later(() => this.#watchDeadline(message), left);
  }

  /** @param {string} id @param {Error | null} error @param {any} [reply] */
  #settle(id, error, reply = null) {
    const message = this.#queue.get(id);
    if (!message) return;
    this.#queue.delete(id);
    this.#queueBytes -= message.size;
    clearTimeout(message.timer);
    if (!error) message.promised?.resolve(reply);
    else if (message.promised) message.promised.reject(error);
    else this.#emit("error", error); // an earlier page sent it
    this.#changed();
  }

  /** Sends a batch, and sizes the next by how it went. Gives the refusal, if its only item can never pass.
   * @param {Encoded[]} batch @param {BatchSize} size @param {(answer: Answer) => void} onAnswer */
  async #post(batch, size, onAnswer) {
    const began = monotonic();
    try {
      await this.#request({}, batch, { upload: size.timeout(batch), onAnswer });
      size.answered(batch, monotonic() - began);
    } catch (error) {
      const failure = /** @type {TransportError} */ (error);
      const { status } = failure;
      if (status === 413 && batch.length) {
        if (batch.length === 1) return failure;
      } else if (this.#filter.suspects(batch, status)) {
        if (!(await this.#probe(failure))) return null;
        if (batch.length === 1 && this.#filter.strike(batch[0])) return failure;
      } else {
        const mayBeForSize = status === null || [200, 408].includes(status) || (status >= 500 && status !== 503);
        if (mayBeForSize) size.unanswered(batch);
        throw failure;
      }
      size.refused(batch);
    }
    return null;
  }

  /** Whether an empty request passes, soon after `refused`. Throws if it fails. @param {TransportError} refused */
  async #probe(refused) {
    let passed = false;
    await this.#pause(Math.max(refused.retryAfter, 0.05));
    if (this.#hasLeft) return false;
    await this.#request({}, [], { onAnswer: () => (passed = true) });
    return passed;
  }

  async #sendBatch() {
    const batch = batchOf(this.#queue.values(), this.#sendSize.bytes);
    const unsendable = this.#serverTakesHeaders ? [] : batch.filter(needsHeaders);
    for (const { id } of unsendable) this.#settle(id, new TransportError("the server cannot take a message's headers"));
    if (unsendable.length) return;
    let pause = 0;
    const refused = await this.#post(batch, this.#sendSize, answer => {
      const acks = answer.messages.filter(each => each.type === "ack");
      for (const { id, error, data, body } of acks) {
        this.#settle(id, error == null ? null : new RemoteError(error, data), body);
      }
      pause = answer.retry || (acks.length ? 0 : answer.pause || 0.1);
    });
    if (refused?.status === 413) {
      this.#settle(batch[0].id, new MessageTooLarge("HTTP 413: too large for the server or a proxy"));
    } else if (refused) {
      const text = `the message was refused for its content: ${refused.message}`;
      this.#settle(batch[0].id, new TransportError(text, refused.status));
    }
    const [waiting] = this.#queue.keys(); // the pause is this message's, and ends if it expires
    if (pause) await this.#until(() => !this.#queue.has(waiting), pause);
  }

  /** Cookies change under a page, and between pages. What one user wrote must never be sent as another's.
   * @param {string} name */
  #setLogin(name) {
    const earlier = this.#login;
    this.#login = { name, below: Infinity };
    if (!earlier.name || earlier.name === name) return;
    this.#beginRewind(); // we could not answer the earlier user's messages, so they would run twice
    const written = [...this.#queue.keys()].filter(id => Number(id.split(".")[1]) < earlier.below);
    const error = new Closed("another user logged in before a message was confirmed; it may have run");
    for (const id of written) this.#settle(id, error);
    if (written.length) this.#emit("error", error);
  }

  /** With no acks, the request still opens a session or reads the server's clock. */
  async #sendAcks() {
    const batch = this.#session ? batchOf(this.#acks, this.#ackSize.bytes) : [];
    const refused = await this.#post(batch, this.#ackSize, () => batch.forEach(ack => this.#acks.delete(ack)));
    if (refused) {
      this.#acks.delete(batch[0]);
      const fault = refused.status === 413 ? "is too large for the server or a proxy" : "was refused for its content";
      const short = refusal(batch[0].id, `the handler ran, but its reply ${fault}`);
      this.#acks = new Set([short, ...this.#acks]);
      if (refused.status === 413 && short.json === batch[0].json) await this.#pause(IDLE_POLL);
    }
  }

  // Receiving

  /** How many more messages we can take. */
  #room() {
    // A poll with no cursor gets all that is unanswered, so the server must first have our answers.
    if (this.#rewinding || (!this.#cursor && this.#acks.size)) return 0;
    let bytes = 0;
    for (const each of [...this.#inbox.values(), ...this.#acks]) bytes += each.size;
    return bytes > WINDOW_BYTES ? 0 : Math.max(0, WINDOW - this.#inbox.size - this.#acks.size);
  }

  /** Makes one poll, and waits until the next is due. @param {number} failures */
  async #receive(failures) {
    const control = (this.#poll = new AbortController());
    const window = Math.min(this.#room(), this.#pollWindow);
    const mayHold = window > 0 && this.#connected && !failures;
    const release = mayHold ? await takeTurn(this.#url.origin, () => control.abort()) : null;
    const stream = Boolean(release) && this.#options.stream !== false && monotonic() >= this.#streamsFrom;
    const [asked, rewinds] = [this.#clock.now, this.#rewinds];
    const idle = !this.#inbox.size && !this.#acks.size;
    let [answers, received, pause] = [0, 0, 0];
    /** @param {Answer} answer */
    const onAnswer = answer => {
      answers++;
      pause = answer.pause ?? 0;
      if (answer.rewind && rewinds === this.#rewinds) this.#rewinding = true;
      if (!window) return;
      received += answer.messages.length;
      this.#take(answer, asked);
      if (release && answer.messages.length) this.#tabs?.postMessage("news");
    };
    this.#hasNews = false;
    try {
      if (this.#hasLeft) return;
      // With no room this takes nothing. It shows the server that we are alive, and hears of a withdrawal.
      const poll = window > 0 || (this.#inbox.size > 0 && !this.#rewinding);
      await this.#request({ poll, window, idle }, [], { wait: release ? HOLD : 0, stream, control, onAnswer });
      this.#pollWindow = Math.min(this.#pollWindow * 2, WINDOW);
    } catch (error) {
      if (!received) this.#pollWindow = Math.ceil(this.#pollWindow / 2); // a poor link may pass a short response
      if (!stream || answers) throw error;
      this.#streamsFrom = monotonic() + STREAM_AGAIN;
    } finally {
      release?.();
      // A hidden tab's timers may run only once a minute, but this reaches it, and so keeps it online.
      if (release) this.#tabs?.postMessage("news");
    }
    await this.#pause(pause);
    if (received) return;
    if (!answers) return this.#pause(0.1);
    if (!window) await this.#until(() => !this.#acks.size && this.#room() > 0, IDLE_POLL);
    else if (release) await this.#pause(asked + 1 - this.#clock.now); // in case the server never holds
    else if (mayHold) await this.#until(() => this.#hasNews, IDLE_POLL);
  }

  /** @param {Answer} answer @param {number} asked When the poll was made: each ttl counts from then. */
  #take(answer, asked) {
    const size = answer.size / answer.messages.length; // only the inbox's total matters
    for (const each of answer.messages) {
      const { type, id, event = null, body = null, date = null, attempt = 1, ttl, headers, published = false } = each;
      if (type !== "user" || this.#inbox.has(id)) continue;
      const answered = this.#answers.get(id);
      const deadline = asked + (ttl ?? Infinity);
      if (answered) this.#acks.add(answered);
      else this.#inbox.set(id, { id, event, body, date, attempt, headers: headers ?? {}, deadline, size, published });
    }
    const isNewLoss = answer.missed && answer.cursor !== this.#cursor;
    this.#cursor = answer.cursor ?? this.#cursor;
    if (isNewLoss) this.#emit("missed");
  }

  #beginRewind() {
    this.#rewinding = true;
    this.#poll.abort();
    this.#changed();
  }

  /** Drops what waits to be handled, and asks again for all that is unanswered, such as what was passed. */
  async #rewind() {
    await this.#until(() => !this.#acks.size);
    this.#inbox.clear();
    this.#passed.clear();
    this.#cursor = undefined;
    this.#rewinding = false;
    this.#rewinds++;
    this.#hasNews = true;
  }

  async #handleNext() {
    if (this.#rewinding) return this.#rewind();
    const [message] = this.#inbox.values();
    const { id, event } = message;
    const handler = this.#handlers.get(event) ?? this.#handlers.get(null);
    if (handler) {
      await this.#handle(message, handler);
    } else {
      const error = `no handler for event ${JSON.stringify(event)}`;
      if (!this.#passed.has(event)) console.warn(`simpleio: ${error}; its messages wait on the server`);
      this.#passed.add(event);
      this.#acks.add(encode({ type: "ack", id, error, outcome: "passed" }));
    }
    if (this.#inbox.get(id) === message) this.#inbox.delete(id);
  }

  /** Runs a message until it is answered or has expired, or this run ends.
   * @param {Incoming} incoming @param {Handler} handler */
  async #handle(incoming, handler) {
    const { deadline, size, published, ...message } = incoming;
    const { id } = message;
    const isSuspect = message.attempt > 1; // it may have killed a process, so the server counts its starts
    const remark = (/** @type {string} */ outcome) => {
      this.#acks.add(encode({ type: "ack", id, error: outcome, outcome }));
      this.#changed();
    };
    const isOver = () => !["running", "flushing"].includes(this.#phase) || this.#inbox.get(id) !== incoming;
    for (;;) {
      if (this.#putOff?.id === id) {
        message.attempt = this.#putOff.attempt;
        await this.#until(() => isOver() || this.#rewinding, this.#putOff.due - this.#clock.now);
        if (this.#rewinding) return;
      }
      if (isSuspect) {
        remark("started");
        await this.#until(() => !this.#acks.size);
      }
      while (this.#clock.doubt && !isOver()) {
        this.#changed();
        await this.#until(() => !this.#clock.doubt);
      }
      if (isSuspect && this.#rewinding) return remark("deferred");
      if (isOver()) return;
      if (this.#clock.now >= deadline) return this.#dropExpired();
      this.#handling = true;
      const outcome = await this.#call(handler, { ...message });
      this.#handling = false;
      if (!(outcome instanceof Retry)) return this.#answer(outcome);
      if (isSuspect) remark("deferred");
      const due = Math.min(this.#clock.now + outcome.after, deadline);
      this.#putOff = { id, due, attempt: message.attempt + 1 };
    }
  }

  /** Drops the expired messages at the head of the inbox. No sender hears of a published one, so that is `missed`. */
  #dropExpired() {
    let missed = false;
    for (const { id, event, deadline, published } of this.#inbox.values()) {
      if (deadline > this.#clock.now) break;
      this.#inbox.delete(id);
      missed ||= published && (this.#handlers.has(event) || this.#handlers.has(null));
    }
    if (missed) this.#emit("missed");
  }

  /** @param {Handler} handler @param {Message} message @returns {Promise<Encoded | Retry>} */
  async #call(handler, message) {
    const { id, event } = message;
    /** Only a Reject's text is meant for the sender. @param {string} text @param {unknown} error */
    const fail = (text, error) => {
      console.error(`simpleio: ${text} (event ${JSON.stringify(event)})`, error);
      this.#emit("error", error);
      return refusal(id, text);
    };
    let reply;
    try {
      reply = await handler(message);
    } catch (error) {
      if (error instanceof Retry) return error;
      if (!(error instanceof Reject)) return fail("the handler failed", error);
      reply = error;
    }
    try {
      if (reply instanceof Reject) return refusal(id, reply.message, reply.data);
      return encode({ type: "ack", id }, "body", reply);
    } catch (error) {
      const fault = error instanceof MessageTooLarge ? "too large" : "not JSON";
      return fail(`the handler ran, but its reply is ${fault}`, error);
    }
  }

  /** @param {Encoded} ack */
  #answer(ack) {
    this.#inbox.delete(ack.id); // it comes again if the page was in the back/forward cache in mid-handler
    this.#acks.add(ack);
    this.#answerBytes += ack.size - (this.#answers.get(ack.id)?.size ?? 0);
    this.#answers.set(ack.id, ack);
    for (const oldest of this.#answers.values()) {
      if (this.#answers.size <= 2 * WINDOW && this.#answerBytes <= WINDOW_BYTES) break;
      this.#answers.delete(oldest.id);
      this.#answerBytes -= oldest.size;
    }
    if (this.#phase === "hidden") this.#save();
  }

  // Pages
  //
  // A page cannot tell a reload from a closed tab. So its goodbye says `chosen`, which takes it offline but
  // keeps its place, whatever other tabs confirm meanwhile. The tab's next page finds the id, the owed acks and
  // the unconfirmed messages in sessionStorage. They are there only between two pages, so a duplicated tab
  // copies nothing. The server keeps a closed tab's place for an hour, so the id is also noted in localStorage,
  // and whoever changes that note owns the id: the next page, or a later tab that says a final goodbye for it.

  get #pageKey() { return `simpleio page ${this.#url} ${this.#options.clientId ?? ""}`; }
  get #leftPrefix() { return `simpleio left ${this.#url} `; }

  /** The note of an id that the application chose is never a reason to dismiss it. @param {string} id */
  #noteKey(id) {
    return this.#options.clientId === undefined ? this.#leftPrefix + id : `simpleio chosen ${this.#url} ${id}`;
  }

  #joinPage() {
    const { signal } = this.#listeners;
    const wake = () => {
      this.#wakeups++;
      this.#hasNews = true;
      this.#changed();
    };
    const show = (/** @type {Event} */ { type }) => {
      const isLeaving = type === "visibilitychange" && document.hidden;
      if (!this.#isAway || isLeaving) return;
      this.#isAway = false;
      this.#run = token();
      this.#session = this.#cursor = undefined;
      this.#inbox.clear();
      if (!this.#resume()) this.#leaveStream();
      if (this.#phase === "hidden") this.#phase = "running";
      this.#listenToTabs();
      wake();
    };
    // A request that was open on the old network may never end.
    const reconnect = () => {
      this.#disconnect();
      wake();
    };
    addEventListener("online", reconnect, { signal });
    addEventListener("offline", reconnect, { signal });
    // The tab's other pages may have used our next numbers, so we must be back before any listener can send.
    for (const type of ["resume", "visibilitychange", "pageshow"]) {
      addEventListener(type, show, { signal, capture: true });
    }
    // An ordinary request that began now could arrive after the goodbye, and undo it.
    addEventListener("pagehide", () => (this.#isAway = true), { signal, capture: true });
    this.#hideLast();
    this.addEventListener("connected", () => this.#dismissClosedTabs().catch(() => {}), { signal });
    this.#listenToTabs();
    this.#resume();
  }

  #listenToTabs() {
    this.#tabs?.close();
    this.#tabs = new BroadcastChannel(`simpleio ${this.#url.origin}`);
    this.#tabs.onmessage = () => {
      this.#hasNews = true;
      this.#changed();
    };
  }

  /** Goes behind the page's own `pagehide` listeners, so that the goodbye carries what they send.
   * It must not be called during that event, or `#hide` would miss it. */
  #hideLast() {
    removeEventListener("pagehide", this.#hide);
    addEventListener("pagehide", this.#hide, { signal: this.#listeners.signal });
  }

  #hide = () => {
    const isStaying = !this.#closing;
    if (isStaying) this.#save();
    if (this.#session) this.#sendLastRequest(isStaying ? { bye: true, chosen: true } : { bye: true });
    if (!isStaying) return this.#stop("the page was closed");
    if (this.#phase !== "new") this.#phase = "hidden";
    this.#tabs?.close(); // a message to a page in the back/forward cache would evict it
    this.#tabs = undefined;
    this.#disconnect();
  };

  /** Sends a request that outlives the page, with the acks and messages that fit. @param {object} fields */
  #sendLastRequest(fields) {
    const room = KEEPALIVE_BYTES - keepaliveBytes;
    const batch = batchOf([...this.#acks, ...(this.#clock.doubt ? [] : this.#queue.values())], room);
    const sendable = batch.filter(item => this.#serverTakesHeaders || !needsHeaders(item));
    const items = sizeOf(sendable) > room ? [] : sendable;
    keepaliveBytes += sizeOf(items);
    fetch(this.#url, { ...this.#build(fields, items), keepalive: true })
      .then(response => response.arrayBuffer()) // a request counts until its response has ended
      .catch(() => {})
      .finally(() => (keepaliveBytes -= sizeOf(items)));
  }

  #save() {
    const at = Date.now();
    const queue = [...this.#queue.values()].map(({ id, json, size, deadline }) => {
      return { id, json, size, ttl: deadline - this.#clock.now - this.#clock.doubt }; // JSON makes Infinity null
    });
    const [acks, login] = [[...this.#acks], this.#login.name];
    const page = { id: this.#id, stream: this.#stream, next: this.#nextNumber, login, acks, queue, at };
    if (!stored("sessionStorage", this.#pageKey, page)) {
      stored("sessionStorage", this.#pageKey, { ...page, queue: [], dropped: queue.length });
    }
    stored("localStorage", this.#noteKey(this.#id), at);
  }

  /** Another page may have numbered messages in our stream, and a number must never be used twice. */
  #leaveStream() {
    for (const id of this.#queue.keys()) this.#settle(id, leftBehind());
    this.#stream = token();
  }

  /** Takes over from the tab's previous page, which may be this one. Returns whether it could. */
  #resume() {
    const page = stored("sessionStorage", this.#pageKey);
    if (!page) return false;
    stored("sessionStorage", this.#pageKey, null);
    const note = this.#noteKey(page.id);
    const away = Math.max(0, Date.now() - page.at) / 1000;
    const isForgotten = away > KNOWN_FOR && this.#options.clientId === undefined;
    const isOurs = stored("localStorage", note) === page.at && !isForgotten;
    const kept = new Map(isOurs ? page.queue.map((/** @type {Encoded} */ each) => [each.id, each]) : []);
    // These events wait until the page has added its listeners.
    if (page.dropped || kept.size < page.queue.length) later(() => this.#emit("error", leftBehind()), 0);
    if (!isOurs && this.#options.clientId === undefined) {
      this.#id = token();
      later(() => this.#emit("missed"), 0);
    }
    if (!isOurs) return false;
    stored("localStorage", note, null);
    for (const id of this.#queue.keys()) if (!kept.has(id)) this.#settle(id, leftBehind());
    [this.#id, this.#stream, this.#nextNumber] = [page.id, page.stream, page.next];
    this.#login = { name: page.login, below: page.next };
    this.#acks = new Set(page.acks);
    for (const { ttl, ...encoded } of kept.values()) {
      if (!this.#queue.has(encoded.id)) this.#enqueue(encoded, (ttl ?? Infinity) - away);
    }
    return true;
  }

  async #dismissClosedTabs() {
    for (const note of Object.keys(localStorage).filter(key => key.startsWith(this.#leftPrefix))) {
      const leftAt = stored("localStorage", note);
      if (leftAt === null || Date.now() - leftAt < RETURN_WITHIN * 1000) continue;
      stored("localStorage", note, 0); // its page cannot resume now, and if we fail a later tab tries again
      const fields = { client: note.slice(this.#leftPrefix.length), stream: token(), run: token(), floor: 1 };
      const ask = async (/** @type {object} */ more) => {
        const request = this.#build({ ...fields, chosen: false, cursor: undefined, ...more }, []);
        const response = await fetch(this.#url, { ...request, signal: AbortSignal.timeout(TIMEOUT * 1000) });
        if (response.status !== 200) throw await failureOf(response);
        return parseAnswer(await response.text(), response);
      };
      const { session } = await ask({ session: undefined });
      await ask({ session, bye: true });
      stored("localStorage", note, null);
    }
  }
}

const leftBehind = () => new Closed("the page was left before a message was confirmed; it may have run");

/** @param {string} what @param {unknown} name */
function checkName(what, name) {
  if (typeof name === "string" && name && name.length <= 256 && name.search(LONE_SURROGATES) < 0) return name;
  throw new TypeError(`${what} must be a string of 1 to 256 characters`);
}
