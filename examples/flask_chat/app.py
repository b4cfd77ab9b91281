"""A chat room. Run these in this folder of a clone, and open the address that Flask prints::

    python3 -m venv .venv
    .venv/bin/pip install ../.. flask
    .venv/bin/flask run

The room is a topic. Pages show what it holds, so every tab and device agrees.
"""

import secrets
from pathlib import Path

from flask import Flask, redirect, render_template, request, session

import simpleio

key_file = Path("secret.key")  # kept, so that logins outlive a restart
key_file.touch(mode=0o600)
if not key_file.read_text():
    with key_file.open("a") as file:  # if several workers get here, they all use the first line
        print(secrets.token_hex(), file=file)

app = Flask(__name__)
app.secret_key = key_file.read_text().split()[0]
app.config.update(SESSION_COOKIE_SAMESITE="Lax", SESSION_REFRESH_EACH_REQUEST=False)
server = simpleio.Server("sqlite:///chat.db", authenticate=lambda request: session.get("user"))
app.add_url_rule("/messages", view_func=simpleio.flask.view(server, stream=True))
room = server.topic("room")
server.may_subscribe(lambda user, topic: topic == "room")


@app.get("/")
def page():
    return render_template("chat.html"), {"Cache-Control": "no-store"}  # or Back could show the last user's


@app.post("/")
def change_user():
    """Log in as ``name``, or out if there is none. A real site checks a password here."""
    name = " ".join(request.form.get("name", "").split())
    if len(name) <= 30 and request.headers.get("Sec-Fetch-Site") != "cross-site":
        if last := session.pop("user", None):
            server.disconnect(last)  # held requests still carry the old cookie
        if name:
            session["user"], session.permanent = name, True
    return redirect("/")


@server.on("hello", retry_on=simpleio.StoreError)
def hello(message):
    publish_online(server, message.user)  # a crash can lose a signal
    return message.user


@server.on("say", retry_on=simpleio.StoreError)
def say(message):
    """After a crash this may run again. Pages show a user's ``id`` once."""
    match message.body:
        case {"id": str(id), "text": str(text)} if len(id) <= 50 and 0 < len(text) <= 500:
            room.publish({"id": id, "user": message.user, "text": text})
        case _:
            raise simpleio.Reject("Say at most 500 characters.")


@server.signals.connected.connect
@server.signals.disconnected.connect
def publish_online(server, user):
    """Look again after publishing, since our list may have replaced another thread's newer one."""
    published = None
    while (online := server.online()) != published:
        room.publish(online, key="online")
        published = online
