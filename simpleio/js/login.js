/**
 * Whom our credentials name, as far as the server's answers have shown. It fires `login` when that changes, and has
 * the other tabs ask again, since their held requests still carry the old cookie.
 *
 * The mailbox and topics name a user by different tokens. A client that uses both goes by the mailbox, so that one
 * change fires one event. Null stands for no user, and undefined for no answer yet.
 */

import { inPage, load, store } from "./browser.js";
/** @import { Runtime } from "./runtime.js" */
/** @import { Tabs } from "./tabs.js" */

export class Login {
  /** @type {{mailbox?: string | null, topics?: string | null}} */ #names = {};
  #runtime;
  #tabs;
  #key;

  /** @param {Runtime} runtime @param {Tabs} tabs @param {URL} url */
  constructor(runtime, tabs, url) {
    this.#runtime = runtime;
    this.#tabs = tabs;
    this.#key = `simpleio login ${url}`;
  }

  /** The mailbox's token, which is the same for all of a user's clients. */
  get account() { return this.#names.mailbox; }

  /** @param {"mailbox" | "topics"} source @param {string | null} name @param {Error} [refusal] Why there is none. */
  found(source, name, refusal) {
    const earlier = this.#names[source];
    if (name === earlier) return;
    this.#names[source] = name;
    const mayBeStale = source === "mailbox" && inPage && name && this.#noteInTab(name);
    const isChange = earlier !== undefined || !name || mayBeStale;
    const usesMailbox = this.#runtime.phase !== "new";
    if (isChange && usesMailbox) this.#tabs.askAgain();
    if (source === "topics" && usesMailbox) return;
    this.#tabs.tell({ login: name });
    if (isChange) this.#runtime.emit("login", refusal);
  }

  /** Another client has found this. Its credentials may not be ours, so only the server can say.
   * @param {string | null} name */
  heard(name) {
    if (name !== this.account) this.#tabs.askAgain();
  }

  /** Back may load an earlier user's page from the HTTP cache, with a new client. Returns whether this may be one.
   * @param {string} name */
  #noteInTab(name) {
    const hasHadOthers = (load("sessionStorage", this.#key) ?? name) !== name;
    store("sessionStorage", this.#key, hasHadOthers ? "several" : name);
    const [visit] = /** @type {PerformanceNavigationTiming[]} */ (performance.getEntriesByType("navigation"));
    return hasHadOthers && visit?.type === "back_forward" && !visit.transferSize;
  }
}
