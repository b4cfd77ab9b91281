// The client's half of each test in test_javascript.py. Usage: node scenarios.mjs NAME URL [JSON]
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { runInNewContext } from "node:vm";
import * as simpleio from "../../simpleio/simpleio.js";

const { Client, Reject, Retry } = simpleio;
const [name, url, argument = "{}"] = process.argv.slice(2);
const options = JSON.parse(argument);
const client = new Client(url, { headers: async () => ({ "X-User": "ann" }), ...options });

async function until(condition) {
  while (!condition()) await sleep(5);
}

/** Has the server send a message to us. Its outcome can then be asked for by `key`. */
const push = (event, body, ttl) => client.send({ event, body, ttl }, { event: "push" });
const outcome = key => client.send(key, { event: "outcome" });
const next = type => new Promise(resolve => client.addEventListener(type, resolve, { once: true }));
const nextError = async () => (await next("error")).error;

const scenarios = {
  async served() {
    const served = await import(options.module);
    assert.deepEqual(Object.keys(served), Object.keys(simpleio));
    const other = new served.Client(url, { headers: { "X-User": "ann" } });
    assert.equal(await other.send("é", { event: "echo" }), "é");
    await assert.rejects(other.send(null, { event: "reject" }), served.RemoteError);
    await other.close();
  },

  async flow() {
    const log = [];
    let handled = 0;
    client.on("number", ({ id, body }) => {
      log.push(["handled", "server", "ann", body, id, 1, 0]);
      handled++;
      if (body % 97 === 0) throw new Reject("a multiple of 97");
      return -body;
    });
    const numbers = Array.from({ length: options.count }, (_, number) => number);
    await Promise.all(
      numbers.map(async number => {
        const result = await client.send(number, { event: "number" }).catch(error => error.name);
        log.push(["settled", "ann", "server", number, result, 1, 0]);
      }),
    );
    await until(() => handled >= options.count);
    await client.close({ timeout: 30 });
    console.log(log.map(line => JSON.stringify(line)).join("\n"));
  },

  async longReplies() {
    client.on("tick", () => {});
    const replies = await Promise.all(Array.from({ length: 20 }, () => client.send(50_000, { event: "long" })));
    assert.deepEqual(replies.map(reply => reply.length), Array(20).fill(50_000));
  },

  async largeOnALinkThatSlows() {
    const real = globalThis.setTimeout;
    globalThis.setTimeout = (action, delay, ...rest) => real(action, delay / 10, ...rest);
    const large = "x".repeat(900_000);
    for (let count = 0; count < 5; count++) await client.send(large, { event: "quick" });
    await client.send(large, { event: "slow" });
  },

  async backlog() {
    const bodies = Array.from({ length: 50 }, (_, number) => String(number).repeat(500));
    assert.deepEqual(await Promise.all(bodies.map(body => client.send(body, { event: "echo" }))), bodies);
  },

  async trickle() {
    const got = [];
    client.on(({ body }) => void got.push(body));
    for (let number = 0; number < 5; number++) {
      await push("any", number);
      await until(() => got.length > number);
    }
    assert.deepEqual(got, [0, 1, 2, 3, 4]);
  },

  async badBodies() {
    const cycle = {};
    cycle.self = cycle;
    for (const body of [NaN, [Infinity], cycle, "\ud800", { "\udc00": 1 }, () => {}, new Map()]) {
      await assert.rejects(client.send(body), TypeError);
    }
    await assert.rejects(client.send("é".repeat(600_000)), simpleio.MessageTooLarge);
    await assert.rejects(client.send(1, { ttl: -1 }), TypeError);
    assert.throws(() => new Client(url.replace("//", "//ann:secret@")), TypeError);
    assert.equal(await client.send(undefined, { event: "echo" }), null);
    assert.equal(await client.send("😀\\ud800", { event: "echo" }), "😀\\ud800");
    client.send(1, { event: "unknown" }); // nobody reads this failure
    await assert.rejects(client.send(1, { event: "unknown" }), { name: "RemoteError", message: /no handler/ });
  },

  async lossyValues() {
    class Money {
      currency = "EUR";
      #amount = 7;
      get amount() { return this.#amount; }
    }
    const values = [
      new FormData(), new File(["text"], "a.txt"), new Blob(["text"]), new ArrayBuffer(8), new Float32Array(2),
      new Date(NaN), new Error("why"), /a/, new URLSearchParams("a=1"), new Headers({ a: "1" }), new WeakMap(),
      [Promise.resolve(1)], [1].values(), new Number(NaN), new Money(), new (class { #hidden = 1; })(),
    ];
    client.on("reply", ({ body }) => values[body]);
    client.on("reject", ({ body }) => Promise.reject(new Reject("no", { data: values[body] })));
    for (const [index, value] of values.entries()) {
      for (const body of [value, { a: [value] }]) await assert.rejects(client.send(body, { event: "echo" }), TypeError);
      for (const event of ["reply", "reject"]) assert.match((await outcome(await push(event, index)))[1], /not JSON/);
    }
    const bare = Object.assign(Object.create(null), { a: 1, absent: undefined });
    const instance = new (class { x = 1; method() {} })();
    const whole = [new Date(0), new URL("http://a.test/"), instance, bare, runInNewContext("({})")];
    const expected = ["1970-01-01T00:00:00.000Z", "http://a.test/", { x: 1 }, { a: 1 }, {}];
    assert.deepEqual(await client.send(whole, { event: "echo" }), expected);
  },

  async incidentalReplies() {
    let value;
    client.on("reply", async () => value);
    client.on("reject", () => Promise.reject(new Reject("no", { data: value })));
    const failureOf = async event => outcome(await push(event));
    const refused = ["RemoteError", "the handler ran, but its reply is not JSON: return plain data, or nothing", null];
    for (const incidental of [new EventTarget(), AbortSignal.abort(), client, new Response("text")]) {
      value = incidental;
      assert.equal(await failureOf("reply"), null);
      assert.deepEqual(await failureOf("reject"), refused);
      await assert.rejects(client.send(incidental, { event: "echo" }), TypeError);
      value = { incidental };
      assert.deepEqual(await failureOf("reply"), refused);
    }
    value = new (class extends EventTarget { total = 7; })();
    assert.deepEqual(await failureOf("reply"), refused);
    for (value of [{ dispatchEvent: 1 }, new (class extends EventTarget { toJSON() { return 2; } })()]) {
      await failureOf("reply");
    }
  },

  async largeIntegers() {
    const id = 1234567890123456789n;
    const large = [id, -id, 2n ** 53n, 10n ** 400n];
    const others = [2 ** 53 - 1, 0.1234567890123456, 1e21, `${id}`, `\\":${id},"\\`, { [id]: `[${id}]` }];
    assert.deepEqual(await client.send([large, others], { event: "echo" }), [large, others]);
    assert.deepEqual(await client.send([1n, 2 ** 60], { event: "echo" }), [1, 2n ** 60n]);
    await assert.rejects(client.send(null, { event: "refuse" }), { data: id });
    client.on("next", ({ body }) => body + 1n);
    client.on("reject", ({ body }) => Promise.reject(new Reject("no", { data: [body] })));
    await outcome(await push("next", id));
    assert.deepEqual(await outcome(await push("reject", id)), ["RemoteError", "no", [id]]);
  },

  async expiredInTheInbox() {
    const got = [];
    client.addEventListener("missed", () => got.push("missed"));
    client.on(async ({ body }) => {
      got.push(body);
      if (body !== "slow") return;
      await client.send(null, { event: "publish" });
      await sleep(1100);
    });
    client.connect();
    await until(() => got.includes("last"));
    assert.deepEqual(got, ["slow", "missed", "last"]);
  },

  async sendingWhileNothingCanBeReceived() {
    client.on(() => assert.fail("the link cannot carry it"));
    assert.equal(await client.send(1, { event: "echo" }), 1);
    await nextError();
    assert.equal(await client.send(2, { event: "echo" }), 2);
  },

  async failingHandlers() {
    client.on("throws", () => Promise.reject(new Error("a secret")));
    client.on("rejects", () => Promise.reject(new Reject("why", { data: { field: "name" } })));
    client.on("nan", () => NaN);
    client.on("large", () => "x".repeat(2 ** 20));
    assert.deepEqual(await outcome(await push("throws")), ["RemoteError", "the handler failed", null]);
    assert.deepEqual(await outcome(await push("rejects")), ["RemoteError", "why", { field: "name" }]);
    assert.match((await outcome(await push("nan")))[1], /not JSON/);
    assert.match((await outcome(await push("large")))[1], /too large/);
    await assert.rejects(client.send(1, { event: "reject" }), { name: "RemoteError", message: "no", data: [1] });
  },

  async refused() {
    const delivery = client.send(1, { event: "echo" });
    const error = await nextError();
    assert.ok(error instanceof simpleio.TransportError);
    assert.match(error.message, new RegExp(options.message));
    assert.equal(error.status, options.status);
    assert.equal(await delivery, 1);
    assert.ok(client.connected);
  },

  async tooLargeForAProxy() {
    const sizes = [...Array(20).fill(2000), 20_000, 2000];
    const results = await Promise.allSettled(sizes.map(size => client.send("x".repeat(size), { event: "echo" })));
    const expected = sizes.map(size => (size > 2000 ? "MessageTooLarge" : size));
    assert.deepEqual(results.map(each => each.value?.length ?? each.reason.name), expected);
    client.on("large", () => "x".repeat(20_000));
    assert.match((await outcome(await push("large")))[1], /too large/);
  },

  async filteredMessages() {
    const bodies = Array.from({ length: 40 }, (_, number) => (number % 10 ? number : "DROP TABLE"));
    const results = await Promise.allSettled(bodies.map(body => client.send(body, { event: "echo" })));
    const expected = bodies.map(body => (body === "DROP TABLE" ? `TransportError ${options.status}` : body));
    assert.deepEqual(results.map(({ value, reason }) => value ?? `${reason.name} ${reason.status}`), expected);
    assert.match(results[0].reason.message, /refused for its content/);
  },

  async filteredReplies() {
    client.on(({ body }) => {
      if (body === "error") throw new Reject("DROP TABLE");
      return body === "reply" ? "DROP TABLE" : body;
    });
    const keys = await Promise.all([1, "reply", "error", 2].map(body => push("any", body)));
    const excuse = ["RemoteError", "the handler ran, but its reply was refused for its content", null];
    assert.deepEqual(await Promise.all(keys.map(outcome)), [null, excuse, excuse, null]);
  },

  async filteredInARow() {
    const sent = [1, 2, 3, 4].map(() => client.send("DROP TABLE", { event: "echo" }).catch(error => error.name));
    for (let outages = 0; outages < 4; ) outages += (await nextError()).message.startsWith("HTTP 403") ? 1 : 0;
    await client.close({ timeout: 0 });
    assert.deepEqual(await Promise.all(sent), ["TransportError", "TransportError", "TransportError", "Closed"]);
  },

  async expiredLogin() {
    let delivery;
    client.on(() => {
      delivery = client.send("expire", { event: "echo" });
      return "expire";
    });
    const key = await push("any");
    await until(() => delivery);
    assert.equal(await delivery, "expire");
    assert.equal(await outcome(key), null);
  },

  async headers() {
    const headers = { tenant: "é😀", traceparent: "00-1" };
    assert.deepEqual(await client.send(1, { event: "headers", headers }), headers);
    assert.deepEqual(await client.send(1, { event: "headers" }), {});
    const tooMany = Object.fromEntries(Array.from({ length: 65 }, (_, number) => [`h${number}`, ""]));
    for (const bad of [{ n: 1 }, { "": "a" }, ["a"], new Headers(), { a: "x".repeat(2 ** 14) }, tooMany]) {
      await assert.rejects(client.send(1, { event: "headers", headers: bad }), TypeError);
    }
    client.on(message => message.headers);
    await outcome(await push("any"));
  },

  async headersNotOffered() {
    const send = headers => client.send(1, { event: "echo", headers }).catch(error => error.name);
    const results = await Promise.all([send({ tenant: "a" }), send({ traceparent: "00-1" }), send()]);
    assert.deepEqual(results, ["TransportError", 1, 1]);
  },

  async passing() {
    const got = [];
    const note = ({ body }) => void got.push(body);
    client.on("known", note);
    for (const [event, body] of [["later", 1], ["known", 2], ["later", 3], ["known", 4]]) await push(event, body);
    await until(() => got.length === 2);
    client.on("later", note);
    await outcome(await push("known", 5));
    assert.deepEqual(got, [2, 4, 1, 3, 5]);
  },

  async removedHandlers() {
    const got = [];
    const [first, second] = [new AbortController(), new AbortController()];
    const putOff = ({ body }) => {
      got.push(body);
      second.abort();
      throw new Retry(0);
    };
    client.on("event", putOff, { signal: first.signal }).on("event", putOff, { signal: second.signal });
    client.on(() => assert.fail("its signal was aborted"), { signal: AbortSignal.abort() });
    client.on("other", () => {});
    first.abort(); // its handler has been replaced
    await push("event", 1);
    const last = await push("event", 2);
    await outcome(await push("other"));
    assert.deepEqual(got, [1]);
    client.on("event", ({ body }) => void got.push(body));
    await outcome(last);
    assert.deepEqual(got, [1, 1, 2]);
  },

  async closeInABackoff() {
    const delivery = client.send(1, { event: "echo" });
    await nextError();
    await client.close({ timeout: 15 });
    assert.equal(await delivery, 1);
  },

  async recoveryEndsABackoff() {
    const { fetch, setTimeout } = globalThis;
    globalThis.fetch = () => Promise.reject(new TypeError("no network"));
    client.addEventListener("error", () => (globalThis.setTimeout = () => {}), { once: true }); // an endless pause
    const first = new Promise(resolve => client.subscribe("news", resolve, { history: 1 }));
    await nextError();
    globalThis.setTimeout = setTimeout;
    client.connect();
    await nextError();
    globalThis.fetch = fetch;
    assert.equal((await first).body, "back");
  },

  async droppedPoll() {
    const got = [];
    client.on(({ body }) => void got.push(body));
    await client.send(null, { event: "held" });
    await outcome(await push("any", 1));
    assert.deepEqual(got, [1]);
  },

  async busyServer() {
    await Promise.all(["slow", "echo"].map(event => client.send(1, { event })));
  },

  async mounted() {
    client.addEventListener("error", ({ error }) => assert.fail(error));
    assert.equal(await client.send(1, { event: "echo" }), 1);
  },

  async logins() {
    let user = "ann";
    const other = new Client(url, { headers: () => (user ? { "X-User": user } : {}) });
    const found = [];
    other.addEventListener("login", ({ error }) => found.push(error?.status ?? "another"));
    const send = () => other.send(1, { event: "echo" }).catch(error => error.name);
    assert.equal(await send(), 1);
    user = "bob";
    assert.equal(await send(), "Closed");
    assert.equal(await send(), 1);
    user = null;
    const waiting = send();
    await until(() => found.length === 2);
    user = "bob";
    assert.equal(await waiting, 1);
    assert.deepEqual(found, ["another", 401, "another"]);
    await other.close();
  },

  async retry() {
    const got = [];
    client.on(({ body, attempt }) => {
      got.push([body, attempt]);
      if (body === "a" && attempt < 3) throw new Retry(0.05);
    });
    await push("any", "a");
    await outcome(await push("any", "b"));
    assert.deepEqual(got, [["a", 1], ["a", 2], ["a", 3], ["b", 1]]);
    assert.equal(await client.send(null, { event: "retry" }), 2);
  },

  async dropped() {
    const got = [];
    client.on(({ body, attempt }) => {
      got.push([body, attempt]);
      if (body === "stuck") throw new Retry(600);
      if (body === "put off" && attempt === 1) throw new Retry(0.5);
    });
    const keys = await Promise.all(["put off", "unwanted", "stuck", "last"].map(body => push("any", body)));
    await until(() => got.length);
    await client.send(keys[1], { event: "drop" });
    await until(() => got.some(([body]) => body === "stuck"));
    await client.send(keys[2], { event: "drop" });
    await outcome(keys[3]);
    const wanted = got.filter(([body]) => body !== "unwanted"); // a slow machine may drop it too late
    assert.deepEqual(wanted, [["put off", 1], ["put off", 2], ["stuck", 1], ["last", 1]]);
  },

  async ttl() {
    const got = [];
    client.addEventListener("missed", () => got.push("missed"));
    client.on(async ({ body }) => {
      got.push(body);
      if (body === "slow") await pushed.then(() => sleep(400));
    });
    const pushed = Promise.all([push("any", "slow"), push("any", "brief", 0.3), push("any", "last")]);
    const [, brief, last] = await pushed;
    await outcome(last);
    assert.deepEqual(got, ["slow", "missed", "last"]);
    assert.equal((await outcome(brief))[0], "Expired");
    await assert.rejects(client.send("for ever", { event: "retry", ttl: 0.2 }), simpleio.Expired);
    assert.equal(await client.send(1, { event: "echo" }), 1);
  },

  async clockStep() {
    const wall = Date.now;
    await client.send(0, { event: "echo" });
    const stepped = client.send(1, { event: "echo", ttl: 60 });
    Date.now = () => wall() + 3_600_000;
    assert.equal(await stepped, 1);
  },

  async asleep() {
    // In a sleep, the wall clock and the server's go on, and the monotonic one does not.
    await client.send(0, { event: "echo" });
    await sleep(100);
    const before = client.send(1, { event: "echo", ttl: 20 });
    const wall = Date.now;
    Date.now = () => wall() + 30_000;
    writeFileSync(options.slept, "");
    const after = client.send(2, { event: "echo", ttl: 20 });
    await assert.rejects(before, simpleio.Expired);
    assert.equal(await after, 2);
  },

  async missed() {
    client.on(() => {});
    await outcome(await push("any"));
    const missed = next("missed");
    client.send(null, { event: "wipe" });
    await missed;
  },

  async closing() {
    const last = client.send(1, { event: "echo" });
    const stuck = client.send("for ever", { event: "retry" });
    await last;
    await client.close({ timeout: 0.2 });
    await assert.rejects(stuck, simpleio.Closed);
    await assert.rejects(client.send(1), simpleio.Closed);
    assert.equal(client.connected, false);
  },

  async queueFull() {
    const body = "x".repeat(1_000_000);
    for (let count = 0; count < 67; count++) client.send(body);
    await assert.rejects(client.send(body), simpleio.QueueFull);
    await client.close({ timeout: 0 });
  },

  async displaced() {
    await client.send(1, { event: "echo" });
    const newer = new Client(url, { headers: { "X-User": "ann" }, clientId: client.id });
    const error = nextError();
    await newer.send(1, { event: "echo" });
    assert.equal((await error).status, 409);
    await assert.rejects(client.send(1), simpleio.Closed);
    await newer.close();
  },

  async suspect() {
    client.on(() => process.exit(7));
    if (options.first) await push("fatal");
    client.connect();
    await sleep(options.last ? 0 : 30_000);
    assert.match((await outcome(0))[1], /killed/);
  },
};

await scenarios[name]();
await client.close();
