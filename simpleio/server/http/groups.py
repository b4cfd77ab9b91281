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

from ...errors import Closed
from ..transactor import Transactor

RECORDS_A_GROUP = 250
_ALONE = object()

Action = Callable[[Any], Any]
OnThread = Callable[[Callable[[], Any]], "asyncio.Future[Any]"]
Group = dict[str, tuple[Action, "asyncio.Future[Any]"]]  # by key


class Groups:
    """Those of one event loop. None waits for others: a group is what one turn of the loop has brought."""

    def __init__(self) -> None:
        self._groups: list[Group] = []

    async def transact(self, transactor: Transactor, on_thread: OnThread, key: str, action: Action) -> Any:
        loop = asyncio.get_running_loop()
        if not self._groups:
            loop.call_soon(self._start, transactor, on_thread)
        if not self._groups or len(self._groups[-1]) == RECORDS_A_GROUP or key in self._groups[-1]:
            self._groups.append({})
        future = loop.create_future()
        self._groups[-1][key] = action, future
        if (result := await future) is _ALONE:
            return await on_thread(partial(transactor.transact, key, action))
        return result

    def _start(self, transactor: Transactor, on_thread: OnThread) -> None:
        groups, self._groups = self._groups, []
        for group in groups:
            if len(group) == 1:  # a transaction of its own takes a trip less
                _answer(group, {})
                continue
            actions = {key: action for key, (action, _) in group.items()}
            try:
                work = on_thread(partial(transactor.try_each, actions))
            except RuntimeError as error:  # no thread could be started
                _answer(group, dict.fromkeys(group, error))
            else:
                work.add_done_callback(partial(_finish, group))


def _finish(group: Group, work: "asyncio.Future[dict[str, Any]]") -> None:
    failure = Closed("the server is closed") if work.cancelled() else work.exception()
    _answer(group, work.result() if failure is None else dict.fromkeys(group, failure))


def _answer(group: Group, results: dict[str, Any]) -> None:
    for key, (_, future) in group.items():
        if future.cancelled():
            continue
        if isinstance(result := results.get(key, _ALONE), BaseException):
            future.set_exception(result)
        else:
            future.set_result(result)
