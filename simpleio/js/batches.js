/**
 * Posts batches of one kind, messages or acks, and decides what a failure means: that the next batch must be
 * smaller, that one item can never pass, or only that the loop should back off.
 */

import { monotonic } from "./clock.js";
import { BatchSize } from "./link_limits.js";
/** @import { TransportError } from "./errors.js" */
/** @import { Answer, Encoded } from "./messages.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { Session } from "./session.js" */

export class Batches {
  #size = new BatchSize();
  #runtime;
  #session;

  /** @param {Runtime} runtime @param {Session} session */
  constructor(runtime, session) {
    this.#runtime = runtime;
    this.#session = session;
  }

  /** How large the next batch may be. */
  get bytes() { return this.#size.bytes; }

  /** Sends a batch, and sizes the next by how it went. Gives the refusal, if its only item can never pass.
   * @param {Encoded[]} batch @param {(answer: Answer) => void} onAnswer */
  async post(batch, onAnswer) {
    const began = monotonic();
    try {
      await this.#session.request({}, batch, { upload: this.#size.timeout(batch), onAnswer });
      this.#size.answered(batch, monotonic() - began);
    } catch (error) {
      const failure = /** @type {TransportError} */ (error);
      const { status } = failure;
      if (status === 413 && batch.length) {
        if (batch.length === 1) return failure;
      } else if (this.#session.filter.suspects(batch, status)) {
        if (!(await this.#probe(failure))) return null;
        if (batch.length === 1 && this.#session.filter.strike(batch[0])) return failure;
      } else {
        const mayBeForSize = status === null || [200, 408].includes(status) || (status >= 500 && status !== 503);
        if (mayBeForSize) this.#size.unanswered(batch);
        throw failure;
      }
      this.#size.refused(batch);
    }
    return null;
  }

  /** Whether an empty request passes, soon after `refused`. Throws if it fails. @param {TransportError} refused */
  async #probe(refused) {
    let passed = false;
    await this.#runtime.pause(Math.max(refused.retryAfter, 0.05));
    if (this.#runtime.hasLeft) return false;
    await this.#session.request({}, [], { onAnswer: () => (passed = true) });
    return passed;
  }
}
