/**
 * Tells a body that a firewall refuses, which would hold up all later ones, from an expired login, which must
 * fail nothing. Both get a 403. So a probe, an empty request, follows each refusal, and the refusal counts only
 * if the probe passes. A body is given up when it has been refused three times alone, with no empty request
 * refused meanwhile. After three in a row the filter is taken to refuse everything, until a body passes.
 */

import { hasBody } from "./messages.js";
/** @import { Encoded } from "./messages.js" */

const FILTER = { statuses: [403, 406], strikes: 3, inARow: 3 };

export class ContentFilter {
  /** @type {WeakMap<Encoded, number>} */ #strikes = new WeakMap();
  #givenUp = 0;

  /** Whether the batch's content may be why it got this status. @param {Encoded[]} batch @param {any} status */
  suspects(batch, status) {
    return FILTER.statuses.includes(status) && this.#givenUp < FILTER.inARow && batch.some(hasBody);
  }

  /** Counts a refusal of a lone item. Returns whether to give the item up. @param {Encoded} item */
  strike(item) {
    const strikes = (this.#strikes.get(item) ?? 0) + 1;
    this.#strikes.set(item, strikes);
    if (strikes < FILTER.strikes) return false;
    this.#givenUp++;
    return true;
  }

  /** Takes the status of any request. @param {Encoded[]} batch @param {number} status */
  note(batch, status) {
    if (FILTER.statuses.includes(status) && !batch.some(hasBody)) this.#strikes = new WeakMap();
    if (status !== 200) return;
    if (this.#givenUp && batch.some(hasBody)) this.#givenUp = 0;
    for (const item of batch) this.#strikes.delete(item);
  }
}
