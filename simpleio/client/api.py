"""The client's public face."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, TypeVar

from .. import observer, options
from .._system import forks
from ..delivery import Delivery
from ..errors import Closed, Error, QueueFull
from ..handlers import ExceptionTypes, H, Handlers
from ..protocol.bodies import types
from ..protocol.bodies.codec import Codec
from ..protocol.formats import WIRES
from ..protocol.headers import checked
from ..protocol.jobs import MAX_SLOTS
from ..protocol.limits import MAX_MESSAGE, MAX_QUEUE, MAX_QUEUE_BYTES, MAX_REQUEST, MAX_SEQUENCE
from ..protocol.messages import Message, TopicMessage
from ..queues import Queue
from ..signals import require_plain
from . import exits
from .config import ClientSignals, Config
from .http.endpoint import Endpoint
from .jobs.job import RunningJob
from .jobs.worker import QueueWorker
from .link.backoff import Backoff
from .mailbox.phases import INTERRUPTED_CLOSE_S
from .mailbox.protocol import Settings
from .multiplexer import Multiplexer
from .processes import Runtimes
from .runtime import Runtime
from .timings import DEFAULT_TIMINGS, Timings
from .topics.protocol import MAX_NAME
from .topics.subscriber import Subscriber
from .topics.subscription import Subscription

J = TypeVar("J", bound=Callable[[RunningJob], object])


class Client:
    """Sends and receives messages by long polling ``uri``. Every method is safe from any thread.

    Making one starts nothing; a bad option raises ``ValueError`` or ``TypeError``, and an outbox that
    cannot be used raises ``StoreError``. Handlers, signal receivers and delivery callbacks run one at a
    time, in order, on the client's dispatch thread.

    While it is open it catches SIGTERM, unless the program does, and flushes for up to 5 s before the process
    dies. ``flush_on_sigterm=False`` leaves the signal alone.
    """

    def __init__(
        self,
        uri: str,
        *,
        client_id: str | int | None = None,
        protocol: str = "lpio",
        overlap: bool = True,
        stream: bool = True,
        receive: bool = True,
        disconnected_after: int = 5,
        multiplex: Multiplexer | None = None,
        backoff: Backoff | None = None,
        headers: Mapping[str, str | bytes | None] | None = None,
        params: Any = None,
        auth: Any = None,
        cookies: Any = None,
        verify: bool | str = True,
        cert: str | tuple[str, str] | None = None,
        proxies: Mapping[str, str] | None = None,
        poll_timeout: float = 35,
        ack_timeout: float = 10,
        max_pending: int = MAX_QUEUE,
        max_pending_bytes: int = MAX_QUEUE_BYTES,
        max_message_size: int = MAX_MESSAGE,
        max_response_size: int = MAX_REQUEST,
        queue_timeout: float = 5,
        outbox: str | os.PathLike[str] | None = None,
        json_default: Callable[[Any], Any] | None = None,
        flush_on_sigterm: bool = True,
        timings: Timings = DEFAULT_TIMINGS,
    ) -> None:
        if protocol not in WIRES:
            raise ValueError(f"unknown protocol {protocol!r}: choose {' or '.join(map(repr, WIRES))}")
        wire = WIRES[protocol]
        codec = Codec(options.count("max_message_size", max_message_size), json_default)
        self.signals = ClientSignals()
        config = self._config = Config(
            endpoint=Endpoint(
                uri,
                headers=headers,
                params=params,
                auth=auth,
                cookies=cookies,
                verify=verify,
                cert=cert,
                proxies=proxies,
            ),
            wire=wire,
            client_id=wire.client_id(client_id),
            settings=Settings(
                has_acks=wire.has_acks,
                overlap=overlap,
                event_streams=stream,
                receive=receive,
                poll_timeout=poll_timeout,
                ack_timeout=ack_timeout,
                backoff=Backoff() if backoff is None else backoff,
                disconnected_after=disconnected_after,
                timings=timings,
            ),
            multiplex=Multiplexer() if multiplex is None else multiplex,
            max_pending=max_pending,
            max_pending_bytes=max_pending_bytes,
            max_response_size=max_response_size,
            queue_timeout=queue_timeout,
            flush_on_sigterm=flush_on_sigterm,
            codec=codec,
            signals=self.signals,
            handlers=Handlers(self.signals, codec, weakref.ref(self)),
        )
        self._encode = codec.encode
        self._runtimes = Runtimes(config, outbox, client_id)
        self._runtime = self._runtimes.current
        config.multiplex._serve(self._runtimes.sending)
        self.signals.message.on_new_receiver(self._handler_added)

    def __del__(self) -> None:
        if hasattr(self, "_runtimes"):
            self._runtimes.dropped()

    def _in_use(self) -> Runtime:
        """This process's runtime, which starts now if the parent was running at the fork."""
        runtime = self._runtime()
        if runtime.monitor.dormant:
            runtime.wake()
        return runtime

    @property
    def id(self) -> str | int:
        """The client id. On an anonymous server it is the only secret, so keep it out of logs."""
        return self._runtime().id

    @property
    def connected(self) -> bool:
        """Whether the last of the signals ``connected`` and ``disconnected`` was the first."""
        return self._runtime().connected

    @property
    def outbox(self) -> Queue | None:
        """A handle with which to look at the outbox, and to retry or drop messages. None without one."""
        return self._runtime().outbox_handle

    def connect(self) -> "Client":
        """Start polling in the background, and return at once. Raises ``Closed`` after `close`."""
        self._runtimes.connect()
        return self

    def wait_connected(self, timeout: float | None = None) -> None:
        """Block until connected, for up to ``timeout`` seconds.

        Raises ``TimeoutError``, whose cause is the last failure, or ``Closed``.
        """
        self._in_use().wait_connected(timeout)

    def wait_closed(self, timeout: float | None = None) -> None:
        """Block until a handler or another thread has closed the client. Raises ``TimeoutError``."""
        self._in_use().wait_closed(timeout)

    def send(
        self,
        body: Any = None,
        event: str | None = None,
        callback: Callable[[Delivery], object] | None = None,
        ttl: float | None = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> Delivery:
        """Queue a message, connected or not. It blocks only while the queue is full, or for the outbox.

        ``body`` is JSON, a dataclass or the like. ``event`` chooses the handler. ``callback`` gets the
        `Delivery` once it is settled, on the dispatch thread. ``headers`` maps strings to strings, for the
        handler's ``message.headers``. It fails with ``ProtocolError`` if the server cannot take them.

        Unconfirmed after ``ttl`` seconds, it fails with ``Expired``. Raises ``TypeError`` or ``ValueError``
        for a body that is not JSON, ``MessageTooLarge``, ``QueueFull``, ``StoreError`` and ``Closed``.
        """
        if event is not None or ttl is not None:
            options.message(event, ttl)
        if callback is not None:
            require_plain(callback)
        data = self._encode(body)
        carried = None if headers is None else checked(headers)
        sending = self._in_use().sending
        if (watcher := observer.current) is None:
            return sending.send(data, event, ttl, carried, callback)
        delivery = watcher.send("client", event, carried, partial(sending.send, data, event, ttl))
        if callback is not None:
            delivery.add_done_callback(callback)
        return delivery

    def send_many(
        self,
        bodies: Iterable[Any],
        event: str | None = None,
        ttl: float | None = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> list[Delivery]:
        """Like `send` for each of ``bodies``, but queue all of them or none. It blocks and raises alike."""
        options.message(event, ttl)
        encoded = self._config.codec.encode_all(bodies)
        size = sum(map(len, encoded))
        if len(encoded) > self._config.max_pending or size > self._config.max_pending_bytes:
            raise QueueFull("these messages can never fit together: see max_pending and max_pending_bytes")
        carried = None if headers is None else checked(headers)
        send = partial(self._in_use().sending.send_many, encoded, size, event, ttl)
        watcher = observer.current
        return send(carried) if watcher is None else watcher.send("client", event, carried, send)

    def on(
        self, event: str | None = None, *, body: Any = None, retry_on: ExceptionTypes = ()
    ) -> Callable[[H], H]:
        """Decorate the handler of ``event`` or, with no name, of whatever has no handler of its own.

        It gets a `Message` on the dispatch thread, and what it returns is the reply. It also gets the
        messages that were passed earlier for want of it. Raises ``TypeError`` for an ``async def``, and
        ``ValueError`` for a name that is empty or too long.

        With ``body``, a type such as a dataclass, ``message.body`` is of that type, and a message that does
        not fit is refused. Raises ``TypeError`` for a type that JSON cannot be decoded as.

        An exception in ``retry_on``, a class or a tuple of them, counts as `Retry`. The wait doubles with
        each attempt, from about 0.25 s up to 30 s. A `Reject` still refuses the message.
        """
        return self._config.handlers.on(event, self._handler_added, body, retry_on)

    def _handler_added(self, *_: object, **__: object) -> None:
        # A connect that was left to uWSGI's workers cannot wait any longer: they might never use the client.
        runtime = self._in_use() if forks.will_fork_unsafely() else self._runtime()
        runtime.handler_added()

    def subscribe(
        self,
        topic: str,
        handler: Callable[[TopicMessage], object],
        since: str | None = None,
        history: int = 0,
        body: Any = None,
    ) -> Subscription:
        """Have ``handler`` called with each `TopicMessage` of a topic, while the client is connected.

        It starts just after the position ``since``, or else with the current message of every key and the
        latest ``history`` others. ``body`` is a type, as for `on`. It does not block: a refusal comes as the
        subscription's ``error`` signal. Raises ``TypeError`` or ``ValueError`` for a bad argument, ``Error``
        past 100 subscriptions, and ``Closed``.
        """
        options.text("topic", topic, MAX_NAME)
        require_plain(handler)
        if since is not None:
            options.text("since", since, MAX_NAME)
        history = min(options.count("history", history, least=0), MAX_SEQUENCE)
        decode = self._decoder(body)
        return self._in_use().driver(Subscriber).subscribe(topic, handler, since, history, decode)

    def _decoder(self, body: Any) -> Callable[[Any], Any]:
        codec = self._config.codec
        return codec.decode if body is None else partial(codec.decode, decode=types.decoder(body))

    def work(self, queue: str, concurrency: int = 1, body: Any = None) -> Callable[[J], J]:
        """Decorate the handler of a job queue, whose jobs this client then takes while it is connected.

        It gets a `RunningJob`, on one of up to ``concurrency`` threads of its own, and what it returns is the
        result. An exception fails the job, and `Retry` gives it back. ``body`` is a type, as for `on`.

        It does not block: a refusal comes as the ``error`` signal. Raises ``TypeError`` or ``ValueError`` for
        a bad argument, ``Error`` if the queue has a handler already, and ``Closed``.
        """
        if callable(queue):
            raise TypeError("write @work('queue'), with the queue's name")
        options.text("queue", queue, MAX_NAME)
        if options.count("concurrency", concurrency) > MAX_SLOTS:
            raise ValueError(f"concurrency must be at most {MAX_SLOTS}, not {concurrency}")
        decode = self._decoder(body)

        def register(handler: J) -> J:
            require_plain(handler)
            exits.watch_the_program()
            runtime = self._in_use()
            with runtime.lock:
                if any(isinstance(each, QueueWorker) and each.queue == queue for each in runtime.drivers):
                    runtime.monitor.require_open()
                    raise Error(f"this client already has a handler for queue {queue!r}")
                runtime.add_driver(partial(QueueWorker, queue, concurrency, handler, decode))
            return handler

        return register

    def receive(self, timeout: float | None = None) -> Message:
        """Block for the next message, and acknowledge it. For a client that has no handlers.

        Raises ``TimeoutError`` after ``timeout`` seconds, ``Closed``, or ``Error`` with ``receive=False``.
        """
        if not self._config.settings.receive:
            raise Error("this client was made with receive=False")
        message = self._in_use().receive(timeout)
        if (watcher := observer.current) is not None:
            watcher.received(message.event, dict(message.headers))
        return message

    def __iter__(self) -> Iterator[Message]:
        """`receive` until the client is closed."""
        while True:
            try:
                message = self.receive()
            except Closed:
                return
            yield message

    def flush(self, timeout: float | None = None) -> bool:
        """Block until all that was sent so far is confirmed, for up to ``timeout`` seconds.

        Returns False on timeout, or if a message was given up meanwhile.
        """
        return self._runtime().sending.flush(timeout)

    def open(self) -> None:
        """Replace the idle request now, or end a backoff delay. It does not block."""
        self._in_use().replace_poll(delayed=False)

    def reopen(self) -> None:
        """Replace the idle request after the next backoff delay. It does not block."""
        self._in_use().replace_poll(delayed=True)

    def disconnect(self) -> None:
        """Abort now and stop retrying. The queue is kept, and `connect` resumes.

        It blocks for up to 0.2 s, while the threads end.
        """
        self._runtime().stop()

    def close(self, timeout: float = 5) -> list[Delivery]:
        """Block for up to ``timeout`` seconds while messages and acks are flushed, then stop for good.

        Returns the deliveries that were left, failed with ``Closed``. In a handler or callback it returns
        an empty list at once, and closes when that has returned. Running jobs get all but the last second
        of the time, and are then cancelled and left to other workers.
        """
        return self._runtimes.close(options.seconds("timeout", timeout, zero=True))

    def stats(self) -> dict[str, Any]:
        """Counters since the client was made, the depth of its queues, and the last error.

        ``confirmed`` counts the messages that were answered, and ``refused`` those of them whose handler
        failed. ``failed`` counts the messages that were given up, and ``errors`` the requests that failed.
        """
        return self._runtime().stats()

    def __enter__(self) -> "Client":
        return self.connect()

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(INTERRUPTED_CLOSE_S if kind is KeyboardInterrupt else 5)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Client cannot be pickled or copied: make one in each process, or at import")

    def __repr__(self) -> str:
        return f"<Client {self._config.endpoint.shown}, {self._runtime().describe()}>"
