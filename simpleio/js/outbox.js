/**
 * Keeps a page's unconfirmed messages in localStorage, so that they outlive its tab. courier.js sends what is left.
 *
 * Each stream has a record, which is rewritten after every change and every response. So a record is due for
 * sending once it is marked as left, or has not been rewritten for a while. A stream is written only once the server
 * has said whose it is. Its record names the stream that it comes `after`, and is not due until that one is sent.
 */

import { keysIn, load, since, store } from "./browser.js";
import { QueueFull } from "./errors.js";
import { storeWhatFits } from "./handover.js";
/** @import { Runtime } from "./runtime.js" */
/** @import { SavedStream, Sender } from "./sender.js" */
/** @import { Session } from "./session.js" */

export const OUTBOX_FOR_S = 7 * 86_400; // for which the server remembers what a page has sent
const SILENT_FOR_S = 120; // a hidden tab's timers may run only once a minute

export class Outbox {
  /** What our records held when we last wrote them. @type {SavedStream[]} */ #written = [];
  #writtenAt = Date.now();
  #isDirty = false;
  #isFull = false;
  #parts;
  #prefix;

  /** @param {URL} url @param {{runtime: Runtime, session: Session, sender: Sender}} parts
   * @param {boolean} isWanted Without it, this only finds what other pages have left. */
  constructor(url, parts, isWanted) {
    this.#parts = parts;
    this.#prefix = `simpleio outbox ${url} ${JSON.stringify(parts.session.chosenId ?? "")} `;
    this.isWanted = isWanted;
  }

  /** The keys of the records that no page is sending. */
  get due() {
    return keysIn("localStorage", this.#prefix).filter(key => {
      const record = load("localStorage", key);
      return record && (record.isLeft || since(record.at) > SILENT_FOR_S) && !this.#queueOf(record.after).length;
    });
  }

  /** Writes before the browser does anything else, and once for a burst. */
  changed() {
    if (!this.isWanted || this.#isDirty) return;
    this.#isDirty = true;
    queueMicrotask(() => {
      if (this.#parts.runtime.phase !== "closed") this.write(this.#parts.runtime.isAway);
      this.#isDirty = false;
    });
  }

  /** @param {boolean} isLeft Whether another page may send them now. */
  write(isLeft) {
    const { runtime, session, sender } = this.#parts;
    if (!this.isWanted || !sender.login) return;
    if (since(this.#writtenAt) > SILENT_FOR_S) this.catchUp();
    const wasFull = this.#isFull;
    this.#isFull = false;
    this.#writtenAt = Date.now();
    this.#written = sender.save().filter(each => each.login === sender.login);
    this.erase(this.#written.filter(each => !each.queue.length));
    let after = "";
    for (const stream of this.#written.filter(each => each.queue.length)) {
      const record = { id: session.clientId, run: session.run, at: this.#writtenAt, isLeft, after, streams: [stream] };
      if (!storeWhatFits("localStorage", this.#prefix + stream.stream, record)) this.#isFull = true;
      after = stream.stream;
    }
    if (this.#isFull && !wasFull) {
      runtime.emit("error", new QueueFull("storage is full or blocked, so some messages will not outlive this tab"));
    }
  }

  /** Lets go of what another page has settled while this one was away, whose outcomes are unknown here. */
  catchUp() {
    for (const { stream, queue } of this.#written.splice(0)) {
      const kept = new Set(this.#queueOf(stream).map(each => each.id));
      for (const { id } of queue) if (!kept.has(id)) this.#parts.sender.abandon(id);
    }
  }

  /** @param {SavedStream[]} streams */
  erase(streams) {
    for (const { stream } of streams) store("localStorage", this.#prefix + stream, null);
  }

  /** @param {string} stream @returns {SavedStream["queue"]} */
  #queueOf(stream) { return load("localStorage", this.#prefix + stream)?.streams[0].queue ?? []; }
}
