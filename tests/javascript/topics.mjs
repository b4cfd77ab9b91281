// The client's half of each test in test_javascript_topics.py. Usage: node topics.mjs NAME URL
import assert from "node:assert/strict";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { Client, Closed } from "../../simpleio/simpleio.js";

const [name, url] = process.argv.slice(2);
const headers = { "X-User": "ann" };
const client = new Client(url, { headers: () => headers });
const admin = new Client(url, { headers: { "X-User": "admin" } });
const publish = (topic, bodies, options = {}) => admin.send({ topic, bodies, options }, { event: "publish" });
const range = count => [...Array(count).keys()];

/** Our requests for topics. `network` may stand in for `fetch` in them. */
const requests = [];
const { fetch } = globalThis;
let network = fetch;
globalThis.fetch = (to, request) => {
  if (!String(to).includes("simpleio=subscribe")) return fetch(to, request);
  requests.push(JSON.parse(request.body).subscribe.map(each => each.topic));
  return network(to, request);
};

async function until(condition) {
  while (!condition()) await sleep(5);
}

/** A subscription whose `got` has its bodies, "missed" and errors. */
function follow(topic, options, handler) {
  const got = [];
  const subscription = client.subscribe(topic, handler ?? (({ body }) => got.push(body)), options);
  subscription.addEventListener("missed", () => got.push("missed"));
  subscription.addEventListener("error", ({ error }) => got.push(error));
  return Object.assign(subscription, { got });
}

async function has({ got }, expected) {
  await until(() => got.length >= expected.length);
  assert.deepEqual(got, expected);
}

const scenarios = {
  async start() {
    const since = await publish("a", [1]);
    await publish("a", ["open"], { key: "status", event: "state", ttl: 60, headers: { by: "bob" } });
    await publish("a", [2, 2n ** 64n + 1n]);
    const messages = [];
    const keys = follow("a", {}, message => messages.push(message));
    await has(follow("a", { history: 1 }), ["open", 2n ** 64n + 1n]);
    await has(follow("a", { since }), ["open", 2, 2n ** 64n + 1n]);
    const [{ topic, key, event, ttl, headers }] = messages;
    assert.deepEqual([messages.length, topic, key, event, headers], [1, "a", "status", "state", { by: "bob" }]);
    assert.ok(ttl > 0 && ttl <= 60);
    keys.close();
    await publish("a", [3]);
    const resumed = follow("a", { since: keys.position });
    await has(resumed, [3]);
    await admin.send("a", { event: "drop" });
    await publish("a", [4], { key: "status" });
    await has(resumed, [3, "missed", 4]);
    assert.equal(messages.length, 1);
  },

  async cuts() {
    const subscription = follow("a", { since: await publish("a", [-1]) });
    for (const n of range(20)) {
      await publish("a", range(5).map(each => 5 * n + each));
      await has(subscription, range(5 * n + 5));
    }
  },

  async backlog() {
    await has(follow("a", { history: 500 }), range(500).map(n => String(n).padStart(1000, "0")));
  },

  async sharing() {
    let answered = 0; // a request that is given up before that could reach the server late, and end the next
    network = (to, request) => fetch(to, request).finally(() => answered++);
    for (const _ of range(1000)) follow("brief").close();
    follow("aborted", { signal: AbortSignal.abort() });
    const control = new AbortController();
    const all = range(100).map(n => follow(`t${n}`, { signal: control.signal }));
    assert.throws(() => follow("more"), RangeError);
    await until(() => all.every(each => each.position));
    await until(() => answered > 1); // the first is not held
    all.pop().close();
    await until(() => requests.length > 2);
    follow("brief").close();
    await publish("t7", [1]);
    await has(all[7], [1]);
    await sleep(100);
    assert.deepEqual(requests.map(topics => topics.length), [100, 100, 99]);
    control.abort();
    await publish("t7", [2]);
    await sleep(100);
    assert.deepEqual([all[7].got, requests.length], [[1], 3]);
  },

  async errors() {
    for (const options of [{ since: 1 }, { history: -1 }]) assert.throws(() => follow("a", options), TypeError);
    const [secret, lost] = [follow("secret"), follow("a", { since: "nonsense" })];
    const since = await publish("a", [0]);
    const failing = follow("a", { since }, ({ body }) => Promise.reject(body));
    await publish("a", [1, 2]);
    await has(failing, [1, 2]);
    await has(follow("a", { since }), [1, 2]);
    assert.deepEqual([...secret.got, ...lost.got].map(error => error.status), [403, 400]);
    await client.close();
    assert.throws(() => follow("a"), Closed);
  },

  async login() {
    await publish("a", ["open"], { key: "status" });
    const subscription = follow("a");
    await has(subscription, ["open"]);
    headers["X-User"] = "bob";
    const added = follow("a");
    await has(subscription, ["open", "missed", "open"]);
    await has(added, ["open"]);
  },

  async slow() {
    const since = await publish("big", [0]);
    let release;
    const [stuck, got] = [new Promise(resolve => (release = resolve)), []];
    const slow = follow("big", { since }, ({ body }) => stuck.then(() => got.push(body[0])));
    const other = follow("a", { history: 1 });
    for (const n of range(8)) await publish("big", [[n, "x".repeat(900_000)]]);
    await until(() => String(requests.at(-1)) === "a");
    await publish("a", [1]);
    await has(other, [1]);
    assert.equal(slow.position, since);
    release();
    await has({ got }, range(8));
  },

  async buffered() {
    network = async (to, request) => {
      const response = await fetch(to, request);
      return new Response(await response.text(), response);
    };
    const subscription = follow("a", { since: await publish("a", [0]) });
    for (const count of [1, 2]) {
      await publish("a", [count - 1]);
      await has(subscription, range(count));
    }
  },

  async framing() {
    let sent = 0;
    const event = end => {
      const part = { at: 0, position: "p", messages: [{ position: "p", body: sent++ }] };
      return [": comment", 'data:{"login": "ann",', `data: "parts": [${JSON.stringify(part)}]}`, "", ""].join(end);
    };
    const subscription = follow("a", {});
    const errors = [];
    client.addEventListener("error", ({ error }) => errors.push(error));
    network = async (to, request) => {
      if (sent) return fetch(to, request);
      const bytes = new TextEncoder().encode(`\ufeff${["\n", "\r", "\r\n"].map(event).join("")}: comment\n`);
      const body = new ReadableStream({
        start(control) {
          for (const byte of bytes) control.enqueue(Uint8Array.of(byte));
          control.close();
        },
      });
      return new Response(body, { headers: { "Content-Type": "Text/Event-Stream; charset=utf-8" } });
    };
    await until(() => requests.length > 1);
    assert.deepEqual([subscription.got.slice(0, 3), errors], [range(3), []]);
  },

  async old() {
    network = (_, request) => fetch(url, request); // a server with no topics ignores the query
    const subscription = follow("a", { history: 1 });
    const [{ error }] = await once(subscription, "error");
    assert.match(error.message, /no topics, and may be too old/);
    await until(() => requests.length > 2);
    network = fetch;
    await publish("a", [1]);
    await has(subscription, [error, 1]);
  },
};

await scenarios[name]();
await Promise.all([client.close(), admin.close()]);
