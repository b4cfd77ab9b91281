/**
 * What all of a client's parts share: its phase, its clock, its events, and the one way to wait. A part waits for a
 * condition with `until`, and whoever may have made a condition true calls `changed`.
 *
 *   from               by                   to
 *   new                start                running, or hidden if the page is away
 *   running            hide                 hidden     the page has said goodbye, and may return
 *   hidden             show                 running
 *   running            closeTo("flushing")  flushing   `close` waits for the queued messages
 *   flushing           closeTo("draining")  draining   it waits for the running handler and the acks
 *   any                closeTo("closed")    closed     every wait ends
 */

import { Clock, later } from "./clock.js";

export class Runtime {
  clock = new Clock();
  /** How often a loop has succeeded after a failure. */ recoveries = 0;
  /** @type {"new" | "running" | "hidden" | "flushing" | "draining" | "closed"} */ #phase = "new";
  #isAway = false;
  #connected = false;
  #wakeups = 0;
  /** @type {Set<() => void>} */ #waiters = new Set();
  #target;

  /** @param {EventTarget} target Where the events fire. */
  constructor(target) {
    this.#target = target;
  }

  get phase() { return this.#phase; }

  /** True from the start of `pagehide` or `freeze` until the page returns, whatever the phase. */
  get isAway() { return this.#isAway; }

  get isClosing() { return this.#phase === "flushing" || this.#phase === "draining" || this.#phase === "closed"; }

  /** Whether the page has been left or the client closed, after which no ordinary request may begin. */
  get hasLeft() { return this.#phase === "hidden" || this.#phase === "closed"; }

  get connected() { return this.#connected; }

  /** Counts the reasons to cut a pause short. */
  get wakeups() { return this.#wakeups; }

  start() { this.#phase = this.#isAway ? "hidden" : "running"; }

  /** The page is about to be left or frozen. */
  leave() { this.#isAway = true; }

  hide() {
    if (this.#phase === "running") this.#phase = "hidden";
  }

  show() {
    this.#isAway = false;
    if (this.#phase === "hidden") this.#phase = "running";
  }

  /** @param {"flushing" | "draining" | "closed"} phase */
  closeTo(phase) { this.#phase = phase; }

  changed() {
    for (const check of this.#waiters) check();
  }

  /** Waits until `condition` holds, `seconds` have passed or the client is closed.
   * @param {() => boolean} condition @returns {Promise<void>} */
  until(condition, seconds = Infinity) {
    return new Promise(resolve => {
      if (this.#phase === "closed" || condition()) return resolve();
      const finish = () => {
        clearTimeout(timer);
        this.#waiters.delete(check);
        resolve();
      };
      const check = () => {
        if (this.#phase === "closed" || condition()) finish();
      };
      const timer = seconds === Infinity ? undefined : later(finish, seconds);
      this.#waiters.add(check);
    });
  }

  /** @param {number} seconds */
  async pause(seconds) {
    const wakeups = this.#wakeups;
    if (seconds > 0) await this.until(() => this.#wakeups !== wakeups, seconds);
  }

  /** Ends every pause, since the network or the page is back. */
  wake() {
    this.#wakeups++;
    this.changed();
  }

  /** @param {string} type @param {unknown} [error] */
  emit(type, error) {
    this.#target.dispatchEvent(Object.assign(new Event(type), { error, detail: error }));
  }

  /** @param {boolean} connected @param {Error} [cause] */
  setConnected(connected, cause) {
    if (connected === this.#connected) return;
    this.#connected = connected;
    this.emit(connected ? "connected" : "disconnected", cause);
  }
}
