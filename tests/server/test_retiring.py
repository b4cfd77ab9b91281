"""Real web servers: a worker that retires, one that runs out of threads, and set-ups that cannot work."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from programs import listening, need
from support import PATIENCE, eventually, free_port

import simpleio

HOLD = 600  # so a poll that ends has been released

APP = f"""
    import asyncio, os, time, a2wsgi, simpleio
    server = simpleio.Server(os.environ["STORE"], authenticate=simpleio.server.anonymous, hold={HOLD})
    log = os.open("handled", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @server.on("plain")
    def plain(message):
        os.write(log, message.id.encode() + b"\\n")
        time.sleep(0.05)

    @server.on("async")
    async def on_loop(message):
        os.write(log, message.id.encode() + b"\\n")
        await asyncio.sleep(0.05)

    @server.on("ask")
    def ask(message):
        time.sleep(0.1)
        return server.send(message.user, event="confirm").result(20)

    def wsgi(environ, start_response):
        if environ["PATH_INFO"] == "/":
            return server(environ, start_response)
        start_response("200 OK", [])
        if environ["PATH_INFO"] == "/ask":
            time.sleep(0.1)
            return [server.send(environ["QUERY_STRING"], event="confirm").result(20).encode()]
        return [b"%d" % server.stats()["held"]]

    adapted = a2wsgi.WSGIMiddleware(wsgi)

    async def asgi(scope, receive, send):
        await (server.asgi if scope.get("path", "/") == "/" else adapted)(scope, receive, send)
"""

COMMANDS = {
    "daphne": "-v0 -b 127.0.0.1 -p {port}",
    "granian": "--host 127.0.0.1 --port {port} --log-level error",
    "hypercorn": "--bind 127.0.0.1:{port} --graceful-timeout 600 --log-level error",
}


@pytest.fixture
def start(programs):
    def start(command, store="memory://"):
        """``command`` is a program, the application in `APP`, and options."""
        program, app, *options = command.split()
        programs.write("app.py", APP)
        if program not in COMMANDS:
            return getattr(programs, program)(f"app:{app}", *options, env={"STORE": store})
        port = free_port()
        options += COMMANDS[program].format(port=port).split()
        process = programs.start(need(program), *options, f"app:{app}", env={"STORE": store})
        return programs.serving(process, port)

    return start


def poll(url, wait=HOLD):
    return requests.post(url, json={"client": "c"}, headers={"Prefer": f"wait={wait}"}, timeout=PATIENCE)


def held(url):
    return int(requests.get(url + "held", timeout=PATIENCE).text)


LIMIT = 100  # requests
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows that uWSGI is stopping")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("gunicorn wsgi --threads=4 --graceful-timeout=600", signal.SIGTERM),
        (f"gunicorn wsgi --threads=4 --graceful-timeout=600 --max-requests={LIMIT}", None),
        ("gunicorn wsgi --worker-class=gevent --graceful-timeout=600", signal.SIGHUP),
        ("gunicorn asgi --worker-class=asgi --graceful-timeout=600", signal.SIGTERM),
        (f"uvicorn asgi --limit-max-requests={LIMIT}", None),
        ("uvicorn adapted", signal.SIGTERM),
        pytest.param("uwsgi wsgi --master --threads=2", signal.SIGHUP, marks=on_linux),
        pytest.param(
            f"uwsgi wsgi --master --threads=4 -R{LIMIT} --min-worker-lifetime=0", None, marks=on_linux
        ),
        ("hypercorn asgi", signal.SIGTERM),
        (f"hypercorn asgi --max-requests={LIMIT}", None),
        ("granian asgi --interface=asgi", signal.SIGTERM),
        ("granian wsgi --interface=wsgi --blocking-threads=4", signal.SIGTERM),
    ],
)
@pytest.mark.slow
def test_a_retiring_worker_answers_its_held_polls(start, command, cause):
    site = start(command)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(poll, site.url)
        while not held(site.url):
            time.sleep(0.2)  # these count towards the limit
        time.sleep(0.5)
        assert not answer.done()
        if cause is not None:
            site.send_signal(cause)
        for _ in range(LIMIT if cause is None else 0):
            try:
                requests.get(site.url + "held", timeout=2)
            except requests.RequestException:  # it takes no more
                break
        assert answer.result().json()["messages"] == []


@pytest.mark.parametrize(
    ("command", "asker"),
    [
        ("gunicorn wsgi --threads=4", "handler"),
        ("uwsgi wsgi --threads=4", "handler"),
        ("gunicorn wsgi --threads=4", "view"),
        ("waitress wsgi", "view"),
    ],
)
def test_a_held_poll_gives_way_to_the_answer_that_a_thread_waits_for(start, new_client, command, asker):
    url = start(command).url
    clients = [new_client(url) for _ in range(3)]
    for client in clients:
        client.on("confirm")(lambda message: "yes")
        client.connect()
    eventually(lambda: held(url) == 3)
    if asker == "handler":
        assert clients[0].send(event="ask").result(PATIENCE) == "yes"
    else:
        assert requests.get(f"{url}ask?{clients[0].id}", timeout=PATIENCE).text == "yes"
    eventually(lambda: held(url) == 3)


@pytest.mark.parametrize("command", ["daphne asgi", "granian asgi --interface=asgi", "hypercorn asgi"])
@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.slow
def test_a_stop_in_mid_batch_repeats_nothing(start, programs, store, new_server, new_client, command):
    def handled():
        return (programs.folder / "handled").read_text().split()

    site = start(command, store)
    clients = {event: new_client(site.url).connect() for event in ("plain", "async")}
    eventually(lambda: held(site.url) == 2)
    sent = [each for event, client in clients.items() for each in client.send_many(range(40), event)]
    eventually(lambda: len(handled()) >= 12)
    site.terminate()
    site.wait(PATIENCE)
    eventually(lambda: not listening(site.port))
    rest = []
    successor = new_server()
    successor.on()(lambda message: rest.append(message.id))
    with simpleio.serve(successor, port=site.port):
        for delivery in sent:
            delivery.result(PATIENCE)
    assert len(handled()) + len(rest) == len(sent)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("granian asgi --interface=asgi --workers=2", "several processes"),
        ("granian wsgi --interface=wsgi --workers=2 --blocking-threads=2", "several processes"),
        ("hypercorn asgi --workers=2", "several processes"),
        ("hypercorn asgi --worker-class=trio", "not trio"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_with_its_cause(start, command, cause):
    url = start(command).url
    for response in [poll(url, wait=0) for _ in range(20)]:  # so by every worker
        assert response.status_code == 500 and cause in response.text
