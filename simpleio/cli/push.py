"""``simpleio push``: messages to a user or a topic, or jobs to a queue, through the store."""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import QueueFull, Server, StoreError
from ..options import message as check_message
from ..options import name as check_name
from ..protocol.limits import MAX_ID
from . import arguments, bodies, push_jobs
from .console import DONE, UNCONFIRMED, say, write

REPLY_TIMEOUT_S = 30


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "push", help="put messages in a mailbox or a topic, or jobs in a queue, through the store"
    )
    parser.add_argument("store", metavar="STORE", help="the server's store, such as sqlite:///simpleio.db")
    parser.add_argument("user", metavar="USER", nargs="?", help="left out with --topic or --queue")
    arguments.for_input(parser)
    parser.add_argument("--topic", metavar="NAME", help="publish to this topic")
    parser.add_argument("--key", help="with --topic, replace the message that has this key")
    parser.add_argument(
        "--keep",
        metavar="N",
        type=arguments.count,
        help="with --topic, trim it to this many (default: 10000)",
    )
    parser.add_argument("--queue", metavar="NAME", help="submit jobs to this queue, and print their ids")
    parser.add_argument("--id", help="with --queue, the job's id; if one with it is kept, none is added")
    parser.add_argument(
        "--delay", metavar="S", type=arguments.delay, help="with --queue, start no job before this long"
    )
    parser.add_argument(
        "--ttl", metavar="S", type=arguments.seconds, help="drop them after this long (default: a day)"
    )
    parser.add_argument("--wait", action="store_true", help="wait for the replies or results, and print them")
    parser.add_argument(
        "--timeout",
        metavar="S",
        type=arguments.seconds,
        help="with --wait, give up when nothing ends for this long (default: 30, or never with --queue)",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from .targets import file_of  # only now, so that other commands start without SQLite

    check_message(options.event, None)
    _check_recipient(options)
    arguments.require_shared(options.store)
    bodies.read_file(options)
    path = file_of(options.store) if "://" in options.store else None
    if path is not None and not path.exists():
        say(f"{path} does not exist yet, so no server is using it")
    with contextlib.closing(Server(options.store, authenticate=lambda request: None)) as server:
        if options.queue is not None:
            return push_jobs.run(server, options)
        stored = failed = 0
        send_many = _sender(server, options)
        try:
            for batch in bodies.send_all(options, send_many):
                stored += len(batch)
                if options.wait:
                    failed += _print_replies(batch, options)
        except (QueueFull, StoreError, TimeoutError) as error:
            say(str(error))
            return UNCONFIRMED
        finally:
            say(f"stored {stored} message(s)")
    if failed:
        say(f"{failed} of {stored} not confirmed")
    return UNCONFIRMED if failed else DONE


def _check_recipient(options: argparse.Namespace) -> None:
    """With ``--topic`` or ``--queue``, what was parsed as USER is the BODY."""
    if options.topic is None and (options.key is not None or options.keep is not None):
        raise ValueError("--key and --keep need --topic")
    if options.queue is None and (options.id is not None or options.delay is not None):
        raise ValueError("--id and --delay need --queue")
    if options.topic is None and options.queue is None:
        if options.user is None:
            raise ValueError("say where to: give USER after the store, --topic NAME or --queue NAME")
        check_name("USER", options.user, MAX_ID)
        return
    if options.topic is not None and options.queue is not None:
        raise ValueError("give --topic or --queue, not both")
    option, name = ("--topic", options.topic) if options.queue is None else ("--queue", options.queue)
    if options.body is not None:
        raise ValueError(f"give USER or {option}, not both")
    check_name(option, name, MAX_ID)
    options.user, options.body = None, options.user
    if options.topic is not None and options.wait:
        raise ValueError("a topic has no replies to --wait for")
    if options.queue is not None and options.event is not None:
        raise ValueError("a job has no --event: its queue says what it is")
    if options.id is not None:
        check_name("--id", options.id, MAX_ID)
        if options.body is None and options.file is None:
            raise ValueError("--id names one job: give BODY or --file, in place of lines on stdin")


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


def _print_replies(batch: bodies.SentLines, options: argparse.Namespace) -> int:
    """Each as it comes, in order. Returns how many failed. Raises TimeoutError when one takes too long."""
    failed = 0
    for number, delivery in batch:
        place = bodies.where(number, options)
        try:
            error = delivery.exception(options.timeout or REPLY_TIMEOUT_S)
        except TimeoutError as late:
            left = sum(not each.done() for _, each in batch)
            raise TimeoutError(f"{left} not confirmed, and still queued: {place}: {late}") from None
        if error is not None:
            failed += 1
            say(f"{place}: {error}")
        elif (reply := delivery.result()) is not None:
            write([reply])
    return failed
