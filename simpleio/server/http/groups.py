"""Lets the light transactions of many users share a commit, on a shared store.

Alone, each would take a hop to a thread and a commit of its own. So one group at a time goes to the store,
and what is asked for meanwhile is the next. The busier the worker, the less each transaction costs.

Invariants: a transaction that has been asked for is run even if the loop never turns again, since it may be
the record of a handler that has run. And one record's trouble, be it a refusal, a lock or damaged data, fails
no other: whoever the group cannot serve at once goes on alone.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..._system.loops import Bridge
from ...errors import TransportError
from ..log.log import Log
from ..stores.contract import Skipped
from ..transactor import Action, Transactor
from .work_pools import WorkPool, run_for, settle

RECORDS_A_GROUP = 250
LONGEST_WAIT_S = 0.01  # for the group ahead, which may be stuck

Asked = tuple[Action[Any], "asyncio.Future[Any]"]


class Groups:
    """Those of the event loop that ``bridge`` leads to. A group belongs to no request's context."""

    def __init__(self, transactor: Transactor, pool: WorkPool, bridge: Bridge) -> None:
        self._transactor = transactor
        self._pool = pool
        self._bridge = bridge
        self._waiting: deque[tuple[str, Asked]] = deque()
        self._collecting = threading.Lock()  # held from when a thread is called until it has taken its group
        self._at_the_store = threading.Lock()

    def transact(self, key: str, action: Action[Any], future: "asyncio.Future[Any]") -> None:
        """Settle ``future`` with the action's result. The action runs even if that is cancelled."""
        self._waiting.append((key, (action, future)))
        if self._collecting.acquire(blocking=False):
            try:
                self._pool.submit(self._run_next)
            except RuntimeError:  # none can be started, so the next transaction tries again
                self._collecting.release()
                raise

    def _run_next(self) -> None:
        has_turn = self._at_the_store.acquire(timeout=LONGEST_WAIT_S)
        group: dict[str, Asked] = {}
        while self._waiting and len(group) < RECORDS_A_GROUP and self._waiting[0][0] not in group:
            group.update([self._waiting.popleft()])
        self._collecting.release()
        more = [self._run_next] if self._waiting and self._collecting.acquire(blocking=False) else []
        left = self._hand_over(more)
        try:
            results = self._run(group)
        except BaseException as error:
            results = [error] * len(group)
        if has_turn:
            self._at_the_store.release()
        alone = []
        for (key, (action, future)), result in zip(group.items(), results, strict=True):
            if isinstance(result, Skipped):
                transact = partial(self._transactor.transact, key, action)
                alone.append(partial(run_for, future, self._bridge, transact))
            else:
                self._bridge.call(partial(settle, future, result, isinstance(result, BaseException)))
        for job in left + self._hand_over(alone):
            job()

    def _hand_over(self, jobs: Sequence[Callable[[], object]]) -> list[Callable[[], object]]:
        """Returns those for which no thread can be started, as at the interpreter's exit."""
        left = []
        for job in jobs:
            try:
                self._pool.submit(job)
            except RuntimeError:
                left.append(job)
        return left

    def _run(self, group: dict[str, Asked]) -> list[Any]:
        if len(group) <= 1:
            return [self._transactor.transact(key, action) for key, (action, _) in group.items()]
        return self._transactor.transact_each(list(group), partial(_act, group), False)


def _act(group: dict[str, Asked], log: Log[Any]) -> Any:
    """A refusal is for its own request, so it is a result too."""
    try:
        return group[log.transaction.key][0](log)
    except TransportError as refusal:
        return refusal
