"""Which kind of log a record in the store is. Stores and the transactor know no kind themselves."""

import math
from typing import Any

import msgspec

from .jobs import queue
from .jobs.queue import JobQueue, QueueState
from .log.log import Log
from .log.records import RESERVED, LogState
from .log.transaction import Transaction, decode
from .mailbox import clients, version2
from .mailbox.moves import Mailbox
from .mailbox.records import MailboxState
from .rules import Rules
from .topics.topic import Topic, TopicState

KINDS: dict[type[LogState], type[Log[Any]]] = {MailboxState: Mailbox, TopicState: Topic, QueueState: JobQueue}

_states = msgspec.msgpack.Decoder(MailboxState | TopicState | QueueState).decode


def is_listed(key: str, prefix: str) -> bool:
    """Whether `Store.keys` gives this key. A reserved one has to be asked for by a reserved prefix."""
    return key.startswith(prefix) and key.startswith(RESERVED) == prefix.startswith(RESERVED)


def new_state(key: str) -> LogState:
    if not key.startswith(RESERVED):
        return MailboxState()
    return QueueState() if key.startswith(queue.PREFIX) else TopicState()


def _read_state(saved: bytes) -> LogState:
    try:
        state: LogState = _states(saved)
    except msgspec.ValidationError:  # it has no tag
        return version2.state(saved)
    return state


def read_state(saved: bytes) -> LogState:
    """Raises `Damaged`."""
    return decode(_read_state, saved)


def tidy(log: Log[Any]) -> None:
    """An action, for a record that is due."""
    if isinstance(log, Mailbox):
        return clients.tidy(log)
    log.state.due = math.inf
    log.tidy()


def open_log(transaction: Transaction, rules: Rules, origin: str) -> Log[Any]:
    log = KINDS[type(transaction.state)](transaction, rules, origin)
    if transaction.behind:
        log.accept_staged()
    return log
