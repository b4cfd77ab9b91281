"""Which kind of log a record in the store is. Stores and the transactor know no kind themselves."""

from typing import Any

import msgspec

from .log.log import Log
from .log.records import LogState
from .log.transaction import Transaction, decode
from .mailbox import version2
from .mailbox.moves import Mailbox
from .mailbox.records import MailboxState
from .rules import Rules

#: A mailbox's key is its user's name. The key of any other record begins with this.
RESERVED = "\0simpleio "

_states = msgspec.msgpack.Decoder(MailboxState).decode


def is_listed(key: str, prefix: str) -> bool:
    """Whether `Store.keys` gives this key. A reserved one has to be asked for by a reserved prefix."""
    return key.startswith(prefix) and key.startswith(RESERVED) == prefix.startswith(RESERVED)


def new_state(key: str) -> LogState:
    return MailboxState()


def _read_state(saved: bytes) -> LogState:
    try:
        return _states(saved)
    except msgspec.ValidationError:  # it has no tag
        return version2.state(saved)


def read_state(saved: bytes) -> LogState:
    """Raises `Damaged`."""
    return decode(_read_state, saved)


def open_log(transaction: Transaction, rules: Rules, origin: str) -> Log[Any]:
    log = Mailbox(transaction, rules, origin)
    if transaction.behind:
        log.accept_staged()
    return log
