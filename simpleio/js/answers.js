/**
 * Our acks of the server's messages. An ack is sent until an answer in our session confirms it. The latest outcomes
 * are remembered for longer, so a message that comes again is answered again and does not run twice.
 *
 * This loop also opens the session and asks for the server's clock, since a request with no acks does both.
 */

import { Batches } from "./batches.js";
import { WINDOW, WINDOW_BYTES, batchOf, refusal } from "./messages.js";
/** @import { Encoded } from "./messages.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { Session } from "./session.js" */

const REFUSED_AGAIN_S = 5; // between the tries of an ack that is refused although it cannot be made shorter

export class Answers {
  /** Oldest first. @type {Set<Encoded>} */ #unconfirmed = new Set();
  /** By the message's id, oldest first. @type {Map<string, Encoded>} */ #remembered = new Map();
  #rememberedBytes = 0;
  #runtime;
  #session;
  #batches;

  /** @param {Runtime} runtime @param {Session} session */
  constructor(runtime, session) {
    this.#runtime = runtime;
    this.#session = session;
    this.#batches = new Batches(runtime, session);
  }

  /** How many acks are unconfirmed. */
  get size() { return this.#unconfirmed.size; }

  get unconfirmed() { return this.#unconfirmed.values(); }

  /** The oldest acks: a batch of the usual size, or of `bytes` if that is more. */
  batch(bytes = 0) { return batchOf(this.#unconfirmed, Math.max(this.#batches.bytes, bytes)); }

  /** Queues an ack after which the message may still run. @param {Encoded} ack */
  remark(ack) { this.#unconfirmed.add(ack); }

  /** Queues a message's outcome, and remembers it. @param {Encoded} ack */
  add(ack) {
    this.#unconfirmed.add(ack);
    this.#rememberedBytes += ack.size - (this.#remembered.get(ack.id)?.size ?? 0);
    this.#remembered.set(ack.id, ack);
    for (const oldest of this.#remembered.values()) {
      if (this.#remembered.size <= 2 * WINDOW && this.#rememberedBytes <= WINDOW_BYTES) break;
      this.#remembered.delete(oldest.id);
      this.#rememberedBytes -= oldest.size;
    }
  }

  /** Queues a message's outcome again. Returns whether it has one. @param {string} id */
  repeat(id) {
    const ack = this.#remembered.get(id);
    if (ack) this.#unconfirmed.add(ack);
    return Boolean(ack);
  }

  /** Takes over what a page still owed. @param {Encoded[]} acks */
  restore(acks) { this.#unconfirmed = new Set(acks); }

  hasWork() { return !this.#session.isReady || this.size > 0; }

  async step() {
    const batch = this.#session.isOpen ? this.batch() : [];
    const refused = await this.#batches.post(batch, () => batch.forEach(ack => this.#unconfirmed.delete(ack)));
    if (!refused) return;
    this.#unconfirmed.delete(batch[0]);
    const fault = refused.status === 413 ? "is too large for the server or a proxy" : "was refused for its content";
    const short = refusal(batch[0].id, `the handler ran, but its reply ${fault}`);
    this.#unconfirmed = new Set([short, ...this.#unconfirmed]);
    if (refused.status === 413 && short.json === batch[0].json) await this.#runtime.pause(REFUSED_AGAIN_S);
  }
}
