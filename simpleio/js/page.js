/**
 * Follows the page that a client lives in: its leaving, its return from the back/forward cache, and its network.
 *
 * A page cannot tell a reload from a closed tab. So its goodbye says `chosen`, which takes it offline but keeps its
 * place in the mailbox, whatever other tabs confirm meanwhile. handover.js gives that place to the tab's next page.
 */

import { Handover } from "./handover.js";
import { batchOf, needsHeaders, sizeOf } from "./messages.js";
/** @import { Answers } from "./answers.js" */
/** @import { Inbox } from "./inbox.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { Sender } from "./sender.js" */
/** @import { Session } from "./session.js" */
/** @import { Tabs } from "./tabs.js" */
/** @import { Transport } from "./transport.js" */

export const KEEPALIVE_BYTES = 48_000; // a closing page has 64 KiB for all its requests, and the site may need some
let keepaliveBytes = 0; // in the unfinished goodbyes of all this page's clients

export class Page {
  #listeners = new AbortController();
  #parts;
  #client;
  #handover;

  /** @param {{runtime: Runtime, transport: Transport, session: Session, sender: Sender, answers: Answers,
   *   inbox: Inbox, tabs: Tabs}} parts
   * @param {{events: EventTarget, disconnect: () => void, stop: (why: string) => void}} client */
  constructor(parts, client) {
    this.#parts = parts;
    this.#client = client;
    this.#handover = new Handover(parts.transport.url, parts);
    const { signal } = this.#listeners;
    // A request that was open on the old network may never end.
    const reconnect = () => {
      client.disconnect();
      parts.runtime.wake();
    };
    addEventListener("online", reconnect, { signal });
    addEventListener("offline", reconnect, { signal });
    // The tab's other pages may have used our next numbers, so we must be back before any listener can send.
    for (const type of ["resume", "visibilitychange", "pageshow"]) {
      addEventListener(type, this.#show, { signal, capture: true });
    }
    // An ordinary request that began now could arrive after the goodbye, and undo it.
    addEventListener("pagehide", () => parts.runtime.leave(), { signal, capture: true });
    this.hideLast();
    client.events.addEventListener("connected", () => this.#handover.dismissClosedTabs().catch(() => {}), { signal });
    parts.tabs.join();
    this.#handover.resume();
  }

  /** Goes behind the page's own `pagehide` listeners, so that the goodbye carries what they send.
   * It must not be called during that event, or `#hide` would miss it. */
  hideLast() {
    removeEventListener("pagehide", this.#hide);
    addEventListener("pagehide", this.#hide, { signal: this.#listeners.signal });
  }

  /** A later `pagehide` listener may still send, and a handler may still end, after the page was saved. */
  saveIfHidden() {
    if (this.#parts.runtime.phase === "hidden") this.#handover.save();
  }

  /** Sends a request that outlives the page, with the acks and messages that fit. @param {object} fields */
  sayGoodbye(fields) {
    const { runtime, transport, session, sender, answers } = this.#parts;
    const room = KEEPALIVE_BYTES - keepaliveBytes;
    const batch = batchOf([...answers.unconfirmed, ...(runtime.clock.doubt ? [] : sender.unconfirmed)], room);
    const sendable = batch.filter(item => session.takesHeaders || !needsHeaders(item));
    const items = sizeOf(sendable) > room ? [] : sendable;
    keepaliveBytes += sizeOf(items);
    transport.requestLast(session.body({ bye: true, ...fields }, items)).then(() => (keepaliveBytes -= sizeOf(items)));
  }

  /** Called just before the client is closed. */
  close() {
    const { runtime, session, sender, tabs } = this.#parts;
    // With no session we cannot give up a place that we took over from an earlier page, so another tab must.
    if (sender.login && !session.isOpen && !runtime.hasLeft) this.#handover.noteLeaving();
    this.#listeners.abort();
    tabs.leave();
  }

  #hide = () => {
    const { runtime, session, tabs } = this.#parts;
    const isStaying = !runtime.isClosing;
    if (isStaying) this.#handover.save();
    if (session.isOpen) this.sayGoodbye(isStaying ? { chosen: true } : {});
    if (!isStaying) return this.#client.stop("the page was closed");
    runtime.hide();
    tabs.leave(); // a message to a page in the back/forward cache would evict it
    this.#client.disconnect();
  };

  #show = (/** @type {Event} */ { type }) => {
    const { runtime, session, sender, inbox, tabs } = this.#parts;
    const isLeaving = type === "visibilitychange" && document.hidden;
    if (!runtime.isAway || isLeaving) return;
    runtime.show();
    session.restart();
    inbox.forget();
    if (!this.#handover.resume()) sender.leaveStream();
    tabs.join();
    runtime.wake();
  };
}
