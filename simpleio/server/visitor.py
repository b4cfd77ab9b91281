"""A store as a tool sees it, with no server around it.

A `Server` creates and migrates its store, and sweeps it by its own options. A tool that was given a mistyped
URL, or that runs beside an older server, must do none of that. So a visitor has no thread and no deliveries,
and commits only what it is asked to.
"""

from collections.abc import Iterator
from functools import partial
from typing import TypeVar

from .._system.access import Access
from ..errors import StoreError
from ..protocol.ids import new_token
from ..queues import Queue, QueueStatus
from . import stores
from .jobs import inspection as jobs
from .jobs.queue import key_of as queue_key
from .mailbox import handle
from .rules import Rules
from .topics.handle import drop, topic_names
from .topics.topic import Item, Topic, TopicStatus, key_of
from .transactor import Action, Transactor

T = TypeVar("T")

RECORDS_A_STEP = 1000


class Visitor:
    """``ttl`` is for the messages that it retries. The default is a server's."""

    def __init__(self, url: str, access: Access, ttl: float | None = None) -> None:
        self.origin = new_token()
        self._store = stores.opener(url, access)(self)
        self._transactor = Transactor(self._store, Rules(ttl=ttl or Rules.ttl), self.origin)

    def mailbox(self, user: str) -> Queue:
        return handle.MailboxHandle(lambda: self._transactor, user)

    def statuses(self) -> Iterator[tuple[str, QueueStatus | StoreError]]:
        """Of every user, in order of name. An error stands for a damaged mailbox."""
        users = handle.users(self._store)
        return zip(users, self._each(users, handle.status), strict=True)

    def topic_statuses(
        self, names: list[str] | None = None
    ) -> Iterator[tuple[str, TopicStatus | StoreError]]:
        """Likewise of these topics, or of all. To look at a topic is no use of it, so it lasts no longer."""
        names = topic_names(self._store) if names is None else names
        return zip(names, self._each(list(map(key_of, names)), Topic.status), strict=True)

    def topic_messages(self, name: str, limit: int) -> list[Item]:
        """The latest, oldest first."""
        return self._transactor.transact(key_of(name), partial(Topic.latest, count=limit))

    def drop_topic(self, name: str) -> int:
        return drop(self._transactor, key_of(name))

    def queue(self, name: str) -> jobs.JobQueueInspector:
        return jobs.JobQueueInspector(lambda: self._transactor, name)

    def queue_statuses(self) -> Iterator[tuple[str, jobs.JobQueueStatus | StoreError]]:
        """Of every job queue, as `statuses` is of every user."""
        names = jobs.queue_names(self._store)
        return zip(names, self._each(list(map(queue_key, names)), jobs.status), strict=True)

    def _each(self, keys: list[str], action: Action[T]) -> Iterator[T | StoreError]:
        for start in range(0, len(keys), RECORDS_A_STEP):
            yield from self._transactor.transact_each(keys[start : start + RECORDS_A_STEP], action)

    def close(self) -> None:
        self._store.close()

    # As the store's listener

    def announced(self, announcement: tuple[str, str] | None) -> None:
        """It waits for nothing."""

    def is_waiting(self) -> bool:
        return False
