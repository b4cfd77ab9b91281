"""A chat room. Run ``flask run`` in this folder."""

import os
import secrets

from flask import Flask, redirect, request, session

import simpleio

app = Flask(__name__)
app.secret_key = os.environ.get("SECRET_KEY") or secrets.token_hex()  # several workers need the same one
app.config["SESSION_COOKIE_SAMESITE"] = "Strict"

server = simpleio.Server("sqlite:///chat.db", authenticate=lambda request: session.get("user"))
app.add_url_rule("/messages", view_func=simpleio.flask.view(server, stream=True))


@app.get("/")
def page():
    return app.send_static_file("chat.html" if "user" in session else "join.html")


@app.post("/")
def join():
    """A real site checks a password here."""
    name = " ".join(request.form["name"].split())[:30] or "anonymous"
    session["user"] = f"{secrets.token_hex(16)}:{name}"  # two visitors may choose one name
    server.join(session["user"], "room")
    return redirect("/")


@app.post("/leave")
def leave():
    if user := session.pop("user", None):
        server.leave(user, "room")
        server.disconnect(user)  # a held poll still carries the old cookie
    return redirect("/")


def name_of(user):
    return user.partition(":")[2]


@server.on("say")
def say(message):
    """The page chooses ``key``, so that it knows its own line when the room gets it."""
    match message.body:
        case {"key": str(key), "text": str(text)} if len(key) <= 50 and len(text) <= 500:
            line = {"key": key, "name": name_of(message.user), "text": text}
            server.publish("room", line, "said", ttl=3600)
        case _:
            raise simpleio.Reject("Say at most 500 characters.")


@server.on("who")
def who(message):
    return sorted(map(name_of, server.online()))


@server.signals.connected.connect
@server.signals.disconnected.connect
def presence_changed(server, user):
    """Pages then ask who is online. A list in this message could be out of date when it arrived."""
    server.publish("room", event="presence", ttl=3600)
