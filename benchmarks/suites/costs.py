"""What a backlog, absent members and a large publish cost the server, with no network in the way."""

import io
import json
import os
import time
import tracemalloc
from collections.abc import Sequence
from contextlib import ExitStack, closing
from statistics import median
from typing import Any

import simpleio

from .. import stores
from ..bodies import TEXT
from ..report import Report, Row
from ..trials import PATIENCE, CheckFailed, Plan

TTLS = (3600, 7200)


class Caller:
    """A client that calls the server directly."""

    def __init__(self, server: simpleio.Server) -> None:
        self.server = server
        self.fields: dict[str, Any] = {"client": "c", "stream": "s", "run": "r"}
        self.fields["session"] = self.post(poll=False)["session"]

    def post(self, acks: Sequence[dict[str, Any]] = (), **fields: Any) -> Any:
        body = json.dumps({**self.fields, "messages": acks, **fields}).encode()
        environ = {"REQUEST_METHOD": "POST", "CONTENT_TYPE": "application/json", "HTTP_PREFER": "wait=0"}
        environ["CONTENT_LENGTH"] = str(len(body))
        return json.loads(self.server.respond(environ, None, io.BytesIO(body).read)[2])

    def fill(self, count: int) -> None:
        """Store messages with two ttls in turn, and pass half of them."""
        for start in range(0, count, 1000):
            sent = []
            for n in range(0, min(1000, count - start), 50):
                sent += self.server.send_many("c", [TEXT] * 50, ttl=TTLS[n // 50 % 2])
            passed = {"type": "ack", "error": "no handler", "outcome": "passed"}
            self.post([{**passed, "id": each.id} for each in sent[::2]], poll=False)


def run(plan: Plan, report: Report) -> None:
    scale = 50 if plan.quick else 1
    for name, store in stores.ALL.items():
        with ExitStack() as stack:
            callers = {}
            for count in (100_000 // scale, 0):
                caller = callers[f"{count:,} stored"] = Caller(_server(stack, stack.enter_context(store())))
                caller.fill(count)
            samples = plan.interleave(callers, _send_and_ack, 150)
        for at, step in enumerate(("a send", "an ack")):
            figures = {label: [each[at] for each in runs] for label, runs in samples.items()}
            report.add(Row(f"{name}: {step}", "µs", False, figures))
        with ExitStack() as stack:
            share = _idle_share(_server(stack, stack.enter_context(store())), 1000 // scale, 2 / scale)
        report.add(
            Row(f"{name}: idle, with 1,000 absent members", "% of a core", False, {"simpleio": [share]})
        )
        with ExitStack() as stack:
            url = stack.enter_context(store())
            memory, stored = _publish(_server(stack, url), url, 600 // scale)
        for part, size in (("memory", memory), ("stored", stored)):
            if size:
                report.add(
                    Row(f"{name}: 1 MB to 600 members, {part}", "MB", False, {"simpleio": [size / 1e6]})
                )


def _server(stack: ExitStack, url: str) -> simpleio.Server:
    server = simpleio.Server(url, authenticate=simpleio.server.anonymous, max_mailbox=200_000)
    return stack.enter_context(closing(server))


def _send_and_ack(caller: Caller, count: int) -> tuple[float, float]:
    sends, acks = [], []
    for n in range(count):
        start = time.perf_counter()
        delivery = caller.server.send("c", TEXT, ttl=TTLS[n % 2])
        sent = time.perf_counter()
        caller.post([{"type": "ack", "id": delivery.id, "body": n}], poll=False)
        sends.append(sent - start)
        acks.append(time.perf_counter() - sent)
        if delivery.result(PATIENCE) != n:
            raise CheckFailed("a reply did not reach its delivery")
    return median(sends) * 1e6, median(acks) * 1e6


def _idle_share(server: simpleio.Server, members: int, seconds: float) -> float:
    """Each member has a hundred messages, of which one has expired and been removed."""
    for member in range(members):
        server.join(member, "room")
    for n in range(100):
        server.publish("room", TEXT, ttl=60 if n else 1)
    deadline = time.monotonic() + PATIENCE / 2
    while server.stats()["expired"] < members:  # removing those is work, and idleness starts after it
        if time.monotonic() > deadline:
            raise CheckFailed("the expired messages were not removed")
        time.sleep(0.1)
    before = time.process_time()
    time.sleep(seconds)
    return 100 * (time.process_time() - before) / seconds


def _publish(server: simpleio.Server, url: str, members: int) -> tuple[float, float]:
    for member in range(members):
        server.join(member, "room")
    before, body = stores.size(url), os.urandom(500_000).hex()
    tracemalloc.start()
    if server.publish("room", body):
        raise CheckFailed("a member did not get the message")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, stores.size(url) - before
