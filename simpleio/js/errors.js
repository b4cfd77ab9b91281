/** What a handler throws to refuse or put off a message, and what a failed message or request gives. */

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
 * An EventTarget whose events have an `error`.
 * @typedef {(event: Event & {error?: any}) => unknown} Listener
 * @typedef {Parameters<EventTarget["addEventListener"]>} Listening
 * @typedef {{
 *   addEventListener(type: string, listener: Listener | {handleEvent: Listener} | null, options?: Listening[2]): void,
 *   removeEventListener: EventTarget["removeEventListener"], dispatchEvent: EventTarget["dispatchEvent"]}} Events
 */
