"""The fleet's server. Run ``simpleio serve hub:server`` beside a tokens.json of {"token": "agent's name"}."""

import json
from pathlib import Path

import simpleio

tokens = json.loads(Path("tokens.json").read_text())
server = simpleio.Server("sqlite:///fleet.db", authenticate=simpleio.server.bearer_tokens(tokens))


@server.on("report")
def report(message):
    print(message.user, message.body, flush=True)
