/** Whether we are in a page, and its storage. Storage may be absent, denied or full, so nothing here throws. */

export const inBrowser = typeof document !== "undefined";

/** Reads a stored value, or with `value` writes it (null removes). Null if storage is absent, denied or full.
 * @param {"localStorage" | "sessionStorage"} area @param {string} key @param {any} [value] */
export function stored(area, key, value) {
  try {
    if (value === null) globalThis[area].removeItem(key);
    else if (value !== undefined) globalThis[area].setItem(key, JSON.stringify(value));
    return JSON.parse(globalThis[area].getItem(key) ?? "null");
  } catch {
    return null;
  }
}
