"""A live notice board in htmx. Run these in this folder, and open the address that Flask prints::

    pip install ../.. flask
    npm install
    flask run

The page has no JavaScript of its own.
"""

from flask import Flask, abort, render_template, request, send_from_directory

import simpleio

app = Flask(__name__)
server = simpleio.Server("sqlite:///board.db", authenticate=lambda request: "guest")  # use your site's login
app.add_url_rule("/messages", view_func=simpleio.flask.view(server, stream=True))
board = server.topic("board")


@server.may_subscribe
def may_subscribe(user, topic):
    return topic == "board"


@app.get("/")
def page():
    return render_template("page.html")


@app.get("/notes")
def notes():
    texts = [message.body["text"] for message in board.history(limit=50) if message.event == "note"]
    return render_template("notes.html", texts=texts)


@app.post("/notes")
def post():
    text = request.form["text"]
    if len(text) > 500:
        abort(400)
    if "pin" in request.form:
        # The page takes this string as HTML. The template escapes the text, as an f-string would not.
        board.publish(render_template("pinned.html", text=text), event="pinned", key="pinned")
    else:
        board.publish({"text": text}, event="note")
    return render_template("form.html")


@app.get("/npm/<path:name>")
def npm(name):
    return send_from_directory("node_modules", name)
