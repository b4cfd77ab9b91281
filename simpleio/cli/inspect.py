"""``simpleio inspect``: what is waiting or has failed in a store or an outbox, and what to do about it.

On an anonymous server a user's name is a secret. So names go only to stdout, and never into a status line.
"""

import argparse
import math
from typing import TYPE_CHECKING, Any

import msgspec

from .._system.access import Access
from ..options import name as check_name
from ..protocol.limits import MAX_ID
from ..queues import Queue
from . import arguments, inspect_jobs, tables
from .console import DONE, UNCONFIRMED, say
from .tables import Columns, Row, age, as_json

if TYPE_CHECKING:
    from ..server.topics.topic import Item
    from ..server.visitor import Visitor

ALL = object()  # --retry or --drop with no ID


def add_to(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="look into a store or an outbox; retry, cancel or drop")
    parser.add_argument("target", metavar="STORE_OR_OUTBOX", help="a store's URL, or a SQLite file's path")
    parser.add_argument("user", metavar="USER", nargs="?", help="default: one row for each user of a store")
    parser.add_argument("--topic", metavar="NAME", help="look at this topic, in place of a USER")
    parser.add_argument("--queue", metavar="NAME", help="look at this job queue, in place of a USER")
    one = parser.add_mutually_exclusive_group().add_argument
    one("--topics", action="store_true", help="one row for each topic of a store")
    one("--queues", action="store_true", help="one row for each job queue of a store")
    one("--peek", action="store_true", help="list the waiting messages or jobs, or a topic's latest")
    one("--running", action="store_true", help="list a queue's running jobs, with their progress")
    one("--failed", action="store_true", help="list the failed messages or jobs")
    one("--job", metavar="ID", help="show one job of a queue, with its result")
    one("--cancel", metavar="ID", help="cancel one job of a queue")
    one(
        "--retry", metavar="ID", nargs="?", const=ALL, help="run a failed message or job again (default: all)"
    )
    one(
        "--drop",
        metavar="ID",
        nargs="?",
        const=ALL,
        help="remove a message or job (default: all, with --yes)",
    )
    parser.add_argument("--yes", action="store_true", help="confirm that everything is to be dropped")
    parser.add_argument(
        "--limit", metavar="N", type=arguments.count, default=100, help="list this many (default: 100)"
    )
    parser.add_argument(
        "--ttl", metavar="S", type=arguments.seconds, help="of what is retried in a store (default: a day)"
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from .targets import opened  # only now, so that other commands start without SQLite

    _check(options)
    acts = options.retry is not None or options.drop is not None
    access = Access.CHANGE if acts or options.cancel is not None else Access.LOOK
    with opened(options.target, access, options.ttl) as target:
        if isinstance(target, Queue):
            if _subjects(options) or options.ttl is not None:
                raise ValueError(
                    "this is an outbox, so it takes no USER and no --ttl, and has no topics and no job queues"
                )
            return _act(target, options, "message") if acts else _look(target, options)
        if options.user is not None:
            mailbox = target.mailbox(check_name("USER", options.user, MAX_ID))
            return _act(mailbox, options, "message") if acts else _look(mailbox, options)
        if options.queues or options.queue is not None:
            if acts:
                return _act(target.queue(options.queue), options, "job")
            return inspect_jobs.visit(target, options)
        if options.topics or options.topic is not None:
            _visit_topics(target, options)
        elif acts or options.peek or options.failed:
            raise ValueError("say whose messages: give USER after the store, --topic NAME or --queue NAME")
        else:
            tables.show(
                (tables.row("user", *each) for each in target.statuses()), _USERS, "the store has no users"
            )
    return DONE


def _subjects(options: argparse.Namespace) -> int:
    given = [options.user, options.topic, options.topics or None, options.queue, options.queues or None]
    return sum(each is not None for each in given)


def _check(options: argparse.Namespace) -> None:
    if _subjects(options) > 1:
        raise ValueError("give only one of USER, --topic, --topics, --queue and --queues")
    if options.queue is None and (options.running or options.job is not None or options.cancel is not None):
        raise ValueError("--running, --job and --cancel need --queue NAME")
    if options.drop is ALL and not options.yes:
        noun = (
            "message, waiting or failed"
            if options.queue is None
            else "job, even a running one, and every result"
        )
        raise ValueError(f"--drop with no ID removes every {noun}: add --yes to do that")
    if options.topics or options.topic is not None:
        if options.failed or options.retry is not None or options.ttl is not None:
            raise ValueError("a topic's messages never fail, so it takes no --failed, --retry or --ttl")
        if options.drop not in (None, ALL):
            raise ValueError("a topic is dropped as a whole: give --drop --yes, with no ID")
    for option, name in (("--topic", options.topic), ("--queue", options.queue)):
        if name is not None:
            check_name(option, name, MAX_ID)
    if (options.queues or options.queue is not None) and options.ttl is not None:
        raise ValueError("a retried job has the ttl that it was submitted with, so it takes no --ttl")


def _look(queue: Queue, options: argparse.Namespace) -> int:
    """At a mailbox or an outbox."""
    if options.peek:
        tables.show_first(queue.peek, options.limit, _MESSAGES, "nothing is waiting")
    elif options.failed:
        tables.show_first(queue.failed, options.limit, _MESSAGES, "nothing has failed")
    elif options.user is None:
        tables.show([msgspec.to_builtins(queue.status())], _DEPTH, "")
    else:
        tables.show_with_peers(tables.row("user", options.user, queue.status()), _USERS, "clients", _CLIENTS)
    return DONE


def _act(queue: Queue, options: argparse.Namespace, noun: str) -> int:
    if options.retry is not None:
        action, id, done, kind = queue.retry, options.retry, "retried", f"failed {noun}"
    else:
        action, id, done, kind = queue.drop, options.drop, "dropped", noun
    count = action(None if id is ALL else id)
    if not count and id is not ALL:
        say(f"no {kind} has that id")
        return UNCONFIRMED
    say(f"{done} {count} {noun}(s)")
    return DONE


def _visit_topics(visitor: "Visitor", options: argparse.Namespace) -> None:
    if options.drop is not None:
        say(f"dropped {visitor.drop_topic(options.topic)} message(s)")
    elif options.peek:
        items = visitor.topic_messages(options.topic, options.limit + 1)
        tables.show(map(_published, items[-options.limit :]), _PUBLISHED, "the topic has no messages")
        if len(items) > options.limit:
            say(f"these are the latest {options.limit}: raise --limit for more")
    else:
        statuses = visitor.topic_statuses(None if options.topics else [options.topic])
        tables.show((tables.row("topic", *each) for each in statuses), _TOPICS, "the store has no topics")


def _published(item: "Item") -> Row:
    entry = item.entry
    return {
        "position": str(item.position),
        "event": entry.event,
        "key": entry.key or None,
        "body": msgspec.json.decode(item.body),
        "headers": entry.headers or {},
        "time": entry.sent,
        "expires": None if entry.expires == math.inf else entry.expires,
    }


_DEPTH: Columns = {"WAITING": "waiting", "FAILED": "failed", **tables.BACKLOG}
_USERS: Columns = {
    "USER": "user",
    **_DEPTH,
    "CLIENTS": lambda row: tables.live(row.get("clients")),
    "LAST SEEN": lambda row: age(max((each["last_seen"] for each in row.get("clients", ())), default=None)),
}
_CLIENTS: Columns = {"CLIENT": "id", **tables.PRESENCE}
_MESSAGES: Columns = {
    "ID": "id",
    "AGE": lambda row: age(row["time"]),
    "EVENT": "event",
    "ERROR": "error",
    "BODY": as_json("body"),
}
_TOPICS: Columns = {
    "TOPIC": "topic",
    "MESSAGES": lambda row: row.get("messages", "damaged"),
    "KEYS": "keys",
    "BYTES": "size",
    "LAST PUBLISH": lambda row: age(row.get("published")),
}
_PUBLISHED: Columns = {
    "POSITION": "position",
    "AGE": lambda row: age(row["time"]),
    "EVENT": "event",
    "KEY": "key",
    "BODY": as_json("body"),
}
