/**
 * HTTP, and nothing of what it carries: the application's headers, time limits, event streams and aborts. Every
 * `fetch` is here. A body goes in as text, and each plain response or event of a stream comes out as text.
 */

import { inBrowser, inPage } from "./browser.js";
import { later } from "./clock.js";
import { TransportError } from "./errors.js";
import { StreamFallback, TIMEOUT_S } from "./link_limits.js";
import { WINDOW_BYTES } from "./messages.js";

/**
 * @typedef {Record<string, string> | Headers} HeaderList
 * @typedef {object} RequestOptions
 * @property {number} [wait] For how long the server may hold the request.
 * @property {boolean} [stream]
 * @property {string} [query] Added to the URL's own.
 * @property {number} [upload] The time for sending the body.
 * @property {number} [timeout] Replaces every other limit of time.
 * @property {AbortController} [control] Ends the request.
 * @property {() => void} [onProgress] Some of the response has come.
 * @typedef {object} Exchange
 * @property {() => string} body Called at the last moment, once the application has given its headers.
 * @property {(status: number) => void} [onStatus]
 * @property {(text: string, response: Response, signal: AbortSignal) => Promise<void> | void} onText
 */

export const HOLD_S = 25;
const FIRST_EVENT_S = 3; // a stream whose first event takes longer is being buffered by a proxy

export class Transport {
  #headers;
  #credentials;
  /** Where requests go: `url`, perhaps with a slash added. */ #address;
  /** For requests that cannot wait for the application's function. @type {Headers | undefined} */ #lastHeaders;
  /** @type {Set<AbortController>} */ #requests = new Set();

  /** @param {string | URL} given
   * @param {{headers?: HeaderList | (() => HeaderList | Promise<HeaderList>), credentials?: RequestCredentials,
   *   stream?: boolean}} options */
  constructor(given, { headers, credentials, stream }) {
    const base = inBrowser ? new URL(inPage ? document.baseURI : location.href) : undefined;
    if (base) base.username = base.password = ""; // the browser sends the page's login by itself
    const url = new URL(given, base);
    if (!/^https?:$/.test(url.protocol)) throw new TypeError("url must be http:// or https://");
    if (url.username || url.password) throw new TypeError("fetch takes no login in a url: use headers");
    this.url = this.#address = url;
    this.streams = new StreamFallback(stream !== false);
    this.#headers = headers;
    this.#credentials = credentials;
  }

  /** Makes one request. It throws TransportError, unless the client itself ended the request.
   * @param {Exchange} exchange @param {RequestOptions} options */
  async request(exchange, options) {
    const { wait = 0, stream = false, query, timeout, upload = TIMEOUT_S, control = new AbortController() } = options;
    /** @type {any} */ let timer;
    const allow = (/** @type {number} */ seconds) => {
      clearTimeout(timer);
      timer = later(() => control.abort(new TransportError(`no answer within ${seconds} s`)), seconds);
    };
    const { signal } = control;
    this.#requests.add(control);
    try {
      signal.throwIfAborted();
      allow(timeout ?? TIMEOUT_S);
      const headers = this.#headers;
      const aborted = new Promise(resolve => signal.addEventListener("abort", resolve));
      const fresh = await Promise.race([typeof headers === "function" ? headers() : headers, aborted]);
      signal.throwIfAborted();
      this.#lastHeaders = new Headers(/** @type {HeaderList | undefined} */ (fresh));
      allow(timeout ?? (stream ? FIRST_EVENT_S : wait + upload));
      const response = await this.#fetch(query, { ...this.#build(exchange.body(), wait, stream), signal });
      exchange.onStatus?.(response.status);
      if (response.status !== 200) throw await failureOf(response);
      const onProgress = () => {
        allow(timeout ?? wait + TIMEOUT_S);
        options.onProgress?.();
      };
      for await (const text of textsOf(response, onProgress)) {
        signal.throwIfAborted();
        await exchange.onText(text, response, signal);
      }
    } catch (error) {
      const cause = signal.aborted ? signal.reason : error;
      if (cause instanceof TransportError) throw cause;
      if (signal.aborted) return;
      const detail = cause?.cause?.message ?? cause?.message ?? cause;
      throw Object.assign(new TransportError(`no answer from ${this.url.origin}: ${detail}`), { cause });
    } finally {
      clearTimeout(timer);
      this.#requests.delete(control);
      control.abort(); // frees the connection of a response that was not read to its end
    }
  }

  /** Ends every open `request`. */
  abort() {
    for (const request of this.#requests) request.abort();
  }

  /** Makes a request that outlives the page. It resolves, come what may, when the browser stops counting the body
   * against the page's quota, which is when the response has ended. @param {string} body */
  requestLast(body) {
    const request = fetch(this.#address, { ...this.#build(body), keepalive: true });
    return request.then(response => response.arrayBuffer()).catch(() => {});
  }

  /** Follows no redirect, since a browser would not tell us where it sends the body and the headers. But a mounted
   * application redirects to its own path with a slash, so we try that. @param {string | undefined} query
   * @param {RequestInit} request */
  async #fetch(query, request) {
    const ask = (/** @type {URL} */ address) => {
      const url = new URL(address);
      if (query) url.search += (url.search && "&") + query;
      return fetch(url, request);
    };
    const slashed = new URL(this.#address);
    const response = await ask(slashed);
    const mayBeMount = response.type === "opaqueredirect" || [307, 308].includes(response.status);
    if (!mayBeMount || slashed.pathname.endsWith("/")) return response;
    slashed.pathname += "/";
    const other = await ask(slashed).catch(() => response);
    const type = other.headers.get("Content-Type") ?? "";
    if (![200, 401].includes(other.status) || !/json|event-stream/.test(type)) return response;
    this.#address = slashed;
    return other;
  }

  /** @param {string} body @returns {RequestInit} */
  #build(body, wait = 0, stream = false) {
    const headers = new Headers(this.#lastHeaders);
    headers.set("Content-Type", "application/json;charset=UTF-8");
    headers.set("Accept", stream ? "text/event-stream, application/json" : "application/json");
    headers.set("Prefer", `wait=${wait}`);
    return { method: "POST", headers, body, credentials: this.#credentials, redirect: "manual" };
  }
}

/** @param {Response} response */
async function failureOf(response) {
  const { status, headers } = response;
  if (response.type === "opaqueredirect" || (status >= 300 && status < 400)) {
    const where = headers.get("Location") ?? "another URL";
    return new TransportError(`redirected to ${where}: is a login needed, or is the URL wrong?`, status || 302);
  }
  const cause = await response.json().then(body => body.error, () => null);
  const after = headers.get("Retry-After") ?? "0";
  const wait = /^\d+$/.test(after) ? Number(after) : (Date.parse(after) - Date.now()) / 1000;
  return new TransportError(`HTTP ${status}: ${cause ?? response.statusText}`, status, Math.min(wait || 0, 300));
}

/** Yields the text of a plain response, or of each whole event of a stream.
 * @param {Response} response @param {() => void} onProgress */
async function* textsOf(response, onProgress) {
  const isStream = /^text\/event-stream/i.test(response.headers.get("Content-Type") ?? "");
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let part; (part = await reader?.read()) && !part.done; ) {
    onProgress();
    text += part.value;
    if (text.length > WINDOW_BYTES) throw new TransportError("the response is too large", response.status);
    if (!isStream) continue;
    const events = text.split(/\n\n|\r\r|\n\r/); // a blank line, whether lines end in LF, CR or CRLF
    text = events.pop() ?? "";
    for (const event of events) {
      const data = event.split(/[\r\n]/).filter(line => line.startsWith("data:"));
      if (data.length) yield data.map(line => line.slice(5)).join("\n");
    }
  }
  if (!isStream) yield text;
  else if (/^[^:\r\n]/m.test(text)) throw new TransportError("the stream was cut in the middle of an event");
}
