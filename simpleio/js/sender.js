/**
 * Our messages, from `send` until each is settled: by its ack, its ttl, a refusal, a change of user or `close`.
 *
 * An id is a stream and a number. The server runs a number of a stream once, so a message is sent again until it is
 * confirmed, and a number must never be used twice. One batch travels at a time, oldest first, which keeps the order.
 * Only the page that began a stream adds to it, and only for one user. Streams that were taken over go first.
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
 * @typedef {{id: string, login?: string, size: number, isTakenOver?: boolean}} Stream
 * @typedef {Encoded & {stream: Stream, deadline: number, doubt: number, timer?: any, promised?: Promised}} Outgoing
 * @typedef {{stream: string, login?: string, queue: (Encoded & {ttl: number | null})[]}} SavedStream
 */

const MAX_QUEUE = 100_000; // unconfirmed messages
const MAX_QUEUE_BYTES = 64 << 20;

const numberOf = (/** @type {string} */ id) => Number(id.split(".")[1]);

export const leftBehind = () => new Closed("the page was left before a message was confirmed; it may have run");

export class Sender {
  /** Unconfirmed messages by id, oldest first. @type {Map<string, Outgoing>} */ #queue = new Map();
  #queueBytes = 0;
  /** Oldest first. New messages go in the last. @type {Stream[]} */ #streams = [{ id: token(), size: 0 }];
  #nextNumber = 1;
  /** @type {string | undefined} */ #login;
  #busyAnswers = 0; // in a row, that confirmed nothing
  #runtime;
  #session;
  #batches;
  #onChange;

  /** @param {Runtime} runtime @param {Session} session @param {() => void} onChange Called when the queue changes. */
  constructor(runtime, session, onChange) {
    this.#runtime = runtime;
    this.#session = session;
    this.#batches = new Batches(runtime, session);
    this.#onChange = onChange;
  }

  get size() { return this.#queue.size; }

  get unconfirmed() { return this.#queue.values(); }

  /** The user that the server last named. */
  get login() { return this.#login; }

  /** The one that requests speak in. */
  get stream() { return this.#current.id; }

  /** No message below `floor` will be sent again. An `author` is told if another page has taken an outcome. */
  get position() {
    const [oldest] = this.#queue.keys();
    return { floor: oldest ? numberOf(oldest) : this.#nextNumber, author: !this.#current.isTakenOver };
  }

  get #current() { return this.#streams.find(each => each.size) ?? this.#own; }

  get #own() { return this.#streams[this.#streams.length - 1]; }

  /** The oldest messages. @param {number} bytes */
  batch(bytes) { return batchOf(this.#queue.values(), bytes).filter((each, _, all) => each.stream === all[0].stream); }

  /** Encodes the next message, or throws if it is bad or there is no room. It changes nothing: `add` must follow.
   * @param {any} body
   * @param {{event?: string | null, ttl?: number | null, headers?: Record<string, string>}} options */
  prepare(body, { event, ttl, headers }) {
    if (event != null) checkName("event", event);
    if (ttl != null && !(Number.isFinite(ttl) && ttl > 0)) throw new TypeError("ttl must be seconds above 0");
    if (headers != null) checkHeaders(headers);
    const id = `${this.#own.id}.${this.#nextNumber}`;
    const encoded = encode({ type: "user", id, event, headers }, "body", body);
    if (this.#queue.size >= MAX_QUEUE || this.#queueBytes + encoded.size > MAX_QUEUE_BYTES) {
      throw new QueueFull(`${this.#queue.size} messages of ${this.#queueBytes} bytes are unconfirmed`);
    }
    return encoded;
  }

  /** @param {Encoded} prepared @param {number} ttl @param {Promised} promised */
  add(prepared, ttl, promised) {
    this.#nextNumber++;
    this.#enqueue(prepared, this.#own, ttl, promised);
  }

  hasWork() { return this.#session.isReady && this.#queue.size > 0; }

  async step() {
    const pause = await this.post();
    const [waiting] = this.#queue.keys(); // the pause is this message's, and ends if it expires
    if (pause && waiting) await this.#runtime.until(() => !this.#queue.has(waiting), pause);
  }

  /** Sends one batch, and gives the seconds to wait before the next. */
  async post() {
    const batch = this.batch(this.#busyAnswers ? 0 : this.#batches.bytes); // one is enough to ask a busy server
    const unsendable = this.#session.takesHeaders ? [] : batch.filter(needsHeaders);
    for (const { id } of unsendable) {
      this.#settle(id, new TransportError("the server cannot take a message's headers"));
    }
    if (unsendable.length) return 0;
    let pause = 0;
    const refused = await this.#batches.post(batch, answer => {
      const acks = answer.messages.filter(each => each.type === "ack");
      for (const { id, error, data, body } of acks) {
        this.#settle(id, error == null ? null : new RemoteError(error, data), body);
      }
      this.#busyAnswers = acks.length ? 0 : this.#busyAnswers + 1;
      pause = answer.retry || (answer.pause || 0.1) * Math.min(this.#busyAnswers, 4);
    });
    if (refused?.status === 413) {
      this.#settle(batch[0].id, new MessageTooLarge("HTTP 413: too large for the server or a proxy"));
    } else if (refused) {
      const text = `the message was refused for its content: ${refused.message}`;
      this.#settle(batch[0].id, new TransportError(text, refused.status));
    }
    return pause;
  }

  /** Cookies change under a page, and between pages. What one user wrote must never be sent as another's.
   * @param {string} name @param {string} [alias] What a page of release 0.2.0 saved in its place. */
  setLogin(name, alias) {
    this.#login = name;
    for (const stream of this.#streams) if (!stream.login || stream.login === alias) stream.login = name;
    if (this.#own.login !== name) this.#streams.push({ id: token(), login: name, size: 0 });
    this.#streams = this.#streams.filter(each => each.login === name);
    for (const { id, stream } of this.#queue.values()) {
      if (stream.login === name) continue;
      this.#settle(id, new Closed("another user logged in before a message was confirmed; it may have run"));
    }
    this.#onChange();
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

  /** Another page has taken this message. @param {string} id */
  abandon(id) { this.#settle(id, leftBehind()); }

  /** @returns {SavedStream[]} */
  save() {
    const { now, doubt } = this.#runtime.clock;
    return this.#streams.map(stream => {
      const messages = [...this.#queue.values()].filter(each => each.stream === stream);
      // JSON makes Infinity null.
      const queue = messages.map(({ id, json, size, deadline }) => ({ id, json, size, ttl: deadline - now - doubt }));
      return { stream: stream.id, login: stream.login, queue };
    });
  }

  /** For a page that returns: gives up all but what the tab's other pages have left of our messages, and begins a
   * stream that goes behind theirs. @param {SavedStream[]} saved */
  keepOnly(saved) {
    const kept = new Set(saved.flatMap(({ queue }) => queue.map(each => each.id)));
    for (const id of this.#queue.keys()) if (!kept.has(id)) this.abandon(id);
    this.#streams = [...this.#streams.filter(each => each.size), { id: token(), login: this.#login, size: 0 }];
  }

  /** Takes over what was saved `away` seconds ago, ahead of our own stream.
   * @param {SavedStream[]} saved @param {number} away */
  restore(saved, away) {
    const own = [...this.#queue.values()].filter(each => each.stream === this.#own);
    for (const { id } of own) this.#queue.delete(id);
    for (const { stream: id, login, queue } of saved) {
      if (this.#streams.some(each => each.id === id)) continue;
      const stream = { id, login, size: 0, isTakenOver: true };
      this.#streams.splice(-1, 0, stream);
      for (const message of queue) this.#enqueue(message, stream, (message.ttl ?? Infinity) - away);
    }
    for (const message of own) this.#queue.set(message.id, message);
  }

  /** @param {Encoded} encoded @param {Stream} stream @param {number} ttl @param {Promised} [promised] */
  #enqueue({ id, json, size }, stream, ttl, promised) {
    const { clock } = this.#runtime;
    const message = { id, json, size, stream, promised, deadline: Infinity, doubt: 0, timer: undefined };
    this.#queue.set(id, message);
    this.#queueBytes += size;
    stream.size++;
    if (ttl < Infinity) {
      [message.deadline, message.doubt] = [clock.now + ttl, clock.doubt];
      this.#watchDeadline(message);
    }
    if (this.#queue.size === 1) this.#runtime.changed();
    this.#onChange();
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
    message.stream.size--;
    clearTimeout(message.timer);
    if (!error) message.promised?.resolve(reply);
    else if (message.promised) message.promised.reject(error);
    else this.#runtime.emit("error", error); // an earlier page sent it
    if (error) this.#runtime.changed(); // otherwise the session does, once for all of an answer's acks
    this.#onChange();
  }
}
