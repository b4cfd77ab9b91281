/**
 * Who we are to the server, and which of its answers count. Every request of the mailbox passes through here.
 *
 * A server that does not know our session takes nothing from the request, and answers with a new session. So only
 * an answer in the session that its request named is given to the caller, and any request may be lost or repeated.
 * A session is for one stream, so it is opened afresh when the sender moves to another.
 */

import { ContentFilter } from "./content_filter.js";
import { TransportError } from "./errors.js";
import { parseAnswer } from "./messages.js";
import { token } from "./values.js";
/** @import { Answer, Encoded } from "./messages.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { RequestOptions, Transport } from "./transport.js" */

/**
 * @typedef {object} SessionHooks What every request needs of the other parts, and what any answer may tell them.
 * @property {() => string} stream
 * @property {() => {floor: number, cursor?: string, rewinds?: number, courier?: boolean}} fields
 * @property {(name: string, alias: string) => void} onLogin
 * @property {() => void} [onResponse]
 * @property {(latest: number) => void} [onLatest] The number of the mailbox's latest message.
 * @property {(slept: number) => void} [onClockKnown] The clock's doubt has ended.
 */

export class Session {
  filter = new ContentFilter();
  run = token();
  /** @type {{stream?: string, id?: string}} */ #opened = {};
  #takesHeaders = false;
  #runtime;
  #transport;
  #hooks;

  /** @param {Runtime} runtime @param {Transport} transport @param {string | undefined} chosenId
   * @param {SessionHooks} hooks */
  constructor(runtime, transport, chosenId, hooks) {
    this.#runtime = runtime;
    this.#transport = transport;
    this.#hooks = hooks;
    this.chosenId = chosenId;
    /** A page may take over that of an earlier one. */
    this.clientId = chosenId ?? token();
  }

  get #id() { return this.#opened.stream === this.#hooks.stream() ? this.#opened.id : undefined; }

  get isOpen() { return Boolean(this.#id); }

  /** Whether messages may travel. Their ttls need a clock that is not in doubt. */
  get isReady() { return this.isOpen && !this.#runtime.clock.doubt; }

  /** Whether the server takes a message's own headers. */
  get takesHeaders() { return this.#takesHeaders; }

  /** Begins a new run, after a goodbye. */
  restart() {
    this.run = token();
    this.reopen();
  }

  /** Only the answer that opens a session says who is logged in. */
  reopen() { this.#opened = {}; }

  /** What a page adds to its goodbye, to keep its place. @param {boolean} leavesMessages In an outbox. */
  leaving(leavesMessages) { return { chosen: true, away: leavesMessages ? 7 * 86_400 : 3600 }; }

  /** The body of a request. @param {object} fields @param {(Encoded & {deadline?: number})[]} items */
  body(fields, items) {
    const head = JSON.stringify({
      client: this.clientId,
      run: this.run,
      stream: this.#hooks.stream(),
      session: this.#id,
      ...this.#hooks.fields(),
      chosen: this.chosenId !== undefined,
      poll: false,
      ...fields,
    });
    const offset = this.#runtime.clock.offset ?? 0;
    const messages = items.map(({ json, deadline = Infinity }) =>
      deadline === Infinity ? json : `${json.slice(0, -1)},"expires":${deadline + offset}}`,
    );
    return `${head.slice(0, -1)},"messages":[${messages.join(",")}]}`;
  }

  /** Makes one request, as `Transport.request` does, and calls `onAnswer` for each answer that is in our session.
   * @param {object} fields @param {(Encoded & {stream?: {id: string}})[]} items
   * @param {RequestOptions & {onAnswer?: (answer: Answer) => void}} options */
  request(fields, items, options) {
    const runtime = this.#runtime;
    /** @type {string | undefined} */ let named;
    let [stream, doubt] = ["", 0];
    const body = () => {
      [named, stream, doubt] = [this.#id, this.#hooks.stream(), runtime.clock.doubt];
      // The stream or the user may have changed while the application gave its headers.
      const isStale = items.some(item => item.stream && item.stream.id !== stream);
      return this.body(fields, isStale ? [] : items);
    };
    const onStatus = (/** @type {number} */ status) => {
      this.#hooks.onResponse?.();
      this.filter.note(items, status);
    };
    /** @param {string} text @param {Response} response @param {AbortSignal} signal */
    const onText = (text, response, signal) => {
      const answer = parseAnswer(text, response);
      if (!named && !answer.session) throw new TransportError("the server does not offer sessions", 200);
      // A response that was on its way while the machine slept tells an old time.
      if (answer.clock != null && doubt === runtime.clock.doubt) this.#setClock(answer.clock);
      if (answer.offers?.includes("stream")) this.#transport.streams.offered();
      this.#takesHeaders = Boolean(answer.offers?.includes("headers"));
      const isLatest = this.#id === named && this.#hooks.stream() === stream; // and not, say, a late greeting
      const counts = answer.session === named;
      if (counts) options.onAnswer?.(answer);
      else if (isLatest) this.#opened = { stream, id: answer.session };
      if (answer.login && isLatest) this.#hooks.onLogin(answer.account ?? answer.login, answer.login);
      if (answer.latest) this.#hooks.onLatest?.(answer.latest);
      if (counts && !signal.aborted && runtime.phase !== "closed") runtime.setConnected(true);
      runtime.changed();
      if (named && !counts) return runtime.pause(0.1); // in case the server forgets every session
    };
    return this.#transport.request({ body, onStatus, onText }, options);
  }

  /** @param {number} time */
  #setClock(time) {
    const { clock } = this.#runtime;
    const wasInDoubt = clock.doubt > 0;
    const slept = clock.set(time);
    if (wasInDoubt) this.#hooks.onClockKnown?.(slept);
  }
}
