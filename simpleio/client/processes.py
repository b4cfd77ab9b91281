"""A client's runtime in each process, and its end there if nobody closes it.

A fork copies a runtime's queues and locks but not its threads, and an exit takes the queues with it.

Invariant: a process uses only a runtime that it made itself, and every open runtime is closed before its
process ends or soon after its client is dropped. Otherwise a child would send its parent's messages again,
and a short script would lose what it had sent.
"""

import _thread
import os
import sys
import warnings
import weakref
from functools import partial

from .._system.process import PerProcess
from .._system.threads import log, spawn
from ..delivery import Delivery
from . import clock, exits
from .config import Config
from .mailbox.phases import EXIT_STALL_S, INTERRUPTED_CLOSE_S
from .runtime import Runtime
from .sending import Sending

DROPPED_FLUSH_S = 60.0  # that a dropped client gets, in the background, for what it was given
EXIT_FLUSH_S = 30.0  # that an exit waits at most, while messages keep being confirmed


class Runtimes:
    """Those of one client, which they hold weakly. ``current()`` gives this process's."""

    def __init__(
        self, config: Config, outbox: str | os.PathLike[str] | None, given_id: str | int | None
    ) -> None:
        self._config = config
        self._outbox = outbox
        self._given_id = given_id
        self._latest: Runtime | None = None  # in a child that has none yet, the parent's as of the fork
        self._runtimes = PerProcess(self._new_runtime)
        self.current = self._runtimes.get
        self.current()

    def _new_runtime(self) -> Runtime:
        runtime = self._first() if self._latest is None else self._after_fork(self._latest)
        self._latest = runtime
        _all.get()[id(runtime)] = runtime
        exits.watch()
        self._catch_sigterm(runtime)
        return runtime

    def _first(self) -> Runtime:
        config = self._config
        if self._outbox is None:
            return Runtime(config, config.client_id, chosen=self._given_id is not None)
        from .outbox.file import Outbox  # only now, for the sake of a quick import

        outbox = Outbox(
            self._outbox, config.wire, self._given_id, config.max_pending, config.max_pending_bytes
        )
        return Runtime(config, outbox.client_id, outbox, chosen=True)

    def _after_fork(self, parent: Runtime) -> Runtime:
        runtime = Runtime(self._config, self._config.wire.client_id(None), chosen=False)
        if self._outbox is not None:
            runtime.monitor.forbid(
                f"the outbox {self._outbox} belongs to the process that this one was forked from: "
                "make a client after the fork, with an outbox of its own"
            )
        elif parent.closed:
            runtime.monitor.forbid()
        elif parent.meant_to_run:
            runtime.monitor.start_on_first_use()
        return runtime

    def _catch_sigterm(self, runtime: Runtime) -> None:
        if self._config.flush_on_sigterm and not runtime.closed:
            exits.catch_sigterm()

    def sending(self) -> Sending:
        return self.current().sending

    def connect(self) -> None:
        runtime = self.current()
        self._catch_sigterm(runtime)  # the client may have been made on another thread
        runtime.connect()

    def close(self, timeout: float) -> list[Delivery]:
        try:
            return self.current().close(timeout)
        finally:
            if not _flushing_on_sigterm():
                exits.release_sigterm()

    def dropped(self) -> None:
        """The client is being collected."""
        runtime = None if sys.is_finalizing() else self._runtimes.peek()
        if runtime is not None and runtime.needs_closing:
            # The collector can run inside any lock, and starting a Thread waits for one.
            _thread.start_new_thread(spawn, ("close", partial(_close_dropped, runtime)))
            warnings.warn(f"unclosed client of {self._config.endpoint.shown}", ResourceWarning, stacklevel=3)


def _close_dropped(runtime: Runtime) -> None:
    log.warning("Closing a client of %s that nothing refers to any more", runtime.config.endpoint.shown)
    runtime.close(DROPPED_FLUSH_S)


def _open_runtimes() -> list[Runtime]:
    return [runtime for ref in _all.get().valuerefs() if (runtime := ref()) and not runtime.closed]


def _flushing_on_sigterm() -> list[Runtime]:
    return [runtime for runtime in _open_runtimes() if runtime.config.flush_on_sigterm]


def _close_all(ending: exits.Ending) -> None:
    if ending is exits.Ending.TARGET:
        deadline = clock.now() + EXIT_FLUSH_S
        for runtime in _open_runtimes():
            runtime.flush_and_stay_open(deadline)
    elif ending is exits.Ending.PROGRAM:
        _end_jobs(_open_runtimes())
    elif ending is exits.Ending.SIGTERM:
        runtimes = _flushing_on_sigterm()
        for runtime in runtimes:
            runtime.halt()
        _close_together(runtimes, exits.SIGTERM_FLUSH_S)
    else:
        _close_together(_open_runtimes(), EXIT_FLUSH_S)


def _end_jobs(runtimes: list[Runtime]) -> None:
    """All else stays open, since exit functions may still use it."""
    try:
        for runtime in runtimes:
            runtime.end_jobs_within(EXIT_STALL_S)
        for runtime in runtimes:
            runtime.delay_exit()
    finally:  # Ctrl-C cuts the waiting short
        for runtime in runtimes:
            runtime.end_jobs_within(INTERRUPTED_CLOSE_S)


def _close_together(runtimes: list[Runtime], limit: float) -> None:
    """Wait while they make progress, all on one clock and for ``limit`` seconds at most. Then close them."""
    deadline = clock.now() + limit
    try:
        for runtime, patience in [(each, each.prepare_to_exit(deadline)) for each in runtimes]:
            runtime.delay_exit(patience)
    finally:
        for runtime in runtimes:
            runtime.close_at_exit(deadline)


_all: "PerProcess[weakref.WeakValueDictionary[int, Runtime]]" = PerProcess(weakref.WeakValueDictionary)
exits.at_end(_close_all)
