/**
 * Follows the page that a client lives in: its leaving, its freezing, its return, and its network.
 *
 * A page cannot tell a reload from a closed tab. So its goodbye keeps its place in the mailbox for a while, whatever
 * other tabs confirm meanwhile. handover.js gives that place to the tab's next page.
 */

import { repeat } from "./backoff.js";
import { Courier } from "./courier.js";
import { Handover } from "./handover.js";
import { batchOf, needsHeaders, sizeOf } from "./messages.js";
import { Outbox } from "./outbox.js";
/** @import { Answers } from "./answers.js" */
/** @import { Inbox } from "./inbox.js" */
/** @import { Login } from "./login.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { Sender } from "./sender.js" */
/** @import { Session } from "./session.js" */
/** @import { Tabs } from "./tabs.js" */
/** @import { Transport } from "./transport.js" */

export const KEEPALIVE_BYTES = 48_000; // a closing page has 64 KiB for all its requests, and the site may need some
let keepaliveBytes = 0; // in the unfinished goodbyes of all this page's clients

export class Page {
  #listeners = new AbortController();
  #hasTakenOver = false;
  #parts;
  #client;

  /** @param {{runtime: Runtime, transport: Transport, session: Session, sender: Sender, answers: Answers,
   *   inbox: Inbox, tabs: Tabs, login: Login}} parts
   * @param {{outbox: boolean, disconnect: () => void, stop: (why: string) => void}} client */
  constructor(parts, client) {
    const { runtime, transport, tabs } = parts;
    this.#parts = parts;
    this.#client = client;
    this.handover = new Handover(transport.url, parts);
    this.outbox = new Outbox(transport.url, parts, client.outbox);
    /** @param {string[]} types @param {(event: Event) => void} listener */
    const listen = (types, listener) => {
      for (const type of types) addEventListener(type, listener, { signal: this.#listeners.signal, capture: true });
    };
    // A request that was open on the old network may never end.
    listen(["online", "offline"], () => {
      client.disconnect();
      runtime.wake();
    });
    // The tab's other pages may have had our record, so we must be back before any listener can send.
    listen(["resume", "visibilitychange", "pageshow"], ({ type }) => {
      if (type !== "visibilitychange" || !document.hidden) this.#show();
      tabs.rerank();
    });
    listen(["focus"], ({ target }) => target === document.defaultView && tabs.rerank());
    // An ordinary request that began now could arrive after the goodbye, and undo it.
    listen(["pagehide"], () => runtime.leave());
    listen(["freeze"], () => {
      runtime.leave();
      this.#letGo();
    });
    this.hideLast();
  }

  /** The client has connected. */
  begin() {
    const { runtime } = this.#parts;
    const { handover, outbox } = this;
    const page = runtime.isAway || runtime.isClosing ? undefined : handover.begin();
    this.#hasTakenOver = Boolean(page);
    if (page && !outbox.isWanted) outbox.erase(page.streams);
    repeat(runtime, new Courier({ ...this.#parts, handover, outbox }), () => {}); // the other loops report outages
  }

  /** Goes behind the page's own `pagehide` listeners, so that the goodbye carries what they send.
   * It must not be called during that event, or `#hide` would miss it. */
  hideLast() {
    removeEventListener("pagehide", this.#hide);
    addEventListener("pagehide", this.#hide, { signal: this.#listeners.signal });
  }

  /** A later `pagehide` listener may still send, and a handler may still end, after the page was saved. */
  saveIfHidden() {
    if (this.#parts.runtime.phase === "hidden") this.handover.save(this.outbox.isWanted);
  }

  /** Sends a request that outlives the page, with the acks and messages that fit. @param {object} fields */
  sayGoodbye(fields) {
    const { runtime, transport, session, sender, answers } = this.#parts;
    const room = KEEPALIVE_BYTES - keepaliveBytes;
    const batch = batchOf([...answers.unconfirmed, ...(runtime.clock.doubt ? [] : sender.batch(room))], room);
    const sendable = batch.filter(item => session.takesHeaders || !needsHeaders(item));
    const items = sizeOf(sendable) > room ? [] : sendable;
    keepaliveBytes += sizeOf(items);
    transport.requestLast(session.body({ bye: true, ...fields }, items)).then(() => (keepaliveBytes -= sizeOf(items)));
  }

  /** The application has called `close`. */
  beginClosing() {
    if (this.#hasTakenOver && !this.#parts.inbox.position.cursor) this.handover.saveLoss();
  }

  /** Called just before the client is closed. */
  close() {
    if (this.#listeners.signal.aborted) return;
    this.outbox.write(true);
    this.#listeners.abort();
  }

  #hide = () => {
    const { runtime, session, sender } = this.#parts;
    const isStaying = !runtime.isClosing;
    if (session.isOpen) this.sayGoodbye(isStaying ? session.leaving(this.outbox.isWanted && sender.size > 0) : {});
    if (!isStaying) return this.#client.stop("the page was closed");
    runtime.hide();
    this.saveIfHidden();
    this.#letGo();
  };

  /** This page may not run again. */
  #letGo() {
    this.outbox.write(true);
    this.#parts.tabs.leave(); // a message to a page in the back/forward cache would evict it
    this.#client.disconnect();
  }

  #show() {
    const { runtime, session, inbox } = this.#parts;
    const [wasAway, hadLeft] = [runtime.isAway, runtime.phase === "hidden"];
    runtime.show();
    if (hadLeft) {
      session.restart();
      inbox.forget();
      this.handover.resume();
    }
    if (wasAway) {
      this.outbox.catchUp();
      this.outbox.write(false); // so that a courier stops, and settles nothing more that we are waiting for
    }
    runtime.wake();
  }
}
