"""A bad option raises at construction, and names its cause."""

import traceback

import pytest

from simpleio import Backoff, Client, Multiplexer, Server
from simpleio.server import anonymous

URL = "http://127.0.0.1:9/"


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: Client("localhost:8000/messages"), "scheme"),
        (lambda: Client("/messages"), "scheme"),
        (lambda: Client("ws://localhost/"), "scheme"),
        (lambda: Client("http://:x/"), "host"),
        (lambda: Client(URL, protocol="socketio"), "protocol 'socketio'"),
        (lambda: Client(URL, client_id=""), "client_id"),
        (lambda: Client(URL, poll_timeout=-1), "poll_timeout"),
        (lambda: Client(URL, ack_timeout=float("nan")), "ack_timeout"),
        (lambda: Client(URL, queue_timeout="5"), "queue_timeout"),
        (lambda: Client(URL, max_pending=0), "max_pending"),
        (lambda: Client(URL, disconnected_after=1.5), "disconnected_after"),
        (lambda: Client(URL, backoff=1), "backoff"),
        (lambda: Client(URL, auth="token"), "auth"),
        (lambda: Client(URL, headers={"X-Key": "a\r\nX-Other: b"}), "X-Key"),
        (lambda: Client(URL, auth=("me", "\u20ac")), "auth"),
        (lambda: Client("https://127.0.0.1:9/", verify="missing.pem"), "verify.*missing.pem"),
        (lambda: Client("https://127.0.0.1:9/", verify=__file__), "verify"),
        (lambda: Client(URL, cert="missing.pem"), "cert"),
        (lambda: Client(URL, cert=("a", "b", "c")), "cert"),
        (lambda: [Client(URL, multiplex=shared) for shared in [Multiplexer()] * 2], "multiplex"),
        (lambda: Backoff(min=-1), "min"),
        (lambda: Backoff(min=20), "max"),
        (lambda: Backoff(factor=0.5), "factor"),
        (lambda: Backoff(jitter=2), "jitter"),
        (lambda: Multiplexer(duration=-1), "duration"),
        (lambda: Server("mysql://db", authenticate=anonymous), "store 'mysql://'"),
        (lambda: Server("memory://", authenticate=None), "authenticate"),
        (lambda: Server("memory://", authenticate=anonymous, hold=-1), "hold"),
        (lambda: Server("memory://", authenticate=anonymous, max_mailbox=0), "max_mailbox"),
    ],
)
def test_a_bad_option(make, names):
    with pytest.raises((ValueError, TypeError), match=names):
        make()


@pytest.mark.parametrize("from_environment", [False, True])
@pytest.mark.parametrize(
    "proxy",
    [
        "http://me:hunter2@127.0.0.1:port",
        "http://me:hunter2@",
        "http://me:hunter2/x@127.0.0.1:9",
        "http://me:12#hunter2@127.0.0.1:9",
        "http://me:hunter2@[::1",
        "gopher://me:hunter2@127.0.0.1:9",
    ],
)
def test_a_malformed_proxy_is_refused_without_showing_its_password(proxy, from_environment, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy if from_environment else "")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ValueError, match="the proxy for") as caught:
        Client(URL, proxies=None if from_environment else {"http": proxy})
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
