/**
 * The one request that all of a client's subscriptions share. It has no session, and nothing to do with the mailbox.
 *
 * The request names each subscription that has room, so a slow handler holds up no other topic. When that list
 * changes, the request is replaced. It is held while the link works and this tab has a place.
 */

import { later, monotonic } from "./clock.js";
import { TransportError } from "./errors.js";
import { PollSize } from "./link_limits.js";
import { notOurs } from "./messages.js";
import { Reader, Subscription } from "./subscription.js";
import { HOLD_S } from "./transport.js";
import { checkName, fromJson, token } from "./values.js";
/** @import { Login } from "./login.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { Part, TopicHandler } from "./subscription.js" */
/** @import { Tabs } from "./tabs.js" */
/** @import { Transport } from "./transport.js" */

const MAX_SUBSCRIPTIONS = 100;
const GATHER_S = 0.02; // changes to the list within this time cost one request together, or none if they cancel out

export class Topics {
  /** @type {Reader[]} */ #readers = [];
  /** Those that requests name. It is replaced, never changed. @type {Reader[]} */ #asking = [];
  /** @type {AbortController | undefined} */ #control;
  #isGathering = false;
  /** The runtime's wakeups when we last heard who is logged in. */ #loginHeardAt = -1;
  #run = token();
  #size = new PollSize();
  #parts;

  /** @param {{runtime: Runtime, transport: Transport, tabs: Tabs, login: Login}} parts */
  constructor(parts) {
    this.#parts = parts;
  }

  /** @param {string} topic @param {TopicHandler} handler
   * @param {{since?: string | null, history?: number, signal?: AbortSignal}} options */
  subscribe(topic, handler, { since, history = 0, signal }) {
    checkName("topic", topic);
    if (since != null) checkName("since", since);
    if (typeof handler !== "function") throw new TypeError("a handler must be a function");
    if (!Number.isSafeInteger(history) || history < 0) throw new TypeError("history must be a whole number, 0 or more");
    if (this.#readers.length >= MAX_SUBSCRIPTIONS) {
      throw new RangeError(`a client may have ${MAX_SUBSCRIPTIONS} subscriptions`);
    }
    const reader = new Reader(topic, handler, { since, history, signal }, () => this.#changed());
    this.#readers.push(reader);
    this.#changed();
    return new Subscription(reader);
  }

  close() {
    for (const reader of this.#readers) reader.close();
    this.#control?.abort();
  }

  hasWork() { return this.#asking.some(reader => !reader.isClosed); }

  /** Makes one request, and waits until the next is due. @param {number} failures */
  async step(failures) {
    const { runtime, transport, tabs } = this.#parts;
    const [readers, began, wakeups] = [this.#asking, monotonic(), runtime.wakeups];
    const control = (this.#control = new AbortController());
    const knowsLogin = this.#loginHeardAt === wakeups; // a held poll would say it only at its end
    const holds = knowsLogin && !failures && tabs.takePlace("topics", control);
    const stream = holds && transport.streams.mayTry;
    let [wasAnswered, hadNews, pause] = [false, false, 0];
    const window = this.#size.bytes;
    const body = () => JSON.stringify({ run: this.#run, subscribe: readers.map(reader => reader.wanted), window });
    /** @param {string} text @param {Response} response */
    const onText = (text, response) => {
      const { login, parts, pause: asked = 0 } = parseParts(text, response, readers.length);
      [wasAnswered, pause] = [true, asked];
      this.#loginHeardAt = wakeups;
      this.#size.answered();
      if (login) this.#parts.login.found("topics", login);
      if (login && readers.filter(reader => reader.setLogin(login)).length) {
        hadNews = true;
        return control.abort(); // it answers the earlier user's positions
      }
      hadNews = shareOut(parts, readers, Boolean(login), text.length) || hadNews;
      if (runtime.phase === "new" && !control.signal.aborted) runtime.setConnected(true); // or the mailbox says it
    };
    try {
      const options = { query: "simpleio=subscribe", wait: holds ? HOLD_S : 0, stream, control };
      await transport.request({ body, onText }, options);
    } catch (error) {
      const failure = /** @type {TransportError} */ (error);
      if (!wasAnswered) this.#size.unanswered();
      if (failure.status === 401) this.#parts.login.found("topics", null, failure);
      if (failure.status === 400) failure.message = `the server has no topics, and may be too old (${failure.message})`;
      if ([400, 401, 403].includes(failure.status ?? 0)) for (const reader of readers) reader.setRefusal(failure);
      // A stream that a proxy buffers or cuts gives no status, or 200 and no event.
      if (!stream || wasAnswered || (failure.status ?? 200) !== 200) throw failure;
      return transport.streams.unanswered();
    }
    await runtime.pause(pause);
    if (hadNews || !knowsLogin) return;
    await tabs.rest(began, holds, () => this.#asking !== readers || runtime.wakeups !== wakeups);
  }

  #changed() {
    this.#readers = this.#readers.filter(reader => !reader.isClosed);
    if (this.#isGathering) return;
    this.#isGathering = true;
    later(() => {
      this.#isGathering = false;
      const ready = this.#readers.filter(reader => reader.hasRoom);
      if (ready.length === this.#asking.length && ready.every((reader, at) => reader === this.#asking[at])) return;
      this.#asking = ready;
      if (!ready.length) this.#parts.tabs.givePlaceUp("topics");
      this.#control?.abort();
      this.#parts.runtime.changed();
    }, GATHER_S);
  }
}

/** Gives each part to its subscription, and returns whether any was news.
 * @param {Part[]} parts @param {Reader[]} readers
 * @param {boolean} isFirst A request's first answer has all its refusals. @param {number} size */
function shareOut(parts, readers, isFirst, size) {
  const admitted = new Set(isFirst ? readers : []);
  for (const part of parts) {
    const reader = readers[part.at];
    if (part.error) {
      admitted.delete(reader);
      reader.setRefusal(new TransportError(part.error, part.status));
    } else {
      reader.take(part, size); // at most that much of the answer is its own
    }
  }
  for (const reader of admitted) reader.setRefusal(null);
  return parts.some(part => !part.error);
}

/** @param {string} text @param {Response} response @param {number} count
 * @returns {{login?: string, pause?: number, parts: Part[]}} */
function parseParts(text, response, count) {
  try {
    const { login, pause, parts = [] } = fromJson(text);
    const isSound = (/** @type {Part} */ part) => part.at >= 0 && part.at < count && (part.error || part.position);
    if ((login || pause || parts.length) && parts.every(isSound)) return { login, pause, parts };
  } catch {
    // reported below
  }
  throw notOurs(response);
}
