"""Runs actions on the store's records. This is the only way in which the server or a tool changes one.

An action is a function of one `Log`. It changes nothing else, because a store may run it again. Whatever the
process has to do about it is in the log's `Effects`. The `CommitFollower` gets those of the run that counts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ..errors import StoreError
from .kinds import open_log
from .log.log import Effects
from .log.transaction import Transaction
from .rules import Rules
from .stores.contract import Skipped, Store

T = TypeVar("T")

Action = Callable[[Any], T]


class CommitFollower:
    """Hears of each run of an action: `ran`, and then one of the other two. This one does nothing."""

    def ran(self, key: str, effects: Effects) -> None:
        """Still inside the transaction, so calls for one key come in the order of their commits."""

    def committed(self, key: str, effects: Effects) -> None: ...

    def failed(self, key: str, effects: Effects, error: BaseException | None) -> None:
        """After a StoreError it may have been committed all the same. With no error, it certainly was not."""


class Transactor:
    """``origin`` names this process. ``error`` is the store's latest failure, until it works again."""

    def __init__(
        self, store: Store, rules: Rules, origin: str, follower: CommitFollower | None = None
    ) -> None:
        self.store = store
        self.rules = rules
        self.origin = origin
        self.error: StoreError | None = None
        self._follower = follower or CommitFollower()

    def transact(self, key: str, action: Action[T]) -> T:
        latest: dict[str, Effects] = {}
        try:
            result = self.store.update(key, partial(self._run, latest, action))
        except BaseException as error:
            self._follower.failed(key, latest.get(key, Effects()), error)
            raise
        self._follower.committed(key, latest[key])
        return result

    def transact_each(self, keys: list[str], action: Action[T], wait: bool = True) -> list[T | StoreError]:
        """Likewise for each key: see `Store.update_each`. With ``wait``, the only errors are `Damaged`."""
        latest: dict[str, Effects] = {}
        try:
            results = self.store.update_each(keys, partial(self._run, latest, action), wait)
        except BaseException as error:
            for key, effects in latest.items():
                self._follower.failed(key, effects, error)
            raise
        for key, result in zip(keys, results, strict=True):
            if isinstance(result, StoreError):
                doubt = None if isinstance(result, Skipped) else result
                self._follower.failed(key, latest.get(key, Effects()), doubt)
            else:
                self._follower.committed(key, latest[key])
        return results

    def _run(self, latest: dict[str, Effects], action: Action[T], transaction: Transaction) -> T:
        """``latest`` gets the effects of each key's latest run."""
        key, log = transaction.key, open_log(transaction, self.rules, self.origin)
        if key in latest:
            self._follower.failed(key, latest[key], None)
        effects = latest[key] = log.effects
        result = action(log)
        self._follower.ran(key, effects)
        return result
