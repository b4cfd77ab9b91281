"""Arguments that several commands share."""

import argparse
import os
from typing import Any

from .. import Client
from ..options import count as check_count
from ..options import seconds as check_seconds


def seconds(text: str) -> float:
    return check_seconds("it", float(text))


def delay(text: str) -> float:
    return check_seconds("it", float(text), zero=True)


def count(text: str) -> int:
    return check_count("it", int(text))


def port(text: str) -> int:
    if not 0 <= int(text) < 1 << 16:
        raise ValueError
    return int(text)


def require_shared(store: str) -> None:
    if store.strip().lower() == "memory://":
        raise ValueError("no other process can see memory://: this needs a store such as sqlite:///")


def for_client(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the server's; a bearer token comes from SIMPLEIO_TOKEN")
    parser.add_argument(
        "--client-id", metavar="ID", help="on an anonymous server, the user (default: random)"
    )


def for_bodies(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--event", metavar="NAME", help="the name of each message")
    parser.add_argument("--json", action="store_true", help="read each body as JSON, not as text")


def for_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("body", metavar="BODY", nargs="?", help="default: one message for each line of stdin")
    parser.add_argument("--file", metavar="PATH", help="send this whole file as one body")
    for_bodies(parser)


def for_uplink(parser: argparse.ArgumentParser, timeout_help: str) -> None:
    parser.add_argument(
        "--timeout", metavar="S", type=seconds, default=30, help=f"{timeout_help} (default: 30)"
    )
    parser.add_argument("--outbox", metavar="FILE", help="keep unconfirmed messages here for the next run")


def client(options: argparse.Namespace, **more: Any) -> Client:
    token = os.environ.get("SIMPLEIO_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("SIMPLEIO_TOKEN must be one line of ASCII")
    headers = {"Authorization": f"Bearer {token}"} if token else None
    return Client(options.url, client_id=options.client_id, headers=headers, **more)
