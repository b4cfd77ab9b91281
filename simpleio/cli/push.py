"""``simpleio push``: messages to a user, through the store."""

import argparse
import contextlib
from typing import Any

from .. import QueueFull, Server, StoreError
from ..options import message as check_message
from ..options import name as check_name
from ..protocol.limits import MAX_ID
from ..server.stores.sqlite import locate
from . import arguments, bodies
from .console import DONE, UNCONFIRMED, say


def add_to(commands: Any) -> None:
    parser = commands.add_parser("push", help="put messages in a user's mailbox, through the store")
    parser.add_argument("store", metavar="STORE", help="the server's store, such as sqlite:///simpleio.db")
    parser.add_argument("user", metavar="USER")
    arguments.for_input(parser)
    parser.add_argument(
        "--ttl", metavar="S", type=arguments.seconds, help="drop them after this long (default: a day)"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    check_message(options.event, None)
    user, stored = check_name("USER", options.user, MAX_ID), 0
    if options.store.strip().lower() == "memory://":
        raise ValueError("no other process can see memory://: push needs a store such as sqlite:///")
    location = options.store.strip().removeprefix("sqlite://")
    if location != options.store.strip() and not (path := locate(location)[0]).exists():
        say(f"{path} does not exist yet, so no server is using it")
    with contextlib.closing(Server(options.store, authenticate=lambda request: None)) as server:
        try:
            for batch in bodies.send_all(
                options, lambda many: server.send_many(user, many, options.event, options.ttl)
            ):
                stored += len(batch)
        except (QueueFull, StoreError) as error:
            say(str(error))
            return UNCONFIRMED
        finally:
            say(f"stored {stored} message(s)")
    return DONE
