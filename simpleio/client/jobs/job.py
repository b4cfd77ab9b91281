"""One job as its handler sees it, and the call of that handler.

Invariant: whatever the handler raises or returns, the run ends in one report that can be encoded.
"""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from ... import options
from ..._system import forks
from ..._system.log_limits import LogLimiter, kind_of
from ..._system.process import Birthplace
from ...errors import Error, ProtocolError, Reject, Retry
from ...protocol.bodies.codec import Codec
from ...protocol.jobs import MAX_PROGRESS, MAX_RETRY_S, Report
from ...protocol.limits import MAX_ERROR
from ...protocol.messages import NO_BODY, Ack, Failure
from .protocol import Claim


class RunningJob:
    """What a handler of `Client.work` gets. Its methods are safe from any thread.

    ``id`` is the same on every run, ``body`` and ``headers`` are the submitter's, and ``attempt`` is 1, and
    more after a ``Retry`` or a worker's death.
    """

    def __init__(self, claim: Claim, body: Any, runner: "Runner") -> None:
        self.id = claim.job.id
        self.body = body
        self.headers: Mapping[str, str] = claim.job.headers or {}
        self.attempt = claim.job.attempt
        self._claim = claim
        self._runner = runner

    @property
    def cancelled(self) -> bool:
        """Whether to stop: the job was cancelled, the claim is gone, or the client cannot wait any longer."""
        return self._claim.cancelled

    def progress(self, value: Any) -> None:
        """Say how far the job has got. It does not block, and the latest value is sent once a second.

        Raises ``ValueError`` past 4 kB of JSON, and what `Client.send` does for a bad body.
        """
        json = self._runner.codec.encode(value)
        if len(json) > MAX_PROGRESS:
            raise ValueError(f"the progress has {len(json)} bytes, and the limit is {MAX_PROGRESS}")
        if self._runner.birthplace.here:
            self._runner.progress(self._claim, Raw(json))

    def sleep(self, seconds: float) -> None:
        """Block for so long, or until `cancelled` is true."""
        options.seconds("seconds", seconds, zero=True)
        if self._runner.birthplace.here:
            self._runner.sleep(self._claim, seconds)
        else:
            time.sleep(seconds)

    def __repr__(self) -> str:
        state = ", cancelled" * self.cancelled
        return f"<RunningJob {self.id} of {self._runner.queue!r}, attempt {self.attempt}{state}>"


@dataclass(frozen=True, kw_only=True)
class Runner:
    """Runs one queue's handler, without the lock. The last three functions are the worker's."""

    queue: str
    handler: Callable[[RunningJob], object]
    decode: Callable[[Raw], Any]
    codec: Codec
    progress: Callable[[Claim, Raw], None]
    sleep: Callable[[Claim, float], None]
    failed: Callable[[BaseException], None]
    birthplace: Birthplace = field(default_factory=Birthplace)
    log_limiter: LogLimiter = field(default_factory=LogLimiter)

    def run(self, claim: Claim) -> Ack | Retry:
        generation = forks.generation
        try:
            result = self.handler(RunningJob(claim, self.decode(claim.job.body), self))
            return Ack(claim.job.id, self._encode(result, "result"))
        except BaseException as error:  # even KeyboardInterrupt: this thread has nobody to pass it to
            if forks.generation != generation:  # the handler forked, and this is the child
                raise
            return error if isinstance(error, Retry) else self._failure(claim, error)

    def _encode(self, value: object, what: str) -> Raw:
        try:
            return NO_BODY if value is None else Raw(self.codec.encode(value))
        except Exception as error:
            why = error if isinstance(error, Error) else f"it is not JSON: {error}"
            raise ProtocolError(f"the handler did run, but its {what} cannot be sent: {why}") from error

    def _failure(self, claim: Claim, error: BaseException) -> Ack:
        failure, kind = Failure.of(claim.job.id, _text_of(error), error), kind_of(error)
        if isinstance(error, Reject):  # it is an answer, so only what caused it has a traceback to show
            text = "The handler for queue %r refused a job: %r"
            self.log_limiter.log(
                logging.WARNING, text, self.queue, failure.error, error=error.__cause__, kind=kind
            )
            try:
                failure.data = self._encode(getattr(error, "data", None), "Reject's data")
            except Error as why:
                self.log_limiter.log(logging.ERROR, "In a job of queue %r, %s", self.queue, why)
        else:
            text = "Job %s of queue %r failed"
            self.log_limiter.log(logging.ERROR, text, claim.job.id, self.queue, error=error, kind=kind)
        self.failed(error)
        return failure


def report_of(claim: Claim, outcome: Ack | Retry) -> Report:
    if isinstance(outcome, Retry):
        return Report(claim.job.claim, retry=float(min(outcome.after, MAX_RETRY_S)))
    return Report(claim.job.claim, outcome.body, outcome.error, outcome.data)


def _text_of(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    if not (text and isinstance(error, Reject)):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return text[:MAX_ERROR].encode(errors="replace").decode()
