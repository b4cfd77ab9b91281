import { Client } from "/messages?simpleio.js";

const $ = id => document.getElementById(id);
const client = new Client("/messages", { outbox: true }); // a later page sends what a closed tab could not

/** Strings become text nodes, so nothing that a visitor types is read as markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const nameOf = user => element("bdi", {}, user); // a right-to-left name must not reorder what is beside it

function line({ id, user, text }, note) {
  const about = element("small", {}, nameOf(user), " · ", element("span", {}, note));
  const className = user === me ? "mine" : "";
  return element("li", { id: JSON.stringify([user, id]), className }, about, element("p", { dir: "auto" }, text));
}

function startAgain() {
  document.body.style.display = "none";
  sessionStorage.removeItem(`draft ${$("me").textContent}`);
  location.replace("/");
}

client.addEventListener("login", startAgain); // another user, or none
for (const type of ["connected", "disconnected"]) {
  client.addEventListener(type, () => {
    document.body.classList.toggle("connected", client.connected);
    $("status").textContent = client.connected ? "Connected" : "Reconnecting…";
  });
}

$("leave").onclick = async () => {
  const warning = "Some lines are not sent yet. They will be when you next join from this browser. Leave?";
  if (document.querySelector(".pending") && !confirm(warning)) return;
  const response = await fetch("/", { method: "POST", signal: AbortSignal.timeout(5000) }).catch(() => null);
  if (response?.ok) startAgain();
  else alert("The server did not answer, so you are still logged in.");
};

const me = await client.send(null, { event: "hello" }).catch(startAgain); // true until `login` fires
$("me").textContent = me;

const room = client.subscribe("room", ({ key, body, date }) => {
  if (key === "online") return $("online").replaceChildren(...body.map(user => element("li", {}, nameOf(user))));
  const said = line(body, new Date(date).toLocaleTimeString([], { timeStyle: "short" }));
  if ($("log").contains($(said.id))) return;
  $(said.id)?.remove(); // our own, which was on its way
  $("log").append(said);
}, { history: 200 });
room.addEventListener("missed", () => {
  for (const each of document.querySelectorAll("#log li, #online li, .sent")) each.remove(); // a fresh start follows
});

function draftChanged() {
  const excess = [...$("words").value.trim()].length - 500;
  $("excess").textContent = excess > 0 ? `Too long by ${excess}. A line has at most 500 characters.` : "";
  $("send").disabled = excess > 0;
  sessionStorage.setItem(`draft ${me}`, $("words").value);
}
$("words").value ||= sessionStorage.getItem(`draft ${me}`) ?? "";
$("words").oninput = draftChanged;
draftChanged();

$("form").onsubmit = event => {
  event.preventDefault();
  const body = { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), text: $("words").value.trim() };
  $("words").value = "";
  $("words").focus();
  draftChanged();
  if (!body.text) return;
  const ours = $("outgoing").appendChild(line({ ...body, user: me }, ""));
  const show = (state, note) => ([ours.className, ours.querySelector("span").textContent] = [`mine ${state}`, note]);
  show("pending", "Sending…");
  client.send(body, { event: "say" }).then(() => show("sent", "Sent"), error => show("failed", `Failed: ${error.message}`));
  document.querySelector("main").scrollTop = 0; // the end: see chat.css
};
