import { Client } from "/messages?simpleio.js";

const ids = ["status", "online", "log", "outgoing", "form", "words"];
const [status, online, log, outgoing, form, words] = ids.map(id => document.getElementById(id));
const main = document.querySelector("main");
const client = new Client("/messages");
const mine = new Map(); // by key: our lines that the room has not sent back yet

/** Strings become text nodes, so nothing that a visitor types is read as markup. */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Keep to the newest line, unless the visitor has scrolled up to read. */
function show(line) {
  const atEnd = main.scrollHeight - main.scrollTop - main.clientHeight < 40;
  log.append(line);
  if (atEnd) main.scrollTop = main.scrollHeight;
}

form.addEventListener("submit", async event => {
  event.preventDefault();
  const text = words.value.trim();
  form.reset();
  if (!text) return;
  const key = crypto.getRandomValues(new Uint32Array(2)).join("-");
  const state = element("small", "", "Pending");
  const line = element("li", "mine pending", element("p", "", text), state);
  mine.set(key, line);
  outgoing.append(line);
  main.scrollTop = main.scrollHeight;
  try {
    await client.send({ key, text }, { event: "say" });
    line.className = "mine";
    state.textContent = "Delivered";
  } catch (error) {
    line.className = "mine failed";
    state.textContent = `Not delivered: ${error.message}`;
    show(line);
  }
});

// Say goodbye while we are still logged in, so that the room sees us go at once.
const leave = document.getElementById("leave").form;
leave.addEventListener("submit", async event => {
  event.preventDefault();
  await client.close();
  leave.submit();
});

client.on("said", ({ body: { key, name, text } }) => {
  show(mine.get(key) ?? element("li", "", element("b", "", name), element("p", "", text)));
  mine.delete(key);
});

let wanted = false;
let asking = false;

/** Ask who is online. Changes that come while we wait cost one more question, however many they are. */
async function refreshOnline() {
  wanted = true;
  if (asking) return;
  asking = true;
  while (wanted) {
    wanted = false;
    const names = await client.send(null, { event: "who" }).catch(() => []);
    online.replaceChildren(...names.map(name => element("li", "", name)));
  }
  asking = false;
}

function showConnection() {
  document.body.classList.toggle("connected", client.connected);
  status.textContent = client.connected ? "Connected" : "Reconnecting…";
  if (client.connected) refreshOnline();
}

client.on("presence", () => void refreshOnline());
client.addEventListener("connected", showConnection);
client.addEventListener("disconnected", showConnection);
client.addEventListener("missed", () => show(element("li", "notice", "Some messages are no longer available.")));
client.addEventListener("error", ({ error }) => {
  if (error.status === 401) location.reload(); // left in another tab
});
client.connect();
