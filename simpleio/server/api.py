"""The server's public face."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeVar, overload
from uuid import UUID

from .. import observer, options
from .._system.process import Birthplace, PerProcess
from ..delivery import Delivery
from ..errors import Error
from ..handlers import ExceptionTypes, H, Handlers
from ..protocol.bodies.codec import Codec
from ..protocol.headers import checked
from ..protocol.ids import new_token
from ..protocol.messages import Message
from ..queues import Queue
from ..signals import PeerSignals
from . import stores
from .http import replies, wsgi
from .http.auth import Authenticate, Reload
from .http.browsers import Browsers
from .http.gateway import Gateway
from .jobs.handle import JobQueueHandle
from .jobs.inspection import queue_names
from .log.records import RESERVED, Sent
from .mailbox import clients, handle
from .rules import Rules, Timings
from .runtime import ServerRuntime
from .stores.contract import Opener
from .topics.handle import TopicHandle, topic_names
from .topics.subscribers import Gate

if TYPE_CHECKING:
    from .http.asgi import Application

F = TypeVar("F", bound=Callable[..., Any])

_STATUS_LINES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}


class Server:
    """A WSGI application that exchanges messages with clients. Every method is safe from any thread.

    ``store`` is a URL. ``authenticate`` gets each request, and returns its user's name or None for a 401.
    Under WSGI, handlers run in the request's thread; for ASGI, see `asgi`. Delivery callbacks, ``connected``
    and ``disconnected`` run on a dispatch thread. ``cors_origins`` lists the other origins whose pages may
    connect, such as ``["https://app.example"]``. A bad option raises ``ValueError`` or ``TypeError``.
    """

    def __init__(
        self,
        store: str,
        *,
        authenticate: Authenticate,
        cors_origins: Iterable[str] | None = None,
        hold: float = Rules.hold,
        ttl: float = Rules.ttl,
        offline_after: float = Rules.offline_after,
        max_held: int | None = None,
        max_message_size: int = Rules.max_message_size,
        max_request_size: int = Rules.max_request_size,
        max_mailbox: int = Rules.max_mailbox,
        max_mailbox_bytes: int = Rules.max_mailbox_bytes,
        max_id_length: int = Rules.max_id_length,
        max_clients: int = Rules.max_clients,
        max_anonymous: int = Rules.max_anonymous,
        max_attempts: int = Rules.max_attempts,
        json_default: Callable[[Any], Any] | None = None,
        timings: Timings = Rules.timings,
    ) -> None:
        if not callable(authenticate):
            raise TypeError("authenticate must be a function, such as simpleio.server.anonymous")
        browsers = Browsers(cors_origins)
        max_held = None if max_held is None else options.count("max_held", max_held, least=0)
        self._rules = Rules(
            hold=hold,
            ttl=ttl,
            offline_after=offline_after,
            max_message_size=max_message_size,
            max_request_size=max_request_size,
            max_mailbox=max_mailbox,
            max_mailbox_bytes=max_mailbox_bytes,
            max_id_length=max_id_length,
            max_clients=max_clients,
            max_anonymous=max_anonymous,
            max_attempts=max_attempts,
            timings=timings,
        )
        self.signals = PeerSignals()
        self._codec = Codec(max_message_size, json_default)
        self._handlers = Handlers(self.signals, self._codec, takes_async=True)
        self._runtimes = self._runtimes_on(store)
        self._scheme = stores.scheme_of(store)  # the rest may hold a password
        self._birthplace = Birthplace()
        self._gateway = Gateway(self._runtimes.get, authenticate, max_held, browsers)

    def __repr__(self) -> str:
        runtime = self._runtimes.peek()
        return (
            f"<Server on {self._scheme}://, {'closed' if runtime is not None and runtime.closed else 'open'}>"
        )

    def _runtimes_on(self, store: str) -> PerProcess[ServerRuntime]:
        return PerProcess(partial(self._new_runtime, stores.opener(store, timings=self._rules.timings)))

    def _new_runtime(self, opener: Opener) -> ServerRuntime:
        return ServerRuntime(self, opener, self._rules, self.signals, self._handlers, self._codec)

    def _runtime(self) -> ServerRuntime:
        runtime = self._runtimes.get()
        if runtime.serving and not runtime.closed:
            return runtime
        if not (runtime.serving or runtime.store.shared or self._birthplace.here):
            raise Error(
                f"this forked process has its own copy of memory://, and no client: {replies.SHARED_STORES}"
            )
        runtime.start()
        return runtime

    def _name(self, kind: str, name: str | int | UUID) -> str:
        return options.name(kind, name, self._rules.max_id_length)

    def _user(self, user: str | int | UUID) -> str:
        if (name := options.name("user", user, self._rules.max_id_length)).startswith(RESERVED):
            raise ValueError(f"a user's name must not begin with {RESERVED!r}")
        return name

    def __call__(self, environ: dict[str, Any], start_response: Callable[..., object]) -> Iterable[bytes]:
        site = wsgi.WsgiSite(environ, wsgi.HttpRequest(environ), environ["wsgi.input"].read, streams=True)
        status, headers, body = wsgi.respond(self._gateway, site)
        start_response(_STATUS_LINES[status], headers)
        return [body] if isinstance(body, bytes) else body

    @cached_property
    def asgi(self) -> "Application":
        """This server as an ASGI application, to run or to mount. A held request then costs no thread."""
        from .http.asgi import Application

        return Application(self._gateway)

    def respond(
        self,
        environ: dict[str, Any],
        request: object,
        read: Callable[[int], bytes],
        *,
        reload: Reload | None = None,
        release: Callable[[], object] | None = None,
        before_wait: Callable[[], object] | None = None,
    ) -> replies.Reply:
        """Answer inside a framework's view, with ``(status, headers, body)``. Blocks while a poll is held.

        ``authenticate`` gets ``request``, and ``read(size)`` gives the request's body. When it runs again
        for a held poll, it does so inside ``with reload() as request``, so that nothing cached is trusted.
        ``release()`` gives back what ``authenticate`` has borrowed, such as a database connection. It is
        called when many requests come at once. ``before_wait()`` is called before a poll is held.
        """
        status, headers, body = wsgi.respond(
            self._gateway, wsgi.WsgiSite(environ, request, read, reload, release, before_wait)
        )
        assert isinstance(body, bytes)
        return status, headers, body

    def on(
        self, event: str | None = None, *, body: Any = None, retry_on: ExceptionTypes = ()
    ) -> Callable[[H], H]:
        """Decorate the handler of ``event`` or, with no name, of whatever has no handler of its own.

        It gets a `Message`, and what it returns is the reply. Under WSGI it runs in the request's thread.
        Under ASGI it may be ``async``, and a plain one runs on a thread of ours.

        With ``body``, a type such as a dataclass, ``message.body`` is of that type, and a message that does
        not fit is refused. Raises ``TypeError`` for a type that JSON cannot be decoded as.

        An exception in ``retry_on``, a class or a tuple of them, counts as `Retry`. The wait doubles with
        each attempt, from about 0.25 s up to 30 s. A `Reject` still refuses the message.
        """
        return self._handlers.on(event, body=body, retry_on=retry_on)

    def send(
        self,
        user: str | int | UUID,
        body: Any = None,
        event: str | None = None,
        ttl: float | None = None,
        *,
        client: str | int | None = None,
        headers: Mapping[str, str] | None = None,
        transaction: object = None,
    ) -> Delivery:
        """Put a message in a user's mailbox. Blocks until it is stored.

        It waits up to ``ttl`` seconds for each of the user's clients or, with ``client``, for the one that
        has this id. Raises ``TypeError`` or ``ValueError`` for a body that is not JSON, ``MessageTooLarge``,
        ``QueueFull``, ``StoreError`` and ``Closed``.

        ``headers`` maps strings to strings, for the handler's ``message.headers``. A client that cannot take
        them counts as having refused the message.

        ``transaction`` is a psycopg or Django connection, or a SQLAlchemy session or connection. The message
        is then sent only if its transaction commits, and a rollback fails the delivery with ``Error``. One
        that does not suit the store raises ``TypeError`` or ``ValueError``.
        """
        return self._send(user, [self._codec.encode(body)], event, ttl, client, headers, transaction)[0]

    def send_many(
        self,
        user: str | int | UUID,
        bodies: Iterable[Any],
        event: str | None = None,
        ttl: float | None = None,
        *,
        client: str | int | None = None,
        headers: Mapping[str, str] | None = None,
        transaction: object = None,
    ) -> list[Delivery]:
        """Like `send` for each body, but store all of them or none."""
        return self._send(user, self._codec.encode_all(bodies), event, ttl, client, headers, transaction)

    def _send(
        self,
        user: str | int | UUID,
        bodies: list[bytes],
        event: str | None,
        ttl: float | None,
        client: str | int | None,
        headers: Mapping[str, str] | None,
        transaction: object,
    ) -> list[Delivery]:
        options.message(event, ttl)
        name, runtime = self._user(user), self._runtime()
        target = "" if client is None else self._name("client", client)
        sent = Sent(runtime.sender.token(), runtime.origin, bodies, event, ttl or self._rules.ttl, target)
        if headers is not None:
            sent.headers = checked(headers)
        if (watcher := observer.current) is not None:
            store = partial(_store, runtime, name, sent, transaction)
            return watcher.send("server", event, sent.headers, store)
        return _store(runtime, name, sent, transaction, sent.headers)

    def join(self, user: str | int | UUID, channel: str) -> None:
        """Make a user a member of a channel, online or not, until `leave` or until the user is forgotten."""
        self._runtime().store.set_member(self._name("channel", channel), self._user(user), True)

    def leave(self, user: str | int | UUID, channel: str) -> None:
        """Take a user out of a channel. What is already in the mailbox stays."""
        self._runtime().store.set_member(self._name("channel", channel), self._user(user), False)

    def publish(
        self,
        channel: str,
        body: Any = None,
        event: str | None = None,
        ttl: float | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        transaction: object = None,
    ) -> list[str]:
        """Put a message in every member's mailbox. Returns the members whose mailbox is full or damaged.

        ``headers`` and ``transaction`` are as for `send`. It writes to each member's mailbox: for pages that
        follow something while they are open, and for large audiences, use a `topic`.
        """
        options.message(event, ttl)
        runtime, encoded = self._runtime(), self._codec.encode(body)
        name = self._name("channel", channel)
        sent = Sent(new_token(), "", [encoded], event, ttl or self._rules.ttl)
        if headers is not None:
            sent.headers = checked(headers)
        publish = partial(_publish, runtime, name, sent, transaction)
        if (watcher := observer.current) is not None:
            return watcher.publish(event, sent.headers, publish, 1)
        return publish(sent.headers)

    def topic(self, name: str | int | UUID, keep: int = 10_000) -> TopicHandle:
        """A handle on a topic, which clients subscribe to from a position. Making it stores nothing.

        Each publish through it trims the topic to ``keep`` messages, besides those that have a key.
        """
        return TopicHandle(self._runtime, self._codec, self._name("topic", name), options.count("keep", keep))

    def topics(self) -> list[str]:
        """The topics that have messages or were used lately, sorted. Raises ``StoreError``."""
        return topic_names(self._runtime().store)

    @overload
    def may_subscribe(self, hook: F, /) -> F: ...

    @overload
    def may_subscribe(self, /, *, public: bool = False) -> Callable[[F], F]: ...

    def may_subscribe(self, hook: Any = None, /, *, public: bool = False) -> Any:
        """Decorate the function ``(user, topic)`` that says who may subscribe. Without one, nobody may.

        It runs for each topic at each request, and may be ``async`` under ASGI. With ``public``, a request
        that has no login is let in to ask, as the user None. On an anonymous server the user is always None.
        """
        if hook is None:
            return partial(self.may_subscribe, public=public)
        if not callable(hook):
            raise TypeError("write @server.may_subscribe or @server.may_subscribe(public=True)")
        self._gateway.gate = Gate(hook, public)
        return hook

    def queue(self, name: str | int | UUID) -> JobQueueHandle:
        """A handle on a job queue, each of whose jobs goes to one worker. Making it stores nothing."""
        return JobQueueHandle(self._runtime, self._codec, self._name("queue", name))

    def queues(self) -> list[str]:
        """The job queues that have jobs, outcomes or workers, sorted. Raises ``StoreError``."""
        return queue_names(self._runtime().store)

    def may_work(self, hook: F, /) -> F:
        """Decorate the function ``(user, queue)`` that says who may take jobs. Without one, nobody may.

        It runs at each request of a worker, and may be ``async`` under ASGI. On an anonymous server the user
        is None.
        """
        if not callable(hook):
            raise TypeError("write @server.may_work")
        self._gateway.may_work = hook
        return hook

    def first_time(self, message: Message, connection: object) -> bool:
        """Record ``message`` in a handler's own transaction. False if one that did so has committed before.

        ``connection`` is as ``transaction`` is for `send`. It blocks while another open transaction has
        recorded this message. Outside tests, it raises ``Error`` unless the store is PostgreSQL. It raises
        ``ValueError`` for a connection that is outside a transaction or is to another database.
        """
        return self._runtime().staging.first_time(message, connection)

    async def asend(
        self,
        user: str | int | UUID,
        body: Any = None,
        event: str | None = None,
        ttl: float | None = None,
        *,
        client: str | int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Delivery:
        """`send`, without blocking the event loop. ``await`` the delivery for the reply.

        If the call is cancelled, the message may still be stored.
        """
        send = partial(self.send, user, body, event, ttl, client=client, headers=headers)
        return await self._runtime().use_store(send)

    async def asend_many(
        self,
        user: str | int | UUID,
        bodies: Iterable[Any],
        event: str | None = None,
        ttl: float | None = None,
        *,
        client: str | int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> list[Delivery]:
        """`send_many`, without blocking the event loop."""
        send = partial(self.send_many, user, bodies, event, ttl, client=client, headers=headers)
        return await self._runtime().pools.store(send)

    async def apublish(
        self,
        channel: str,
        body: Any = None,
        event: str | None = None,
        ttl: float | None = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> list[str]:
        """`publish`, without blocking the event loop."""
        return await self._runtime().pools.store(
            partial(self.publish, channel, body, event, ttl, headers=headers)
        )

    def online(self) -> list[str]:
        """The users who have a live client, on any worker, sorted."""
        return sorted(self._runtime().store.online())

    def users(self) -> list[str]:
        """The users who have messages or known clients in the store, sorted. Raises ``StoreError``."""
        return handle.users(self._runtime().store)

    def members(self, channel: str) -> list[str]:
        """The members of a channel, online or not, sorted. Raises ``StoreError``."""
        return sorted(self._runtime().store.members(self._name("channel", channel)))

    def mailbox(self, user: str | int | UUID) -> Queue:
        """A handle with which to look at a user's messages, and to retry or drop them. It stores nothing."""
        return handle.MailboxHandle(lambda: self._runtime().transactor, self._user(user))

    def check(self) -> None:
        """For a health check: commit a message to the store, remove it, and do a step of routine tidying.

        It blocks for those commits. Raises ``StoreError`` if the store cannot do all that, and ``Closed``.
        """
        runtime = self._runtime()
        handle.check(runtime.transactor)
        runtime.tidy()

    def disconnect(self, user: str | int | UUID) -> None:
        """End the user's held polls and subscriptions, on every worker. The next are authenticated afresh.

        Call it at a logout that only clears a cookie. Raises ``StoreError`` and ``Closed``.
        """
        name, runtime = self._user(user), self._runtime()
        runtime.transact(name, clients.disconnect)
        runtime.feeds.log_out(name)

    def forget(self, user: str | int | UUID, client: str | int | None = None) -> None:
        """Remove a user with their clients, messages and memberships, or just the client with this id.

        Unsettled deliveries of the removed messages fail with ``Expired``. A client that is still running,
        and may still log in, comes back as a new one. Raises ``StoreError`` and ``Closed``.
        """
        name, runtime = self._user(user), self._runtime()
        id = None if client is None else self._name("client", client)
        if id is None:
            runtime.store.leave_channels(name)
        runtime.transact(name, partial(clients.forget, id=id))
        if id is None:
            self.mailbox(name).drop()

    def stats(self) -> dict[str, int]:
        """This process's counters, the polls that it holds, and its unsettled deliveries."""
        runtime = self._runtimes.get()
        counts = {name: runtime.counts[name] for name in ("requests", "refused", "handled", "expired")}
        return {**counts, "held": runtime.waiters.count, "pending": len(runtime.sender.deliveries.pending)}

    def close(self) -> None:
        """Release held polls, answer 503 from now on, and fail unsettled deliveries with ``Closed``."""
        self._runtimes.get().close()


def _store(
    runtime: ServerRuntime, user: str, sent: Sent, transaction: object, headers: observer.Headers
) -> list[Delivery]:
    sent.headers = headers
    if transaction is not None:
        return runtime.staging.send(user, sent, transaction)
    return runtime.sender.send(user, sent) if sent.bodies else []


def _publish(
    runtime: ServerRuntime, channel: str, sent: Sent, transaction: object, headers: observer.Headers
) -> list[str]:
    sent.headers = headers
    if transaction is not None:
        return runtime.staging.publish(channel, sent, transaction)
    return runtime.sender.publish(channel, sent)
