/**
 * Time for ttls. The monotonic clock may stop while the machine sleeps, and the wall clock may be stepped.
 * When the wall clock jumps ahead, the jump is in `doubt`, and no message starts until the server's clock has
 * shown how much of it really passed.
 */

export const monotonic = () => performance.now() / 1000;

/** @param {() => void} action @param {number} seconds */
export const later = (action, seconds) => setTimeout(action, Math.min(seconds * 1000, 2 ** 31 - 1));

export class Clock {
  /** The server's clock minus ours. @type {number | null} */
  offset = null;
  #slept = 0;
  #doubt = 0;
  #lead = Date.now() / 1000 - monotonic();

  get now() { return monotonic() + this.#slept; }

  get doubt() {
    const lead = Date.now() / 1000 - monotonic();
    if (lead - this.#lead > 1) this.#doubt += lead - this.#lead;
    this.#lead = lead;
    return this.#doubt;
  }

  /** Takes the server's time, and returns the seconds that turn out to have been slept. @param {number} time */
  set(time) {
    const unseen = this.offset === null ? Infinity : time - this.now - this.offset;
    const slept = Math.max(0, Math.min(this.#doubt, unseen));
    this.#slept += slept;
    this.#doubt = 0;
    this.offset = time - this.now;
    return slept;
  }
}
