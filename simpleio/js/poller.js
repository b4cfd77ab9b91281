/**
 * Fills the inbox, and decides how and when to ask. A poll is held, as a stream if the link allows, while there is
 * room, the link works and this tab has a place. A tab with no place polls now and then, and whenever another
 * tab has news. A held poll may have been dropped in silence, so it is replaced if other answers show it is behind.
 */

import { monotonic } from "./clock.js";
import { PollSize } from "./link_limits.js";
import { HOLD_S } from "./transport.js";
/** @import { Answers } from "./answers.js" */
/** @import { Inbox } from "./inbox.js" */
/** @import { StreamFallback } from "./link_limits.js" */
/** @import { Answer } from "./messages.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { Session } from "./session.js" */
/** @import { Tabs } from "./tabs.js" */

const FULL_POLL_S = 5; // between the polls of a client that has no room
const BEHIND_FOR_S = 2; // in which a poll that works brings some of a message that the server has

export class Poller {
  #size = new PollSize();
  /** The open poll, and how often some of its response has come.
   * @type {{control: AbortController, heard: number} | undefined} */
  #open;
  #latest = 0;
  #isChecking = false;
  #parts;

  /** @param {{runtime: Runtime, session: Session, inbox: Inbox, answers: Answers, tabs: Tabs,
   *   streams: StreamFallback}} parts */
  constructor(parts) {
    this.#parts = parts;
  }

  hasWork() {
    const { session, runtime } = this.#parts;
    return session.isReady && runtime.phase !== "draining";
  }

  /** Each number replaces at most one poll, since the message may be for another client. @param {number} latest */
  checkAgainst(latest) {
    const open = this.#open;
    const isBehind = () => latest > Number(this.#parts.inbox.position.cursor?.split(".")[1] ?? 0);
    if (!open || this.#isChecking || latest === this.#latest || !isBehind()) return;
    const { heard } = open;
    [this.#latest, this.#isChecking] = [latest, true];
    this.#parts.runtime.until(() => this.#open !== open || open.heard !== heard, BEHIND_FOR_S).then(() => {
      this.#isChecking = false;
      if (open.heard === heard) open.control.abort();
    });
  }

  /** Makes one poll, and waits until the next is due. @param {number} failures */
  async step(failures) {
    const { runtime, session, inbox, answers, tabs, streams } = this.#parts;
    const control = inbox.beginPoll();
    const window = Math.min(inbox.room, this.#size.count);
    const mayHold = window > 0 && runtime.connected && !failures;
    const holds = mayHold && tabs.takePlace("mailbox", control);
    const stream = holds && streams.mayStream;
    const [began, open] = [monotonic(), { control, heard: 0 }];
    const [asked, rewinds, news, wakeups] = [runtime.clock.now, inbox.rewinds, tabs.news, runtime.wakeups];
    const hasNews = () => inbox.rewinds !== rewinds || tabs.news !== news || runtime.wakeups !== wakeups;
    const idle = !inbox.size && !answers.size;
    let [wasAnswered, received, pause] = [false, 0, 0];
    /** @param {Answer} answer */
    const onAnswer = answer => {
      wasAnswered = true;
      if (stream) this.#open = open; // until now, silence has meant that a proxy is buffering
      pause = answer.pause ?? 0;
      if (answer.rewind) inbox.rewindAsked(rewinds);
      if (!window) return;
      received += answer.messages.length;
      inbox.take(answer, asked);
      if (holds && answer.messages.length) tabs.tell({ news: true });
    };
    try {
      if (holds && !stream) this.#open = open;
      // With no room this takes nothing. It shows the server that we are alive, and hears of a withdrawal.
      const poll = window > 0 || (inbox.size > 0 && !inbox.isRewinding);
      const options = { wait: holds ? HOLD_S : 0, stream, control, onAnswer, onProgress: () => open.heard++ };
      await session.request({ poll, window, idle }, [], options);
      this.#size.answered();
    } catch (error) {
      if (!received) this.#size.unanswered();
      if (!stream || wasAnswered) throw error;
      streams.unanswered();
    } finally {
      this.#open = undefined;
    }
    await runtime.pause(pause);
    if (received) return;
    if (!wasAnswered) return runtime.pause(0.1);
    if (!window) await runtime.until(() => !answers.size && inbox.room > 0, FULL_POLL_S);
    else if (mayHold) await tabs.rest(began, holds, hasNews); // even if it was to be held: the server may never hold
  }
}
