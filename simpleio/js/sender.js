/**
 * Our messages, from `send` until each is settled: by its ack, its ttl, a refusal, a change of user or `close`.
 *
 * An id is a stream and a number. The server runs a number of a stream once, so a message is sent again until it is
 * confirmed, and a number must never be used twice. One batch travels at a time, oldest first, which keeps the order.
 */

import { Batches } from "./batches.js";
import { later } from "./clock.js";
import { Closed, Expired, MessageTooLarge, QueueFull, RemoteError, TransportError } from "./errors.js";
import { batchOf, encode, needsHeaders } from "./messages.js";
import { checkHeaders, checkName, token } from "./values.js";
/** @import { Encoded } from "./messages.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { Session } from "./session.js" */

/**
 * @typedef {{resolve: (reply: any) => void, reject: (error: Error) => void}} Promised
 * @typedef {Encoded & {deadline: number, doubt: number, timer?: any, promised?: Promised}} Outgoing
 * @typedef {{stream: string, next: number, login?: string, queue: (Encoded & {ttl: number | null})[]}} SavedSender
 */

const MAX_QUEUE = 100_000; // unconfirmed messages
const MAX_QUEUE_BYTES = 64 << 20;

const numberOf = (/** @type {string} */ id) => Number(id.split(".")[1]);

export const leftBehind = () => new Closed("the page was left before a message was confirmed; it may have run");

export class Sender {
  /** Unconfirmed messages by id, oldest first. @type {Map<string, Outgoing>} */ #queue = new Map();
  #queueBytes = 0;
  #stream = token();
  #nextNumber = 1;
  /** Whose messages those numbered below `below` are. @type {{name?: string, below: number}} */
  #login = { below: 0 };
  #runtime;
  #session;
  #batches;

  /** @param {Runtime} runtime @param {Session} session */
  constructor(runtime, session) {
    this.#runtime = runtime;
    this.#session = session;
    this.#batches = new Batches(runtime, session);
  }

  get size() { return this.#queue.size; }

  get unconfirmed() { return this.#queue.values(); }

  /** The user that the server last named, to this page or to the one that it took over from. */
  get login() { return this.#login.name; }

  /** No message below `floor` will be sent again. */
  get position() {
    const [oldest] = this.#queue.keys();
    return { stream: this.#stream, floor: oldest ? numberOf(oldest) : this.#nextNumber };
  }

  /** Encodes the next message, or throws if it is bad or there is no room. It changes nothing: `add` must follow.
   * @param {any} body
   * @param {{event?: string | null, ttl?: number | null, headers?: Record<string, string>}} options */
  prepare(body, { event, ttl, headers }) {
    if (event != null) checkName("event", event);
    if (ttl != null && !(Number.isFinite(ttl) && ttl > 0)) throw new TypeError("ttl must be seconds above 0");
    if (headers != null) checkHeaders(headers);
    const id = `${this.#stream}.${this.#nextNumber}`;
    const encoded = encode({ type: "user", id, event, headers }, "body", body);
    if (this.#queue.size >= MAX_QUEUE || this.#queueBytes + encoded.size > MAX_QUEUE_BYTES) {
      throw new QueueFull(`${this.#queue.size} messages of ${this.#queueBytes} bytes are unconfirmed`);
    }
    return encoded;
  }

  /** @param {Encoded} prepared @param {number} ttl @param {Promised} promised */
  add(prepared, ttl, promised) {
    this.#nextNumber++;
    this.#enqueue(prepared, ttl, promised);
  }

  hasWork() { return this.#session.isReady && this.#queue.size > 0; }

  async step() {
    const batch = batchOf(this.#queue.values(), this.#batches.bytes);
    const unsendable = this.#session.takesHeaders ? [] : batch.filter(needsHeaders);
    for (const { id } of unsendable) {
      this.#settle(id, new TransportError("the server cannot take a message's headers"));
    }
    if (unsendable.length) return;
    let pause = 0;
    const refused = await this.#batches.post(batch, answer => {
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
    if (pause) await this.#runtime.until(() => !this.#queue.has(waiting), pause);
  }

  /** Cookies change under a page, and between pages. What one user wrote must never be sent as another's.
   * @param {string} name @param {() => void} onChange Called if it is another user, before their messages fail. */
  setLogin(name, onChange) {
    const earlier = this.#login;
    this.#login = { name, below: Infinity };
    if (!earlier.name || earlier.name === name) return;
    onChange();
    const written = [...this.#queue.keys()].filter(id => numberOf(id) < earlier.below);
    const error = new Closed("another user logged in before a message was confirmed; it may have run");
    for (const id of written) this.#settle(id, error);
    if (written.length) this.#runtime.emit("error", error);
  }

  /** Corrects the deadlines, now that the clock knows for how long the machine slept. @param {number} slept */
  countSleep(slept) {
    for (const message of this.#queue.values()) {
      message.deadline += Math.min(slept, message.doubt); // a sleep before it was sent does not count
      message.doubt = 0;
      this.#watchDeadline(message);
    }
  }

  /** @param {() => Error} makeError */
  failAll(makeError) {
    for (const id of this.#queue.keys()) this.#settle(id, makeError());
  }

  /** @returns {SavedSender} */
  save() {
    const { clock } = this.#runtime;
    const queue = [...this.#queue.values()].map(({ id, json, size, deadline }) => {
      return { id, json, size, ttl: deadline - clock.now - clock.doubt }; // JSON makes Infinity null
    });
    return { stream: this.#stream, next: this.#nextNumber, login: this.#login.name, queue };
  }

  /** Goes on from where a page stopped, `away` seconds ago. @param {SavedSender} saved @param {number} away */
  restore({ stream, next, login, queue }, away) {
    const kept = new Set(queue.map(each => each.id));
    for (const id of this.#queue.keys()) if (!kept.has(id)) this.#settle(id, leftBehind());
    [this.#stream, this.#nextNumber] = [stream, next];
    this.#login = { name: login, below: next };
    for (const { ttl, ...encoded } of queue) {
      if (!this.#queue.has(encoded.id)) this.#enqueue(encoded, (ttl ?? Infinity) - away);
    }
  }

  /** For when another page may have numbered messages in our stream. */
  leaveStream() {
    this.failAll(leftBehind);
    this.#stream = token();
  }

  /** @param {Encoded} encoded @param {number} ttl @param {Promised} [promised] */
  #enqueue(encoded, ttl, promised) {
    const { clock } = this.#runtime;
    const message = { ...encoded, promised, deadline: clock.now + ttl, doubt: clock.doubt };
    this.#queue.set(message.id, message);
    this.#queueBytes += message.size;
    this.#watchDeadline(message);
    this.#runtime.changed();
  }

  /** @param {Outgoing} message */
  #watchDeadline(message) {
    clearTimeout(message.timer);
    const left = message.deadline - this.#runtime.clock.now;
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
    else this.#runtime.emit("error", error); // an earlier page sent it
    this.#runtime.changed();
  }
}
