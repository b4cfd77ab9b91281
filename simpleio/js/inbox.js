/**
 * The server's messages, from their arrival until they are answered, and our place in the mailbox.
 *
 * The cursor says what has arrived, so a poll gets only what follows. A rewind forgets it, and the server then gives
 * all that is unanswered. It begins when a passed event gets a handler, the user changes or the server asks, and ends
 * between two handlers, once the server has our acks. Meanwhile there is no room for messages.
 */

import { WINDOW, WINDOW_BYTES, encode } from "./messages.js";
/** @import { Answers } from "./answers.js" */
/** @import { Answer, Message } from "./messages.js" */
/** @import { Runtime } from "./runtime.js" */

/** @typedef {Message & {deadline: number, size: number}} Incoming */

export class Inbox {
  /** Oldest first. @type {Map<string, Incoming>} */ #messages = new Map();
  /** @type {string | undefined} */ #cursor;
  /** Events that were passed since the last rewind. @type {Set<string | null>} */ #passed = new Set();
  #isRewinding = false;
  #rewinds = 0;
  #poll = new AbortController();
  #runtime;
  #answers;

  /** @param {Runtime} runtime @param {Answers} answers */
  constructor(runtime, answers) {
    this.#runtime = runtime;
    this.#answers = answers;
  }

  get size() { return this.#messages.size; }

  get oldest() {
    const [message] = this.#messages.values();
    return message;
  }

  get isRewinding() { return this.#isRewinding; }

  get rewinds() { return this.#rewinds; }

  get position() { return { cursor: this.#cursor, rewinds: this.#rewinds }; }

  /** How many more messages we can take. */
  get room() {
    const answers = this.#answers;
    // A poll with no cursor gets all that is unanswered, so the server must first have our answers.
    if (this.#isRewinding || (!this.#cursor && answers.size)) return 0;
    let bytes = 0;
    for (const each of [...this.#messages.values(), ...answers.unconfirmed]) bytes += each.size;
    return bytes > WINDOW_BYTES ? 0 : Math.max(0, WINDOW - this.size - answers.size);
  }

  /** Gives the control of a new poll, which `beginRewind` ends. */
  beginPoll() { return (this.#poll = new AbortController()); }

  /** @param {Answer} answer @param {number} asked When the poll was made: each ttl counts from then. */
  take(answer, asked) {
    const size = answer.size / answer.messages.length; // only the total matters
    for (const each of answer.messages) {
      const { type, id, event = null, body = null, date = null, attempt = 1, ttl, headers } = each;
      if (type !== "user" || this.#messages.has(id) || this.#answers.repeat(id)) continue;
      const deadline = asked + (ttl ?? Infinity);
      this.#messages.set(id, { id, event, body, date, attempt, headers: headers ?? {}, deadline, size });
    }
    const isNewLoss = answer.missed && answer.cursor !== this.#cursor;
    this.#cursor = answer.cursor ?? this.#cursor;
    if (isNewLoss) this.#runtime.emit("missed");
  }

  /** Whether this very arrival still waits. After `forget`, the same id may arrive again. @param {Incoming} message */
  holds(message) { return this.#messages.get(message.id) === message; }

  /** @param {string} id */
  remove(id) { this.#messages.delete(id); }

  /** Removes and returns the expired messages at the head. */
  removeExpired() {
    const expired = [];
    for (const message of this.#messages.values()) {
      if (message.deadline > this.#runtime.clock.now) break;
      this.remove(message.id);
      expired.push(message);
    }
    return expired;
  }

  /** Leaves a message that has no handler on the server. @param {Incoming} message */
  pass({ id, event }) {
    const error = `no handler for event ${JSON.stringify(event)}`;
    if (!this.#passed.has(event)) console.warn(`simpleio: ${error}; its messages wait on the server`);
    this.#passed.add(event);
    this.#answers.remark(encode({ type: "ack", id, error, outcome: "passed" }));
  }

  /** Asks again for what was passed of an event, or with null of any event. @param {string | null} event */
  recall(event) {
    if (event === null ? this.#passed.size : this.#passed.has(event)) this.beginRewind();
  }

  /** The server asks for a rewind, unless one has ended since its poll was made. @param {number} rewindsAtPoll */
  rewindAsked(rewindsAtPoll) {
    if (rewindsAtPoll === this.#rewinds) this.#isRewinding = true;
  }

  beginRewind() {
    this.#isRewinding = true;
    this.#poll.abort();
    this.#runtime.changed();
  }

  async finishRewind() {
    await this.#runtime.until(() => !this.#answers.size);
    this.forget();
    this.#passed.clear();
    this.#isRewinding = false;
    this.#rewinds++;
  }

  /** Drops what waits to be handled, so that the next poll gets all that is unanswered. */
  forget() {
    this.#messages.clear();
    this.#cursor = undefined;
  }
}
