"""A bad option raises at construction, and names its cause."""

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
        (lambda: [Client(URL, multiplex=shared) for shared in [Multiplexer()] * 2], "multiplex"),
        (lambda: Backoff(min=-1), "min"),
        (lambda: Backoff(min=20), "max"),
        (lambda: Backoff(factor=0.5), "factor"),
        (lambda: Backoff(jitter=2), "jitter"),
        (lambda: Multiplexer(duration=-1), "duration"),
        (lambda: Server("postgres://db", authenticate=anonymous), "store 'postgres://'"),
        (lambda: Server("memory://", authenticate=None), "authenticate"),
        (lambda: Server("memory://", authenticate=anonymous, hold=-1), "hold"),
        (lambda: Server("memory://", authenticate=anonymous, max_mailbox=0), "max_mailbox"),
    ],
)
def test_a_bad_option(make, names):
    with pytest.raises((ValueError, TypeError), match=names):
        make()
