/**
 * Sends the messages that other pages have left: in the outbox, or in a handover that no client here has taken.
 *
 * It speaks as the client that wrote them, with its id, its run and its stream. So the server runs none twice, even
 * if that page is alive after all or several tabs do this at once. It needs no lock. Its requests say `courier`, so
 * they never take the id from a later page, and its goodbye is not taken for that page's.
 */

import { load, since, store } from "./browser.js";
import { KNOWN_FOR_S } from "./handover.js";
import { OUTBOX_FOR_S } from "./outbox.js";
import { Runtime } from "./runtime.js";
import { Sender, leftBehind } from "./sender.js";
import { Session } from "./session.js";
/** @import { Area } from "./browser.js" */
/** @import { Handover, Saved } from "./handover.js" */
/** @import { Login } from "./login.js" */
/** @import { Outbox } from "./outbox.js" */
/** @import { Transport } from "./transport.js" */

const LOOK_EVERY_S = 5;

export class Courier {
  #parts;

  /** @param {{runtime: Runtime, transport: Transport, session: Session, login: Login, handover: Handover,
   *   outbox: Outbox}} parts */
  constructor(parts) {
    this.#parts = parts;
  }

  hasWork() { return this.#parts.runtime.connected && this.#parts.runtime.phase === "running"; }

  async step() {
    const { runtime, handover, outbox } = this.#parts;
    const { due } = outbox;
    for (const key of due) await this.#deliver("localStorage", key);
    for (const key of handover.leftovers) await this.#deliver("sessionStorage", key);
    if (outbox.due.every(key => due.includes(key))) await runtime.pause(LOOK_EVERY_S);
  }

  /** @param {Area} area @param {string} key */
  async #deliver(area, key) {
    const { runtime: ours, transport, session: own, login } = this.#parts;
    /** @type {(Saved & {hasOutbox?: boolean}) | null} */ const saved = load(area, key);
    if (!saved?.streams || saved.hasOutbox) return;
    const { account } = login;
    const age = since(saved.at);
    if (age > OUTBOX_FOR_S) {
      store(area, key, null);
      if (saved.streams[0]?.login === account) ours.emit("error", leftBehind());
      return;
    }
    const streams = saved.streams.filter(each => each.login === account && each.queue.length);
    if (!streams.length) return;

    const events = new EventTarget();
    const report = (/** @type {any} */ { error }) => ours.emit("error", error);
    events.addEventListener("error", report);
    const runtime = new Runtime(events);
    let isSameUser = true;
    /** @type {Session} */
    const session = new Session(runtime, transport, own.chosenId, {
      fields: () => ({ ...sender.position, courier: true }),
      stream: () => sender.stream,
      onLogin: name => (isSameUser = name === account),
    });
    const sender = new Sender(runtime, session, () => {});
    const isOurId = saved.id === own.clientId;
    [session.clientId, session.run] = [saved.id, isOurId ? own.run : saved.run];
    const mayGoOn = () => this.hasWork() && !ours.isAway && isSameUser;
    const isStillLeft = () => load(area, key)?.at === saved.at;
    /** Erases what is settled, before the server can forget that it has run. */
    const note = () => {
      const waiting = new Set([...sender.unconfirmed].map(each => each.id));
      for (const stream of streams) stream.queue = stream.queue.filter(each => waiting.has(each.id));
      if (isStillLeft()) store(area, key, waiting.size || area === "sessionStorage" ? saved : null);
    };
    try {
      sender.restore(streams, age);
      // It stops at a message that the server puts off, so that other records get their turn.
      for (let size = Infinity; sender.size && sender.size < size && mayGoOn() && isStillLeft(); note()) {
        size = session.isReady ? sender.size : Infinity;
        await (session.isReady ? sender.post() : session.request({}, [], {}));
      }
      note();
      if (sender.size && !isStillLeft()) return; // a goodbye's floor would erase replies that its page is owed
      if (isOurId || runtime.clock.offset === null || !this.hasWork() || ours.isAway) return;
      if (!session.isOpen) await session.request({}, [], {});
      const mayReturn = isSameUser && (sender.size || age <= KNOWN_FOR_S);
      await session.request({ bye: true, ...(mayReturn && session.leaving(sender.size > 0)) }, [], {});
    } finally {
      events.removeEventListener("error", report); // the rest stay in their record, and this only ends their timers
      sender.failAll(leftBehind);
    }
  }
}
