"""One agent of a fleet. Run ``TOKEN=... python agent.py URL``."""

import os
import sys
import threading
import time

import simpleio

login = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
client = simpleio.Client(sys.argv[1], headers=login, outbox="agent.db")
restarting = threading.Event()


@client.on("backup", body=float)
def backup(message):
    client.send("backing up", event="report")
    time.sleep(message.body)  # the work
    return f"done at attempt {message.attempt}"


@client.on("restart")
def restart(message):
    message.ack("restarting")  # first, or the next run could be given this command again
    restarting.set()


with client:
    client.send(f"started as {client.id}", event="report")
    restarting.wait()
os.execv(sys.executable, [sys.executable, *sys.argv])
