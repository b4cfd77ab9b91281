"""Drives an exchange in a WSGI request's own thread, where each step simply blocks."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._system.threads import running_handlers
from ..errors import ProtocolError, Retry, TransportError
from ..protocol.messages import Response, ack_weight
from ..signals import exit_signals
from . import hosts, http
from .auth import CLIENT_ID, Login
from .core.exchange import Exchange
from .core.polls import date
from .core.steps import Authenticate, Handle, Handled, Isolate, Record, Step, Transact, Wait, Woke, Write
from .runtime import Runtime
from .waiters import ThreadWaiter

Environ = dict[str, Any]
Read = Callable[[int], bytes]

AUTHENTICATE_KEY = "simpleio.authenticate"  # in the environ: what a test has put in place of the real one


class Headers(Mapping[str, str]):
    """A request's headers, by any capitalisation."""

    def __init__(self, environ: Environ) -> None:
        self._environ = environ

    def __getitem__(self, name: str) -> str:
        key = name.upper().replace("-", "_")
        value: str = self._environ[key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"]
        return value

    def __iter__(self) -> Iterator[str]:
        for key in self._environ:
            if key.startswith("HTTP_") or key in ("CONTENT_TYPE", "CONTENT_LENGTH"):
                yield key.removeprefix("HTTP_").replace("_", "-").title()

    def __len__(self) -> int:
        return sum(1 for _ in self)


class HttpRequest:
    """What ``authenticate`` gets outside a framework: ``headers``, and the WSGI ``environ``."""

    def __init__(self, environ: Environ) -> None:
        self.environ = environ
        self.headers = Headers(environ)


def respond(
    runtime: Runtime,
    login: Login,
    max_held: int | None,
    environ: Environ,
    read: Read,
    before_wait: Callable[[], object] | None,
) -> http.Reply:
    runtime.counts["requests"] += 1
    try:
        if not runtime.store.shared and hosts.has_several_workers(environ):
            raise TransportError(f"memory:// cannot serve from several processes: {http.SHARED_STORES}", 500)
        runtime.serve()
        user = runtime.turns.identify(login)
        headers = Headers(environ)
        body = _read(environ, headers, read, runtime.rules.max_request_size)
        wire, request = http.decode(body, environ.get("QUERY_STRING", ""), headers, runtime.rules)
        if anonymous := user is CLIENT_ID:
            user = request.client
            if request.extra.session is None:  # a request in a session never makes a user
                runtime.anonymous_users.admit(user)
        exchange = runtime.exchange(request, anonymous)
        limit = hosts.max_held(environ, max_held, runtime.waiters.elsewhere) if exchange.hold else 0
        [response] = _Driver(runtime, user, exchange, login, wire.has_acks, limit, before_wait).responses()
        return http.reply(200, wire.encode_response(response, request))
    except http.REFUSALS as error:
        runtime.counts["refused"] += 1
        return http.refusal(error)


def _read(environ: Environ, headers: Headers, read: Read, limit: int) -> bytes | None:
    if environ["REQUEST_METHOD"] == "GET":
        return None
    length = http.declared_length(environ["REQUEST_METHOD"], headers, limit)
    if length is None and not environ.get("wsgi.input_terminated"):
        raise TransportError("Content-Length is required", 411)
    left, chunks = limit + 1 if length is None else length, []
    try:
        while left > 0 and (chunk := read(left)):
            chunks.append(chunk)
            left -= len(chunk)
    except OSError:
        raise ProtocolError("the body could not be read to its end") from None
    if length is not None and left > 0:
        raise ProtocolError("the body is shorter than its Content-Length")
    body = b"".join(chunks)
    http.check_size(len(body), limit)
    return body


class _Driver:
    def __init__(
        self,
        runtime: Runtime,
        user: str,
        exchange: Exchange,
        login: Login,
        replies: bool,
        max_held: int,
        before_wait: Callable[[], object] | None,
    ) -> None:
        self._runtime = runtime
        self._user = user
        self._exchange = exchange
        self._login = login
        self._replies = replies
        self._max_held = max_held
        self._before_wait = before_wait
        self._started = time.monotonic()
        self._waiter: ThreadWaiter | None = None
        self._isolated = False
        self._stop: BaseException | None = None  # what ended the worker in mid-batch

    def responses(self) -> Iterator[Response]:
        waiters, exchange, waiter = self._runtime.waiters, self._exchange, ThreadWaiter()
        if exchange.polls and waiters.enter(self._user, exchange.key, waiter, self._max_held):
            self._waiter = waiter
            self._runtime.store.listen()
        steps, result = exchange.steps(self._waiter is not None), None
        try:
            while True:
                step = steps.send(result)
                if isinstance(step, Write):
                    result = yield step.response
                else:
                    result = self._perform(step)
        except StopIteration:
            return
        finally:
            if self._isolated:
                self._runtime.isolation.release()
            if self._waiter is not None:
                waiters.leave(self._user, exchange.key, waiter)

    def _perform(self, step: Step) -> object:
        runtime = self._runtime
        match step:
            case Transact(action) if self._exchange.request.extra.bye:
                return runtime.transact_in_order(self._user, action)
            case Transact(action):
                return runtime.transact(self._user, action)
            case Handle():
                return self._handle(step)
            case Isolate():
                self._isolated = runtime.isolation.acquire(blocking=False)
                return self._isolated
            case Record(action, later):
                try:
                    return runtime.renewal.record(self._exchange.token, action, later)
                finally:
                    if self._stop is not None:
                        raise self._stop
            case Wait(until):
                return self._wait(until)
            case Authenticate():
                return runtime.turns.still_valid(self._login)
        raise AssertionError(step)

    def _handle(self, step: Handle) -> Handled:
        runtime, client = self._runtime, self._exchange.request.client
        run, owner, user, replies = runtime.handlers.run, runtime.owner, self._user, self._replies
        lease = runtime.renewal.begin(self._exchange.token, user, step.renew)
        until, room, attempt = time.monotonic() + step.seconds, step.room, step.attempt
        when, skew = date(int(step.now * 1000)), step.now - time.time()
        handled = Handled([])
        try:
            with running_handlers():
                for envelope in step.envelopes:
                    if envelope.expires is not None and envelope.expires <= time.time() + skew:
                        break
                    ack = run(owner, envelope, replies, when, user, client, attempt)
                    if isinstance(ack, Retry):
                        handled.retry_after = ack.after
                        break
                    handled.acks.append(ack)
                    if ack.body or ack.error is not None:
                        room -= ack_weight(ack)
                    if room < 0 or lease.lost or time.monotonic() > until:
                        break
                    attempt = 1
        except BaseException as error:  # even if the worker is being stopped, what ran must not run again
            self._stop = error
            handled.stopped, handled.killed = True, signal.SIGABRT in exit_signals(error)
        runtime.counts["handled"] += len(handled.acks)
        return handled

    def _wait(self, until: float) -> Woke:
        if self._waiter is None:
            self._runtime.turned_away(self._max_held)
            return Woke.NO_ROOM
        if self._before_wait is not None:
            self._before_wait()
            self._before_wait = None
        return self._waiter.wait(self._started + until)
