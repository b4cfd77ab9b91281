/**
 * What a browser's tabs and workers share for one server: a few places for held requests, and news.
 *
 * Over HTTP/1.1 a browser gives them six connections in all. So whoever holds a request tells the others its claim,
 * and ends the request once it knows of four better ones. A visible tab's claim beats a hidden one's, and then that
 * of the tab that was shown last. Nobody waits for permission, so a frozen or crashed tab cannot keep the one in use
 * out, and this needs neither locks nor storage. Outside a browser there is always a place, and never news.
 */

import { inBrowser, isHidden } from "./browser.js";
import { monotonic } from "./clock.js";
import { TIMEOUT_S } from "./link_limits.js";
import { HOLD_S } from "./transport.js";
import { token } from "./values.js";
/** @import { Runtime } from "./runtime.js" */

/** @typedef {"mailbox" | "topics"} Kind */

const MAX_PLACES = 4;
const IDLE_POLL_S = { visible: 1, hidden: 5 }; // from one request that is not held to the next

export class Tabs {
  /** @type {BroadcastChannel | undefined} */ #channel;
  /** Everybody's, by name. @type {Map<string, {rank: number, until: number}>} */ #claims = new Map();
  /** Our latest request of each kind, by the name of its claim. @type {Map<string, AbortController>} */
  #requests = new Map();
  #id = token();
  #shown = isHidden() ? 0 : Date.now();
  #news = 0;
  #runtime;
  #origin;
  #onLogin;

  /** @param {Runtime} runtime @param {string} origin The server's.
   * @param {(name: string | null) => void} onLogin Another client has found who is logged in. */
  constructor(runtime, origin, onLogin) {
    this.#runtime = runtime;
    this.#origin = origin;
    this.#onLogin = onLogin;
  }

  /** Counts the times that another tab has had messages. */
  get news() { return this.#news; }

  /** @param {{news: true} | {login: string | null} | {claim: string, rank: number | null}} what */
  tell(what) { this.#channel?.postMessage(what); }

  join() {
    if (!inBrowser || this.#channel) return;
    try {
      this.#channel = new BroadcastChannel(`simpleio tabs ${this.#origin}`);
      this.#channel.onmessage = ({ data }) => this.#hear(data);
    } catch {
      // It may be denied along with site data. Then only a visible tab holds.
    }
  }

  leave() {
    for (const name of this.#requests.keys()) this.#withdraw(name);
    this.#channel?.close();
    this.#channel = undefined;
  }

  /** Whether this request may be held. If so, it is aborted when it loses its place. The claim outlasts the request,
   * so that nobody steps in before the next. @param {Kind} kind @param {AbortController} control */
  takePlace(kind, control) {
    const name = this.#id + kind;
    this.join();
    this.#requests.set(name, control);
    const isShared = this.#channel && (isHidden() || !this.#isMultiplexed());
    const hasPlace = isShared ? this.#isAmongBest(name) : !isHidden();
    if (isShared && hasPlace) this.#claim(name);
    else this.#withdraw(name);
    return hasPlace;
  }

  /** @param {Kind} kind */
  givePlaceUp(kind) { this.#withdraw(this.#id + kind); }

  /** Waits until a request that began at `began` and brought nothing should be followed by the next.
   * A hidden tab's timers may run only once a minute, but each claim that it hears makes it look at the time.
   * @param {number} began @param {boolean} wasHeld @param {() => boolean} hasReason */
  rest(began, wasHeld, hasReason) {
    const due = began + (!wasHeld && isHidden() ? IDLE_POLL_S.hidden : IDLE_POLL_S.visible);
    return this.#runtime.until(() => hasReason() || monotonic() >= due, due - monotonic());
  }

  /** Replaces the held requests, and ends every pause. */
  askAgain() {
    for (const request of this.#requests.values()) request.abort();
    this.#runtime.wake();
  }

  /** The page has been shown, focused or hidden. */
  rerank() {
    if (!isHidden()) this.#shown = Date.now();
    // A visible tab may hold with no claim, but a hidden one may not.
    else for (const [name, request] of this.#requests) if (!this.#claims.has(name)) request.abort();
    this.#repeatClaims();
  }

  get #rank() { return this.#shown + (isHidden() ? 0 : 1e14); }

  #isMultiplexed() {
    const entries = /** @type {PerformanceResourceTiming[]} */ (performance.getEntries());
    return entries.some(each => /^h[23]/.test(each.nextHopProtocol) && each.name.startsWith(`${this.#origin}/`));
  }

  /** @param {string} name */
  #isAmongBest(name) {
    let better = 0;
    for (const [other, { rank, until }] of this.#claims) {
      if (until < monotonic()) this.#claims.delete(other);
      else if (other !== name && (rank - this.#rank || +(other > name)) > 0) better++;
    }
    return better < MAX_PLACES;
  }

  /** @param {string} name @param {number} rank */
  #note(name, rank) { this.#claims.set(name, { rank, until: monotonic() + HOLD_S + TIMEOUT_S }); }

  /** @param {string} name */
  #claim(name) {
    this.#note(name, this.#rank);
    this.tell({ claim: name, rank: this.#rank });
  }

  #repeatClaims() {
    for (const name of this.#requests.keys()) if (this.#claims.has(name)) this.#claim(name);
  }

  /** @param {string} name */
  #withdraw(name) {
    if (this.#claims.delete(name)) this.tell({ claim: name, rank: null });
  }

  /** @param {any} told */
  #hear({ news, login, claim, rank }) {
    if (news) this.#news++;
    if (login !== undefined) this.#onLogin(login);
    if (rank === null) this.#claims.delete(claim);
    else if (claim) {
      const isNew = !this.#claims.has(claim);
      this.#note(claim, rank);
      for (const [name, request] of this.#requests) {
        if (!this.#claims.has(name) || this.#isAmongBest(name)) continue;
        request.abort();
        this.#withdraw(name);
      }
      if (isNew) this.#repeatClaims(); // a new tab knows of none
    }
    this.#runtime.changed();
  }
}
