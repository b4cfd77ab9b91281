"""Carries out a request's steps under WSGI, in its own thread, where each simply blocks."""

import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import cached_property, lru_cache
from types import CoroutineType
from typing import Any

from ..._foreign import web_servers
from ...errors import ProtocolError, StoreError, TransportError
from ..steps import (
    Ask,
    AskAgain,
    Detach,
    Gather,
    Listen,
    ReadBody,
    RunHandlers,
    Step,
    TooLateToRefuse,
    Transact,
    UseStore,
    WaitForNews,
    Woke,
    Write,
)
from . import replies
from .auth import AUTHENTICATE_KEY, Authenticate, Reload
from .gateway import Gateway
from .host_threads import host_threads
from .waiters import ThreadWaiter

Environ = dict[str, Any]
Read = Callable[[int], bytes]
Body = bytes | Generator[bytes, None, None]

#: In an environ: a test's `Await`, without which async handlers and hooks are refused.
AWAIT_KEY = "simpleio.await"

#: Seconds after an event at which a comment follows. WSGI shows that a client has gone only when a write
#: fails, and the first write after it has gone succeeds. Until we know, refusals wait for that client.
PROBE_AFTER_S = 1.0


@lru_cache(maxsize=256)
def _environ_key(header: str) -> str:
    key = header.upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"


class EnvironHeaders(Mapping[str, str]):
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
        self.headers = EnvironHeaders(environ)

    @cached_property
    def cookies(self) -> dict[str, str]:
        return replies.cookies(self.headers)


class WsgiSite:
    """How one request meets the site that hosts us. `Server.respond` describes the arguments."""

    def __init__(
        self,
        environ: Environ,
        request: object,
        read: Read,
        reload: Reload | None = None,
        release: Callable[[], object] | None = None,
        before_wait: Callable[[], object] | None = None,
        streams: bool = False,
    ) -> None:
        self.environ, self.request, self.read, self.streams = environ, request, read, streams
        self.reload, self.release, self.before_wait = reload, release, before_wait
        self.method: str = environ["REQUEST_METHOD"]
        self.query: str = environ.get("QUERY_STRING", "")
        self.headers: Mapping[str, str] = EnvironHeaders(environ)
        self.authenticate: Authenticate | None = environ.get(AUTHENTICATE_KEY)

    def check_web_server(self, store_is_shared: bool) -> None:
        if not store_is_shared and web_servers.has_several_workers(self.environ):
            raise replies.several_workers()


def respond(gateway: Gateway, site: WsgiSite) -> tuple[int, replies.HeaderList, Body]:
    early = gateway.browsers.answer(site.method, site.query, site.headers)
    status, headers, body = early or _WsgiDriver(gateway, site).answer()
    return status, headers + gateway.browsers.cors_headers(site.headers), body


def _read(environ: Environ, read: Read, length: int | None, limit: int) -> bytes:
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


class _WsgiDriver:
    def __init__(self, gateway: Gateway, site: WsgiSite) -> None:
        self._gateway = gateway
        self._runtime = gateway.runtime()
        self._site = site
        self._started = time.monotonic()
        self._listen: Listen | None = None
        self._waiter: ThreadWaiter | None = None  # while it has a place
        self._waited = False
        self._max_held = 0
        self._threads = host_threads.get()

    def answer(self) -> tuple[int, replies.HeaderList, Body]:
        parts = self._parts()
        whole: replies.Reply | None = next(parts)
        if whole is None:
            return 200, replies.stream_headers(), parts
        parts.close()
        return whole

    def _parts(self) -> Generator[Any, None, None]:
        """The whole reply; or else None, and then each part of a stream."""
        steps = self._gateway.steps(self._runtime, self._site)
        stream_limits: contextlib.ExitStack | None = None  # once it is a stream
        probe_at = math.inf
        try:
            step = next(steps)
            while True:
                if type(step) is Write:
                    if stream_limits is None:
                        stream_limits = self._begin_stream()
                        yield None
                    if step.awaits_answer:
                        probe_at = time.monotonic() + PROBE_AFTER_S
                    yield step.data
                    step = next(steps)
                    continue
                if type(step) is WaitForNews and self._waiter and probe_at < self._started + step.until:
                    if (woke := self._waiter.wait(probe_at)) is not Woke.TIMEOUT:
                        step = steps.send(woke)
                        continue
                    probe_at = math.inf
                    yield b":\n\n"
                try:
                    result = self._perform(step)
                except BaseException as error:
                    is_late = stream_limits is not None and isinstance(error, replies.REFUSALS)
                    step = steps.throw(TooLateToRefuse() if is_late else error)
                else:
                    step = steps.send(result)
        except StopIteration as end:
            reply = end.value
        except GeneratorExit:  # how WSGI tells of a hang-up
            if self._listen is not None and self._listen.at_hang_up is not None and not self._runtime.closed:
                with contextlib.suppress(StoreError):
                    self._perform(self._listen.at_hang_up)
            raise
        finally:
            if stream_limits is not None:
                stream_limits.close()
            self._leave()
            steps.close()
        if stream_limits is None:
            yield reply

    def _perform(self, step: Step) -> object:
        """Not a ``match``, which would add a tenth to the cost of a request."""
        runtime, site = self._runtime, self._site
        if type(step) is Transact:
            return runtime.transact(step.key, step.action)
        if type(step) is Ask:
            if site.release is None:
                return self._call_hook(step.hook, *step.arguments)
            with runtime.turns.login(site.release):
                return self._call_hook(step.hook, *step.arguments)
        if type(step) is ReadBody:
            return _read(site.environ, site.read, step.length, step.limit)
        if type(step) is Listen:
            return self._hold(step)
        if type(step) is WaitForNews:
            if self._listen is None or self._waiter is None:
                if not self._threads.worker.is_retiring():
                    runtime.turned_away(self._max_held)
                return Woke.NO_ROOM
            self._before_wait()
            woke = self._waiter.wait(self._started + step.until)
            # A job that is given to a dead worker waits a minute. A message is only handed out again.
            is_gone = self._listen.line is not None and web_servers.has_hung_up(site.environ)
            return Woke.RELEASED if is_gone else woke
        if type(step) is Detach:  # nothing cancels a thread
            return None
        if type(step) is RunHandlers:
            self._threads.handling.setdefault(self, time.monotonic())
            return step.handlers.run(site.environ.get(AWAIT_KEY))
        if type(step) is UseStore:
            return step.job()
        if type(step) is Gather:
            time.sleep(max(0, step.seconds(time.monotonic() - self._started)))
            return None
        if type(step) is AskAgain:
            reload = site.reload or (lambda: contextlib.nullcontext(site.request))
            with runtime.turns.checks, reload() as request:
                return self._call_hook(step.hook, request)
        raise AssertionError(step)

    def _call_hook(self, hook: Callable[..., object], *arguments: object) -> object:
        if not isinstance(result := hook(*arguments), CoroutineType):
            return result
        if (wait_for := self._site.environ.get(AWAIT_KEY)) is None:
            result.close()
            raise TypeError("an async hook needs ASGI: serve server.asgi, or use Django's async_view")
        return wait_for(result)

    def _hold(self, listen: Listen) -> bool:
        """Take a place for this request, if a thread can be spared.

        No lock spans a process's servers. So each looks at the others again once it has taken its place, and
        of two that reach for the last one, at least one sees the other and steps back.
        """
        waiters, waiter, chosen = self._runtime.waiters, ThreadWaiter(), self._gateway.max_held
        elsewhere, capacity, limit = waiters.elsewhere, None, 0
        if listen.seconds:
            capacity = web_servers.capacity(self._site.environ)
            limit = self._max_held = web_servers.max_held(capacity, chosen, elsewhere)
            needed = 1 if waiters.holds(listen.name) else 2  # one stays free
            if self._threads.worker.is_retiring() or self._threads.free(capacity or math.inf) < needed:
                limit = 0
        if not self._runtime.hold(listen, waiter, limit):
            return False
        if waiters.elsewhere > elsewhere:
            self._max_held = web_servers.max_held(capacity, chosen, waiters.elsewhere)
            if waiters.count > self._max_held:
                waiters.leave(listen.name, waiter)
                return False
        self._threads.hold(waiter, capacity or math.inf)
        self._listen, self._waiter = listen, waiter
        return True

    def _leave(self) -> None:
        self._threads.handling.pop(self, None)
        if self._listen is not None and self._waiter is not None:
            del self._threads.held[self._waiter]
            self._runtime.waiters.leave(self._listen.name, self._waiter)

    def _begin_stream(self) -> contextlib.ExitStack:
        self._before_wait()
        limits = contextlib.ExitStack()
        limits.enter_context(
            web_servers.limited_stalls(self._site.environ, self._runtime.rules.offline_after)
        )
        return limits

    def _before_wait(self) -> None:
        if not self._waited and self._site.before_wait is not None:
            self._waited = True
            self._site.before_wait()
