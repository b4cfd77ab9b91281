"""``simpleio push``: messages to a user or a topic, through the store."""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import QueueFull, Server, StoreError
from ..options import message as check_message
from ..options import name as check_name
from ..protocol.limits import MAX_ID
from . import arguments, bodies
from .console import DONE, UNCONFIRMED, say, write


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "push", help="put messages in a user's mailbox or a topic, through the store"
    )
    parser.add_argument("store", metavar="STORE", help="the server's store, such as sqlite:///simpleio.db")
    parser.add_argument("user", metavar="USER", nargs="?", help="left out with --topic")
    arguments.for_input(parser)
    parser.add_argument("--topic", metavar="NAME", help="publish to this topic")
    parser.add_argument("--key", help="with --topic, replace the message that has this key")
    parser.add_argument(
        "--keep",
        metavar="N",
        type=arguments.count,
        help="with --topic, trim it to this many (default: 10000)",
    )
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
    _check_recipient(options)
    stored = 0
    arguments.require_shared(options.store)
    bodies.read_file(options)
    path = file_of(options.store) if "://" in options.store else None
    if path is not None and not path.exists():
        say(f"{path} does not exist yet, so no server is using it")
    with contextlib.closing(Server(options.store, authenticate=lambda request: None)) as server:
        replies = _Replies(options)
        send_many = _sender(server, options)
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


def _check_recipient(options: argparse.Namespace) -> None:
    """With ``--topic``, what was parsed as USER is the BODY."""
    if options.topic is None:
        if options.user is None:
            raise ValueError("say where to: give USER after the store, or --topic NAME")
        if options.key is not None or options.keep is not None:
            raise ValueError("--key and --keep need --topic")
        check_name("USER", options.user, MAX_ID)
        return
    if options.body is not None:
        raise ValueError("give USER or --topic, not both")
    if options.wait:
        raise ValueError("a topic has no replies to --wait for")
    check_name("--topic", options.topic, MAX_ID)
    options.user, options.body = None, options.user


def _sender(server: Server, options: argparse.Namespace) -> Callable[[list[Any]], list[Any]]:
    """It gives a delivery for each body, or None for one that is published."""
    if options.topic is None:
        return partial(server.send_many, options.user, event=options.event, ttl=options.ttl)
    topic = server.topic(options.topic, options.keep) if options.keep else server.topic(options.topic)

    def publish(some: list[Any]) -> list[None]:
        topic.publish_many(some, options.event, options.ttl, key=options.key)
        return [None] * len(some)

    publish([])  # a bad --event or --key is reported now, and not as the fault of a line
    return publish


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
