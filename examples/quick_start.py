"""A server and a client in one process, talking both ways. Run these in this folder::

    pip install "..[cli]"
    python quick_start.py

It prints 3, and then hello.
"""

import simpleio

server = simpleio.Server("memory://", authenticate=simpleio.server.bearer_tokens({"secret": "alice"}))


@server.on("add")
def add(message):
    return sum(message.body)


with (
    simpleio.serve(server) as running,
    simpleio.Client(running.url, headers={"Authorization": "Bearer secret"}) as client,
):
    print(client.send([1, 2], "add").result(timeout=10))
    server.send("alice", "hello")
    print(client.receive(timeout=10).body)
