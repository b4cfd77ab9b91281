"""A client's runtime in each process, and its end there if nobody closes it."""

import _thread
import logging
import os
import sys
import warnings
import weakref
from functools import partial

from .._system import forks
from .._system.process import PerProcess
from .._system.threads import spawn
from ..delivery import Delivery
from ..errors import Closed
from . import closing, exits
from .config import Config
from .runtime import Runtime

log = logging.getLogger("simpleio")

DROPPED_FLUSH = 60.0  # seconds that a dropped client gets, in the background, for what it was given
EXIT_FLUSH = 30.0  # seconds that an exit waits at most, while messages keep being confirmed


class Life:
    """Holds the client weakly. ``runtime()`` gives this process's runtime."""

    def __init__(
        self,
        config: Config,
        client: object,
        outbox: str | os.PathLike[str] | None,
        given_id: str | int | None,
    ) -> None:
        self._config = config
        self._outbox = outbox
        self._given_id = given_id
        self._owner = weakref.ref(client)
        self._forked = False
        self._runtimes = PerProcess(self._new_runtime)
        self.runtime = self._runtimes.get
        self.runtime()
        self._forked = True  # as any process must be that makes another

    def _new_runtime(self) -> Runtime:
        config = self._config
        if self._forked:
            config.multiplex.start_afresh()
            runtime = Runtime(config, config.wire.client_id(None), self._owner)
            if self._outbox is not None:
                runtime.closed, runtime.dormant = True, False
                runtime.why_closed = (
                    f"the outbox {self._outbox} belongs to the process that this one was forked from: "
                    "make a client after the fork, with an outbox of its own"
                )
        elif self._outbox is None:
            runtime = Runtime(config, config.client_id, self._owner)
        else:
            from .durable import DurableRuntime  # only now, for the sake of a quick import
            from .outbox import Outbox

            runtime = DurableRuntime(config, Outbox(self._outbox, config.wire, self._given_id), self._owner)
        _runtimes.get()[id(runtime)] = runtime
        exits.watch()
        self._catch_sigterm(runtime)
        return runtime

    def _catch_sigterm(self, runtime: Runtime) -> None:
        if self._config.flush_on_sigterm and not runtime.closed:
            exits.catch_sigterm()

    def connect(self) -> None:
        """Start now, or on first use where threads would endanger the workers that are yet to be forked."""
        runtime = self.runtime()
        self._catch_sigterm(runtime)  # the client may have been made on another thread
        with runtime.lock:
            if runtime.closed:
                raise Closed(runtime.why_closed)
            self._config.running = True
            has_work = runtime.poller or runtime.sender.pending or self._config.handlers
            if forks.will_fork_unsafely() and not has_work:
                runtime.dormant = True
                return
        forks.warn_if_threads_are_unsafe()
        with runtime.lock:
            if not runtime.closed:
                runtime.start()

    def close(self, timeout: float) -> list[Delivery]:
        try:
            return closing.close(self.runtime(), timeout)
        finally:
            if not _flushing_on_sigterm():
                exits.release_sigterm()

    def dropped(self) -> None:
        runtime = None if sys.is_finalizing() else self._runtimes.peek()
        if (
            runtime is not None
            and not runtime.closed
            and (runtime.poller or runtime.sender.pending or runtime.outbox_path)
        ):
            # The collector can run inside any lock, and starting a Thread waits for one.
            _thread.start_new_thread(spawn, ("close", partial(_close_dropped, runtime)))
            warnings.warn(f"unclosed client of {self._config.endpoint.shown}", ResourceWarning, stacklevel=3)


def _close_dropped(runtime: Runtime) -> None:
    log.warning("Closing a client of %s that nothing refers to any more", runtime.config.endpoint.shown)
    closing.close(runtime, DROPPED_FLUSH)


def _open_runtimes() -> list[Runtime]:
    return [runtime for ref in _runtimes.get().valuerefs() if (runtime := ref()) and not runtime.closed]


def _flushing_on_sigterm() -> list[Runtime]:
    return [runtime for runtime in _open_runtimes() if runtime.config.flush_on_sigterm]


def _close_all(ending: exits.Ending) -> None:
    if ending is exits.Ending.SIGTERM:
        runtimes = _flushing_on_sigterm()
        for runtime in runtimes:
            closing.stop_handing_over(runtime)
        closing.close_together(runtimes, exits.SIGTERM_FLUSH)
    else:
        closing.close_together(_open_runtimes(), EXIT_FLUSH)


_runtimes: "PerProcess[weakref.WeakValueDictionary[int, Runtime]]" = PerProcess(weakref.WeakValueDictionary)
exits.at_end(_close_all)
