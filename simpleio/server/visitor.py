"""A store as a tool sees it, with no server around it.

A `Server` creates and migrates its store, and sweeps it by its own options. A tool that was given a mistyped
URL, or that runs beside an older server, must do none of that. So a visitor has no thread and no deliveries,
and commits only what it is asked to.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from .._system.access import Access
from ..protocol.ids import new_token
from ..queues import Queue, QueueStatus
from . import stores
from .api import Server
from .log.transaction import Damaged, Transaction
from .mailbox import handle, operations
from .mailbox.moves import Mailbox
from .rules import Rules

T = TypeVar("T")

USERS_A_STEP = 1000


class Visitor:
    """``ttl`` is for the messages that it retries. The default is a server's."""

    def __init__(self, url: str, access: Access, ttl: float | None = None) -> None:
        defaults = inspect.signature(Server).parameters
        rules = Rules(**{field.name: defaults[field.name].default for field in dataclasses.fields(Rules)})
        self._rules = dataclasses.replace(rules, ttl=ttl or rules.ttl)
        self.origin = new_token()
        self._store = stores.opener(url, access)(self)

    def _run(self, action: Callable[[Mailbox], T], transaction: Transaction) -> T:
        return action(Mailbox(transaction, self._rules, self.origin))

    def transact(self, user: str, action: Callable[[Mailbox], T]) -> T:
        return self._store.update(user, partial(self._run, action))

    def mailbox(self, user: str) -> Queue:
        return handle.MailboxHandle(lambda: self, user)

    def statuses(self) -> Iterator[tuple[str, QueueStatus | Damaged]]:
        """Of every user, in order of name."""
        users, status = handle.users(self._store), partial(self._run, operations.status)
        for start in range(0, len(users), USERS_A_STEP):
            some = users[start : start + USERS_A_STEP]
            yield from zip(some, self._store.update_each(some, status), strict=True)

    def close(self) -> None:
        self._store.close()

    # As the store's listener

    def announced(self, announcement: tuple[str, str] | None) -> None:
        """It waits for nothing."""

    def is_waiting(self) -> bool:
        return False
