"""The tutorial's daemon. Run ``python agent.py http://127.0.0.1:5000/messages``."""

import sys
import threading

import simpleio

login = {"Authorization": "Bearer agent-token"}
client = simpleio.Client(sys.argv[1], headers=login, outbox="agent.db")


@client.on("work")
def work(message):
    print("working on", message.body, flush=True)
    client.send(message.body.upper(), event="done")


with client:
    threading.Event().wait()  # until Ctrl-C
