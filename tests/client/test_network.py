"""TLS, proxies, cookies, tokens, redirects and silence, under both protocols."""

import contextlib
import gzip
import http.client
import json
import logging
import select
import socket
import socketserver
import ssl
import threading
import time
from functools import partial
from urllib.parse import urlsplit

import pytest
import trustme
from support import (
    PATIENCE,
    PATIENT_GREETING,
    Scripted,
    Seen,
    eventually,
    free_port,
    our_threads,
    watch,
)

import simpleio
from simpleio.client.timings import Timings


@pytest.fixture
def new_client(new_client, protocol):
    return partial(new_client, protocol=protocol, timings=PATIENT_GREETING)


def confirm(request, **options):
    """Answer a send or a greeting in either protocol, and hold an idle poll."""
    messages = request.json.get("messages", [])
    if messages or request.headers["Prefer"] == "wait=0":
        acks = [{"type": "ack", "id": message["id"]} for message in messages if isinstance(message, dict)]
        request.reply(*acks, **options)


@pytest.fixture
def secure(stack, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    scripted = Scripted(tls=context)
    stack.callback(scripted.close)
    scripted.script, scripted.bundle = confirm, str(tmp_path / "ca.pem")
    scripted.context = context
    authority.cert_pem.write_to_path(scripted.bundle)
    return scripted


@pytest.fixture
def proxy(stack, monkeypatch):
    """An HTTP proxy to loopback, set in the environment. Gives the first line of each connection."""
    lines = Seen()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            first = self.request.recv(1 << 16)
            method, target = first.decode("latin-1").split()[:2]
            lines.add(method)
            port = urlsplit(f"//{target}" if method == "CONNECT" else target).port
            with socket.create_connection(("127.0.0.1", port)) as far:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n") if method == "CONNECT" else far.sendall(
                    first
                )
                other = {far: self.request, self.request: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)

    server = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
    server.daemon_threads, server.handle_error = True, lambda *_: None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    stack.callback(server.shutdown)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_address[1]}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    return lines


def polling_threads(before):
    return [thread for thread in our_threads() - before if thread.name == "simpleio-poll"]


def test_tls_and_an_abort_during_its_poll(secure, new_client):
    before = our_threads()
    client = new_client(secure.url, verify=secure.bundle).connect()
    client.send(1).result(PATIENCE)
    eventually(lambda: any(not request.answered.is_set() for request in secure.requests))
    client.disconnect()
    eventually(lambda: not polling_threads(before), 5)
    assert client.connect().send(2).result(PATIENCE) is None and client.stats()["errors"] == 0


def test_a_bad_certificate_is_reported_as_such(secure, new_client):
    client = new_client(secure.url)
    delivery = client.send(1)
    [error, *_] = watch(client.connect(), "error").wait(1)
    assert "TLS certificate" in str(error) and isinstance(error.__cause__, ssl.SSLCertVerificationError)
    client.disconnect()
    assert not secure.requests and not delivery.done()


def test_proxies_and_the_bundle_come_from_the_environment(secure, scripted, proxy, new_client, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", secure.bundle)
    scripted.script, before = confirm, our_threads()
    for server in (secure, scripted):
        client = new_client(server.url).connect()
        client.send(1).result(PATIENCE)
        client.disconnect()
    assert {"CONNECT", "POST"} <= set(proxy) and scripted.requests[0].path.startswith("http://127.0.0.1")
    eventually(lambda: not polling_threads(before), 5)


def test_cookies_reach_every_connection(scripted, new_client):
    client = new_client(scripted.url, cookies={"given": "1"}).connect()
    scripted.next().reply(overlap=True, headers={"Set-Cookie": "route=a; Path=/"})
    poll = scripted.next()
    client.send(1)
    send = scripted.next()
    assert send.socket is not poll.socket
    assert poll.headers["Cookie"] == send.headers["Cookie"] == "given=1; route=a"
    confirm(send, overlap=True, headers={"Set-Cookie": "route=b; Path=/"})
    client.flush(PATIENCE)
    poll.reply(overlap=True)
    assert scripted.next().headers["Cookie"] == "given=1; route=b"


def test_a_token_expires_and_a_fresh_one_resumes(serve, new_client):
    valid, token, got = {"old"}, ["old"], []
    running = serve(
        authenticate=lambda request: "alice" if request.headers["Authorization"] in valid else None
    )
    running.server.on()(lambda message: got.append(message.body))

    def auth(request):
        request.headers["Authorization"] = token[0]
        return request

    client = new_client(running.url, auth=auth).connect()
    client.send(1).result(PATIENCE)
    valid.clear()
    errors, delivery = watch(client, "error"), client.send(2)
    assert errors.wait(1)[0].status == 401

    def why_it_waits():
        with pytest.raises(TimeoutError) as caught:
            delivery.result(0.01)
        return str(caught.value)

    eventually(lambda: "401" in why_it_waits())  # a poll with the old token may succeed between two refusals
    valid.add("new")
    token[0] = "new"
    delivery.result(PATIENCE)
    assert got == [1, 2]


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_within_the_origin_keeps_the_body(scripted, new_client, status):
    scripted.script = lambda request: (
        confirm(request) if request.path == "/new" else request.raw(status, headers={"Location": "/new"})
    )
    client = new_client(scripted.url).connect()
    assert client.send(1).result(PATIENCE) is None and client.stats()["errors"] == 0


@pytest.mark.parametrize(("status", "away"), [(301, False), (302, False), (303, False), (307, True)])
def test_other_redirects_fail_and_name_the_target(scripted, new_client, status, away):
    target = f"http://127.0.0.1:{free_port()}/login" if away else "/login"
    scripted.script = lambda request: request.raw(status, headers={"Location": target + "?secret"})
    error = watch(new_client(scripted.url).connect(), "error").wait(1)[0]
    assert error.status == status and str(error).endswith(target)
    assert all(request.path.startswith("/messages") for request in scripted.requests)


def test_gzip_and_the_limit_after_inflating(scripted, new_client):
    client = new_client(scripted.url, max_response_size=100_000)
    seen = watch(client, "error", "connected")
    answers = [json.dumps({"messages": [], "padding": " " * size}).encode() for size in (50_000_000, 99_000)]
    answers = [gzip.compress(answer, 1) for answer in answers]
    client.connect()
    for count, data in enumerate(answers, 1):
        scripted.next().raw(200, data, {"Content-Encoding": "gzip"})
        seen.wait(count)  # the simpleio protocol may have two requests open, whose outcomes would race
    error, connected = seen.wait(2)
    assert "larger than 100000" in str(error) and connected == "connected"


def test_a_kept_alive_connection_closes_as_we_send(scripted, new_client):
    served = set()

    def once_each(request):
        if request.socket in served and request.json.get("messages"):
            return request.hang_up()
        served.add(request.socket)
        confirm(request, overlap=True)

    scripted.script = once_each
    client = new_client(scripted.url)
    changes = watch(client, "connected", "disconnected")
    for n in range(10):
        client.connect().send(n).result(PATIENCE)
    assert changes.wait(1) == ["connected"] and client.stats()["errors"] >= 5


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(scripted, new_client, status):
    client = new_client(scripted.url).connect()
    errors, refused = watch(client, "error"), scripted.next()
    start = time.monotonic()
    refused.raw(status, headers={"Retry-After": "1"})
    errors.wait(1)
    client.send(1), client.open()
    assert scripted.next().at - start >= 1


def test_the_network_goes_silent(running, server, new_link, new_client):
    link, up, down = new_link(running.url), Seen(), Seen()
    client = new_client(link.url, poll_timeout=0.5)
    server.on()(up.body), client.on()(down.body)
    errors = watch(client, "error")
    client.connect().wait_connected(PATIENCE)
    link.stall()
    deliveries = [client.send(1), server.send(client.id, 2)]
    assert "did not answer in time" in str(errors.wait(2)[0])
    link.restore()
    for delivery in deliveries:
        delivery.result(PATIENCE)
    assert (up, down.wait(1)) == ([1], [2])


def test_two_live_clients_share_an_id(running, server, new_client, protocol):
    server.on()(lambda message: None)
    options = {"client_id": "same" if protocol == "lpio" else 5, "backoff": simpleio.Backoff()}
    older = new_client(running.url, **options).connect()
    older.send().result(PATIENCE)
    errors, newer = watch(older, "error"), new_client(running.url, **options).connect()
    assert "same client id" in str(errors.wait(4)[-1])
    server.send(newer.id, 1)
    assert newer.receive(PATIENCE).body == 1
    assert server.stats()["requests"] < 30 and newer.stats()["errors"] == 0


@pytest.mark.slow
def test_a_backlog_passes_the_body_limit_of_nginx(programs, running, server, new_client):
    client, got = new_client(programs.nginx(running.url)), []
    server.on()(lambda message: got.append(message.body))
    bodies = [f"{n:0100}" for n in range(100_000)]
    client.send_many(bodies)
    assert client.connect().flush(60) and got == bodies and client.stats()["errors"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("stream", "cause"), [(False, "HTTP 504"), (True, "was cut")])
def test_nginx_cuts_polls_sooner_than_the_hold(programs, running, server, new_client, stream, cause):
    """On a busy machine nginx may cut any other request too."""
    timings = Timings(greeting=PATIENCE, stream_pause=0)  # even a stream before its first event
    got, holds = Seen(), []

    def note(request):
        holds.append(float(request.headers["Prefer"].removeprefix("wait=")))
        return request

    client = new_client(
        programs.nginx(running.url, "proxy_read_timeout 600ms;"), stream=stream, auth=note, timings=timings
    )
    changes, errors = watch(client, "connected", "disconnected"), watch(client, "error")
    client.on()(got.body)
    client.connect()
    eventually(lambda: any(cause in str(error) for error in errors))
    for n in range(2):
        server.send(client.id, n).result(PATIENCE)
    # It learns to ask for a shorter hold, which is not cut: the poll after a cut asks for none.
    eventually(lambda: all(0 < hold < 0.6 for hold in holds[-4:]))
    assert got == [0, 1] and changes == ["connected"]


def test_an_outage_logs_one_warning_and_one_recovery(running, new_link, new_client, caplog):
    caplog.set_level(logging.INFO, "simpleio")
    link = new_link(running.url)
    client = new_client(link.url + "?key=secret", auth=("me", "secret")).connect()
    client.wait_connected(PATIENCE)
    link.refuse()
    watch(client, "error").wait(10)
    assert "disconnected, last error" in repr(client) and "secret" not in repr(client)
    link.restore()
    eventually(lambda: f"{link.url} again" in caplog.text)
    ours = [record for record in caplog.records if link.url in record.getMessage()]  # garbage can log too
    assert [record.levelname for record in ours] == ["WARNING", "INFO"]
    assert "secret" not in caplog.text


def test_what_the_repl_shows(running, server, new_client):
    url = f"http://127.0.0.1:{free_port()}/"
    client = new_client(url)
    delivery = client.send(1)
    assert repr(client) == f"<Client {url}, 1 pending, 0 in the inbox, not running: call connect()>"
    assert repr(delivery) == f"<Delivery {delivery.id} queued>"
    watch(client.connect(), "error").wait(1)
    for wait in (client.wait_connected, client.receive, delivery.result):
        with pytest.raises(TimeoutError, match=r"never connected.*refused") as caught:
            wait(0.01)
        assert isinstance(caught.value.__cause__, simpleio.TransportError)
    client = new_client(running.url).connect()
    delivery = server.send(client.id, {"a": 1}, "news")
    assert repr(client.receive(PATIENCE)) == f"<Message {delivery.id} event='news' body={{'a': 1}}>"
    delivery.result(PATIENCE)
    assert repr(delivery).endswith("confirmed, reply=None>")


@pytest.mark.parametrize("patch", ["", "import gevent.monkey; gevent.monkey.patch_all()"], ids=["", "gevent"])
def test_tls_in_children_that_are_forked_as_the_parent_connects(programs, secure, protocol, patch):
    code = f"""
import os, sys, time, warnings, simpleio
warnings.simplefilter("ignore")
{patch}
simpleio.client.http.transport.HANDSHAKE_S = 20
for n in range(8):
    with simpleio.Client(sys.argv[1], protocol=sys.argv[2], verify=sys.argv[3]) as client:
        time.sleep(0.001 * n)
        if (child := os.fork()) == 0:
            client.send(n).result(20)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
"""
    programs.run(code, secure.url, protocol, secure.bundle)


@pytest.fixture
def raw_server(stack, secure):
    """Calls ``answer(connection, stream, length)`` after each request's head, then closes."""

    def raw_server(answer, tls):
        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                self.rfile.readline()
                length = int(http.client.parse_headers(self.rfile).get("Content-Length", 0))
                answer(self.connection, self.rfile, length)

        server = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        server.handle_error = lambda *_: None
        if tls:
            server.socket = secure.context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return f"http{'s' * tls}://127.0.0.1:{server.server_address[1]}/"

    return raw_server


def answer_all(connection, data):
    messages = json.loads(data or "{}").get("messages", [])
    acks = [{"type": "ack", "id": message["id"]} for message in messages if isinstance(message, dict)]
    connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps({"messages": acks, "overlap": True}).encode())


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_a_413_that_comes_before_the_body_is_read(raw_server, secure, new_client, tls):
    def answer(connection, stream, length):
        if length > 1000:
            connection.sendall(b"HTTP/1.0 413 Too Large\r\nContent-Length: 0\r\n\r\n")
        else:
            answer_all(connection, stream.read(length))

    client = new_client(raw_server(answer, tls), verify=secure.bundle, max_message_size=7 << 20).connect()
    with pytest.raises(simpleio.MessageTooLarge):
        client.send("x" * (6 << 20)).result(5)


@pytest.mark.slow
def test_an_upload_may_outlast_the_timeouts_while_it_moves(raw_server, new_client):
    def answer(connection, stream, length):
        chunks = []
        while length and (chunk := stream.read(min(length, 1 << 20))):
            chunks.append(chunk)
            length -= len(chunk)
            time.sleep(0.05)
        answer_all(connection, b"".join(chunks))

    client = new_client(raw_server(answer, False), poll_timeout=1, max_message_size=41 << 20).connect()
    client.send("x" * (40 << 20)).result(PATIENCE)


def test_a_repeated_content_length_does_not_lift_the_limit(raw_server, new_client):
    def answer(connection, stream, length):
        stream.read(length)
        connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 5, 5\r\n\r\n" + b" " * (9 << 20))

    client = new_client(raw_server(answer, False))
    errors = watch(client, "error")
    client.connect()
    assert "larger than" in str(errors.wait(1)[0])


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize(
    "response",
    [
        b'200 OK\r\nConnection: close\r\nContent-Length: 29\r\n\r\n{"messages": [], "pause": 99}',
        b"503 Busy\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
        b"200 OK\r\nContent-Length: 9000000\r\n\r\n" + b" " * (1 << 20),
    ],
    ids=["answered", "refused", "too-large"],
)
def test_a_finished_connection_is_closed_without_waiting_for_the_next_request(
    raw_server, secure, new_client, response, tls
):
    """gunicorn's sync worker waits for this close before it serves anyone else."""
    closed = Seen()

    def answer(connection, stream, length):
        stream.read(length)
        connection.sendall(b"HTTP/1.1 " + response)
        with contextlib.suppress(OSError):
            stream.read()
        closed.add(True)

    options = {"verify": secure.bundle, "max_response_size": 1000, "backoff": simpleio.Backoff(99, 99)}
    client = new_client(raw_server(answer, tls), **options).connect()
    assert closed.wait(1) == [True] and client.stats()["requests"] == 1


def test_headers_may_be_none_or_bytes(scripted, new_client):
    new_client(scripted.url, headers={"X-Unset": None, "User-Agent": None, "X-Raw": b"a"}).connect()
    headers = scripted.next().headers
    assert "X-Unset" not in headers and headers["User-Agent"] != "simpleio" and headers["X-Raw"] == "a"


def hook_auth(hook):
    def auth(request):
        request.register_hook("response", lambda response, **_: hook(response))
        return request

    return auth


@pytest.mark.parametrize("length", [b"", b"Content-Length: 8000000\r\n"], ids=["until closed", "declared"])
def test_an_aborted_response_frees_the_server_that_is_writing_it(raw_server, new_client, length):
    blocked, aborted, freed = threading.Event(), threading.Event(), threading.Event()

    def answer(connection, stream, size):
        stream.read(size)
        connection.sendall(b"HTTP/1.0 200 OK\r\n" + length + b"\r\n")
        connection.settimeout(0.1)
        with contextlib.suppress(TimeoutError):
            connection.sendall(b" " * 8_000_000)
        blocked.set()
        connection.settimeout(2 * PATIENCE)
        with contextlib.suppress(ConnectionError):
            connection.sendall(b" " * 8_000_000)
        freed.set()

    client = new_client(raw_server(answer, False), auth=hook_auth(lambda _: aborted.wait(PATIENCE) and None))
    client.connect()
    assert blocked.wait(PATIENCE)
    client.disconnect()
    aborted.set()
    assert freed.wait(PATIENCE)


def test_an_auth_hook_may_read_the_response(running, server, new_client):
    texts, got = [], Seen()
    server.on()(got.body)
    client = new_client(running.url, auth=hook_auth(lambda response: texts.append(response.text))).connect()
    client.send(1).result(PATIENCE)
    assert got == [1] and "messages" in texts[0] and client.stats()["errors"] == 0


def test_an_auth_hook_that_raises_for_the_status_shows_no_secret(scripted, new_client):
    scripted.script = lambda request: request.raw(401)
    client = new_client(scripted.url + "?key=hunter2", auth=hook_auth(lambda it: it.raise_for_status()))
    error = watch(client.connect(), "error").wait(1)[0]
    assert error.status == 401 and "hunter2" not in f"{error} {error.__cause__} {error.__context__}"


def test_under_vcrpy(programs, serve, protocol, tmp_path):
    """In a process of its own, because vcrpy's patches are global and outlive threads that overlap."""
    running, got = serve(hold=0.2), Seen()
    running.server.on()(got.body)
    code = """
import sys, simpleio, vcr
with vcr.use_cassette(sys.argv[3], record_mode="all") as cassette:
    with simpleio.Client(sys.argv[1], protocol=sys.argv[2]) as client:
        client.send(1).result(20)
    assert len(cassette) > 0
"""
    programs.run(code, running.url, protocol, str(tmp_path / "cassette.yaml"))
    assert got == [1]
