"""How another kind of request plugs into a runtime, beside the mailbox.

A `Driver` is made when the program first needs it, and a forked child's runtime has none. It has a pure core
and lanes of its own, and shares the runtime's lock, dispatch thread and endpoint.

Invariant: its lanes run only between `start` and `stop`. Each method may be repeated, which is how the
runtime mends a change that Ctrl-C has cut short: see `monitor`.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

from .._system.log_limits import LogLimiter, requesting
from .._system.threads import Afterwards, Dispatcher
from ..errors import Error
from ..protocol.wire import Encoded
from .config import Config
from .http.lanes import Core, Hooks, Lanes
from .http.transport import Transport
from .monitor import RESTART_S, Monitor
from .status import Status


@dataclass(frozen=True)
class Host:
    """What a runtime shares with its drivers."""

    id: str  # the client's
    config: Config
    monitor: Monitor
    dispatcher: Dispatcher
    afterwards: Afterwards
    status: Status
    new_transport: Callable[[], Transport]
    log_limiter: LogLimiter  # for what is logged or sent from inside a request


class Driver(ABC):
    """The runtime calls the public methods with the lock. The core reports a request's error, or None."""

    def __init__(self, host: Host, core: Core[Any, Any, Any, Error | None], lanes: Sequence[Enum]) -> None:
        self._host = host
        hooks: Hooks[Any, Any, Error | None] = Hooks(
            connect=host.new_transport,
            prepare=self._prepare,
            began=self._began,
            report=self._report,
            encode=self._encode,
            decode=self._decode,
            after_report=host.afterwards.run,
            recover=self._recover,
        )
        self._new_lanes = partial(Lanes, core, host.monitor.lock, hooks, lanes)
        self._lanes: Lanes[Any, Any, Any, Error | None] | None = None
        self._trouble: object = None  # that was logged, while it lasts

    def start(self) -> None:
        """The client is connected."""
        if self._lanes is None:
            self._lanes = self._new_lanes()
        self._lanes.start()
        self._progressed()

    def stop(self) -> list[threading.Thread]:
        """The client is disconnected or closed. Returns the threads that will end soon."""
        if (lanes := self._lanes) is None:
            return []
        lanes.stop()
        self._lanes = None
        return lanes.threads

    @property
    @abstractmethod
    def busy(self) -> bool:
        """It has work under way, for which `close` waits. Notify ``monitor.changed`` when that ends."""

    @property
    def delays_exit(self) -> bool:
        """An exit waits for that work too. This must be false by the deadline of `wind_up`."""
        return False

    @property
    def owns_this_thread(self) -> bool:
        """The caller is one of its handlers, on a thread of its own. It is read without the lock."""
        return False

    @property
    def backlog(self) -> int:
        """How many messages it has received and not handled. It is read without the lock."""
        return 0

    @abstractmethod
    def hurry(self) -> None:
        """Replace the idle request now, or end a backoff delay."""

    @abstractmethod
    def wind_up(self, deadline: float) -> None:
        """The client is closing, or the process is ending: take no more work. The earliest deadline holds."""

    @abstractmethod
    def _encode(self, call: Any) -> Encoded: ...

    @abstractmethod
    def _decode(self, call: Any, data: bytes) -> Any: ...

    def _progressed(self) -> None:
        """Whoever changes the core calls this."""
        if self._lanes is not None:
            self._lanes.kick()

    def _prepare(self, now: float) -> bool:
        """A lane is due. True if this has changed the core, which is then asked again."""
        return False

    def _began(self, call: object) -> None:
        requesting.set(self._host.log_limiter)
        self._host.status.requests += 1

    def _report(self, error: Error | None) -> None:
        requesting.set(None)
        if error is not None:
            self._host.status.count_error(error)
        self._progressed()

    def _warn_once(self, trouble: object, text: str, *values: object) -> None:
        """Log ``trouble`` when it begins or changes. It is false while there is none."""
        if trouble and trouble != self._trouble:
            self._host.afterwards.log(logging.WARNING, text, *values)
        self._trouble = trouble

    def _recover(self, error: Error) -> None:
        """The last act of a lane that has raised: replace them all."""
        requesting.set(None)
        with self._host.monitor.lock:
            if (lanes := self._lanes) is not None and threading.current_thread() in lanes.threads:
                self._host.status.count_error(error)
                lanes.stop()
                if not self._host.monitor.changed.wait_for(lambda: self._lanes is not lanes, RESTART_S):
                    self._lanes = None
                    self.start()
