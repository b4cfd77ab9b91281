"""The fleet's server. Run these in this folder::

    pip install "../..[cli]"
    echo '{"secret": "till-7"}' > tokens.json
    simpleio serve hub:server &
    TOKEN=secret python agent.py http://127.0.0.1:8000/ till-7

tokens.json has each agent's token and name.
"""

import json
import time
from pathlib import Path

import simpleio

tokens = json.loads(Path("tokens.json").read_text())
server = simpleio.Server("sqlite:///fleet.db", authenticate=simpleio.server.bearer_tokens(tokens))
config = server.topic("config")
queues = {name: server.queue(f"machine:{name}") for name in tokens.values()}


@server.may_subscribe
def may_subscribe(user, topic):
    return topic == "config"


@server.may_work
def may_work(user, queue):
    return queue == f"machine:{user}"


@server.on("report")
def report(message):
    print(message.user, message.body, flush=True)


def command_all(id, body, at, ttl=None):
    """Have every machine run a command at the datetime ``at``, or up to ``ttl`` seconds later."""
    for queue in queues.values():
        delay = at.timestamp() - time.time()
        queue.submit(body, ttl, id=id, delay=max(0, delay))


def who_has_done(id):
    """Each machine's state for that command."""
    states = {}
    for name, queue in queues.items():
        try:
            states[name] = queue.job(id).status().state
        except KeyError:
            states[name] = "unknown"
    return states
