/**
 * The public class. It checks arguments, joins the parts, and gives the order in which they close.
 *
 * Each message is handled once and in order, or its sender is told why not. Four loops share the work, and
 * backoff.js runs each of them:
 *
 *   Sender    sends our messages, until each is settled
 *   Poller    fills the Inbox
 *   Handling  empties the Inbox into the handlers, and gives their outcomes to Answers
 *   Answers   sends the acks, and keeps the Session open
 *
 * Their requests go through the Session to the Transport, and they wait on the Runtime. In a browser, Tabs shares
 * the connections, and Page follows the page, with a Handover, an Outbox and a Courier for what outlives it. The
 * Runtime, the Transport, Tabs and the backoff know nothing of a mailbox. Topics is a fifth loop, which uses only
 * those. Both it and the Session tell Login whom the server took us for.
 */

import { Answers } from "./answers.js";
import { repeat } from "./backoff.js";
import { inPage } from "./browser.js";
import { monotonic } from "./clock.js";
import { Closed } from "./errors.js";
import { Handling } from "./handling.js";
import { Inbox } from "./inbox.js";
import { Login } from "./login.js";
import { KEEPALIVE_BYTES, Page } from "./page.js";
import { Poller } from "./poller.js";
import { Runtime } from "./runtime.js";
import { Sender } from "./sender.js";
import { Session } from "./session.js";
import { Tabs } from "./tabs.js";
import { Topics } from "./topics.js";
import { Transport } from "./transport.js";
import { checkName } from "./values.js";
/** @import { Events, TransportError } from "./errors.js" */
/** @import { Handler } from "./handling.js" */
/** @import { TopicHandler } from "./subscription.js" */
/** @import { HeaderList } from "./transport.js" */

/** Fires `connected`, `disconnected`, `missed`, `login` and `error`. An event's `error` is its cause, if it has one. */
export class Client extends /** @type {new () => Events} */ (EventTarget) {
  #runtime = new Runtime(this);
  #transport;
  /** @type {Session} */ #session;
  /** @type {Sender} */ #sender;
  #answers;
  #handling;
  #poller;
  #topics;
  #tabs;
  #login;
  #inbox;
  #hasBegun = false;
  #hasFailed = false;
  /** @type {Page | undefined} */ #page;
  /** @type {Promise<void> | undefined} */ #closing;

  /**
   * @param {string | URL} url In a page, it may be relative.
   * @param {object} [options]
   * @param {HeaderList | (() => HeaderList | Promise<HeaderList>)} [options.headers] For every request.
   * @param {RequestInit["credentials"]} [options.credentials] As for `fetch`.
   * @param {string} [options.clientId] An id whose place in the mailbox outlasts `close`.
   * @param {boolean} [options.stream] False never asks for streamed responses.
   * @param {boolean} [options.outbox] Unconfirmed messages outlive the tab, in `localStorage`. Only in a page.
   */
  constructor(url, options = {}) {
    super();
    const runtime = this.#runtime;
    const transport = new Transport(url, options);
    if (options.outbox && !inPage) throw new TypeError("outbox needs a page, for its localStorage");
    if (options.clientId !== undefined) checkName("clientId", options.clientId);
    /** @type {Session} */
    const session = new Session(runtime, transport, options.clientId, {
      stream: () => sender.stream,
      fields: () => ({ ...sender.position, ...inbox.position }),
      onResponse: () => {
        this.#page?.hideLast();
        this.#page?.outbox.changed();
      },
      onLogin: (name, alias) => this.#loggedIn(name, alias),
      onLatest: latest => this.#poller.checkAgainst(latest),
      onClockKnown: slept => sender.countSleep(slept),
    });
    const sender = new Sender(runtime, session, () => this.#page?.outbox.changed());
    const answers = new Answers(runtime, session);
    const inbox = new Inbox(runtime, answers);
    const tabs = new Tabs(runtime, transport.url.origin, name => this.#login.heard(name));
    const login = new Login(runtime, tabs, transport.url);
    this.#tabs = tabs;
    this.#login = login;
    this.#inbox = inbox;
    this.#transport = transport;
    this.#session = session;
    this.#sender = sender;
    this.#answers = answers;
    this.#handling = new Handling(runtime, inbox, answers, () => this.#page?.saveIfHidden());
    this.#poller = new Poller({ runtime, session, inbox, answers, tabs, streams: transport.streams });
    this.#topics = new Topics({ runtime, transport, tabs, login });
    repeat(runtime, this.#topics, failure => {
      if (runtime.phase === "new") runtime.setConnected(false, failure);
      runtime.emit("error", failure);
    });
    if (!inPage) return;
    this.#page = new Page(
      { runtime, transport, session, sender, answers, inbox, tabs, login },
      { outbox: Boolean(options.outbox), disconnect: () => this.#disconnect(), stop: why => this.#stop(why) },
    );
  }

  /** What the server sees as `message.client_id`. In a page, it is settled when the client connects. */
  get id() { return (!this.#hasBegun && this.#page?.handover.nextId) || this.#session.clientId; }

  /** Whether the mailbox's latest request was answered or, in a client that only subscribes, its topics'. */
  get connected() { return this.#runtime.connected; }

  /**
   * Sets the handler of one event or, with no event, of all the rest. Handlers run one at a time, and may be
   * async. What a handler returns is the reply. `signal` removes the handler, and its messages then wait.
   * @overload @param {string} event @param {Handler} handler @param {{signal?: AbortSignal}} [options]
   * @returns {this}
   */
  /** @overload @param {Handler} handler @param {{signal?: AbortSignal}} [options] @returns {this} */
  /** @param {any[]} given */
  on(...given) {
    const event = typeof given[0] === "function" ? null : checkName("event", given.shift());
    const [handler, options] = given;
    if (typeof handler !== "function") throw new TypeError("a handler must be a function");
    this.#handling.set(event, handler, options?.signal);
    return this;
  }

  /**
   * Follows a topic: from just after `since`, or else from the current message of every key and the latest `history`
   * others. It needs no `connect`, and opens no mailbox. The handler gets one message at a time, and may be async.
   * @param {string} topic @param {TopicHandler} handler
   * @param {{since?: string | null, history?: number, signal?: AbortSignal}} [options] `signal` closes it.
   */
  subscribe(topic, handler, options = {}) {
    if (this.#runtime.isClosing) throw new Closed("the client is closed");
    return this.#topics.subscribe(topic, handler, options);
  }

  /** Starts to connect, and returns at once. The client reconnects by itself until it is closed. */
  connect() {
    const runtime = this.#runtime;
    if (runtime.isClosing) throw new Closed("the client is closed");
    if (runtime.phase !== "new") return;
    runtime.start();
    // React's StrictMode closes a client as soon as it is made. That one must take nothing over from the last page.
    queueMicrotask(() => {
      if (runtime.phase === "closed") return;
      this.#hasBegun = true;
      if (!runtime.isAway) this.#tabs.join();
      this.#page?.begin();
      for (const loop of [this.#answers, this.#sender, this.#poller, this.#handling]) {
        repeat(runtime, loop, failure => this.#failed(failure));
      }
    });
  }

  /**
   * Queues a message, and connects if need be. The promise gives the handler's reply, and need not be awaited.
   * It rejects with RemoteError, Expired, Closed, QueueFull, MessageTooLarge, TransportError if a content filter
   * refuses the message, or TypeError for a bad argument.
   * @param {any} [body]
   * @param {{event?: string | null, ttl?: number | null, headers?: Record<string, string>}} [options]
   * @returns {Promise<any>}
   */
  send(body, { event, ttl, headers } = {}) {
    const delivery = new Promise((resolve, reject) => {
      const prepared = this.#sender.prepare(body, { event, ttl, headers });
      this.connect();
      this.#sender.add(prepared, ttl ?? Infinity, { resolve, reject });
      this.#page?.saveIfHidden();
    });
    delivery.catch(error => this.#runtime.emit("error", error)); // so an unread failure is neither fatal nor silent
    return delivery;
  }

  /**
   * Waits up to `timeout` for queued messages and the running handler, and then says goodbye. Messages that
   * are still unconfirmed reject with Closed. It never rejects.
   * @param {{timeout?: number}} [options]
   */
  close({ timeout = 5 } = {}) {
    return (this.#closing ??= this.#close(timeout));
  }

  /** @param {number} timeout */
  async #close(timeout) {
    const runtime = this.#runtime;
    const deadline = monotonic() + timeout;
    this.#topics.close();
    this.#page?.beginClosing();
    if (runtime.phase === "running" && (this.#hasBegun || this.#sender.size)) {
      runtime.closeTo("flushing");
      runtime.wake(); // the network may be back
      await runtime.until(() => !this.#sender.size, timeout);
    }
    if (runtime.phase === "flushing") {
      runtime.closeTo("draining");
      // A goodbye needs a session, and one may be on its way.
      const isOpening = () => !this.#session.isOpen && !runtime.isAway && (runtime.connected || !this.#hasFailed);
      await runtime.until(() => !this.#handling.isBusy && !this.#answers.size && !isOpening(), deadline - monotonic());
    }
    // The page may have said goodbye. A second one could overtake it, and end the session before its messages run.
    const needsGoodbye = this.#session.isOpen && !runtime.hasLeft;
    this.#stop("the client was closed");
    if (!needsGoodbye) return;
    if (runtime.isAway) return this.#page?.sayGoodbye({});
    const acks = this.#answers.batch(KEEPALIVE_BYTES); // there is no second try
    await this.#session.request({ bye: true }, acks, { timeout: 2 }).catch(error => runtime.emit("error", error));
  }

  /** @param {string} name @param {string} alias */
  #loggedIn(name, alias) {
    if ((this.#sender.login ?? name) !== name) {
      this.#page?.outbox.write(true); // the earlier user's stay there for their return
      this.#inbox.beginRewind(); // we could not answer their messages, so without it those would run twice
    }
    this.#sender.setLogin(name, alias);
    this.#login.found("mailbox", name);
  }

  /** @param {TransportError} failure */
  #failed(failure) {
    this.#hasFailed = true;
    if (failure.status === 401) {
      this.#session.reopen();
      this.#login.found("mailbox", null, failure);
    }
    if (failure.status === 409) this.#stop(failure.message); // a newer client has our id
    this.#runtime.setConnected(false, failure);
    this.#runtime.emit("error", failure);
    this.#runtime.changed();
  }

  /** @param {string} why */
  #stop(why) {
    this.#page?.close();
    this.#topics.close();
    this.#tabs.leave();
    this.#runtime.closeTo("closed");
    this.#closing ??= Promise.resolve();
    this.#sender.failAll(() => new Closed(`${why}; the message may have run`));
    this.#disconnect();
  }

  #disconnect() {
    this.#transport.abort();
    this.#runtime.setConnected(false);
    this.#runtime.changed();
  }
}
