/** Where we run, and a page's storage. Storage may be absent, denied or full, so nothing here throws. */

export const inPage = typeof document !== "undefined";
export const inBrowser = inPage || "WorkerGlobalScope" in globalThis;

/** A worker cannot tell, and counts as visible. */
export const isHidden = () => inPage && document.hidden;

/** @typedef {"localStorage" | "sessionStorage"} Area */

/** Null if there is no such value. @param {Area} area @param {string} key */
export function load(area, key) {
  try {
    return JSON.parse(globalThis[area].getItem(key) ?? "null");
  } catch {
    return null;
  }
}

/** Writes a value, or removes it if it is null. Returns whether it could.
 * @param {Area} area @param {string} key @param {unknown} value */
export function store(area, key, value) {
  try {
    if (value === null) globalThis[area].removeItem(key);
    else globalThis[area].setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** @param {Area} area @param {string} prefix */
export function keysIn(area, prefix) {
  try {
    return Object.keys(globalThis[area]).filter(key => key.startsWith(prefix));
  } catch {
    return [];
  }
}

/** Seconds since a time that `Date.now` gave, perhaps in another page. @param {number} time */
export const since = time => Math.max(0, Date.now() - time) / 1000;
