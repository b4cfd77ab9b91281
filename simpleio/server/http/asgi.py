"""Carries out a request's steps on an event loop, where a held request costs no thread.

A client that hangs up ends a wait, and nothing else. A request that brings messages runs in a task of its
own, so that a framework which cancels ours cannot come between a handler and the record of its result.

A request's response starts before it is held. Middleware writes its cookies then, and by the end of the wait
they could undo a logout.
"""

import asyncio
import inspect
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, TypeVar, cast

from ..._foreign import django_orm, web_servers
from ..._system.loops import bridge_to
from ...errors import Closed, ProtocolError, StoreError, TransportError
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
from .auth import AUTHENTICATE_KEY, Authenticate, never_blocks
from .event_loop import LoopHost, LoopWaiter, detach
from .gateway import Gateway
from .groups import Groups
from .outflows import WATCH_FROM, Outflow
from .work_pools import Unstoppable, WorkPool

T = TypeVar("T")
Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]
Body = bytes | AsyncGenerator[bytes, None]
Answer = tuple[int, replies.HeaderList, Body]

MAX_HELD = 100_000


class ScopeHeaders(Mapping[str, str]):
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
        self.headers = ScopeHeaders(scope["headers"])

    @cached_property
    def cookies(self) -> dict[str, str]:
        return replies.cookies(self.headers)


class AsgiSite:
    """How one request meets the site that hosts us. A framework's view overrides what it needs."""

    authenticate: Authenticate | None = None
    streams = True
    holds = True  # false where a held request would occupy one of the site's threads after all
    starts_early = True  # false where the view itself keeps a held request from setting cookies
    borrows = False  # whether an async `authenticate` takes something scarce, which `release` gives back
    lends_to_handlers = False  # whether they use what ends with the request, which must then wait for them

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.request: Any = AsgiRequest(scope)  # for `authenticate`
        self.headers: Mapping[str, str] = self.request.headers
        self.method: str = scope["method"]
        self.query: str = scope["query_string"].decode("latin-1")
        self.authenticate = scope.get(AUTHENTICATE_KEY)
        self._receive = receive

    def check_web_server(self, store_is_shared: bool) -> None:
        if not store_is_shared and web_servers.worker_count() > 1:
            raise replies.several_workers()
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            why = "simpleio needs asyncio: use the web server's asyncio worker, not trio"
            raise TransportError(why, 500) from None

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

    async def prepare(self) -> None:
        """The site's async code is about to run. Django may not see this request, and yet its ORM be used."""
        await django_orm.drop_dead_connections()

    async def release(self) -> None:
        """Give back what the site's async code has borrowed."""

    async def before_wait(self) -> None:
        """This request is about to be held."""


class Application:
    """A server as an ASGI application."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            while (await receive())["type"] == "lifespan.startup":
                await send({"type": "lifespan.startup.complete"})
            self._gateway.runtime().waiters.release_all()
            return await send({"type": "lifespan.shutdown.complete"})
        if scope["type"] == "websocket":
            await receive()
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            raise ValueError(f"simpleio serves HTTP, not {scope['type']!r}")
        await self.serve(AsgiSite(scope, receive), send)

    async def serve(self, site: AsgiSite, send: Send) -> None:
        status, headers, body = await self.respond(site)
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

    async def respond(self, site: AsgiSite) -> Answer:
        browsers = self._gateway.browsers
        early = browsers.answer(site.method, site.query, site.headers)
        status, headers, body = early or await _AsgiDriver(self._gateway, site).answer()
        return status, headers + browsers.cors_headers(site.headers), body


class _AsgiDriver:
    def __init__(self, gateway: Gateway, site: AsgiSite) -> None:
        self._gateway = gateway
        self._runtime = gateway.runtime()
        self._site = site
        self._started = time.monotonic()
        self._listen: Listen | None = None
        self._waiter: LoopWaiter | None = None  # while it has a place
        self._watcher: asyncio.Task[None] | None = None  # ends at a hang-up
        self._written = 0
        self._is_detached = False
        self._outflow: Outflow | None = None

    @property
    def _host(self) -> LoopHost:
        runtime, loop = self._runtime, asyncio.get_running_loop()
        if (host := runtime.hosts.get(loop)) is None:
            groups = Groups(runtime.transactor, runtime.pools.store, bridge_to(loop))
            host = runtime.hosts[loop] = LoopHost(runtime.waiters, groups, runtime.rules.timings.stall)
        return host

    @property
    def _max_held(self) -> int:
        chosen = self._gateway.max_held
        return 0 if not self._site.holds else MAX_HELD if chosen is None else chosen

    async def answer(self) -> Answer:
        return await self._answer_from(self._parts())

    async def _answer_from(self, parts: AsyncGenerator[Any, None]) -> Answer:
        first = await anext(parts)
        if type(first) is list:
            return 200, first, parts
        if type(first) is not Detach:
            await parts.aclose()
            return cast(Answer, first)
        task = detach(self._answer_from(parts))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if self._site.lends_to_handlers:
                await asyncio.wait([task])
            raise

    async def _parts(self) -> AsyncGenerator[Any, None]:
        """Any `Detach`. Then the whole reply; or else a list of headers, and the body in parts.

        A stream's steps are carried out in this frame, with no call between: a publish may wake thousands.
        """
        runtime, steps = self._runtime, self._gateway.steps(self._runtime, self._site)
        started = streaming = False
        result: object
        try:
            step = next(steps)
            while True:
                if type(step) is Write:
                    if not streaming:
                        started = streaming = True
                        await self._before_wait()
                        yield replies.stream_headers()
                    self._written += len(step.data)
                    if self._written >= WATCH_FROM:
                        self._watch_write(streaming)
                    yield step.data
                    if self._outflow is not None:
                        self._outflow.writer = None
                    step = next(steps)
                    continue
                if not started and type(step) is WaitForNews and self._waiter and self._site.starts_early:
                    started = True
                    yield replies.held_headers()
                    yield b""  # compressing middleware keeps the headers back until it has seen a part
                try:
                    if type(step) is WaitForNews and self._waiter is not None:
                        if self._watcher is None:
                            await self._before_wait()
                        result = await self._waiter.wait(self._started + step.until)
                        if result is Woke.RELEASED and self._watcher is not None and self._watcher.done():
                            await self._note_hang_up()
                    elif type(step) is Transact and not runtime.store.shared:  # see `use_store`
                        result = runtime.transact(step.key, step.action)
                    elif type(step) is Transact:
                        result = await self._transact(step)
                    else:
                        result = await self._perform(step)
                except BaseException as error:
                    is_late = started and isinstance(error, replies.REFUSALS)
                    step = steps.throw(TooLateToRefuse() if is_late else error)
                    continue
                if type(step) is Detach:
                    yield step
                step = steps.send(result)
        except StopIteration as end:
            reply = end.value
            if not streaming and len(reply[2]) >= WATCH_FROM:
                self._watch_write(streaming)
        except asyncio.CancelledError:  # how Django tells of a hang-up
            if self._watcher is not None:
                detach(self._note_hang_up())
            raise
        finally:
            self._leave()
            steps.close()
        if not streaming:  # after leaving, so that a client that reads slowly keeps no place
            yield reply[2] if started else reply

    async def _perform(self, step: Step) -> object:
        runtime, site = self._runtime, self._site
        if type(step) is Ask:
            if not (site.borrows and inspect.iscoroutinefunction(step.hook)):
                return await self._call_hook(step.hook, *step.arguments)
            async with self._host.logins:  # as the size of their pool limits plain hooks
                try:
                    return await self._call_hook(step.hook, *step.arguments)
                finally:
                    await site.release()
        if type(step) is ReadBody:
            return await site.read(step.limit)
        if type(step) is Listen:
            return self._hold(step)
        if type(step) is Detach:
            if step.on_loop:
                await site.prepare()
            if self._host.finishing:
                raise Closed("the web server is stopping")
            self._is_detached = True
            return None
        if type(step) is RunHandlers:
            return await step.handlers.run_async(partial(self._on_thread, runtime.pools.handlers))
        if type(step) is UseStore:
            return await runtime.use_store(step.job)
        if type(step) is Gather:
            if (seconds := step.seconds(time.monotonic() - self._started)) > 0:
                await asyncio.sleep(seconds)
            return None
        if type(step) is AskAgain:
            async with self._host.checks:
                with site.reloaded() as request:
                    result = await self._call_hook(step.hook, request)
                await site.release()
            return result
        if type(step) is WaitForNews:
            if not self._host.stopping:
                runtime.turned_away(self._max_held)
            return Woke.NO_ROOM
        raise AssertionError(step)

    def _transact(self, step: Transact) -> Awaitable[object]:
        """On a thread. What handlers have done is recorded even if the loop is ending."""
        future: asyncio.Future[object] = Unstoppable() if self._is_detached else asyncio.Future()
        if not step.light:
            return self._runtime.pools.store(partial(self._runtime.transact, step.key, step.action), future)
        self._host.groups.transact(step.key, step.action, future)
        return future

    # The site's code

    async def _call_hook(self, hook: Callable[..., object], *arguments: object) -> object:
        if never_blocks(hook) or inspect.iscoroutinefunction(hook):
            result = hook(*arguments)
        else:
            result = await self._on_thread(self._runtime.pools.logins, partial(hook, *arguments))
        if not inspect.isawaitable(result):
            return result
        await self._site.prepare()
        return await result

    def _on_thread(self, pool: WorkPool, job: Callable[[], T]) -> Awaitable[T]:
        return pool(partial(_run_sites_code, job))

    # A held request

    def _hold(self, listen: Listen) -> bool:
        host, waiter = self._host, LoopWaiter()
        limit = self._max_held if listen.seconds and not host.stopping else 0
        if not self._runtime.hold(listen, waiter, limit):
            return False
        self._listen, self._waiter = listen, waiter
        host.watch()
        return True

    async def _before_wait(self) -> None:
        self._watcher = asyncio.ensure_future(self._watch_for_hang_up())
        await self._site.before_wait()

    async def _watch_for_hang_up(self) -> None:
        await self._site.hang_up()
        if self._waiter is not None:
            self._waiter.release()

    async def _note_hang_up(self) -> None:
        if self._listen is not None and self._listen.at_hang_up is not None and not self._runtime.closed:
            with suppress(StoreError):
                await self._transact(self._listen.at_hang_up)

    def _watch_write(self, streaming: bool) -> None:
        host = self._host
        if self._outflow not in host.outflows.open:
            hold_ends = (
                self._started + self._listen.seconds if streaming and self._listen else time.monotonic()
            )
            self._outflow = host.outflows.add(getattr(self._site.request, "scope", {}), hold_ends)
            host.watch()
        if streaming and self._outflow is not None and self._waiter is not None:
            self._waiter.outflow, self._outflow.writer = self._outflow, asyncio.current_task()

    def _leave(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
        if self._outflow is not None:
            self._outflow.writer = None
        if self._listen is not None and self._waiter is not None:
            self._waiter.outflow = None  # leaving releases the waiter, but what was written is still wanted
            self._waiter.close()
            self._runtime.waiters.leave(self._listen.name, self._waiter)


def _run_sites_code(job: Callable[[], T]) -> T:
    """Our threads outlive the request, so Django would never close their connections."""
    try:
        return job()
    finally:
        django_orm.release_connections()
