/**
 * What a page leaves for the tab's next page, and who may take it.
 *
 * Each connected client leaves a record of its own in sessionStorage: its id, its owed acks and its unconfirmed
 * messages. The next page's clients take them as they connect, oldest first, so a client that is made and never
 * used takes and leaves nothing. A duplicated tab copies the records that are waiting. So each also has a note in
 * localStorage, and whoever removes the note owns the record.
 */

import { keysIn, load, since, store } from "./browser.js";
import { later } from "./clock.js";
import { leftBehind } from "./sender.js";
import { token } from "./values.js";
/** @import { Answers } from "./answers.js" */
/** @import { Area } from "./browser.js" */
/** @import { Encoded } from "./messages.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { SavedStream, Sender } from "./sender.js" */
/** @import { Session } from "./session.js" */

/**
 * @typedef {{id: string, run: string, at: number, streams: SavedStream[]}} Saved What a client had yet to send.
 * @typedef {Saved & {key: string, born: number, login?: string, acks: Encoded[], dropped?: boolean,
 *   hasOutbox?: boolean}} SavedPage
 */

export const KNOWN_FOR_S = 3500; // a little under the hour after which the server forgets a page that has left
let lastBorn = 0;

/** Writes as many of the oldest messages as fit. Returns whether all did.
 * @template {Saved} T @param {Area} area @param {string} key @param {T} saved Its queues are cut to what fitted. */
export function storeWhatFits(area, key, saved) {
  for (let dropped = false; ; dropped = true) {
    if (store(area, key, { ...saved, dropped })) return !dropped;
    const last = saved.streams.filter(each => each.queue.length).pop();
    if (!last) return false;
    last.queue.length >>= 1;
  }
}

export class Handover {
  /** Orders the records. It goes with the id from page to page. */ #born = 0;
  /** The last user that the tab's earlier pages heard of. @type {string | undefined} */ #login;
  #isSaved = false;
  #parts;
  #prefix;
  #notePrefix;

  /** @param {URL} url @param {{runtime: Runtime, session: Session, sender: Sender, answers: Answers}} parts */
  constructor(url, parts) {
    const { chosenId } = parts.session;
    this.#parts = parts;
    this.#prefix = `simpleio page ${url} ${chosenId ?? ""}`;
    this.#notePrefix = `simpleio ${chosenId ? "chosen" : "left"} ${url} `;
  }

  /** The id that a client which connected now would take over. */
  get nextId() { return this.#waiting().slice(0, 1).find(page => this.#isOurs(page))?.id; }

  /** The keys of the records that we could take over, and that no client has. */
  get leftovers() { return this.#waiting().filter(page => this.#isOurs(page)).map(page => page.key); }

  /** @param {boolean} hasOutbox */
  save(hasOutbox) {
    const { session, sender, answers } = this.#parts;
    const { clientId: id, run } = session;
    const login = sender.login ?? this.#login;
    const streams = sender.save().filter(each => each.queue.length);
    for (const stream of streams) stream.login ??= login;
    const acks = [...answers.unconfirmed];
    const page = { id, run, at: Date.now(), born: this.#born, login, streams, acks, hasOutbox };
    storeWhatFits("sessionStorage", this.#key, page);
    this.#isSaved = Boolean(load("sessionStorage", this.#key)) && store("localStorage", this.#notePrefix + id, page.at);
  }

  /** We give up a place that we took over and never read, so the tab's next client must be told `missed`. */
  saveLoss() {
    store("sessionStorage", this.#key, { id: this.#parts.session.clientId, at: 0, born: this.#born, streams: [] });
  }

  /** Takes over from a client of the tab's previous page, if one has left a record. Returns that, if it could. */
  begin() {
    for (const note of keysIn("localStorage", this.#notePrefix)) {
      if (since(load("localStorage", note)) > KNOWN_FOR_S && !this.#parts.session.chosenId) {
        store("localStorage", note, null);
      }
    }
    const [page] = this.#waiting();
    this.#born = page?.born ?? (lastBorn = Math.max(lastBorn + 1, Date.now()));
    return page && this.#take(page);
  }

  /** Takes our own record back, as the tab's other pages have left it. */
  resume() {
    const { session, sender } = this.#parts;
    if (!this.#isSaved) return store("sessionStorage", this.#key, null); // so nobody has had it
    const waiting = this.#waiting();
    const page = waiting.find(each => each.id === session.clientId) ?? waiting.find(each => each.born === this.#born);
    const isOurs = page && this.#isOurs(page);
    sender.keepOnly(isOurs ? page.streams : []);
    if (page) this.#take(page);
    else this.#startAfresh();
  }

  get #key() { return `${this.#prefix} ${this.#parts.session.clientId}`; }

  /** Release 0.2.0 left one record, under the bare prefix and with one stream. @returns {SavedPage[]} */
  #waiting() {
    return keysIn("sessionStorage", this.#prefix)
      .map(key => ({ key, page: load("sessionStorage", key) }))
      .filter(({ key, page }) => key === this.#prefix || key === `${this.#prefix} ${page?.id}`)
      .map(({ key, page }) => ({ key, born: 0, streams: [page], ...page }))
      .sort((one, other) => one.born - other.born);
  }

  /** @param {SavedPage} page */
  #isOurs({ id, at }) {
    const isKnown = this.#parts.session.chosenId || since(at) <= KNOWN_FOR_S;
    return isKnown && load("localStorage", this.#notePrefix + id) === at;
  }

  /** @param {SavedPage} page */
  #take(page) {
    const { runtime, session, sender, answers } = this.#parts;
    const isOurs = this.#isOurs(page);
    store("sessionStorage", page.key, null);
    const hasLost = page.dropped || (!isOurs && !page.hasOutbox && page.streams.some(each => each.queue.length));
    if (hasLost) later(() => runtime.emit("error", leftBehind()), 0); // once the page has added its listeners
    if (!isOurs) return this.#startAfresh();
    store("localStorage", this.#notePrefix + page.id, null);
    session.clientId = page.id;
    this.#login = page.login;
    answers.restore(page.acks);
    sender.restore(page.streams, since(page.at));
    return page;
  }

  /** @returns {undefined} */
  #startAfresh() {
    const { runtime, session } = this.#parts;
    if (session.chosenId) return;
    session.clientId = token();
    later(() => runtime.emit("missed"), 0);
  }
}
