"""``simpleio inspect``: what is waiting or has failed in a store or an outbox, and what to do about it.

On an anonymous server a user's name is a secret. So names go only to stdout, and never into a status line.
"""

import argparse
import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec

from .. import StoreError
from .._system.access import Access
from ..options import name as check_name
from ..protocol.limits import MAX_ID
from ..queues import Queue, QueueStatus
from . import arguments, tables
from .console import DONE, UNCONFIRMED, say
from .tables import Columns, Row, duration

if TYPE_CHECKING:
    from ..server.topics.topic import Item
    from ..server.visitor import Visitor

ALL = object()  # --retry or --drop with no ID
BODY_SHOWN = 200  # characters in a table


def add_to(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="look into a store or an outbox; retry or drop messages")
    parser.add_argument("target", metavar="STORE_OR_OUTBOX", help="a store's URL, or a SQLite file's path")
    parser.add_argument("user", metavar="USER", nargs="?", help="default: one row for each user of a store")
    parser.add_argument("--topic", metavar="NAME", help="look at this topic, in place of a USER")
    one = parser.add_mutually_exclusive_group().add_argument
    one("--topics", action="store_true", help="one row for each topic of a store")
    one("--peek", action="store_true", help="list the waiting messages, or a topic's latest")
    one("--failed", action="store_true", help="list the failed messages")
    one("--retry", metavar="ID", nargs="?", const=ALL, help="queue a failed message again (default: all)")
    one("--drop", metavar="ID", nargs="?", const=ALL, help="remove a message (default: all, with --yes)")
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

    acts = options.retry is not None or options.drop is not None
    lists = options.peek or options.failed
    if options.drop is ALL and not options.yes:
        raise ValueError("--drop with no ID removes every message, waiting or failed: add --yes to do that")
    is_for_topics = options.topics or options.topic is not None
    if is_for_topics:
        _check_for_topics(options)
    with opened(options.target, Access.CHANGE if acts else Access.LOOK, options.ttl) as target:
        if isinstance(target, Queue):
            if options.user is not None or options.ttl is not None or is_for_topics:
                raise ValueError("this is an outbox, so it takes no USER and no --ttl, and has no topics")
            queue = target
        elif is_for_topics:
            _visit_topics(target, options)
            return DONE
        elif options.user is not None:
            queue = target.mailbox(check_name("USER", options.user, MAX_ID))
        elif acts or lists:
            raise ValueError("say whose messages: give USER after the store, or --topic NAME")
        else:
            _show_users(target.statuses())
            return DONE
        if acts:
            return _act(queue, options)
        if lists:
            _show_messages(queue, options)
        else:
            _show_status(queue, options.user)
    return DONE


def _act(queue: Queue, options: argparse.Namespace) -> int:
    if options.retry is not None:
        action, id, done, kind = queue.retry, options.retry, "retried", "failed message"
    else:
        action, id, done, kind = queue.drop, options.drop, "dropped", "message"
    count = action(None if id is ALL else id)
    if not count and id is not ALL:
        say(f"no {kind} has that id")
        return UNCONFIRMED
    say(f"{done} {count} message(s)")
    return DONE


def _check_for_topics(options: argparse.Namespace) -> None:
    if [options.user, options.topic, options.topics or None].count(None) < 2:
        raise ValueError("give only one of USER, --topic and --topics")
    if options.failed or options.retry is not None or options.ttl is not None:
        raise ValueError("a topic's messages never fail, so it takes no --failed, --retry or --ttl")
    if options.drop not in (None, ALL):
        raise ValueError("a topic is dropped as a whole: give --drop --yes, with no ID")
    if options.topic is not None:
        check_name("--topic", options.topic, MAX_ID)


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
        tables.show((_row(*each, "topic") for each in statuses), _TOPICS, "the store has no topics")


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


def _show_users(statuses: Iterable[tuple[str, QueueStatus | StoreError]]) -> None:
    tables.show((_row(user, status) for user, status in statuses), _USERS, "the store has no users")


def _show_status(queue: Queue, user: str | None) -> None:
    if user is None:
        tables.show([msgspec.to_builtins(queue.status())], _DEPTH, "")
        return
    row = _row(user, queue.status())
    tables.show([row], _USERS, "")
    tables.add(row["clients"], _CLIENTS)


def _show_messages(queue: Queue, options: argparse.Namespace) -> None:
    messages = (queue.failed if options.failed else queue.peek)(options.limit + 1)
    rows = map(msgspec.structs.asdict, messages[: options.limit])
    tables.show(rows, _MESSAGES, "nothing has failed" if options.failed else "nothing is waiting")
    if len(messages) > options.limit:
        say(f"these are the first {options.limit}: raise --limit for more")


def _row(name: str, status: object, kind: str = "user") -> Row:
    if isinstance(status, StoreError):
        return {kind: name, "error": str(status)}
    return {kind: name, **msgspec.to_builtins(status)}


def _age(moment: float | None) -> str | None:
    return None if moment is None else duration(time.time() - moment)


def _clients(row: Row) -> str:
    if "error" in row:
        return "damaged"
    return f"{sum(client['live'] for client in row['clients'])} of {len(row['clients'])} live"


def _body(row: Row) -> str:
    text = msgspec.json.encode(row["body"]).decode()
    return text if len(text) <= BODY_SHOWN else f"{text[:BODY_SHOWN]}..."


_DEPTH: Columns = {
    "WAITING": lambda row: row.get("waiting"),
    "FAILED": lambda row: row.get("failed"),
    "BYTES": lambda row: row.get("size"),
    "OLDEST": lambda row: duration(row.get("oldest")),
}
_USERS: Columns = {
    "USER": lambda row: row["user"],
    **_DEPTH,
    "CLIENTS": _clients,
    "LAST SEEN": lambda row: _age(max((each["last_seen"] for each in row.get("clients", ())), default=None)),
}
_CLIENTS: Columns = {
    "CLIENT": lambda row: row["id"],
    "LIVE": lambda row: "yes" if row["live"] else "no",
    "LAST SEEN": lambda row: _age(row["last_seen"]),
}
_MESSAGES: Columns = {
    "ID": lambda row: row["id"],
    "AGE": lambda row: _age(row["time"]),
    "EVENT": lambda row: row["event"],
    "ERROR": lambda row: row["error"],
    "BODY": _body,
}
_TOPICS: Columns = {
    "TOPIC": lambda row: row["topic"],
    "MESSAGES": lambda row: row.get("messages", "damaged"),
    "KEYS": lambda row: row.get("keys"),
    "BYTES": lambda row: row.get("size"),
    "LAST PUBLISH": lambda row: _age(row.get("published")),
}
_PUBLISHED: Columns = {
    "POSITION": lambda row: row["position"],
    "AGE": lambda row: _age(row["time"]),
    "EVENT": lambda row: row["event"],
    "KEY": lambda row: row["key"],
    "BODY": _body,
}
