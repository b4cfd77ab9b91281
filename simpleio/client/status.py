"""Tells the program how the connection is doing, through signals, log lines and counters.

Invariant: ``connected`` and ``disconnected`` fire in turn, and an outage is logged once when it starts and
once when it ends, however many requests fail. Receivers and logging handlers are users' code, so they are
only queued here, and run after the lock is released.
"""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from .._system.threads import Afterwards, Dispatcher
from ..errors import Error
from ..signals import Signal
from .config import Config
from .link.retry import RetryState
from .mailbox.attempts import Attempt, AttemptReport


class Status:
    """A part of the runtime. Its methods need the lock."""

    def __init__(
        self, retry: RetryState, config: Config, dispatcher: Dispatcher, afterwards: Afterwards
    ) -> None:
        self.requests = 0
        self.errors = 0
        self._retry = retry
        self._config = config
        self._signals = config.signals
        self._dispatcher = dispatcher
        self._afterwards = afterwards
        self._announced = False  # which of `connected` and `disconnected` fired last
        self._outage_logged = False

    def began(self, attempt: Attempt) -> None:
        self.requests += 1
        multiplex = self._config.multiplex
        if multiplex.signals.messages.receivers and (batch := [*attempt.request.acks, *attempt.items]):
            self._dispatcher.submit(partial(multiplex.signals.messages.emit, multiplex, messages=batch))

    def ended(self, report: AttemptReport) -> None:
        if report.error is not None:
            self.count_error(report.error)
        self.announce()
        self._log_outage()
        if report.missed:
            self.missed()

    def missed(self) -> None:
        text = "%s may have had messages that this client did not handle"
        self._afterwards.log(logging.WARNING, text, self._config.endpoint.shown)
        self._dispatcher.submit(self._afterwards.run)  # no request need be ending, after which a lane would
        self._emit(self._signals.missed)

    def count_error(self, error: Error) -> None:
        self.errors += 1
        self.signal_error(error)

    def signal_error(self, error: BaseException) -> None:
        """It needs no lock, so a job's thread may call it."""
        self._emit(self._signals.error, error=error)

    def announce(self) -> None:
        """Fire ``connected`` or ``disconnected``, if that has changed."""
        if self._announced != self._retry.connected:
            self._announced = not self._announced
            self._emit(self._signals.connected if self._announced else self._signals.disconnected)

    def _log_outage(self) -> None:
        retry = self._retry
        if not self._outage_logged and retry.in_outage:
            self._outage_logged = True
            self._afterwards.log(logging.WARNING, "Retrying until it works: %s", retry.last_error)
        elif self._outage_logged and not retry.doubtful:
            self._outage_logged = False
            self._afterwards.log(logging.INFO, "Connected to %s again", self._config.endpoint.shown)

    def _emit(self, signal: Signal, **arguments: Any) -> None:
        if signal.receivers:
            with suppress(RuntimeError):  # no thread can be started: it fires later, and the lane lives on
                self._dispatcher.submit(lambda: signal.emit(self._config.handlers.owner(), **arguments))
