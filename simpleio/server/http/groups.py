"""Lets the light transactions that are asked for together share a commit, on a shared store.

A publish wakes thousands of streams, and their acks follow. So does a crowd that returns after an outage.
Alone, each would take a hop to a thread and a commit of its own. Invariant: one record's trouble, be it a
refusal, a lock, damaged data or a node that is down, keeps no other waiting. Whoever the group cannot serve
at once goes on alone.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from ...errors import Closed, TransportError
from ..log.log import Log
from ..stores.contract import Skipped
from ..transactor import Action, Transactor

RECORDS_A_GROUP = 250

OnThread = Callable[[Callable[[], Any]], "asyncio.Future[Any]"]
Group = dict[str, tuple[Action[Any], "asyncio.Future[Any]"]]  # by key


class Groups:
    """Those of one event loop. None waits for others: a group is what one turn of the loop has brought."""

    def __init__(self) -> None:
        self._groups: list[Group] = []

    async def transact(
        self, transactor: Transactor, on_thread: OnThread, key: str, action: Action[Any]
    ) -> Any:
        loop = asyncio.get_running_loop()
        if not self._groups:
            loop.call_soon(self._start, transactor, on_thread)
        if not self._groups or len(self._groups[-1]) == RECORDS_A_GROUP or key in self._groups[-1]:
            self._groups.append({})
        future = loop.create_future()
        self._groups[-1][key] = action, future
        if isinstance(result := await future, Skipped):
            return await on_thread(partial(transactor.transact, key, action))
        return result

    def _start(self, transactor: Transactor, on_thread: OnThread) -> None:
        groups, self._groups = self._groups, []
        for group in groups:
            if len(group) == 1:  # a transaction of its own takes a trip less
                _answer(group, [Skipped("it is alone")])
                continue
            try:
                work = on_thread(partial(transactor.transact_each, list(group), partial(_act, group), False))
            except RuntimeError as error:  # no thread could be started
                _answer(group, [error] * len(group))
            else:
                work.add_done_callback(partial(_finish, group))


def _act(group: Group, log: Log[Any]) -> Any:
    """A refusal is for its own request, so it is a result too."""
    try:
        return group[log.transaction.key][0](log)
    except TransportError as refusal:
        return refusal


def _finish(group: Group, work: "asyncio.Future[list[Any]]") -> None:
    failure = Closed("the server is closed") if work.cancelled() else work.exception()
    _answer(group, work.result() if failure is None else [failure] * len(group))


def _answer(group: Group, results: list[Any]) -> None:
    for (_, future), result in zip(group.values(), results, strict=True):
        if future.cancelled():
            continue
        if isinstance(result, BaseException) and not isinstance(result, Skipped):
            future.set_exception(result)
        else:
            future.set_result(result)
