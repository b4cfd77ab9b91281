"""Keeps a logging handler that calls ``send`` from feeding itself.

Such a handler turns a record into a message, and a message can cause a record: urllib3 logs the request
that carries it, its handler fails, or nobody reads why it failed. Unchecked, one record would go round
for ever, as fast as the network allows. The loop can pass through a ``QueueListener``'s thread or another
process, so we cannot always tell which messages are records. The rule is therefore kept where records
are made: **whatever can be logged once for each message or request goes through a `LogLimiter`.** That lets
a burst pass, and then one a minute. A loop uses the burst up, loses its next record, and so ends.

Each client, server and wrangler has limiters of its own. One filter on the logger would let a flood in one
hide the first failure in another, and in every later test of a user's suite.

Code that is not ours can log during a request too, such as an ``auth`` hook. We cannot limit its records,
so a client limits the sends that are made from inside a request instead.
"""

import logging
import time
from collections.abc import Hashable
from contextvars import ContextVar

log = logging.getLogger("simpleio")

BURST = 30  # of one kind, that pass before the rest are thinned out
INTERVAL_S = 60.0  # in which one more is earned; a loop is only ended if it is faster than this
MAX_KINDS = 256  # a peer chooses the names of events, so the table of kinds needs a bound


class LogLimiter:
    """A token bucket for each kind of record. It takes no lock, since a race only miscounts by one."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, tuple[float, float, int]] = {}  # credit, when, and how many were held

    def admit(self, kind: Hashable) -> str | None:
        """None if this one must be left out. Otherwise, what to add to its text about those that are."""
        now = time.monotonic()
        if kind not in self._kinds and len(self._kinds) >= MAX_KINDS:
            self._kinds.clear()
        credit, then, left_out = self._kinds.get(kind, (BURST, now, 0))
        credit = min(BURST, credit + (now - then) / INTERVAL_S)
        if credit < 1:
            self._kinds[kind] = credit, now, left_out + 1
            return None
        self._kinds[kind] = credit - 1, now, 0
        if left_out:
            return f" ({left_out} more like this were not logged)"
        return " (more like this are logged once a minute)" if credit < 2 else ""

    def log(
        self,
        level: int,
        text: str,
        *values: object,
        error: BaseException | None = None,
        kind: Hashable = None,
    ) -> None:
        """Log, with the traceback of ``error``, unless too many have had this text and ``kind``."""
        if log.isEnabledFor(level) and (note := self.admit((text, kind))) is not None:
            log.log(level, text + note, *values, exc_info=error, stacklevel=2)


def kind_of(error: BaseException) -> Hashable:
    """Two failures are alike if one line raised both, with one type. A flood of one must not hide another."""
    trace = error.__traceback__
    if trace is None:
        return type(error).__name__
    while trace.tb_next is not None:
        trace = trace.tb_next
    return type(error).__name__, trace.tb_frame.f_code.co_filename, trace.tb_lineno


#: On a client's network thread, while it makes a request: that client's limiter.
requesting: ContextVar[LogLimiter | None] = ContextVar("simpleio.requesting", default=None)


def limit_request_lines() -> None:
    """Have urllib3's lines about our own requests limited. Those about the program's requests all pass."""
    logging.getLogger("urllib3.connectionpool").addFilter(_admit_request_line)  # adding it again does nothing


def _admit_request_line(record: logging.LogRecord) -> bool:
    log_limiter = requesting.get()
    if log_limiter is None:
        return True
    note = log_limiter.admit(record.lineno)
    if note:
        record.msg = f"{record.msg}{note}"
    return note is not None
