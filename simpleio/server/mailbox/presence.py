"""Fires ``connected`` and ``disconnected``, for each user in the order of the commits that caused them.

Two threads that have committed may get here in either order. So a transaction takes its place in the user's
line before it commits, when the order is still certain. No thread waits: whoever completes the head of a
line fires what is ready.
"""

import threading
from collections import deque
from dataclasses import dataclass
from functools import partial

from ..._system.threads import Dispatcher
from ...signals import PeerSignals


@dataclass(slots=True)
class _Commit:
    changes: list[bool]
    committed: bool | None = None


class Presence:
    """``owner`` is the `Server`. A transaction's ``changes`` are True for online, and False for offline."""

    def __init__(self, owner: object, signals: PeerSignals, dispatcher: Dispatcher) -> None:
        self._owner = owner
        self._signals = signals
        self._dispatcher = dispatcher
        self._lines: dict[str, deque[_Commit]] = {}
        self._lock = threading.RLock()

    def expect(self, user: str, changes: list[bool]) -> None:
        """Call it inside the transaction. `resolve` must follow, with the same list."""
        with self._lock:
            self._lines.setdefault(user, deque()).append(_Commit(changes))

    def resolve(self, user: str, changes: list[bool], committed: bool) -> None:
        with self._lock:
            line = self._lines.get(user, deque())
            for commit in line:
                if commit.changes is changes:
                    commit.committed = committed
            while line and line[0].committed is not None:
                commit = line.popleft()
                for online in commit.changes if commit.committed else ():
                    signal = self._signals.connected if online else self._signals.disconnected
                    if signal.receivers:
                        self._dispatcher.submit(partial(signal.emit, self._owner, user=user))
            if not line:
                self._lines.pop(user, None)
