/**
 * One subscription: where it is in its topic, and what waits for its handler. It makes no request.
 *
 * It has two positions. The next request goes on from the end of what has arrived, and the application sees the end
 * of what has been handled. Between them is one queue, in which `missed` keeps its place among the messages.
 */

import { WINDOW_BYTES } from "./messages.js";
/** @import { Events, TransportError } from "./errors.js" */

/**
 * @typedef {{id: string, topic: string, key: string | null, position: string, ttl: number | null,
 *   event: string | null, body: any, date: string, headers: Record<string, string>}} TopicMessage
 * @typedef {(message: TopicMessage) => unknown} TopicHandler
 * @typedef {{at: number, missed?: boolean, position?: string, messages?: any[], error?: string,
 *   status?: number}} Part
 */

/** Fires `missed` and `error`. One that has never had a listener goes to the console. */
export class Subscription extends /** @type {new () => Events} */ (EventTarget) {
  /** @type {Set<string>} */ #heard = new Set();
  #reader;

  /** @param {{topic: string, handled: string | null, close(): void,
   *   emit: (type: string, error?: unknown) => void}} reader A Reader, whose name would put it in the public types. */
  constructor(reader) {
    super();
    this.#reader = reader;
    reader.emit = (type, error) => {
      if (!this.#heard.has(type)) console.warn(`simpleio: topic ${reader.topic}:`, error ?? "messages may be missed");
      this.dispatchEvent(Object.assign(new Event(type), { error, detail: error }));
    };
  }

  get topic() { return this.#reader.topic; }

  /** Just after what has been handled, for a later `since`. Null until a start has given one. */
  get position() { return this.#reader.handled; }

  /** No handler starts, and no event fires, after this. */
  close() { this.#reader.close(); }

  /** @param {Parameters<Events["addEventListener"]>} given */
  addEventListener(...given) {
    this.#heard.add(given[0]);
    super.addEventListener(...given);
  }
}

/** The side of a Subscription that the application does not see. */
export class Reader {
  /** @type {(type: string, error?: unknown) => void} */ emit = () => {};
  /** @type {{part: Part, size: number}[]} */ #queue = [];
  #queuedBytes = 0;
  #isHandling = false;
  #isRefused = false;
  /** Whose messages it has been given. @type {string | undefined} */ #login;
  #life = new AbortController();
  #since;
  #history;
  #handler;
  #onChange;

  /** @param {string} topic @param {TopicHandler} handler
   * @param {{since?: string | null, history: number, signal?: AbortSignal}} options
   * @param {() => void} onChange Called when `isClosed` or `hasRoom` may have changed. */
  constructor(topic, handler, { since, history, signal }, onChange) {
    this.topic = topic;
    this.handled = since ?? null;
    this.#since = since ?? undefined;
    this.#history = history;
    this.#handler = handler;
    this.#onChange = onChange;
    signal?.addEventListener("abort", () => this.close(), { signal: this.#life.signal });
    if (signal?.aborted) this.close();
  }

  get isClosed() { return this.#life.signal.aborted; }

  get hasRoom() { return this.#queuedBytes < WINDOW_BYTES / 4; }

  /** Its entry in a request. */
  get wanted() { return { topic: this.topic, since: this.#since, history: this.#history, refused: this.#isRefused }; }

  close() {
    this.#life.abort();
    this.#discard();
    this.#onChange();
  }

  /** Returns whether the user has changed, in which case it has started afresh. @param {string} login */
  setLogin(login) {
    const hasChanged = (this.#login ?? login) !== login;
    this.#login = login;
    if (!hasChanged) return false;
    this.#discard();
    this.#isRefused = false;
    this.take({ at: 0, missed: true }, 0);
    return true;
  }

  /** Only the first of a run of refusals is reported. Null ends the run. @param {TransportError | null} refusal */
  setRefusal(refusal) {
    const isNews = refusal && !this.#isRefused && !this.isClosed;
    this.#isRefused = Boolean(refusal);
    if (isNews) this.emit("error", refusal);
  }

  /** @param {Part} part @param {number} size */
  take(part, size) {
    if (this.isClosed) return;
    this.#since = part.position;
    this.#queue.push({ part, size });
    this.#queuedBytes += size;
    if (!this.hasRoom) this.#onChange();
    if (!this.#isHandling) this.#handleQueue();
  }

  #discard() {
    this.#queue = [];
    this.#queuedBytes = 0;
  }

  async #handleQueue() {
    this.#isHandling = true;
    for (let first; (first = this.#queue[0]); ) {
      const { part, size } = first;
      if (part.missed) {
        this.handled = null;
        this.emit("missed");
      }
      for (const each of part.messages ?? []) {
        if (this.#queue[0] !== first) break; // it was discarded
        await this.#handle(each);
      }
      if (this.#queue[0] !== first) continue;
      this.handled = part.position ?? null;
      this.#queue.shift();
      if (!this.hasRoom) this.#onChange();
      this.#queuedBytes -= size;
    }
    this.#isHandling = false;
  }

  /** @param {any} fields */
  async #handle({ position, id = position, key = null, ttl = null, event = null, body = null, date, headers = {} }) {
    const handler = this.#handler;
    try {
      await handler({ id, topic: this.topic, key, position, ttl, event, body, date, headers });
    } catch (error) {
      if (!this.isClosed) this.emit("error", error);
    }
    this.handled = position;
  }
}
