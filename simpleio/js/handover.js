/**
 * What a page leaves for the tab's next page, and who may take it.
 *
 * The next page finds the client's id, the owed acks and the unconfirmed messages in sessionStorage. They are there
 * only between two pages, so a duplicated tab copies nothing. The server keeps a closed tab's place in the mailbox
 * for an hour, so the id is also noted in localStorage, and whoever changes that note owns the id: the next page,
 * or a later tab that says a final goodbye for it.
 */

import { stored } from "./browser.js";
import { later } from "./clock.js";
import { leftBehind } from "./sender.js";
import { token } from "./values.js";
/** @import { Answers } from "./answers.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { Sender } from "./sender.js" */
/** @import { Session } from "./session.js" */

const RETURN_WITHIN_S = 300; // after this, another tab may give up the place of a page that has left
const KNOWN_FOR_S = 3500; // a little under the hour after which the server forgets a page that has left

export class Handover {
  #parts;
  #url;
  #pageKey;
  #leftPrefix;

  /** @param {URL} url @param {{runtime: Runtime, session: Session, sender: Sender, answers: Answers}} parts */
  constructor(url, parts) {
    this.#parts = parts;
    this.#url = url;
    this.#pageKey = `simpleio page ${url} ${parts.session.chosenId ?? ""}`;
    this.#leftPrefix = `simpleio left ${url} `;
  }

  save() {
    const { session, sender, answers } = this.#parts;
    const page = { id: session.clientId, ...sender.save(), acks: [...answers.unconfirmed], at: Date.now() };
    if (!stored("sessionStorage", this.#pageKey, page)) {
      stored("sessionStorage", this.#pageKey, { ...page, queue: [], dropped: page.queue.length });
    }
    this.noteLeaving(page.at);
  }

  /** Lets a later tab say goodbye for our id. */
  noteLeaving(at = Date.now()) {
    stored("localStorage", this.#noteKey(this.#parts.session.clientId), at);
  }

  /** Takes over from the tab's previous page, which may be this one. Returns whether it could. */
  resume() {
    const { runtime, session, sender, answers } = this.#parts;
    const page = stored("sessionStorage", this.#pageKey);
    if (!page) return false;
    stored("sessionStorage", this.#pageKey, null);
    const note = this.#noteKey(page.id);
    const away = Math.max(0, Date.now() - page.at) / 1000;
    const isChosen = session.chosenId !== undefined;
    const isOurs = stored("localStorage", note) === page.at && (isChosen || away <= KNOWN_FOR_S);
    // These events wait until the page has added its listeners.
    if (page.dropped || (!isOurs && page.queue.length)) later(() => runtime.emit("error", leftBehind()), 0);
    if (!isOurs && !isChosen) {
      session.clientId = token();
      later(() => runtime.emit("missed"), 0);
    }
    if (!isOurs) return false;
    stored("localStorage", note, null);
    session.clientId = page.id;
    answers.restore(page.acks);
    sender.restore(page, away);
    return true;
  }

  async dismissClosedTabs() {
    for (const note of Object.keys(localStorage).filter(key => key.startsWith(this.#leftPrefix))) {
      const leftAt = stored("localStorage", note);
      if (leftAt === null || Date.now() - leftAt < RETURN_WITHIN_S * 1000) continue;
      stored("localStorage", note, 0); // its page cannot resume now, and if we fail a later tab tries again
      await this.#parts.session.dismiss(note.slice(this.#leftPrefix.length));
      stored("localStorage", note, null);
    }
  }

  /** The note of an id that the application chose is never a reason to dismiss it. @param {string} id */
  #noteKey(id) {
    return this.#parts.session.chosenId === undefined ? this.#leftPrefix + id : `simpleio chosen ${this.#url} ${id}`;
  }
}
