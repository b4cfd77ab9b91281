"""The SSE parser beside launchdarkly-eventsource, and the three envelopes."""

import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import islice

from ld_eventsource.reader import _BufferedLineReader, _SSEReader

from simpleio.wrangler import SSEParser, app_connect, fire_and_forget, one_shot_command

from ..bodies import TEXT, numbered
from ..contenders import one_shot
from ..report import Report, Row, tenfold
from ..trials import CheckFailed, Plan

CHUNK = 1 << 16
THREE_FIELDS = 'id: {n}\nevent: update\ndata: {{"n": {n}, "text": "' + "x" * 40 + '"}}\n\n'
STREAMS = {
    "three fields": (THREE_FIELDS, 50_000),
    "non-ASCII": (THREE_FIELDS.replace("xxxx", "é漢😀"), 50_000),
    "8 MiB events": ("data: {n}" + "x" * (8 << 20) + "\n\n", 10),
}

Parser = Callable[[list[bytes]], int]
Address = tuple[str, int]


def ours(chunks: list[bytes]) -> int:
    parser = SSEParser()
    return sum(1 for chunk in chunks for _ in parser.feed(chunk))


def theirs(chunks: list[bytes]) -> int:
    """Its parser alone, without the client around it."""
    return sum(1 for _ in _SSEReader(_BufferedLineReader.lines_from(chunks)).events_and_comments())


def parsing(parser: Parser, count: int, template: str) -> float:
    stream = "".join(template.format(n=n) for n in range(count)).encode()
    chunks = [stream[at : at + CHUNK] for at in range(0, len(stream), CHUNK)]
    start = time.perf_counter()
    if parser(chunks) != count:
        raise CheckFailed("the parser lost events")
    return count / (time.perf_counter() - start)


def raw_command(address: Address) -> None:
    with socket.create_connection(address) as connection:
        connection.sendall(one_shot.COMMAND)
        if b"".join(iter(partial(connection.recv, CHUNK), b"")) != one_shot.REPLY:
            raise CheckFailed("the reply is wrong")


def calling(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return count / (time.perf_counter() - start)


def echoing(address: Address, count: int, greeted: bool = False) -> float:
    bodies = numbered(TEXT, count)
    with app_connect(address, "") as sse:
        if greeted:
            sse.receive()
        start = time.perf_counter()
        threading.Thread(target=lambda: list(map(sse.send_event, bodies))).start()
        if [event.data for event in islice(sse, count)] != bodies:
            raise CheckFailed("the echoes are wrong")
        return count / (time.perf_counter() - start)


def run(plan: Plan, report: Report) -> None:
    parsers = {"simpleio": ours, "launchdarkly-eventsource": theirs}
    for name, (template, count) in STREAMS.items():
        rates = plan.interleave(parsers, partial(parsing, template=template), count)
        report.add(Row(f"Parsing, {name}", "events per second", True, rates))
    with one_shot.start("wrangler") as address, one_shot.start("bare") as bare:
        calls = {
            "simpleio": partial(raw_command, address),
            "bare ThreadingTCPServer": partial(raw_command, bare),
            "one_shot_command()": partial(one_shot_command, address, "ping"),
            "fire_and_forget()": partial(fire_and_forget, address, "ping"),
        }
        report.add(Row("One-shot commands", "per second", True, plan.interleave(calls, calling, 1500)))
        report.add(tenfold(plan, "appConnect events, echoed", partial(echoing, address), 5000))
