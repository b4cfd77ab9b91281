"""Drives an exchange in a WSGI request's own thread, where each step simply blocks."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from ..._foreign import web_servers
from ...errors import ProtocolError, StoreError, TransportError
from ...protocol.messages import Request
from ...protocol.wire import Wire
from ..inbound.handling import HandlerSteps
from ..runtime import Runtime
from ..steps import Gather, Handle, Isolate, Record, Step, Transact, Wait, Woke, Write
from . import replies
from .auth import AUTHENTICATE_KEY, CLIENT_ID, Authenticate, Login, Reload, login_failure
from .host_threads import host_threads
from .waiters import ThreadWaiter

Environ = dict[str, Any]
Read = Callable[[int], bytes]
Body = bytes | Generator[bytes, None, None]

#: Seconds after an event at which a comment follows. WSGI shows that a client has gone only when a write
#: fails, and the first write after it has gone succeeds. Until we know, refusals wait for that client.
PROBE_AFTER = 1.0


@lru_cache(maxsize=256)
def _environ_key(header: str) -> str:
    key = header.upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"


class Headers(Mapping[str, str]):
    """A request's headers, by any capitalisation."""

    def __init__(self, environ: Environ) -> None:
        self._environ = environ

    def __getitem__(self, name: str) -> str:
        value: str = self._environ[_environ_key(name)]
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self._environ.get(_environ_key(name), default)  # the inherited one is slow for absent names

    def __iter__(self) -> Iterator[str]:
        for key in self._environ:
            if key.startswith("HTTP_") or key in ("CONTENT_TYPE", "CONTENT_LENGTH"):
                yield key.removeprefix("HTTP_").replace("_", "-").title()

    def __len__(self) -> int:
        return sum(1 for _ in self)


class HttpRequest:
    """What ``authenticate`` gets outside a framework: ``headers``, ``cookies`` and the WSGI ``environ``."""

    def __init__(self, environ: Environ) -> None:
        self.environ = environ
        self.headers = Headers(environ)

    @cached_property
    def cookies(self) -> dict[str, str]:
        return replies.cookies(self.headers)


@dataclass(slots=True)
class Site:
    """How one request meets the site that hosts us. `Server.respond` describes the fields."""

    environ: Environ
    request: object
    read: Read
    reload: Reload | None = None
    release: Callable[[], object] | None = None
    before_wait: Callable[[], object] | None = None
    streams: bool = False


def respond(
    runtime: Runtime, authenticate: Authenticate, max_held: int | None, site: Site
) -> tuple[int, replies.Headers, Body]:
    environ = site.environ
    runtime.counts["requests"] += 1
    try:
        if not runtime.store.shared and web_servers.has_several_workers(environ):
            raise replies.several_workers()
        runtime.serve()
        driver = _Driver(runtime, site, environ.get(AUTHENTICATE_KEY, authenticate))
        driver.identify()
        headers = Headers(environ)
        body = _read(environ, headers, site.read, runtime.rules.max_request_size)
        return driver.answer(
            *replies.decode(body, environ.get("QUERY_STRING", ""), headers, runtime.rules), max_held
        )
    except replies.REFUSALS as error:
        runtime.counts["refused"] += 1
        return replies.refusal(error)


def _read(environ: Environ, headers: Headers, read: Read, limit: int) -> bytes | None:
    if environ["REQUEST_METHOD"] == "GET":
        return None
    length = replies.declared_length(environ["REQUEST_METHOD"], headers, limit)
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
    replies.check_size(len(body), limit)
    return body


class _Driver:
    def __init__(self, runtime: Runtime, site: Site, authenticate: Authenticate) -> None:
        self._runtime = runtime
        self._site = site
        self._authenticate = authenticate
        self._login = Login(runtime.rules)
        self._started = time.monotonic()
        self._waiter: ThreadWaiter | None = None
        self._waited = False
        self._max_held = 0
        self._threads = host_threads.get()

    # The login

    def identify(self) -> None:
        release = self._site.release
        if release is None:
            self._log_in()
        else:
            with self._runtime.turns.login(release):
                self._log_in()

    def _log_in(self) -> None:
        try:
            self._login.note(self._authenticate(self._site.request))
        except Exception:
            raise login_failure() from None
        self._login.require_user()

    def _still_valid(self) -> bool:
        if not self._login.stale:
            return True
        reload = self._site.reload or (lambda: contextlib.nullcontext(self._site.request))
        with self._runtime.turns.checks, self._login.later_check(), reload() as request:
            self._login.note_again(self._authenticate(request))
        return self._login.valid

    # The exchange

    def answer(self, wire: Wire, request: Request, max_held: int | None) -> tuple[int, replies.Headers, Body]:
        runtime, anonymous = self._runtime, self._login.user is CLIENT_ID
        self._user = request.client if anonymous else self._login.user
        if runtime.admission.is_needed(request, anonymous):
            runtime.admission.admit(self._user, request, anonymous)
        self._wire = wire
        self._exchange = runtime.exchange(self._user, request, anonymous, self._site.streams)
        self._handler_steps = HandlerSteps(runtime, self._user, self._exchange, wire.has_acks)
        writes = self._writes(max_held)
        if (whole := next(writes)) is None:
            return 200, replies.stream_headers(), writes
        writes.close()
        return replies.reply(200, whole)

    def _hold(self, waiter: ThreadWaiter, chosen: int | None) -> bool:
        """Take a place for this poll, if a thread can be spared.

        No lock spans a process's servers. So each looks at the others again once it has taken its place, and
        of two that reach for the last one, at least one sees the other and steps back.
        """
        runtime, exchange, waiters = self._runtime, self._exchange, self._runtime.waiters
        elsewhere, capacity, limit = waiters.elsewhere, None, 0
        if exchange.hold:
            capacity = web_servers.capacity(self._site.environ)
            limit = self._max_held = web_servers.max_held(capacity, chosen, elsewhere)
            needed = 1 if waiters.holds(self._user, exchange.key) else 2  # one stays free
            if self._threads.worker.is_retiring() or self._threads.free(capacity or math.inf) < needed:
                limit = 0
        if not runtime.hold(self._user, exchange, waiter, limit):
            return False
        if waiters.elsewhere > elsewhere:
            self._max_held = web_servers.max_held(capacity, chosen, waiters.elsewhere)
            if waiters.count > self._max_held:
                waiters.leave(self._user, exchange.key, waiter)
                return False
        self._threads.hold(waiter, capacity or math.inf)
        return True

    def _writes(self, max_held: int | None) -> Generator[Any, None, None]:
        """First the whole body, or None for a stream; then each of its events."""
        runtime, exchange, waiter = self._runtime, self._exchange, ThreadWaiter()
        streaming, result, probe_at = False, None, None
        stream_limits = contextlib.ExitStack()
        try:
            if exchange.polls and self._hold(waiter, max_held):
                self._waiter = waiter
            steps = exchange.steps(self._waiter is not None)
            while True:
                step = steps.send(result)
                if isinstance(step, Write):
                    if step.more and not streaming:
                        streaming = True
                        self._before_wait()
                        patience = runtime.rules.offline_after
                        stream_limits.enter_context(web_servers.limited_stalls(self._site.environ, patience))
                        yield None
                    data, result = self._wire.encode_response(step.response, exchange.request), None
                    probe_at = time.monotonic() + PROBE_AFTER if step.response.envelopes else probe_at
                    yield replies.event(data) if streaming else data
                    del data  # an idle stream keeps no batch alive
                    continue
                if probe_at is not None and isinstance(step, Wait) and probe_at < self._started + step.until:
                    if (result := waiter.wait(probe_at)) is not Woke.TIMEOUT:
                        continue
                    probe_at = None
                    yield b":\n\n"
                result = self._perform(step)
        except StopIteration:
            return
        except GeneratorExit:
            if streaming and not runtime.closed:
                with contextlib.suppress(StoreError):
                    runtime.transact(self._user, exchange.hang_up)
        except replies.REFUSALS:
            if not streaming:  # or else the client's next request is told
                raise
        finally:
            stream_limits.close()
            self._handler_steps.close()
            self._threads.handling.pop(self, None)
            if self._waiter is not None:
                del self._threads.held[waiter]
                runtime.waiters.leave(self._user, exchange.key, waiter)

    def _perform(self, step: Step) -> Any:
        runtime = self._runtime
        match step:
            case Transact(action):
                return runtime.transact(self._user, action)
            case Wait(until):
                if self._waiter is None:
                    if not self._threads.worker.is_retiring():
                        runtime.turned_away(self._max_held)
                    return Woke.NO_ROOM
                self._before_wait()
                return self._waiter.wait(self._started + until)
            case Gather():
                return time.sleep(max(0, step.seconds(time.monotonic() - self._started)))
            case Handle():
                self._threads.handling.setdefault(self, time.monotonic())
                return self._handler_steps.begin(step).run()
            case Isolate():
                return self._handler_steps.isolate()
            case Record():
                return self._handler_steps.record(step)
        return self._still_valid()

    def _before_wait(self) -> None:
        if not self._waited and self._site.before_wait is not None:
            self._waited = True
            self._site.before_wait()
