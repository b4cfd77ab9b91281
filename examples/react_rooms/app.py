"""Chat rooms in React. Run these in this folder, and open the address that Vite prints::

    pip install ../.. flask
    npm install "$(npm pack --silent ../..)"
    flask run &
    npm run dev

After ``npm run build``, Flask serves the page too.
"""

from flask import Flask

import simpleio

ROOMS = ("room:general", "room:random")

app = Flask(__name__, static_folder="dist", static_url_path="")
server = simpleio.Server("sqlite:///rooms.db", authenticate=lambda request: "guest")  # use your site's login
app.add_url_rule("/messages", view_func=simpleio.flask.view(server, stream=True))


@app.get("/")
def page():
    return app.send_static_file("index.html")


@server.may_subscribe
def may_subscribe(user, topic):
    return topic in ROOMS


@server.on("say")
def say(message):
    match message.body:
        case {"topic": topic, "text": str(text)} if topic in ROOMS and len(text) <= 500:
            server.topic(topic).publish(text)
        case _:
            raise simpleio.Reject("Say at most 500 characters, in one of the rooms.")
