/**
 * What the link has shown that it can carry. Each limit shrinks at a failure and recovers later, so a poor link or
 * a proxy slows the client and never stops it. Nothing here makes a request.
 */

import { monotonic } from "./clock.js";
import { WINDOW, sizeOf } from "./messages.js";
/** @import { Encoded } from "./messages.js" */

export const TIMEOUT_S = 10; // of silence, in a request that is not held
const STREAM_AGAIN_S = 600;
const BATCH = { small: 1000, first: 64_000, most: 990_000 }; // bytes; the most is under nginx's default limit

/**
 * How many bytes one request can carry on this link. Messages and acks have one each, so that short batches of
 * one kind, which keep passing, do not undo the shrinking of the other's.
 */
export class BatchSize {
  bytes = BATCH.first;

  /** A single item cannot be cut, so one that is larger than a batch gets more time. @param {Encoded[]} batch */
  timeout(batch) {
    return TIMEOUT_S * Math.max(1, sizeOf(batch) / Math.max(this.bytes, BATCH.first));
  }

  /** @param {Encoded[]} batch @param {number} seconds */
  answered(batch, seconds) {
    const hasTimeToSpare = sizeOf(batch) > this.bytes / 2 && seconds < TIMEOUT_S / 4;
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

/** How many messages a poll asks for. A link that cuts a long response may pass a short one. */
export class PollSize {
  count = WINDOW;

  /** The same limit for a subscriber, whose answers have up to 1 MB. */
  get bytes() { return Math.ceil((this.count * 1e6) / WINDOW); }

  answered() { this.count = Math.min(this.count * 2, WINDOW); }

  unanswered() { this.count = Math.ceil(this.count / 2); }
}

/** Whether a held request asks for a stream. It does not, soon after one gave nothing. */
export class StreamFallback {
  #isWanted;
  #isOffered = false;
  #from = 0;

  /** @param {boolean} isWanted */
  constructor(isWanted) {
    this.#isWanted = isWanted;
  }

  /** For topics, whose protocol has no offers. */
  get mayTry() { return this.#isWanted && monotonic() >= this.#from; }

  get mayStream() { return this.#isOffered && this.mayTry; }

  offered() { this.#isOffered = true; }

  unanswered() { this.#from = monotonic() + STREAM_AGAIN_S; }
}
