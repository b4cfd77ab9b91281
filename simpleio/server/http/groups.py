"""Lets the light transactions of many users share a commit, on a shared store.

Alone, each would take a hop to a thread and a commit of its own. So one group at a time goes to the store,
and what is asked for meanwhile is the next. The busier the worker, the less each transaction costs.

Invariant: one record's trouble, be it a refusal, a lock, damaged data or a node that is down, keeps no other
waiting for more than `LONGEST_WAIT_S`. Whoever the group cannot serve at once goes on alone.
"""

import asyncio
from functools import partial
from typing import Any

from ...errors import TransportError
from ..log.log import Log
from ..stores.contract import Skipped
from ..transactor import Action, Transactor
from .work_pools import WorkPool, settle

RECORDS_A_GROUP = 250
LONGEST_WAIT_S = 0.01  # for the group ahead

Group = dict[str, tuple[Action[Any], "asyncio.Future[Any]"]]  # by key


class Groups:
    """Those of one event loop."""

    def __init__(self, transactor: Transactor, pool: WorkPool) -> None:
        self._transactor = transactor
        self._pool = pool
        self._waiting: list[Group] = []
        self._starter: asyncio.Handle | None = None  # while any are waiting
        self._at_the_store = 0

    def transact(self, key: str, action: Action[Any], future: "asyncio.Future[Any]") -> None:
        """Settle ``future`` with the action's result. The action runs even if that is cancelled."""
        if not self._waiting:
            loop = future.get_loop()
            soon = partial(loop.call_later, LONGEST_WAIT_S) if self._at_the_store else loop.call_soon
            self._starter = soon(self._start)
        if not self._waiting or len(self._waiting[-1]) == RECORDS_A_GROUP or key in self._waiting[-1]:
            self._waiting.append({})
        self._waiting[-1][key] = action, future

    def _start(self) -> None:
        groups, self._waiting, self._starter = self._waiting, [], None
        self._at_the_store += len(groups)
        for group in groups:
            self._pool.start(partial(self._run, group), partial(self._finish, group))

    def _run(self, group: Group) -> list[Any]:
        if len(group) == 1:
            return [self._transactor.transact(key, action) for key, (action, _) in group.items()]
        return self._transactor.transact_each(list(group), partial(_act, group), False)

    def _finish(self, group: Group, results: Any, failure: BaseException | None) -> None:
        self._at_the_store -= 1
        if self._starter is not None and not self._at_the_store:
            self._starter.cancel()
            self._start()
        for (key, (action, future)), result in zip(
            group.items(), results or [failure] * len(group), strict=True
        ):
            if isinstance(result, Skipped):
                self._pool.start(partial(self._transactor.transact, key, action), partial(settle, future))
            else:
                settle(future, result, result if isinstance(result, BaseException) else None)


def _act(group: Group, log: Log[Any]) -> Any:
    """A refusal is for its own request, so it is a result too."""
    try:
        return group[log.transaction.key][0](log)
    except TransportError as refusal:
        return refusal
