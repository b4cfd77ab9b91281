"""``simpleio demo``: the promise, shown through a link that cuts connections."""

import argparse
import json
import logging
import sys
import time
from collections import Counter
from concurrent.futures import wait
from pathlib import Path
from typing import Any

from .. import Backoff, Client, Delivery, Message, MessageTooLarge, Server, serve
from ..server import anonymous
from ..testing import FaultyLink

STUCK_S = 30.0  # with no message confirmed, after which the rest count as lost
LINES_IN_FLIGHT = 100  # few, so that there are many requests to cut
BYTES_IN_FLIGHT = 20_000


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "demo", help="send lines up and back down through a link that cuts connections"
    )
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text (default: 10,000 generated lines)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    lines = _read(options.file) if options.file else [f"line {n}: {'ü' * (n % 40)}" for n in range(10_000)]
    for name in ("simpleio", "urllib3"):  # they would warn of the cuts, which are on purpose
        logging.getLogger(name).setLevel(logging.ERROR)
    server = Server("memory://", authenticate=anonymous)
    up: list[Message] = []
    down: list[Message] = []
    echoes: list[Delivery] = []

    @server.on()
    def echo(message: Message) -> None:
        up.append(message)
        echoes.append(server.send(str(message.user), message.body))

    started = time.monotonic()
    with serve(server) as running, FaultyLink(running.url, late_copies=0.2) as link:
        client = Client(link.url, backoff=Backoff(min=0.005, max=0.05))
        client.on()(down.append)
        with client:
            _send(client, link, lines, echoes)
    seconds = time.monotonic() - started
    rows = {"up": count(lines, up), "down": count(lines, down)}
    print(f"{'':4}" + "".join(f"{name:>14}" for name in rows["up"]))
    for direction, row in rows.items():
        print(f"{direction:4}" + "".join(f"{number:>14,}" for number in row.values()))
    rate = len(up + down) / seconds
    print(f"cuts: {link.cuts:,}; late copies: {link.copies:,}; rate: {rate:,.0f} messages/s", flush=True)
    kept = not any(row["lost"] or row["repeated"] or row["out of order"] for row in rows.values())
    print("Every line was handled once and in order." if kept else "The promise broke.", file=sys.stderr)
    return 0 if kept else 1


def _read(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return [line.rstrip("\n") for line in file if line.strip()]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _send(client: Client, link: FaultyLink, lines: list[str], echoes: list[Delivery]) -> None:
    size = 0
    for number, line in enumerate(lines):
        size += len(json.dumps(line))
        link.cut_after = (1, 3 * (size + LINES_IN_FLIGHT * 200))  # about half of the connections can carry it
        try:
            client.send([number, line])
        except MessageTooLarge as error:
            raise MessageTooLarge(f"non-blank line {number + 1}: {error}") from None
        if size > BYTES_IN_FLIGHT or (number + 1) % LINES_IN_FLIGHT == 0 or number + 1 == len(lines):
            if not client.flush(STUCK_S) or wait(echoes, STUCK_S).not_done:
                return
            echoes.clear()
            size = 0


def count(lines: list[str], handled: list[Message]) -> dict[str, int]:
    """Compare what was handled with what was sent. A line that arrived changed counts as lost."""
    numbers = [number for number, line in (message.body for message in handled) if lines[number] == line]
    firsts = list(Counter(numbers))
    return {
        "sent": len(lines),
        "handled": len(handled),
        "lost": len(lines) - len(firsts),
        "repeated": len(numbers) - len(firsts),
        "out of order": sum(map(int.__gt__, firsts, firsts[1:])),
    }
