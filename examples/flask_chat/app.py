"""A chat room. Run ``flask run`` in this folder."""

import os
import secrets

from flask import Flask, redirect, request, session

import simpleio

app = Flask(__name__)
app.secret_key = os.environ.get("SECRET_KEY") or secrets.token_hex()  # several workers need the same one
app.config["SESSION_COOKIE_SAMESITE"] = "Strict"

server = simpleio.Server("sqlite:///chat.db", authenticate=lambda request: session.get("user"))
app.add_url_rule("/messages", view_func=simpleio.flask.view(server))


@app.get("/")
def page():
    return app.send_static_file("chat.html" if "user" in session else "join.html")


@app.post("/")
def join():
    """A real site checks a password here."""
    session.update(user=secrets.token_hex(16), name=request.form["name"].strip()[:30] or "anonymous")
    server.join(session["user"], "room")
    return redirect("/")


@server.on("say")
def say(message):
    if not isinstance(message.body, str) or len(message.body) > 500:
        raise simpleio.Reject("Say at most 500 characters.")
    server.publish("room", {"name": session["name"], "text": message.body}, "said", ttl=3600)
