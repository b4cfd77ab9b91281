/**
 * Fills the inbox, and decides how and when to ask. A poll is held, as a stream if the link allows, while there is
 * room, the link works and this tab has a place. A tab with no place polls every few seconds, and whenever another
 * tab has news.
 */

import { PollSize } from "./link_limits.js";
import { HOLD_S } from "./transport.js";
/** @import { Answers } from "./answers.js" */
/** @import { Inbox } from "./inbox.js" */
/** @import { StreamFallback } from "./link_limits.js" */
/** @import { Answer } from "./messages.js" */
/** @import { Runtime } from "./runtime.js" */
/** @import { Session } from "./session.js" */
/** @import { Tabs } from "./tabs.js" */

const IDLE_POLL_S = 5; // between the polls of a client that holds no request

export class Poller {
  #size = new PollSize();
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

  /** Makes one poll, and waits until the next is due. @param {number} failures */
  async step(failures) {
    const { runtime, session, inbox, answers, tabs, streams } = this.#parts;
    const control = inbox.beginPoll();
    const window = Math.min(inbox.room, this.#size.count);
    const mayHold = window > 0 && runtime.connected && !failures;
    const release = mayHold ? await tabs.takePlace(() => control.abort()) : null;
    const stream = Boolean(release) && streams.mayStream;
    const [asked, rewinds, news, wakeups] = [runtime.clock.now, inbox.rewinds, tabs.news, runtime.wakeups];
    const hasNews = () => inbox.rewinds !== rewinds || tabs.news !== news || runtime.wakeups !== wakeups;
    const idle = !inbox.size && !answers.size;
    let [wasAnswered, received, pause] = [false, 0, 0];
    /** @param {Answer} answer */
    const onAnswer = answer => {
      wasAnswered = true;
      pause = answer.pause ?? 0;
      if (answer.rewind) inbox.rewindAsked(rewinds);
      if (!window) return;
      received += answer.messages.length;
      inbox.take(answer, asked);
      if (release && answer.messages.length) tabs.tellNews();
    };
    try {
      if (runtime.hasLeft) return;
      // With no room this takes nothing. It shows the server that we are alive, and hears of a withdrawal.
      const poll = window > 0 || (inbox.size > 0 && !inbox.isRewinding);
      await session.request({ poll, window, idle }, [], { wait: release ? HOLD_S : 0, stream, control, onAnswer });
      this.#size.answered();
    } catch (error) {
      if (!received) this.#size.unanswered();
      if (!stream || wasAnswered) throw error;
      streams.unanswered();
    } finally {
      release?.();
      // A hidden tab's timers may run only once a minute, but this reaches it, and so keeps it online.
      if (release) tabs.tellNews();
    }
    await runtime.pause(pause);
    if (received) return;
    if (!wasAnswered) return runtime.pause(0.1);
    if (!window) await runtime.until(() => !answers.size && inbox.room > 0, IDLE_POLL_S);
    else if (release) await runtime.pause(asked + 1 - runtime.clock.now); // in case the server never holds
    else if (mayHold) await runtime.until(hasNews, IDLE_POLL_S);
  }
}
