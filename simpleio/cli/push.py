"""``simpleio push``: messages to a user, through the store."""

import argparse
import contextlib
from functools import partial
from typing import Any

from .. import QueueFull, Server, StoreError
from ..options import message as check_message
from ..options import name as check_name
from ..protocol.limits import MAX_ID
from . import arguments, bodies
from .console import DONE, UNCONFIRMED, say, write


def add_to(commands: Any) -> None:
    parser = commands.add_parser("push", help="put messages in a user's mailbox, through the store")
    parser.add_argument("store", metavar="STORE", help="the server's store, such as sqlite:///simpleio.db")
    parser.add_argument("user", metavar="USER")
    arguments.for_input(parser)
    parser.add_argument(
        "--ttl", metavar="S", type=arguments.seconds, help="drop them after this long (default: a day)"
    )
    parser.add_argument("--wait", action="store_true", help="wait for a client's replies, and print them")
    parser.add_argument(
        "--timeout",
        metavar="S",
        type=arguments.seconds,
        default=30,
        help="with --wait, give up when nothing is confirmed for this long (default: 30)",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from .targets import file_of  # only now, so that other commands start without SQLite

    check_message(options.event, None)
    user, stored = check_name("USER", options.user, MAX_ID), 0
    arguments.require_shared(options.store)
    bodies.read_file(options)
    path = file_of(options.store) if "://" in options.store else None
    if path is not None and not path.exists():
        say(f"{path} does not exist yet, so no server is using it")
    with contextlib.closing(Server(options.store, authenticate=lambda request: None)) as server:
        replies = _Replies(options)
        send_many = partial(server.send_many, user, event=options.event, ttl=options.ttl)
        try:
            for batch in bodies.send_all(options, send_many):
                stored += len(batch)
                if options.wait:
                    replies.wait_for(batch)
        except (QueueFull, StoreError, TimeoutError) as error:
            say(str(error))
            return UNCONFIRMED
        finally:
            say(f"stored {stored} message(s)")
    if replies.failed:
        say(f"{replies.failed} of {stored} not confirmed")
    return UNCONFIRMED if replies.failed else DONE


class _Replies:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.failed = 0

    def wait_for(self, batch: bodies.SentLines) -> None:
        """Print each reply as it comes, in order. Raises TimeoutError when one takes too long."""
        for number, delivery in batch:
            place = bodies.where(number, self._options)
            try:
                error = delivery.exception(self._options.timeout)
            except TimeoutError as late:
                left = sum(not each.done() for _, each in batch)
                raise TimeoutError(f"{left} not confirmed, and still queued: {place}: {late}") from None
            if error is not None:
                self.failed += 1
                say(f"{place}: {error}")
            elif (reply := delivery.result()) is not None:
                write([reply])
