"""A client's runtime in each process, and its end there if nobody closes it."""

import _thread
import atexit
import logging
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from functools import partial

from .. import forks
from ..process import PerProcess
from ..threads import spawn
from . import closing
from .config import Config
from .runtime import Runtime

log = logging.getLogger("simpleio")

DROPPED_FLUSH = 60.0  # seconds that a dropped client gets, in the background, for what it was given
EXIT_FLUSH = 30.0  # seconds that an exit waits at most, while messages keep being confirmed
EXIT_STALL = 5.0  # seconds that it waits for a server that is reachable and confirms nothing
EXIT_OUTAGE = 1.0  # seconds that it waits for one that is failing; and then for acks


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
        _runtimes.get().add(runtime)
        return runtime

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


class _Runtimes:
    """Those of one process, to be closed at its exit."""

    def __init__(self) -> None:
        self._all: weakref.WeakValueDictionary[int, Runtime] = weakref.WeakValueDictionary()
        # A child of multiprocessing skips atexit, and forgets the finalisers of its own imports.
        if (util := sys.modules.get("multiprocessing.util")) is not None:
            util.register_after_fork(self, _Runtimes._hook)
            if util.process.parent_process() is not None:
                self._hook()

    def _hook(self) -> None:
        sys.modules["multiprocessing.util"].Finalize(None, _exit_after_threads, exitpriority=-100)

    def add(self, runtime: Runtime) -> None:
        self._all[id(runtime)] = runtime
        util = sys.modules.get("multiprocessing.util")
        if util is not None and util.process.current_process().daemon and len(self._all) == 1:
            log.warning(
                "This is a daemonic process, which its parent kills without notice (as `with Pool()` does): "
                "call client.flush() before a task returns"
            )

    def close(self) -> None:
        runtimes = [runtime for ref in self._all.valuerefs() if (runtime := ref()) and not runtime.closed]
        try:
            for wait in [_hurry(runtime) for runtime in runtimes]:  # all at once, on one clock
                wait()
        finally:
            for runtime in runtimes:
                closing.close(runtime, 0 if runtime.link.failures else EXIT_OUTAGE)


def _hurry(runtime: Runtime) -> Callable[[], None]:
    with runtime.lock:
        runtime.sender.queue.hurry()
        runtime.link.retry_now()
        runtime.progressed()
        return partial(
            _linger, runtime, time.monotonic(), runtime.sender.next_seq, runtime.counts["confirmed"]
        )


def _linger(runtime: Runtime, started: float, target: int, confirmed: int) -> None:
    """Wait for what was sent, while there is progress."""
    progressed = started
    with runtime.lock:
        while runtime.poller and (
            runtime.sender.floor < target or (runtime.link.failures and runtime.inbox.owed)
        ):
            now = time.monotonic()
            if confirmed != runtime.counts["confirmed"]:
                confirmed, progressed = runtime.counts["confirmed"], now
            stall = EXIT_OUTAGE if runtime.link.failures else EXIT_STALL
            if now > min(progressed + stall, started + EXIT_FLUSH):
                return
            runtime.changed.wait(0.1)


def _exit_after_threads() -> None:
    """multiprocessing may run its finalisers before it waits for the child's other threads."""
    own = (threading.current_thread(), threading.main_thread())
    others = [thread for thread in threading.enumerate() if not thread.daemon and thread not in own]

    def finish() -> None:
        for thread in others:
            thread.join()
        _exit()

    if others:
        threading.Thread(target=finish, name="simpleio-exit", daemon=False).start()
    else:
        _exit()


def _exit() -> None:
    if (runtimes := _runtimes.peek()) is not None:
        runtimes.close()


_runtimes = PerProcess(_Runtimes)
forks.last_words.append(_exit)
atexit.register(_exit)  # now, so that the program's own exit functions run first and can still send
