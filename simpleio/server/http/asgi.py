"""Drives an exchange on an event loop, where a held request costs no thread.

A client that hangs up ends a wait, and nothing else. A request that brings messages runs in a task of its
own, so that a framework which cancels ours cannot come between a handler and the record of its result.

A request's response starts before it is held. Middleware writes its cookies then, and by the end of the wait
they could undo a logout.
"""

import asyncio
import inspect
import sys
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from ..._foreign import web_servers
from ...errors import Closed, ProtocolError, StoreError, TransportError
from ...protocol.messages import Request
from ...protocol.wire import Wire
from ..inbound.handling import HandlerSteps
from ..runtime import Runtime
from ..steps import Authenticate as Check
from ..steps import Gather, Handle, Isolate, Record, Step, Transact, Wait, WaitFailed, Woke, Write
from . import replies
from .auth import AUTHENTICATE_KEY, CLIENT_ID, Authenticate, Login, login_failure, never_blocks
from .browsers import Browsers
from .event_loop import Host, LoopWaiter, Pool, detach
from .outflows import WATCH_FROM, Outflow

T = TypeVar("T")
Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
Body = bytes | AsyncGenerator[bytes, None]

MAX_HELD = 100_000


class Headers(Mapping[str, str]):
    """A request's headers, by any capitalisation."""

    def __init__(self, pairs: list[tuple[bytes, bytes]]) -> None:
        self._values: dict[bytes, bytes] = {}
        for given, value in pairs:
            name = given.lower()  # the specification only recommends that a server does so
            if (earlier := self._values.get(name)) is not None:
                value = earlier + (b"; " if name == b"cookie" else b", ") + value
            self._values[name] = value

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower().encode()].decode("latin-1")

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name.lower().encode())  # quicker than the inherited one, for absent names
        return default if value is None else value.decode("latin-1")

    def __iter__(self) -> Iterator[str]:
        return (name.decode("latin-1").title() for name in self._values)

    def __len__(self) -> int:
        return len(self._values)


class AsgiRequest:
    """What ``authenticate`` gets outside a framework: ``headers``, ``cookies`` and the ASGI ``scope``."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.headers = Headers(scope["headers"])

    @cached_property
    def cookies(self) -> dict[str, str]:
        return replies.cookies(self.headers)


class Site:
    """How one request meets the site that hosts us. A framework's view overrides what it needs."""

    streams = True
    holds = True  # false where a held request would occupy one of the site's threads after all
    starts_early = True  # false where the view itself keeps a held request from setting cookies
    borrows = False  # whether an async `authenticate` takes something scarce, which `release` gives back
    lends_to_handlers = False  # whether they use what ends with the request, which must then wait for them

    def __init__(self, request: Any, method: str, query: str, receive: Receive) -> None:
        self.request = request  # for `authenticate`; it has ``headers``
        self.method = method
        self.query = query
        self._receive = receive

    async def read(self, limit: int) -> bytes:
        body = bytearray()  # joining a list would take 80 bytes for each chunk, however small
        while True:
            event = await self._receive()
            if event["type"] != "http.request":
                raise ProtocolError("the body could not be read to its end")
            chunk: bytes = event.get("body", b"")
            replies.check_size(len(body) + len(chunk), limit)
            if not event.get("more_body"):
                return b"".join((body, chunk)) if body else chunk
            body += chunk

    async def hang_up(self) -> None:
        """Return when the client has gone."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    def reloaded(self) -> AbstractContextManager[object]:
        """The request with nothing cached, for a second run of ``authenticate``."""
        return nullcontext(self.request)

    def call(self, job: Callable[[], T]) -> T:
        """Run the site's plain code, on one of our threads."""
        return job()

    async def prepare(self) -> None:
        """The site's async code is about to run."""

    async def release(self) -> None:
        """Give back what the site's async code has borrowed."""

    async def before_wait(self) -> None:
        """This request is about to be held."""


class _BesideDjango(Site):
    """A request that Django does not see, although the site's code may use its ORM."""

    def call(self, job: Callable[[], T]) -> T:
        try:
            return job()
        finally:
            _django_orm().release_connections()

    async def prepare(self) -> None:
        await _django_orm().drop_dead_connections()


@cache
def _django_orm() -> Any:
    from ..._foreign import django_orm

    return django_orm


def _host_of(runtime: Runtime) -> Host:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        raise TransportError(
            "simpleio needs asyncio: use the web server's asyncio worker, not trio", 500
        ) from None
    if (host := runtime.hosts.get(loop)) is None:
        host = runtime.hosts[loop] = Host(runtime.waiters)
    return host


class Application:
    """A server as an ASGI application."""

    def __init__(
        self,
        runtime: Callable[[], Runtime],
        authenticate: Authenticate,
        max_held: int | None,
        browsers: Browsers,
    ) -> None:
        self._browsers = browsers
        self._runtime = runtime
        self._authenticate = authenticate
        self._max_held = MAX_HELD if max_held is None else max_held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            while (await receive())["type"] == "lifespan.startup":
                await send({"type": "lifespan.startup.complete"})
            self._runtime().waiters.release_all()
            return await send({"type": "lifespan.shutdown.complete"})
        if scope["type"] == "websocket":
            await receive()
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            raise ValueError(f"simpleio serves HTTP, not {scope['type']!r}")
        kind = _BesideDjango if "django.db" in sys.modules else Site
        site = kind(AsgiRequest(scope), scope["method"], scope["query_string"].decode("latin-1"), receive)
        status, headers, body = await self.respond(site, scope.get(AUTHENTICATE_KEY))
        pairs = [(name.lower().encode(), value.encode("latin-1")) for name, value in headers]
        try:
            await send({"type": "http.response.start", "status": status, "headers": pairs})
            del headers, pairs
            if not isinstance(body, bytes):
                async for event in body:
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                    del event  # an idle stream keeps no batch alive
            await send({"type": "http.response.body", "body": body if isinstance(body, bytes) else b""})
        except OSError:  # the client has gone
            pass
        finally:
            if not isinstance(body, bytes):
                await body.aclose()

    async def respond(
        self, site: Site, authenticate: Authenticate | None = None
    ) -> tuple[int, replies.Headers, Body]:
        early = self._browsers.answer(site.method, site.query, site.request.headers)
        status, headers, body = early or await self._exchange(site, authenticate)
        return status, headers + self._browsers.cors_headers(site.request.headers), body

    async def _exchange(
        self, site: Site, authenticate: Authenticate | None
    ) -> tuple[int, replies.Headers, Body]:
        runtime, headers = self._runtime(), site.request.headers
        runtime.counts["requests"] += 1
        try:
            if not runtime.store.shared and web_servers.worker_count() > 1:
                raise replies.several_workers()
            runtime.serve()
            driver = _Driver(runtime, site, authenticate or self._authenticate, self._max_held)
            await driver.identify()
            body = None
            if site.method != "GET":
                replies.declared_length(site.method, headers, runtime.rules.max_request_size)
                body = await site.read(runtime.rules.max_request_size)
            return await driver.answer(*replies.decode(body, site.query, headers, runtime.rules))
        except replies.REFUSALS as error:
            runtime.counts["refused"] += 1
            return replies.refusal(error)


class _Driver:
    def __init__(self, runtime: Runtime, site: Site, authenticate: Authenticate, max_held: int) -> None:
        self._runtime = runtime
        self._host = _host_of(runtime)
        self._site = site
        self._authenticate = authenticate
        self._max_held = max_held if site.holds else 0
        self._login = Login(runtime.rules)
        self._started = time.monotonic()
        self._waiter: LoopWaiter | None = None
        self._listener: asyncio.Task[None] | None = None  # for a hang-up
        self._written = 0
        self._outflow: Outflow | None = None

    # The login

    async def identify(self) -> None:
        try:
            if self._site.borrows and inspect.iscoroutinefunction(self._authenticate):
                await self._identify_in_turn()
            else:
                self._login.note(await self._run_authenticate(self._site.request))
        except Exception:
            raise login_failure() from None
        self._login.require_user()

    async def _identify_in_turn(self) -> None:
        """A crowd must not exhaust the site's database. For a plain function, the pool's size sees to it."""
        async with self._host.logins:
            try:
                self._login.note(await self._run_authenticate(self._site.request))
            finally:
                await self._site.release()

    async def _still_valid(self) -> bool:
        with self._login.later_check():
            async with self._host.checks:
                with self._site.reloaded() as request:
                    self._login.note_again(await self._run_authenticate(request))
                await self._site.release()
        return self._login.valid

    async def _run_authenticate(self, request: object) -> object:
        job = partial(self._authenticate, request)
        if never_blocks(self._authenticate) or inspect.iscoroutinefunction(self._authenticate):
            user = job()
        else:
            user = await self._on_thread(self._runtime.pools.logins, job)
        if not inspect.isawaitable(user):
            return user
        await self._site.prepare()
        return await user

    def _on_thread(self, pool: Pool, job: Callable[[], T]) -> Awaitable[T]:
        return pool(partial(self._site.call, job))

    # The exchange

    async def answer(self, wire: Wire, request: Request) -> tuple[int, replies.Headers, Body]:
        runtime, anonymous = self._runtime, self._login.user is CLIENT_ID
        self._user = request.client if anonymous else self._login.user
        if runtime.admission.is_needed(request, anonymous):
            await self._blocking(partial(runtime.admission.admit, self._user, request, anonymous))
        self._wire = wire
        self._exchange = runtime.exchange(self._user, request, anonymous, self._site.streams)
        writes = self._writes()
        if request.envelopes:
            if any(map(runtime.handlers.never_blocks, {each.event for each in request.envelopes})):
                await self._site.prepare()
            if self._host.finishing:
                raise Closed("the web server is stopping")
            task = detach(self._first(writes))
            try:
                return await asyncio.shield(task)
            except asyncio.CancelledError:
                if self._site.lends_to_handlers:
                    await asyncio.wait([task])
                raise
        return await self._first(writes)

    async def _first(self, writes: AsyncGenerator[Any, None]) -> tuple[int, replies.Headers, Body]:
        if not isinstance(first := await anext(writes), bytes):
            return 200, first, writes
        await writes.aclose()
        return replies.reply(200, first)

    async def _writes(self) -> AsyncGenerator[Any, None]:
        """The whole body; or else the headers, and then the body in parts."""
        runtime, exchange, wire = self._runtime, self._exchange, self._wire
        started = streaming = False
        result: object = None
        self._handler_steps = HandlerSteps(runtime, self._user, exchange, wire.has_acks)
        try:
            steps = exchange.steps(self._enter())
            while True:
                step = steps.throw(WaitFailed()) if result is WaitFailed else steps.send(result)
                if type(step) is Write:
                    data = wire.encode_response(step.response, exchange.request)
                    more, result = step.more, None
                    del step
                    if more and not streaming:
                        started = streaming = True
                        await self._before_wait()
                        yield replies.stream_headers()
                    self._written += len(data)
                    if self._written >= WATCH_FROM:
                        self._watch_write(streaming)
                    if not streaming:
                        break
                    yield replies.event(data)
                    if self._outflow is not None:
                        self._outflow.writer = None
                    del data
                    continue
                if type(step) is Wait and not started and self._waiter and self._site.starts_early:
                    started = True
                    yield replies.held_headers()
                    yield b""  # compressing middleware keeps the headers back until it has seen a part
                try:
                    if type(step) is Transact and not runtime.store.shared:
                        result = runtime.transact(self._user, step.action)
                    elif type(step) is Check and not self._login.stale:
                        result = True
                    else:
                        result = await self._perform(step)
                except replies.REFUSALS:
                    if not started:
                        raise
                    if streaming:  # too late for a status, so the client's next request is told
                        return
                    result = WaitFailed
        except StopIteration:
            return
        except asyncio.CancelledError:  # how Django tells of a hang-up
            if self._listener is not None:
                detach(self._note_hang_up())
            raise
        finally:
            self._leave()
        yield data  # after leaving, so that a client that reads slowly keeps no place

    def _watch_write(self, streaming: bool) -> None:
        host = self._host
        if self._outflow not in host.outflows.open:
            hold_ends = self._started + self._exchange.hold if streaming else time.monotonic()
            self._outflow = host.outflows.add(getattr(self._site.request, "scope", {}), hold_ends)
            host.watch()
        if streaming and self._outflow is not None and self._waiter is not None:
            self._waiter.outflow, self._outflow.writer = self._outflow, asyncio.current_task()

    async def _note_hang_up(self) -> None:
        """Until the store knows that this client has gone, another client's refusal waits for it."""
        if not self._runtime.closed:
            with suppress(StoreError):
                await self._blocking(partial(self._runtime.transact, self._user, self._exchange.hang_up))

    def _enter(self) -> bool:
        if not self._exchange.polls:
            return False
        host, waiter = self._host, LoopWaiter()
        limit = self._max_held if self._exchange.hold and not host.stopping else 0
        if not self._runtime.hold(self._user, self._exchange, waiter, limit):
            return False
        self._waiter = waiter
        host.watch()
        return True

    def _leave(self) -> None:
        self._handler_steps.close()
        if self._listener is not None:
            self._listener.cancel()
        if self._outflow is not None:
            self._outflow.writer = None
        if self._waiter is not None:
            self._waiter.outflow = None  # leaving releases the waiter, but what was written is still wanted
            self._waiter.close()
            self._runtime.waiters.leave(self._user, self._exchange.key, self._waiter)

    async def _blocking(self, job: Callable[[], T]) -> T:
        """The memory store's lock is held only for moments, which is less than a hop to a thread takes."""
        return await self._runtime.pools.store(job) if self._runtime.store.shared else job()

    async def _perform(self, step: Step) -> object:
        runtime = self._runtime
        match step:
            case Wait(until):
                if self._waiter is None:
                    if not self._host.stopping:
                        runtime.turned_away(self._max_held)
                    return Woke.NO_ROOM
                if self._listener is None:
                    await self._before_wait()
                return await self._waiter.wait(self._started + until)
            case Transact(action, light=True):
                return await self._host.groups.transact(
                    runtime.transactor, runtime.pools.store, self._user, action
                )
            case Transact(action):
                return await self._blocking(partial(runtime.transact, self._user, action))
            case Gather():
                if (seconds := step.seconds(time.monotonic() - self._started)) > 0:
                    await asyncio.sleep(seconds)
                return None
            case Handle():
                on_thread = partial(self._on_thread, runtime.pools.handlers)
                return await self._handler_steps.begin(step).run_async(on_thread)
            case Isolate():
                return self._handler_steps.isolate()
            case Record():
                return await self._handler_steps.record_async(step)
        return await self._still_valid()

    async def _before_wait(self) -> None:
        self._listener = asyncio.ensure_future(self._listen())
        await self._site.before_wait()

    async def _listen(self) -> None:
        await self._site.hang_up()
        if self._waiter is not None:
            self._waiter.release(Woke.HUNG_UP)
