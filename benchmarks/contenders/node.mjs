// The JavaScript client, driven by node.py: a line of JSON in, a line of JSON out.
import { createInterface } from "node:readline";

const [module, url] = process.argv.slice(2);
const { Client } = await import(module);
const client = new Client(url);
const arrived = [];
client.on("data", message => { arrived.push(message.body); });

const methods = {
  async greet() {
    await client.send(null, { event: "echo" });
    return client.id;
  },
  async burst(bodies) {
    const start = performance.now();
    await Promise.all(bodies.map(body => client.send(body, { event: "data" })));
    return (performance.now() - start) / 1000;
  },
  take: () => arrived.splice(0),
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, argument] = JSON.parse(line);
  console.log(JSON.stringify(await methods[name](argument)));
}
await client.close();
