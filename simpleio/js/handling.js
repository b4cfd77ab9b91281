/**
 * Runs the application's handlers, one at a time and in the inbox's order, and turns what each does into an ack.
 *
 * A message that asks for a Retry stays ahead of later ones. One that arrives with an `attempt` above 1 may have
 * killed a process, so the server must have heard of each start before the handler runs.
 */

import { MessageTooLarge, Reject, Retry } from "./errors.js";
import { encode, refusal } from "./messages.js";
import { isNoReply } from "./values.js";
/** @import { Answers } from "./answers.js" */
/** @import { Inbox, Incoming } from "./inbox.js" */
/** @import { Encoded, Message } from "./messages.js" */
/** @import { Runtime } from "./runtime.js" */

/** @typedef {(message: Message) => any} Handler */

export class Handling {
  /** By event. That of null takes all the rest. @type {Map<string | null, {handler: Handler}>} */
  #handlers = new Map();
  /** The latest Retry, which outlasts a rewind. @type {{id: string, due: number, attempt: number} | undefined} */
  #putOff;
  #isBusy = false;
  #runtime;
  #inbox;
  #answers;
  #onAnswered;

  /** @param {Runtime} runtime @param {Inbox} inbox @param {Answers} answers @param {() => void} onAnswered */
  constructor(runtime, inbox, answers, onAnswered) {
    this.#runtime = runtime;
    this.#inbox = inbox;
    this.#answers = answers;
    this.#onAnswered = onAnswered;
  }

  /** Whether a handler is running. */
  get isBusy() { return this.#isBusy; }

  /** @param {string | null} event @param {Handler} handler @param {AbortSignal} [signal] */
  set(event, handler, signal) {
    if (signal?.aborted) return;
    const entry = { handler }; // the same function may be set again, with another signal
    this.#handlers.set(event, entry);
    signal?.addEventListener("abort", () => this.#handlers.get(event) === entry && this.#handlers.delete(event));
    this.#inbox.recall(event);
  }

  hasWork() { return this.#runtime.phase !== "draining" && (this.#inbox.isRewinding || this.#inbox.size > 0); }

  async step() {
    const inbox = this.#inbox;
    if (inbox.isRewinding) return inbox.finishRewind();
    const message = inbox.oldest;
    if (this.#handlerOf(message)) await this.#handle(message);
    else inbox.pass(message);
    if (inbox.holds(message)) inbox.remove(message.id);
  }

  /** @param {Message} message */
  #handlerOf({ event }) { return (this.#handlers.get(event) ?? this.#handlers.get(null))?.handler; }

  /** Runs a message until it is answered or has expired, or this run ends.
   * @param {Incoming} incoming */
  async #handle(incoming) {
    const runtime = this.#runtime;
    const inbox = this.#inbox;
    const answers = this.#answers;
    const { clock } = runtime;
    const { deadline, size, ...message } = incoming;
    const { id } = message;
    const isSuspect = message.attempt > 1;
    const remark = (/** @type {string} */ outcome) => {
      answers.remark(encode({ type: "ack", id, error: outcome, outcome }));
      runtime.changed();
    };
    const isOver = () => !["running", "flushing"].includes(runtime.phase) || !inbox.holds(incoming);
    for (;;) {
      if (this.#putOff?.id === id) {
        message.attempt = this.#putOff.attempt;
        await runtime.until(() => isOver() || inbox.isRewinding, this.#putOff.due - clock.now);
        if (inbox.isRewinding) return;
      }
      if (isSuspect) {
        remark("started");
        await runtime.until(() => !answers.size);
      }
      while (clock.doubt && !isOver()) {
        runtime.changed();
        await runtime.until(() => !clock.doubt);
      }
      if (isSuspect && inbox.isRewinding) return remark("deferred");
      if (isOver()) return;
      if (clock.now >= deadline) return this.#dropExpired();
      const handler = this.#handlerOf(message); // it may have been removed while we waited
      if (!handler) {
        if (isSuspect) remark("deferred");
        return inbox.pass(incoming);
      }
      this.#isBusy = true;
      const outcome = await this.#call(handler, { ...message });
      this.#isBusy = false;
      if (!(outcome instanceof Retry)) return this.#answer(outcome);
      if (isSuspect) remark("deferred");
      const due = Math.min(clock.now + outcome.after, deadline);
      this.#putOff = { id, due, attempt: message.attempt + 1 };
    }
  }

  /** Another client may have confirmed an expired message to its sender, so it is `missed`. */
  #dropExpired() {
    const expired = this.#inbox.removeExpired();
    if (expired.some(message => this.#handlerOf(message))) this.#runtime.emit("missed");
  }

  /** @param {Handler} handler @param {Message} message @returns {Promise<Encoded | Retry>} */
  async #call(handler, message) {
    const { id, event } = message;
    /** Only a Reject's text is meant for the sender. @param {string} text @param {unknown} error */
    const fail = (text, error) => {
      console.error(`simpleio: ${text} (event ${JSON.stringify(event)})`, error);
      this.#runtime.emit("error", error);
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
      return encode({ type: "ack", id }, "body", isNoReply(reply) ? null : reply);
    } catch (error) {
      const fault = error instanceof MessageTooLarge ? "too large" : "not JSON: return plain data, or nothing";
      return fail(`the handler ran, but its reply is ${fault}`, error);
    }
  }

  /** @param {Encoded} ack */
  #answer(ack) {
    this.#inbox.remove(ack.id); // it comes again if the page was in the back/forward cache in mid-handler
    this.#answers.add(ack);
    this.#onAnswered();
  }
}
