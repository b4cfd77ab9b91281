// The state of the pool is fetched every second, and each open log is a subscription to its topic.
import { Client } from "/messages?simpleio.js";

const LOG_LINES = 1000;
const client = new Client("/messages");
const find = (selector, within = document) => within.querySelector(selector);
const cards = new Map(); // by job id

class Card {
  element = find("template").content.firstElementChild.cloneNode(true);
  #log = null;

  constructor(id) {
    const details = find("details", this.element);
    details.ontoggle = () => (details.open ? this.#follow(id) : this.#log?.close());
    find("button", this.element).onclick = () => change("DELETE", id);
  }

  show(job) {
    const part = selector => find(selector, this.element);
    const isRunning = job.state === "running";
    if (isRunning && this.element.dataset.state !== "running") part("details").open = true;
    this.element.dataset.state = job.state;
    setText(part("h3"), `Primes below ${job.body?.limit?.toLocaleString() ?? "?"}`);
    setText(part(".state"), job.state);
    setText(part(".detail"), job.error ?? job.result ?? (isRunning ? `On ${job.worker}, attempt ${job.attempt}` : ""));
    part("progress").hidden = !isRunning;
    part("progress").value = job.progress ?? 0;
    part("button").hidden = !isRunning && job.state !== "waiting";
  }

  remove() {
    this.#log?.close();
    this.element.remove();
  }

  #follow(id) {
    const pre = find("pre", this.element);
    const add = message => {
      const wasAtEnd = pre.scrollHeight - pre.scrollTop - pre.clientHeight < 5;
      pre.append(`${message.body}\n`); // as text, never as HTML
      if (pre.childNodes.length > LOG_LINES) pre.firstChild.remove();
      if (wasAtEnd) pre.scrollTop = pre.scrollHeight;
    };
    pre.replaceChildren();
    this.#log?.close();
    this.#log = client.subscribe(`log:${id}`, add, { history: LOG_LINES });
    this.#log.addEventListener("missed", () => pre.replaceChildren()); // the history follows again
  }
}

/** Leaves alone what has not changed, so that a selection in it lasts. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function show({ waiting, workers, jobs }) {
  const lines = workers.map(each => `${each.id}: ${each.live ? `${each.jobs} running` : "not answering"}`);
  if (!lines.length) lines.push("None. Jobs wait until you start worker.py.");
  find("#workers").replaceChildren(...lines.map(textContent => Object.assign(document.createElement("li"), { textContent })));
  setText(find("#waiting"), `${waiting} waiting`);
  for (const [id, card] of cards) {
    if (jobs.some(job => job.id === id)) continue;
    card.remove();
    cards.delete(id);
  }
  jobs.forEach((job, index) => {
    if (!cards.has(job.id)) {
      cards.set(job.id, new Card(job.id));
      find("#jobs").insertBefore(cards.get(job.id).element, find("#jobs").children[index] ?? null);
    }
    cards.get(job.id).show(job);
  });
}

let timer, latest = 0;

async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  const pool = await fetch("/pool", { signal: AbortSignal.timeout(10_000) })
    .then(response => (response.ok ? response.json() : null))
    .catch(() => null);
  if (mine !== latest) return;
  timer = setTimeout(refresh, 1000);
  find("#outage").hidden = pool !== null;
  if (pool) show(pool);
}

/** Gives whether the server has done it. */
async function change(method, id, body) {
  const response = await fetch(`/jobs/${encodeURIComponent(id)}`, { method, body }).catch(() => null);
  const refusal = await response?.json().catch(() => null);
  find("#problem").textContent = response?.ok ? "" : refusal?.problem ?? "That may not have worked. Try again.";
  refresh();
  return response?.ok;
}

// The id stays until its job is stored or the form is edited, so trying again makes no second job.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
let nextId = newId();
find("form").oninput = () => (nextId = newId());
find("form").onsubmit = async event => {
  event.preventDefault();
  const limit = find("input").valueAsNumber;
  if (await change("PUT", nextId, new URLSearchParams({ limit }))) nextId = newId();
};
find("form button").disabled = false;
refresh();
