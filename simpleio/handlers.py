"""Routes a message to users' code, and turns what happens there into an ack.

Invariant: every run gives one ack or a `Retry`, and an ack reports success only if users' code ran and did
not raise. A body that cannot be decoded is refused, and so is a message that nobody handles, unless it may be
passed. Otherwise it would block the messages behind it, or its sender would be told of a success that nobody
saw.
"""

import inspect
import logging
import random
import sys
from collections.abc import Callable, Coroutine
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar

from msgspec import Raw

from . import observer, options
from ._system.log_limits import LogLimiter, kind_of
from .errors import Error, ProtocolError, Reject, Retry
from .protocol.bodies import types
from .protocol.bodies.codec import Codec
from .protocol.headers import checked
from .protocol.limits import MAX_ERROR, MAX_EVENT
from .protocol.messages import PASSED, Ack, Acknowledge, Envelope, Failure, Message, no_handler
from .signals import PeerSignals, require_plain, stops_the_worker

Handler = Callable[[Message], Any]
H = TypeVar("H", bound=Handler)
ExceptionTypes = type[Exception] | tuple[type[Exception], ...]

FIRST_RETRY_S, LONGEST_RETRY_S = 0.25, 30.0  # for ``retry_on``; the wait doubles from one to the other


class Unfinished(Exception):
    """A handler is async. Its caller gives this to `Handlers.finish`, or else to `Handlers.refuse_async`."""

    def __init__(
        self, coroutine: Coroutine[Any, Any, Any], envelope: Envelope, replies: bool, attempt: int
    ) -> None:
        self.coroutine = coroutine
        self.envelope = envelope
        self.replies = replies
        self.attempt = attempt
        self.observed: observer.ObservedRun | None = None


class Handlers:
    """The handlers of one client or server. ``owner`` gives the sender of its signals."""

    def __init__(
        self,
        signals: PeerSignals,
        codec: Codec,
        owner: Callable[[], object] = lambda: None,
        *,
        takes_async: bool = False,
    ) -> None:
        self._signals = signals
        self._codec = codec
        self._by_event: dict[str | None, Handler] = {}
        self._decoders: dict[str | None, types.Decode] = {}  # of the handlers that have a ``body=``
        self._retry_on: dict[str | None, ExceptionTypes] = {}
        self._is_async: dict[str | None, bool] = {}
        self._events: frozenset[str | None] = frozenset()
        self._log_limiter = LogLimiter()
        self._takes_async = takes_async
        self.owner = owner

    def __bool__(self) -> bool:
        """Whether any of the user's code would be called for a message."""
        return bool(self._by_event) or self._signals.message.has_receiver_for(self.owner())

    def interest(self) -> frozenset[str | None] | None:
        """The events that the user's code takes, or None for all. It is one object until they change."""
        signal = self._signals.message
        if None in self._by_event or (signal.receivers and signal.has_receiver_for(self.owner())):
            return None
        if len(self._events) != len(self._by_event):
            self._events = frozenset(self._by_event)
        return self._events

    def never_blocks(self, event: str | None) -> bool:
        """Whether `run` would call no plain code of the user's, and so may be called on an event loop."""
        is_async = self._is_async.get(event if event in self._by_event else None, False)
        return is_async and not self._signals.message.receivers

    def on(
        self,
        event: str | None,
        added: Callable[[], object] = lambda: None,
        body: Any = None,
        retry_on: ExceptionTypes = (),
    ) -> Callable[[H], H]:
        if callable(event):
            raise TypeError("write @on() or @on('event'), with the brackets")
        if event is not None:
            options.text("event", event, MAX_EVENT)
        kinds = retry_on if isinstance(retry_on, tuple) else (retry_on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise TypeError(f"retry_on must be a subclass of Exception or a tuple of them, not {retry_on!r}")
        decode = None if body is None else types.decoder(body)

        def register(handler: H) -> H:
            if not (is_async := self._takes_async and inspect.iscoroutinefunction(handler)):
                require_plain(handler)
            if decode is None:
                self._decoders.pop(event, None)
            else:
                self._decoders[event] = decode
            self._retry_on[event], self._is_async[event] = retry_on, is_async
            self._by_event[event] = handler
            added()
            return handler

        return register

    def open(
        self,
        owner: object,
        envelope: Envelope,
        date: str | None,
        user: str | None = None,
        client_id: str | None = None,
        defer: Callable[[Callable[[], object]], object] | None = None,
        attempt: int = 1,
        acknowledge: Acknowledge | None = None,
    ) -> Message | Ack:
        """The message in an envelope or, if its body cannot be decoded, the ack that refuses it.

        A refusal is logged and signalled, which runs users' code. A caller that holds a lock passes
        ``defer``, which gets that action to run later. ``acknowledge`` does the work of `Message.ack`.
        """
        try:
            if envelope.headers:
                _check_headers(envelope.headers)
            body = self._typed_body(envelope) if self._decoders else self._codec.decode(envelope.body)
        except Error as error:
            if defer is None:
                return self._refuse(owner, envelope, error)
            defer(partial(self._refuse, owner, envelope, error))
            return Ack(envelope.id, error=str(error))
        message = Message(envelope.id, envelope.event, body, date, user, client_id, attempt)
        if envelope.headers:
            message.headers = dict(envelope.headers)  # a store may share the envelope's
        if acknowledge is not None:
            message._acknowledge = acknowledge  # type: ignore[attr-defined]
        return message

    def _typed_body(self, envelope: Envelope) -> Any:
        decode = self._decoders.get(envelope.event if envelope.event in self._by_event else None)
        return (
            self._codec.decode(envelope.body) if decode is None else self._codec.decode(envelope.body, decode)
        )

    def run(
        self,
        owner: object,
        envelope: Envelope,
        replies: bool,
        date: str | None,
        user: str | None = None,
        client_id: str | None = None,
        attempt: int = 1,
        acknowledge: Acknowledge | None = None,
        may_pass: bool = False,
        observed: bool = False,
    ) -> Ack | Retry:
        """Handle one message in this thread. Without ``replies``, what its handler returns is dropped."""
        if (watcher := observer.current) is not None and not observed:
            about = replies, date, user, client_id, attempt, acknowledge, may_pass
            side: observer.Side = "client" if user is None else "server"
            run = watcher.handle(side, envelope.event, envelope.event in self._by_event, envelope.headers)
            return _observe(run, partial(self.run, owner, envelope, *about, observed=True))
        message = self.open(owner, envelope, date, user, client_id, None, attempt, acknowledge)
        if isinstance(message, Ack):
            return message
        failures = self._announce(owner, message) if self._signals.message.receivers else None
        handler = self._by_event.get(envelope.event) or self._by_event.get(None)
        if handler is None:
            if failures is None and may_pass:
                return Ack(envelope.id, error=no_handler(envelope.event), outcome=PASSED)
            if failures is None:
                return self._refuse(owner, envelope, ProtocolError(no_handler(envelope.event)))
            return self._failed(envelope, failures[0]) if failures else Ack(envelope.id)
        try:
            reply = handler(message)
        except BaseException as error:
            return self._raised(owner, envelope, error, attempt)
        if reply is None:
            return Ack(envelope.id)
        if type(reply) is CoroutineType and self._takes_async:
            raise Unfinished(reply, envelope, replies, attempt)
        return self._returned(owner, envelope, reply, replies)

    async def finish(self, owner: object, run: Unfinished) -> Ack | Retry:
        if run.observed is not None:
            observed, run.observed, result = run.observed, None, None
            try:
                with observed.active():
                    result = await self.finish(owner, run)
                return result
            finally:
                observed.end(result)
        try:
            reply = await run.coroutine
        except BaseException as error:
            if _is_being_cancelled(error):
                raise
            return self._raised(owner, run.envelope, error, run.attempt)
        return self._returned(owner, run.envelope, reply, run.replies)

    def refuse_async(self, owner: object, run: Unfinished) -> Ack:
        run.coroutine.close()
        why = f"the handler for event {run.envelope.event!r} is async, so it needs ASGI: serve server.asgi"
        ack = self._refuse(owner, run.envelope, ProtocolError(why))
        if run.observed is not None:
            run.observed.end(ack)
        return ack

    def _raised(self, owner: object, envelope: Envelope, error: BaseException, attempt: int) -> Ack | Retry:
        if stops_the_worker(error):
            raise error
        if not isinstance(error, Retry):
            kind = envelope.event, kind_of(error)
            retry_on = self._retry_on[envelope.event if envelope.event in self._by_event else None]
            if isinstance(error, Reject):  # it is an answer, so only what caused it has a traceback to show
                text = "The handler for event %r refused a message: %r"
                self._log_limiter.log(
                    logging.WARNING,
                    text,
                    envelope.event,
                    public_text(error),
                    error=error.__cause__,
                    kind=kind,
                )
            elif isinstance(error, retry_on):
                text = "The handler for event %r failed, and will run again"
                self._log_limiter.log(logging.WARNING, text, envelope.event, error=error, kind=kind)
                return _retry_for(error, attempt)
            else:
                self._log_limiter.log(
                    logging.ERROR, "The handler for event %r failed", envelope.event, error=error, kind=kind
                )
            self._signals.error.emit(owner, error=error)
        return self._failed(envelope, error)

    def _returned(self, owner: object, envelope: Envelope, reply: Any, replies: bool) -> Ack:
        if reply is None or not replies:
            return Ack(envelope.id)
        try:
            return Ack(envelope.id, Raw(self._codec.encode(reply)))
        except Exception as error:
            why = error if isinstance(error, Error) else "it is not JSON"
            refusal = ProtocolError(f"the handler did run, but its reply cannot be sent: {why}")
            refusal.__cause__ = error
            return self._refuse(owner, envelope, refusal)

    def _announce(self, owner: object, message: Message) -> list[BaseException] | None:
        """What the receivers of ``message`` raised, or None if none was called."""
        failures = self._signals.message.offer(owner, message=message)
        for failure in failures or ():
            self._signals.error.emit(owner, error=failure)
        return failures

    def _refuse(self, owner: object, envelope: Envelope, error: Error) -> Ack:
        kind = envelope.event, kind_of(error)
        self._log_limiter.log(
            logging.WARNING, "A message failed: %s", error, error=error.__cause__, kind=kind
        )
        self._signals.error.emit(owner, error=error)
        return Failure.of(envelope.id, str(error), error)

    def _failed(self, envelope: Envelope, error: BaseException) -> Ack | Retry:
        if isinstance(error, Retry):
            return error
        ack = Failure.of(envelope.id, public_text(error), error)
        if isinstance(error, Reject) and getattr(error, "data", None) is not None:
            try:
                ack.data = Raw(self._codec.encode(error.data))
            except Exception as why:
                self._log_limiter.log(logging.ERROR, "A Reject's data cannot be sent: %s", why)
        return ack


def _retry_for(error: BaseException, attempt: int) -> Retry:
    """The wait is shortened at random, or all the messages that one outage stopped would return at once."""
    longest = min(FIRST_RETRY_S * 2 ** min(attempt - 1, 32), LONGEST_RETRY_S)
    retry = Retry(random.uniform(longest / 2, longest))
    retry.__cause__ = error
    return retry


def _check_headers(headers: dict[str, str]) -> None:
    try:
        checked(headers)
    except ValueError as error:
        raise ProtocolError(str(error)) from None


def _observe(run: observer.ObservedRun, handle: Callable[[], Ack | Retry]) -> Ack | Retry:
    try:
        with run.active():
            result = handle()
    except Unfinished as unfinished:
        unfinished.observed = run
        raise
    except BaseException:
        run.end(None)
        raise
    run.end(result)
    return result


def _is_being_cancelled(error: BaseException) -> bool:
    """Whether the loop is ending this task, as opposed to the handler having awaited a cancelled one."""
    asyncio = sys.modules["asyncio"]
    if not isinstance(error, asyncio.CancelledError):
        return isinstance(error, GeneratorExit)
    return bool(getattr(asyncio.current_task(), "cancelling", lambda: 1)())  # Python 3.10 cannot tell


def public_text(error: BaseException) -> str:
    """Only a Reject's text is meant for the sender: any other may hold secrets."""
    why = str(error)[:MAX_ERROR] if isinstance(error, Reject) else "the handler failed"
    return why.encode(errors="replace").decode()
