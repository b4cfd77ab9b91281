/**
 * When a loop tries again. The pause doubles with each failure in a row, from 50 ms to 10 s, and is never less than
 * the server's Retry-After. Part of it is random, so that the clients of a restarted server do not return together.
 * One loop's recovery ends the others' backoff, or a page would say that it is connected while they still waited.
 */

/** @import { TransportError } from "./errors.js" */
/** @import { Runtime } from "./runtime.js" */

/** @typedef {{hasWork: () => boolean, step: (failures: number) => Promise<void>}} Loop */

/** Runs the loop's step whenever it has work and the page is here, until the client is closed.
 * @param {Runtime} runtime @param {Loop} loop @param {(failure: TransportError) => void} onFailure */
export async function repeat(runtime, loop, onFailure) {
  const isDue = () => !runtime.isAway && loop.hasWork();
  for (let failures = 0; ; ) {
    await runtime.until(isDue);
    if (runtime.phase === "closed") return;
    if (!isDue()) {
      runtime.changed(); // what took our work away, such as a doubt of the clock, may be another loop's work
      continue;
    }
    const { wakeups, recoveries } = runtime;
    try {
      await loop.step(failures);
      if (failures) runtime.recoveries++;
      failures = 0;
    } catch (error) {
      const failure = /** @type {TransportError} */ (error);
      onFailure(failure);
      const backoff = Math.min(0.05 * 2 ** failures++, 10) * (1 - Math.random() / 2);
      const asked = (failure.retryAfter || 0) * (1 + Math.random() / 4);
      if (runtime.wakeups === wakeups) await runtime.pause(asked); // or the try was already stale
      const isStale = () => runtime.wakeups !== wakeups || runtime.recoveries !== recoveries;
      if (backoff > asked) await runtime.until(isStale, backoff - asked);
    }
    runtime.changed();
  }
}
