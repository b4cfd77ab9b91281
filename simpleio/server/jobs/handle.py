"""What `Server.queue` gives: a handle with which to submit jobs, and a handle on each job."""

from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import CancelledError
from concurrent.futures import TimeoutError as FutureTimeout
from functools import partial
from typing import Any

from msgspec import Raw

from ... import observer, options
from ..._system.threads import patience
from ...errors import Expired, QueueFull, RemoteError, Timeout
from ...protocol.bodies.codec import Codec
from ...protocol.headers import checked
from ..log.records import Entry, Sent
from ..runtime import ServerRuntime
from .inspection import JobQueueInspector, JobStatus
from .queue import facts_of


class JobQueueHandle(JobQueueInspector):
    """A job queue, from `Server.queue`. Every method is safe from any thread.

    Those that are not async block on the store. All may raise ``StoreError`` and ``Closed``.
    """

    def __init__(self, runtime: Callable[[], ServerRuntime], codec: Codec, name: str) -> None:
        super().__init__(lambda: runtime().transactor, name)
        self._runtime = runtime
        self._codec = codec

    def submit(
        self,
        body: Any = None,
        ttl: float | None = None,
        *,
        id: str | None = None,
        delay: float = 0,
        headers: Mapping[str, str] | None = None,
        transaction: object = None,
    ) -> "Job":
        """Add a job, which is due in ``delay`` seconds and may then wait ``ttl`` seconds for a worker.

        While a job with this ``id`` is kept, it adds nothing and gives that job. ``headers`` and
        ``transaction`` are as for `Server.send`. Raises ``QueueFull``, and what that does for a bad body.
        """
        return self._submit([self._codec.encode(body)], ttl, id, delay, headers, transaction)[0]

    def submit_many(
        self,
        bodies: Iterable[Any],
        ttl: float | None = None,
        *,
        delay: float = 0,
        headers: Mapping[str, str] | None = None,
        transaction: object = None,
    ) -> "list[Job]":
        """Like `submit` for each body, but store all of them or none."""
        return self._submit(self._codec.encode_all(bodies), ttl, None, delay, headers, transaction)

    async def asubmit(
        self,
        body: Any = None,
        ttl: float | None = None,
        *,
        id: str | None = None,
        delay: float = 0,
        headers: Mapping[str, str] | None = None,
    ) -> "Job":
        """`submit`, without blocking the event loop. If it is cancelled, the job may still be stored."""
        submit = partial(self.submit, body, ttl, id=id, delay=delay, headers=headers)
        return await self._runtime().use_store(submit)

    def job(self, id: str) -> "Job":
        """The job with this id, whichever process submitted it. Raises ``KeyError`` if it is not kept."""
        self._entry(options.name("id", id, self._runtime().rules.max_id_length))
        return Job(self, str(id))

    def _submit(
        self,
        bodies: list[bytes],
        ttl: float | None,
        id: str | None,
        delay: float,
        headers: Mapping[str, str] | None,
        transaction: object,
    ) -> "list[Job]":
        runtime = self._runtime()
        ttl = runtime.rules.ttl if ttl is None else options.seconds("ttl", ttl)
        sent = Sent(runtime.sender.token(), runtime.origin, bodies, None, ttl)
        sent.delay = options.seconds("delay", delay, zero=True)
        if id is not None:
            sent.key = options.name("id", id, runtime.rules.max_id_length)
        if headers is not None:
            sent.headers = checked(headers)
        if not bodies:
            return []
        store = partial(self._store, runtime, sent, transaction)
        if (watcher := observer.current) is None:
            return store(sent.headers)
        return watcher.publish(self.name, sent.headers, store, len(bodies))

    def _store(
        self, runtime: ServerRuntime, sent: Sent, transaction: object, headers: observer.Headers
    ) -> "list[Job]":
        sent.headers, sent.staged = headers, transaction is not None
        if sent.staged:
            is_stored, ids = runtime.staging.append_if_room(self._key, sent, transaction), sent.aliases()
        else:
            first = runtime.transact(self._key, sent.offer_to)
            is_stored, ids = first > 0, [f"{sent.token}.{first + n}" for n in range(len(sent.bodies))]
        if not is_stored:
            raise QueueFull("the queue has no room: see max_mailbox and max_mailbox_bytes")
        return [Job(self, sent.key or id) for id in ids]


class Job:
    """A handle on one job, which holds nothing but its ``id``. ``await`` it for its result."""

    __slots__ = ("_queue", "id")

    def __init__(self, queue: JobQueueHandle, id: str) -> None:
        self._queue = queue
        self.id = id

    def __repr__(self) -> str:
        return f"<Job {self.id} of {self._queue.name!r}>"

    def status(self) -> JobStatus:
        """Its state now. Raises ``KeyError`` if it is no longer kept."""
        return self._queue.job_status(self.id)

    def cancel(self) -> bool:
        """True if the job had not started, and so never will. Raises ``KeyError``.

        Otherwise its handler's ``job.cancelled`` is set and the handler's outcome stands, but the job is
        never run again.
        """
        return self._queue.cancel(self.id)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the job to end, and give what its handler returned.

        Raises ``RemoteError``, ``Expired``, ``concurrent.futures.CancelledError``, ``TimeoutError``,
        ``Closed``, or ``KeyError`` if it is not kept. An outage of the store only makes it wait.
        """
        outcome = self._queue._runtime().results.watch(self._queue._key, self.id, blocking=True)
        try:
            return self._result_in(outcome.result(seconds := patience(timeout)))
        except FutureTimeout:
            raise Timeout(f"{self!r} did not end within {seconds:g} s") from None
        finally:
            outcome.cancel()

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio  # only now: a WSGI site has no need of it

        outcome = self._queue._runtime().results.watch(self._queue._key, self.id, blocking=False)
        return self._result_in((yield from asyncio.wrap_future(outcome).__await__()))

    def _result_in(self, entry: Entry | None) -> Any:
        if entry is None:
            raise KeyError(self.id)
        ending = facts_of(entry).ending
        if ending == "cancelled":
            raise CancelledError(f"{self!r} was cancelled")
        if ending == "expired":
            raise Expired(f"no worker took {self!r} within its ttl")
        value = self._queue._codec.decode(Raw(entry.data)) if entry.data else None
        if ending == "failed":
            raise RemoteError(entry.error, data=value)
        return value
