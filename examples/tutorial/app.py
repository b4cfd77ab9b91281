"""The tutorial's site. Run these in this folder::

    pip install ../.. flask
    flask run &
    python agent.py http://127.0.0.1:5000/messages

Then open http://127.0.0.1:5000/static/index.html.
"""

import os

from flask import Flask

import simpleio

users = simpleio.server.bearer_tokens({"page-token": "alice", "agent-token": "agent"})
server = simpleio.Server(os.environ.get("STORE", "sqlite:///tutorial.db"), authenticate=users)

app = Flask(__name__)
app.add_url_rule("/messages", view_func=simpleio.flask.view(server))


@server.on("shout")
def shout(message):
    server.send("agent", message.body, event="work")
    return "queued"


@server.on("done")
def done(message):
    server.send("alice", message.body, event="news")
