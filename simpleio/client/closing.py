"""The orderly end of a client, within one deadline."""

import logging
import time
from collections.abc import Callable
from functools import partial

from ..delivery import Delivery
from .runtime import Runtime

GOODBYE = 0.5  # seconds; without one, the server only takes longer to see that we have gone
UNHEARD_ACKS = 1.0  # seconds; another implementation may read our last acks and still hold their request
EXIT_STALL = 5.0  # seconds that an exit waits for a server that is reachable and confirms nothing
EXIT_OUTAGE = 1.0  # seconds that it waits for one that is failing; and then for acks


def close(runtime: Runtime, timeout: float) -> list[Delivery]:
    if runtime.dispatcher.is_current and not runtime.closed:
        with runtime.lock:
            runtime.reception.accepting = False
        runtime.dispatcher.submit(partial(_close, runtime, timeout))
        return []
    return _close(runtime, timeout)


def close_together(runtimes: list[Runtime], limit: float) -> None:
    """Close the clients of a process that is ending: wait while they make progress, for ``limit`` seconds."""
    deadline = time.monotonic() + limit
    try:
        for wait in [_hurry(runtime, deadline) for runtime in runtimes]:  # all at once, on one clock
            wait()
    finally:
        for runtime in runtimes:
            left = max(0, deadline - time.monotonic())
            close(runtime, 0 if runtime.link.failures else min(EXIT_OUTAGE, left))


def stop_handing_over(runtime: Runtime) -> None:
    """The program has been halted, so `receive` must not acknowledge a message on its behalf."""
    with runtime.lock:
        if not runtime.config.handlers:
            runtime.engine.closing = True


def _hurry(runtime: Runtime, deadline: float) -> Callable[[], None]:
    with runtime.lock:
        runtime.sender.queue.hurry()
        runtime.link.retry_now()
        runtime.progressed()
        target, confirmed = runtime.sender.next_seq, runtime.counts["confirmed"]
        return partial(_linger, runtime, time.monotonic(), deadline, target, confirmed)


def _linger(runtime: Runtime, progressed: float, deadline: float, target: int, confirmed: int) -> None:
    """Wait for what was sent, while there is progress."""
    with runtime.lock:
        while runtime.poller and (
            runtime.sender.floor < target or (runtime.link.failures and runtime.inbox.owed)
        ):
            now = time.monotonic()
            if confirmed != runtime.counts["confirmed"]:
                confirmed, progressed = runtime.counts["confirmed"], now
            stall = EXIT_OUTAGE if runtime.link.failures else EXIT_STALL
            if now > min(progressed + stall, deadline):
                return
            runtime.changed.wait(0.1)


def _close(runtime: Runtime, timeout: float) -> list[Delivery]:
    deadline = time.monotonic() + timeout
    try:
        with runtime.lock:
            if not runtime.closed:
                _wind_down(runtime, deadline)
    finally:  # Ctrl-C cuts the waiting short, but still closes
        with runtime.lock:
            runtime.closed = runtime.config.closed = True
            runtime.config.running = False
            runtime.engine.gone = True  # a later request would say that what is given up is settled
            left = runtime.give_up()
        runtime.release()
    return left


def _wind_down(runtime: Runtime, deadline: float) -> None:
    engine, sender, inbox, reception = runtime.engine, runtime.sender, runtime.inbox, runtime.reception
    on_dispatcher = runtime.dispatcher.is_current

    def wait(done: Callable[[], object], longest: float = float("inf")) -> None:
        sender.queue.hurry()
        runtime.progressed()
        runtime.changed.wait_for(lambda: done() or runtime.closed, min(longest, deadline - time.monotonic()))

    def flushed() -> bool:
        return not sender.pending or engine.withholding or runtime.poller is None

    sender.queue.duration = 0
    runtime.link.retry_now()
    # Messages still come in, since a handler on the server may need our answer. Their acks need time too.
    wait(flushed, (deadline - time.monotonic()) / 2)
    engine.closing = True
    reception.accepting = False
    wait(lambda: on_dispatcher or not (reception.busy or reception.has_work))
    if runtime.poller is None:  # stay disconnected for messages, but what was handled must not come again
        engine.withholding = True
        if inbox.owed and not runtime.closed:
            runtime.start()
    wait(flushed)
    unheard = engine.session is None and not engine.overlapping
    wait(lambda: not inbox.owed or runtime.poller is None, UNHEARD_ACKS if unheard else float("inf"))
    if engine.session is not None and not runtime.link.doubtful and flushed():
        engine.withholding = True
        wait(runtime.forgotten, GOODBYE)  # after a goodbye the server may forget what it has run
        engine.leaving = runtime.forgotten()
        wait(lambda: not engine.leaving, GOODBYE)
    warn = partial(runtime.afterwards.log, logging.WARNING)
    if inbox.ack_on_arrival and inbox.envelopes:
        warn(
            "Closed with %d confirmed message(s) that will be lost if the process ends now",
            len(inbox.envelopes),
        )
    if (unheard_of := inbox.owed + reception.busy) and not unheard:
        warn("Closed before %d message(s) were acknowledged, so they may be handled again", unheard_of)
