"""One agent of a fleet. Run ``TOKEN=... python agent.py URL NAME``."""

import os
import sys
import threading
from dataclasses import dataclass

import simpleio

url, name = sys.argv[1:]
login = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
client = simpleio.Client(url, headers=login, outbox="agent.db")
settings = {}
restarting = threading.Event()


def configure(message):
    if message.body is None:
        settings.pop(message.key, None)
    else:
        settings[message.key] = message.body
    client.send(f"has {settings}", event="report")


subscription = client.subscribe("config", configure)
subscription.signals.missed.connect(lambda subscription: settings.clear(), weak=False)


@dataclass
class Backup:
    seconds: float


@client.work(f"machine:{name}", body=Backup)
def backup(job):
    client.send("backing up", event="report")
    job.sleep(job.body.seconds)  # the work
    if job.cancelled:
        raise simpleio.Retry(0)  # it is not done, so it must not return
    return f"done at attempt {job.attempt}"


@client.on("restart")
def restart(message):
    message.ack("restarting")  # first, or the next run could be given this command again
    restarting.set()


with client:
    client.send(f"started as {client.id}", event="report")
    restarting.wait()
os.execv(sys.executable, [sys.executable, *sys.argv])
