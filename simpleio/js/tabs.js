/**
 * What a browser's tabs share for one server. It gives them six connections in all, so a request may be held only
 * in one of a few places, and a tab that has a place tells the others when there is news. Outside a page there is
 * always a place, and never news.
 */

import { inBrowser, stored } from "./browser.js";
import { later } from "./clock.js";
import { TIMEOUT_S } from "./link_limits.js";
import { HOLD_S } from "./transport.js";
import { token } from "./values.js";

const PLACES = 2; // for each kind of request, so that neither can shut the other out

export class Tabs {
  /** @type {BroadcastChannel | undefined} */ #channel;
  #news = 0;
  #origin;
  #onNews;

  /** @param {string} origin The server's. @param {() => void} onNews */
  constructor(origin, onNews) {
    this.#origin = origin;
    this.#onNews = onNews;
  }

  /** Counts the times that another tab has told of news. */
  get news() { return this.#news; }

  tellNews() { this.#channel?.postMessage("news"); }

  join() {
    this.leave();
    this.#channel = new BroadcastChannel(`simpleio ${this.#origin}`);
    this.#channel.onmessage = () => {
      this.#news++;
      this.#onNews();
    };
  }

  leave() {
    this.#channel?.close();
    this.#channel = undefined;
  }

  /** Takes a place, if one is free. Gives its release, or null.
   * @param {() => void} onLoss @param {"turn" | "topics"} kind A mailbox's, or topics'.
   * @returns {Promise<(() => void) | null>} */
  async takePlace(onLoss, kind = "turn") {
    if (!inBrowser) return () => {};
    for (let place = 0; place < PLACES; place++) {
      const name = `simpleio ${kind} ${place} ${this.#origin}`;
      const release = await (navigator.locks ? takeLock(name) : takeLease(name, onLoss));
      if (release) return release;
    }
    return null;
  }
}

/** @param {string} name @returns {Promise<(() => void) | null>} */
function takeLock(name) {
  return new Promise(resolve => {
    const hold = (/** @type {Lock | null} */ lock) =>
      lock ? new Promise(release => resolve(() => release(null))) : resolve(null);
    navigator.locks.request(name, { ifAvailable: true }, hold).catch(() => resolve(null));
  });
}

/** Plain http has no Web Locks. Of tabs that write the lease at once, the last wins. On a busy machine the others
 * hear of that late, and then call `onLoss`. @param {string} name @param {() => void} onLoss */
async function takeLease(name, onLoss) {
  const lease = stored("localStorage", name);
  if (lease && Math.abs(Date.now() - lease.at) < (HOLD_S + TIMEOUT_S) * 1000) return null;
  const owner = token();
  const isOurs = () => stored("localStorage", name)?.owner === owner;
  const check = () => isOurs() || onLoss();
  const release = () => {
    removeEventListener("pagehide", release);
    removeEventListener("storage", check);
    if (isOurs()) stored("localStorage", name, null);
  };
  stored("localStorage", name, { owner, at: Date.now() });
  addEventListener("pagehide", release);
  await new Promise(resolve => later(() => resolve(null), 0.05));
  if (!isOurs()) {
    release();
    return null;
  }
  addEventListener("storage", check);
  return release;
}
