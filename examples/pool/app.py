"""A page for a pool of workers. Run these in this folder, the last in a terminal of its own:

    pip install ../.. flask
    PASSWORD=for-the-page TOKEN=for-the-workers flask run
    TOKEN=for-the-workers python worker.py http://127.0.0.1:5000/messages

Start as many workers as you like. Open http://127.0.0.1:5000/, and log in with any name and the password.
"""

import contextlib
import os
from hmac import compare_digest

from flask import Flask, request

import simpleio

PASSWORD, TOKEN = os.environ["PASSWORD"], os.environ["TOKEN"]
MAX_LIMIT = 10**9
SHOWN = 20


def authenticate(request):
    """A real site uses its own login here."""
    if (login := request.authorization) is None:
        return None
    user, given, secret = (
        ("worker", login.token, TOKEN) if login.token else ("operator", login.password, PASSWORD)
    )
    return user if given and compare_digest(given.encode(), secret.encode()) else None


app = Flask(__name__)
server = simpleio.Server("sqlite:///pool.db", authenticate=authenticate)
app.add_url_rule("/messages", "messages", simpleio.flask.view(server, stream=True))

queue = server.queue("primes")
submitted = server.topic("submitted", keep=SHOWN)  # the latest ids, since a queue lists no ended jobs


@server.may_work
def may_work(user, name):
    return user == "worker" and name == queue.name


@server.may_subscribe
def may_subscribe(user, topic):
    return user == "operator" and topic.startswith("log:")


@server.on("log")
def log(message):
    """Only the server publishes, so a worker sends its lines here."""
    if message.user != "worker":
        raise simpleio.Reject("only a worker has a log")
    server.topic(f"log:{message.body['job']}", keep=1000).publish(message.body["line"])


@app.before_request
def require_the_operator():
    if request.endpoint != "messages" and authenticate(request) != "operator":
        return "Log in with the page's password.", 401, {"WWW-Authenticate": 'Basic realm="pool"'}
    return None


@app.get("/")
def page():
    return app.send_static_file("pool.html")


@app.get("/pool")
def state():
    jobs = {job.id: job for job in queue.peek(SHOWN) + queue.running()}
    for message in submitted.history(SHOWN):
        with contextlib.suppress(KeyError):  # it was dropped
            jobs[message.body] = queue.read(message.body)
    fields = ("id", "body", "state", "attempt", "worker", "progress", "result", "error")
    newest_first = sorted(jobs.values(), key=lambda job: -job.time)
    status = queue.status()
    return {
        "waiting": status.waiting,
        "workers": [{"id": each.id, "live": each.live, "jobs": len(each.jobs)} for each in status.workers],
        "jobs": [{name: getattr(job, name) for name in fields} for job in newest_first],
    }


# Another site's page can make neither a PUT nor a DELETE, so these need no CSRF token.


@app.put("/jobs/<string(maxlength=64):id>")
def submit(id):
    """The page chooses the id, so a request that is made twice is one job."""
    limit = request.form.get("limit", type=int)
    if limit is None or not 2 <= limit <= MAX_LIMIT:
        return {"problem": f"Give a whole number from 2 to {MAX_LIMIT:,}."}, 400
    queue.submit({"limit": limit}, id=id)
    submitted.publish(id)
    return "", 204


@app.delete("/jobs/<path:id>")
def cancel(id):
    try:
        queue.job(id).cancel()
    except (KeyError, ValueError):
        return {"problem": "There is no such job."}, 404
    return "", 204


@app.errorhandler(simpleio.QueueFull)
@app.errorhandler(simpleio.StoreError)
def unavailable(error):
    app.logger.warning("%s", error)
    return {"problem": "The queue is full or away. Try again later."}, 503
