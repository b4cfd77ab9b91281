"""Lets the light transactions that are asked for together share a commit, on a shared store.

A publish wakes thousands of streams, and their acks follow. So does a crowd that returns after an outage.
Alone, each would take a hop to a thread and a commit of its own. Invariant: a request's own refusal, or its
user's damaged data, fails only that request.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import Closed, Error
from .core.mailbox import Mailbox

if TYPE_CHECKING:
    from .runtime import Runtime

USERS_A_GROUP = 250

Action = Callable[[Mailbox], Any]
Group = dict[str, tuple[Action, "asyncio.Future[Any]"]]  # by user


class Groups:
    """Those of one event loop. None waits for others: a group is what one turn of the loop has brought."""

    def __init__(self) -> None:
        self._groups: list[Group] = []

    async def transact(self, runtime: "Runtime", user: str, action: Action) -> Any:
        loop = asyncio.get_running_loop()
        if not self._groups:
            loop.call_soon(self._start, runtime)
        if not self._groups or len(self._groups[-1]) == USERS_A_GROUP or user in self._groups[-1]:
            self._groups.append({})
        future = loop.create_future()
        self._groups[-1][user] = action, future
        return await future

    def _start(self, runtime: "Runtime") -> None:
        groups, self._groups = self._groups, []
        for group in groups:
            actions = {user: action for user, (action, _) in group.items()}
            try:
                work = runtime.pools.store(partial(runtime.transact_together, actions))
            except RuntimeError as error:  # no thread could be started
                work = asyncio.get_running_loop().create_future()
                work.set_exception(error)
            work.add_done_callback(partial(_finish, group))


def _finish(group: Group, work: "asyncio.Future[list[Any]]") -> None:
    failure = Closed("the server is closed") if work.cancelled() else work.exception()
    for at, (_, future) in enumerate(group.values()):
        if future.cancelled():
            continue
        if failure is not None:
            future.set_exception(failure)
        elif isinstance(result := work.result()[at], Error):
            future.set_exception(result)
        else:
            future.set_result(result)
