// The JavaScript clients under test, which log as players.py does. Usage: node players.mjs JSON
import { openSync, readFileSync, writeSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Client, Reject, Retry } from "../../simpleio/simpleio.js";

const { url, users, count, seconds, leave, topics = [], history } = JSON.parse(process.argv[2]);
const last = leave && count ? JSON.parse(readFileSync("last-greetings.json", "utf8")) : {};
const [log, logTopic] = ["log", "topics.log"].map(name => {
  const file = openSync(name, "a");
  return (...fields) => writeSync(file, JSON.stringify([...fields, process.pid, (Date.now() + 1) / 1000]) + "\n");
});

async function play(user) {
  const client = new Client(url, { headers: { User: user }, clientId: leave ? "visitor" : undefined });
  let served;
  const allServed = new Promise(resolve => (served = resolve));
  client.on(({ id, attempt, body: [sender, number] }) => {
    if (number % 1009 === 5 && attempt === 1) {
      log("put off", sender, user, number);
      throw new Retry(0.02);
    }
    log("handled", sender, user, number, id);
    if (number === last[user]) served();
    if (number % 97 === 0) throw new Reject("a multiple of 97");
    return `${sender} ${user} ${number}`;
  });
  for (const topic of topics) {
    logTopic("subscribed", topic, "JavaScript");
    const subscription = client.subscribe(topic, ({ body }) => logTopic("got", topic, "JavaScript", body), { history });
    subscription.addEventListener("missed", () => logTopic("missed", topic, "JavaScript"));
    subscription.addEventListener("error", () => {}); // a revoked login
  }
  const deliveries = [];
  const start = performance.now();
  for (let number = 0; number < count; ) {
    const stop = Math.min(count, number + 20);
    log("offered", user, "server", number, stop);
    log("sent", user, "server", number, stop);
    for (; number < stop; number++) {
      const sent = number;
      const outcome = client.send([user, sent]).catch(error => error.name);
      deliveries.push(outcome.then(result => void log("settled", user, "server", sent, result)));
    }
    await sleep(Math.max(0, start + (1000 * seconds * number) / count - performance.now()));
  }
  await Promise.all(deliveries);
  if (leave) {
    client.connect();
    await (count ? allServed : new Promise(resolve => client.addEventListener("connected", resolve)));
    await client.close({ timeout: 90 });
  }
}

setInterval(() => {}, 60_000);
await Promise.all(users.map(play));
log("finished");
