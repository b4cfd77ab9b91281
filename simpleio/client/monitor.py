"""The lock that the parts of a runtime share, and the threads that wait on it.

Two kinds of thread wait for the core to change: the lanes, and callers such as `flush`.

Invariant: the core is changed only under the lock, and whoever changes it calls `progressed`, or a lane
would sleep through its turn. The lock is never held for I/O or for users' code, logging handlers included,
because those may call `send`.

Ctrl-C, or any signal handler that raises, can stop a caller in the middle of a change. So callers change
the core only inside ``with monitor.lock, monitor.changing``. If that block raises, the runtime works out
again all that follows from the messages that it holds, before another thread can look: see `Runtime._mend`.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

from .._system.threads import log, patience
from ..errors import Closed, Timeout
from ..protocol.messages import Response
from . import clock
from .http.lanes import Lanes
from .link.calls import NEVER
from .mailbox.attempts import Attempt, AttemptReport, Lane
from .mailbox.protocol import ClientProtocol

T = TypeVar("T")
MailboxLanes = Lanes[Lane, Attempt, Response, AttemptReport]

CLOSED = "the client is closed: make a new one"
RESTART_S = 0.1  # before network threads that failed are replaced; the backoff delay applies too
TURN_S = 0.004  # for which handlers run before callbacks and the lanes get a turn


class _OnFailure:
    """A ``with`` block that calls ``mend`` if it raises. A generator would cost a microsecond more."""

    def __init__(self, mend: Callable[[], None]) -> None:
        self.mend = mend

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is not None:
            self.mend()


class Monitor:
    """A part of the runtime. Its methods need the lock once a runtime is in use, except for `explain`."""

    def __init__(
        self,
        core: ClientProtocol,
        lock: "threading.RLock",
        changed: threading.Condition,
        mend: Callable[[], None],
    ) -> None:
        self.changing = _OnFailure(mend)
        self.lock = lock
        self.changed = changed
        self.lanes: MailboxLanes | None = None  # from `connect` to `disconnect`
        self.dormant = False  # it is meant to run, and starts when it is first used
        self._core = core
        self._why_closed = CLOSED
        self._needs_hint = True  # until it is started, or the hint is given

    # The lanes

    def start_on_first_use(self) -> None:
        self.dormant = True

    def start(self, new_lanes: Callable[[], MailboxLanes]) -> None:
        """Start the lanes, unless they are running."""
        self.dormant = self._needs_hint = False
        if self.lanes is None:
            self.lanes = new_lanes()
        self.lanes.start()

    def restart(self, new_lanes: Callable[[], MailboxLanes]) -> None:
        """Replace the stopped lanes in a moment, unless the client is disconnected meanwhile."""
        stopped = self.lanes
        self.changed.notify_all()
        if not self.changed.wait_for(lambda: self.lanes is not stopped, RESTART_S):
            self.lanes = new_lanes()
            self.lanes.start()

    def stop(self) -> list[threading.Thread]:
        """Stop the lanes, and return their threads."""
        if (lanes := self.lanes) is None:
            return []
        lanes.stop()
        self.lanes = None
        return lanes.threads

    @property
    def on_a_lane(self) -> bool:
        """Whether the caller is one of the running lanes."""
        return self.lanes is not None and threading.current_thread() in self.lanes.threads

    # Waiting

    def progressed(self) -> None:
        """Let the lanes and the waiting callers see a change."""
        if self.lanes is not None:
            self.lanes.kick()
        self.changed.notify_all()

    def hint_before_wait(self, timeout: float | None) -> None:
        """Say once that a client which was never connected is being waited for. Call it without the lock."""
        if self._needs_hint and timeout != 0 and not (self.dormant or self._core.lifecycle.closed):
            self._needs_hint = False
            log.warning("Waiting on a client that was never connected: call client.connect()")

    def wait_for(self, find: Callable[[], T | None], timeout: float | None, what: str) -> T:
        """Wait until ``find`` returns something true, and return that. Raises ``Timeout`` or ``Closed``."""
        limit = patience(timeout)
        deadline = NEVER if limit is None else clock.now() + limit
        while not (found := find()):
            self.require_open()
            if clock.now() >= deadline:
                why, cause = self.explain()
                raise Timeout(f"{what} in time: {why}") from cause
            clock.sleep_until(self.changed, deadline)
        return found

    def explain(self) -> tuple[str, BaseException | None]:
        """Why a wait is taking so long, and the last failure."""
        if self.dormant:
            return "forked: starts on first use", None
        if self.lanes is None:
            return ("closed" if self._core.lifecycle.closed else "not running: call connect()"), None
        return self._core.retry.explain()

    def require_open(self) -> None:
        if self._core.lifecycle.closed:
            raise Closed(self._why_closed)

    def forbid(self, why: str = CLOSED) -> None:
        """Close a runtime that has never been used."""
        self._why_closed = why
        self._core.give_up()
