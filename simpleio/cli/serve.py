"""``simpleio serve``: an application's server, or a ready one that prints what it receives."""

import argparse
import importlib
import ipaddress
import json
import os
import socket
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from .. import Message, Server, serve
from ..protocol.bodies.codec import require_shallow
from ..server import anonymous, bearer_tokens
from ..server.http.auth import Authenticate
from . import arguments
from .console import Service, Stop, record, write

STORE = "sqlite:///simpleio.db"


def add_to(commands: Any) -> None:
    parser = commands.add_parser("serve", help="run a server")
    parser.add_argument(
        "app", metavar="MODULE:SERVER", nargs="?", help="default: print messages as JSON Lines"
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument(
        "--port", type=arguments.port, default=8000, help="default: %(default)s; 0 takes a free one"
    )
    parser.add_argument("--store", metavar="URL", help=f"the ready server's store (default: {STORE})")
    parser.add_argument("--tokens", metavar="FILE", type=Path, help='its users, as JSON: {"token": "user"}')
    parser.add_argument(
        "--topics",
        metavar="PATTERN",
        action="append",
        help="let its users subscribe to the topics that match, such as 'news:*' (default: none)",
    )
    parser.add_argument(
        "--queues",
        metavar="PATTERN",
        action="append",
        help="let its users take jobs from the queues that match, such as 'gpu:*' (default: none)",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    service = Service()
    if options.app and (options.store or options.tokens or options.topics or options.queues):
        raise ValueError(
            "--store, --tokens, --topics and --queues are for the ready server: an application's has its own"
        )
    server = _load(options.app) if options.app else _ready(options, service)
    with serve(server, options.host, options.port) as running:
        return service.wait(f"serving at {running.url}")


def _load(name: str) -> Server:
    module, _, attribute = name.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        server = getattr(importlib.import_module(module.removesuffix(".py")), attribute or "server")
    except Exception as error:
        raise ValueError(f"cannot load {name}: {type(error).__name__}: {error}") from None
    if not isinstance(server, Server):
        raise ValueError(f"{name} is a {type(server).__name__}, not a simpleio.Server")
    return server


def _ready(options: argparse.Namespace, service: Service) -> Server:
    if not options.tokens and not _is_loopback(options.host):
        raise ValueError(f"anyone could connect to {options.host!r}: give --tokens FILE, or stay on loopback")
    server = Server(
        options.store or STORE, authenticate=_tokens(options.tokens) if options.tokens else anonymous
    )
    server.may_subscribe(partial(_matches, options.topics or []))
    server.may_work(partial(_matches, options.queues or []))

    @server.on()
    def show(message: Message) -> None:
        try:
            write([{"user": message.user, **record(message)}])
        except OSError as error:
            service.end(error)
            raise Stop from None  # any other exception would answer the message

    return server


def _matches(patterns: list[str], user: str | None, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", None)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot find --host {host}: {error}") from None
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def _tokens(path: Path) -> Authenticate:
    try:
        tokens = json.loads(require_shallow(path.read_bytes()))
        if not isinstance(tokens, dict) or not tokens:
            raise ValueError("it has no tokens")
        return bearer_tokens(tokens)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f'{path} must be JSON such as {{"token": "user"}}: {error}') from None
