"""The future that stands for a sent message, and the table that settles them in batches.

Callbacks run in the order in which their deliveries were settled. For that, a whole batch is settled, and
its callbacks are queued, in one hold of the table's lock. A callback that is added meanwhile either joins
the batch or is queued behind it, and so never overtakes one.

Threads that wait for a delivery are woken in a second step, `Delivery._publish`. It needs the delivery's
own Condition, which ``concurrent.futures.wait`` takes before the table's lock, so we may not take it after.
"""

import contextlib
import contextvars
import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from concurrent.futures import CancelledError
from functools import partial
from itertools import repeat
from types import MethodType
from typing import Any, Protocol

from ._foreign.futures import CANCELLED, FINISHED, PENDING, LazyFuture, wakes_a_loop
from ._system.log_limits import LogLimiter
from ._system.process import Birthplace
from ._system.threads import Dispatcher, in_handler, new_lock, patience
from .errors import Closed, Error, Expired, RemoteError, Timeout
from .observer import Follower
from .protocol.bodies.codec import Codec
from .protocol.messages import EXPIRED, Ack
from .signals import require_plain

Action = Callable[[], object]

MAX_FOLLOWED = 10_000  # of a server's latest messages, whose outcome is observed even without their delivery


class Source(Protocol):
    """What a pending delivery asks of the end that sent it."""

    def was_sent(self, id: str) -> bool: ...

    def withdraw(self, id: str) -> None:
        """Cancel the message if it has not left."""

    def explain(self, id: str) -> tuple[str, BaseException | None]:
        """Why a wait is taking so long, and the last failure."""


class Delivery(LazyFuture):
    """A sent message: a ``concurrent.futures.Future`` for the reply, with the message's ``id``."""

    _outcome = PENDING  # fixed under the table's lock, and shown once it is published
    _result: Any = None
    _exception: BaseException | None = None
    _callbacks: tuple[Callable[["Delivery"], object], ...] = ()
    _wakers: tuple[Callable[["Delivery"], object], ...] = ()  # called by the thread that settles it
    _unread: "_Unread | None" = None
    _follower: Follower | None = None
    _sent = True

    def __init__(self, id: str, table: "Deliveries", user: str) -> None:
        self.id = id
        self.user = user  # whom a server sent it to
        self._table = table

    def _guard(self) -> contextlib.AbstractContextManager[object]:
        return self._table.lock

    @property
    def sent(self) -> bool:
        """Whether the message may have reached the other side."""
        return (self.done() or self._table.source.was_sent(self.id)) and self._sent

    def running(self) -> bool:
        return self.sent and not self.done()

    def cancel(self) -> bool:
        """Withdraw the message, unless it is already ``sent``."""
        if not self.done() and self._table.birthplace.here:
            self._table.source.withdraw(self.id)
        return self.cancelled()

    def result(self, timeout: float | None = None) -> Any:
        """Block for what the other side's handler returned.

        Raises ``RemoteError``, ``Expired``, ``Closed``, ``MessageTooLarge`` or ``TimeoutError``.
        Inside a handler or callback, ``timeout`` defaults to 30 seconds.
        """
        is_confirmed = self._state == FINISHED and self._exception is None
        if not is_confirmed and (error := self.exception(timeout)) is not None:
            raise error.with_traceback(None)
        return self._result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Like `result`, but return the failure, or None."""
        if not self.done():
            self._wait(timeout)
        if self._outcome != FINISHED:
            raise CancelledError
        if (unread := self._unread) is not None:
            unread.ids.discard(self.id)
        return self._exception

    def add_done_callback(self, fn: Callable[["Delivery"], object]) -> None:
        """Have ``fn(delivery)`` called on the dispatch thread once this is settled, after earlier callbacks.

        ``asyncio.wrap_future`` does not wait for that thread, so a handler may await a delivery.
        """
        require_plain(fn)
        table = self._table
        if not table.birthplace.here:
            self._require_own_process()
        if wakes_a_loop(fn):  # on the dispatch thread it would wait for ever behind a handler that awaits it
            self._add_waker(fn)
            return
        with table.lock:
            if self._outcome == PENDING:
                self._callbacks += (fn,)
                table.pending[self.id] = self
                return
        if not self.done():
            self._publish()
        table.dispatcher.submit(partial(fn, self))

    def __await__(self) -> Generator[Any, None, Any]:
        """``await delivery`` is `result` for async code. Cancelling the wait does not cancel the message."""
        return self._awaited().__await__()

    async def _awaited(self) -> Any:
        if not self.done():
            import asyncio  # only now, for the sake of a quick import

            from ._system.loops import bridge_to

            self._require_own_process()
            self._table.before_wait(None)
            loop = asyncio.get_running_loop()
            settled, bridge = loop.create_future(), bridge_to(loop)

            def wake(_: Delivery) -> None:
                bridge.resolve(settled)

            self._add_waker(wake)
            try:
                await asyncio.wait_for(settled, patience(None))
            except asyncio.TimeoutError:
                # `result` may ask a locked store why, which must not use up the loop's own pool.
                thread = futures.ThreadPoolExecutor(1, "simpleio-timeout")
                outcome = loop.run_in_executor(thread, contextvars.copy_context().run, self.result, 0)
                thread.shutdown(wait=False)
                return await outcome
            finally:
                with self._condition:  # or else each wait that was given up would leave one behind
                    self._wakers = tuple(each for each in self._wakers if each is not wake)
        return self.result()

    def _add_waker(self, wake: Callable[["Delivery"], object]) -> None:
        with self._condition:
            if not self.done():
                self._wakers += (wake,)
                with self._table.lock:
                    if self._outcome == PENDING:
                        self._table.pending[self.id] = self
                return
        wake(self)

    def _follow(self, follower: Follower) -> None:
        """Tell an observer the outcome. Unlike a callback, that neither keeps this alive nor reads it."""
        with self._table.lock:
            if self._outcome == PENDING:
                self._follower = follower
                self._table.followed(self.id, follower)
                return
        follower(self._ending())

    def _ending(self) -> str:
        if self._outcome != FINISHED:
            return "cancelled"
        if self._exception is None:
            return "succeeded"
        return next((name for kind, name in _ENDINGS if isinstance(self._exception, kind)), "failed")

    def __repr__(self) -> str:
        if not self.done():
            state = "sent, unconfirmed" if self.sent else "queued"
        elif self.cancelled():
            state = "cancelled"
        elif self._exception is not None:
            state = f"failed: {self._exception!r}"
        else:
            state = f"confirmed, reply={self._result!r:.60}"
        return f"<Delivery {self.id} {state}>"

    def _require_own_process(self) -> None:
        if not self._table.birthplace.here:
            raise Closed("this message was sent before the fork: only the parent learns its outcome")

    def _wait(self, timeout: float | None) -> None:
        self._require_own_process()
        self._table.before_wait(timeout)
        with self._condition:
            if self._condition.wait_for(self.done, patience(timeout)):
                return
        why, cause = self._table.source.explain(self.id)
        if in_handler():
            why += "; this wait is inside a handler, so the other side's handler may be waiting for this one"
        raise Timeout(f"message {self.id} was not confirmed in time: {why}") from cause

    def _settle(self, outcome: str, actions: list[Action], watched: list["Delivery"]) -> None:
        """Fix the outcome, and add to what the table has to do for this batch. Needs the table's lock."""
        self._outcome = outcome
        if self._follower is not None:
            self._table.followers.pop(self.id, None)
            self._follower(self._ending())
        if not self._end_if_unwatched(outcome):
            watched.append(self)
            if self._callbacks:  # the dispatch thread may get there before the settling one does
                actions.append(self._publish)
        if self._callbacks:
            # In one step, so that none is queued twice. A method is one object, where `partial` is three.
            actions += map(MethodType, self._callbacks, repeat(self))
            self._callbacks = ()

    def _publish(self) -> None:
        """Show the outcome to those who wait, if that is still to do. Never call it in the table's lock."""
        with self._condition:
            if self.done():
                return
            self._end_and_wake(self._outcome, has_failed=self._exception is not None)
            wakers, self._wakers = self._wakers, ()
        for wake in wakers:
            with contextlib.suppress(RuntimeError):  # its event loop has been closed
                wake(self)


_ENDINGS = (RemoteError, "refused"), (Expired, "expired"), (Closed, "closed")


class _Unread:
    """Shared by deliveries that failed together. Logs one line if the last is dropped with some unread."""

    def __init__(self, log_limiter: LogLimiter) -> None:
        self._log_limiter = log_limiter
        self.ids: set[str] = set()
        self.example = ""

    def add(self, id: str, error: Error) -> None:
        self.ids.add(id)
        self.example = self.example or repr(error)

    def __del__(self) -> None:
        if self.ids:
            text = "%d message(s) failed and nobody read why: %s"
            self._log_limiter.log(logging.WARNING, text, len(self.ids), self.example)


class Deliveries:
    """The unsettled deliveries of one client or server. Any thread may settle them."""

    def __init__(
        self,
        source: Source,
        dispatcher: Dispatcher,
        codec: Codec,
        before_wait: Callable[[float | None], object] = lambda timeout: None,
    ) -> None:
        self.source = source
        self.before_wait = before_wait  # called with no lock held
        self.dispatcher = dispatcher
        self.lock = new_lock()
        self.birthplace = Birthplace()
        self.pending: dict[str, Any] = {}  # by id; only this module knows the values
        self.followers: OrderedDict[str, Follower] = OrderedDict()  # by id: these outlive their deliveries
        self._codec = codec
        self._log_limiter = LogLimiter()

    def open(self, id: str, user: str = "") -> Delivery:
        delivery = self.pending[id] = Delivery(id, self, user)
        return delivery

    def open_with(self, id: str, callback: Callable[[Delivery], object]) -> Delivery:
        """`open` and `add_done_callback` in one, for a caller who knows that nothing can settle it yet.

        With the short cut in `require_plain`, it takes a client's `send` with a callback from 8.9 to 6.6 µs.
        """
        delivery = self.open(id)
        delivery._callbacks = (callback,)
        return delivery

    def followed(self, id: str, follower: Follower) -> None:
        """This pending delivery is being observed. Needs the lock."""

    def _find(self, id: str) -> Delivery | None:
        return self.pending.get(id)

    def _take(self, ids: list[str]) -> list[Delivery | None]:
        take = self.pending.pop
        return [take(id, None) for id in ids]

    def _orphaned(self, ack: Ack, unread: _Unread) -> None:
        """This failure has no delivery."""

    def waiting(self) -> list[Delivery]:
        return list(self.pending.copy().values())

    def confirm(self, acks: list[Ack]) -> object:
        """Dropping the result may log, as may dropping that of `fail`."""
        unread = _Unread(self._log_limiter)
        with self._batch() as (actions, watched):
            for ack, delivery in zip(acks, self._take([ack.id for ack in acks]), strict=True):
                if delivery is None:
                    if self.followers and (follower := self.followers.pop(ack.id, None)) is not None:
                        follower(_ending_of(ack))
                    if ack.error is not None:
                        self._orphaned(ack, unread)
                    continue
                if ack.error is not None:
                    _blame(delivery, self._failure(ack), unread)
                elif ack.body:
                    try:
                        delivery._result = self._codec.decode(ack.body)
                    except Error as error:
                        why = f"the handler did run, but its reply cannot be read: {error}"
                        _blame(delivery, RemoteError(why), unread)
                delivery._settle(FINISHED, actions, watched)
        return unread

    def _failure(self, ack: Ack) -> Error:
        if ack.outcome == EXPIRED:
            return Expired(ack.error)
        try:
            return RemoteError(ack.error, data=self._codec.decode(ack.data))
        except Error as error:
            return RemoteError(f"{ack.error} (its data cannot be read: {error})")

    def fail(self, failures: Iterable[tuple[str, bool, Error]], *, told: bool = False) -> list[Delivery]:
        """Fail each ``(id, was sent, error)``. ``told`` says that the caller reports them itself."""
        return self._end(list(failures), FINISHED, None if told else _Unread(self._log_limiter))

    def cancel(self, id: str) -> None:
        self._end([(id, False, None)], CANCELLED, None)

    def _end(
        self, endings: list[tuple[str, bool, Error | None]], outcome: str, unread: _Unread | None
    ) -> list[Delivery]:
        """Callers' threads come here, so each step can be repeated, and is after an interrupt."""
        ended: list[Delivery] = []
        actions: list[Action] = []
        watched: list[Delivery] = []
        unqueued = iter(actions)

        def settle() -> None:
            with self.lock:
                for id, sent, error in endings:
                    if (delivery := self._find(id)) is not None:
                        delivery._sent = sent
                        if error is not None:
                            _blame(delivery, error, unread)
                        delivery._settle(outcome, actions, watched)
                        del self.pending[id]
                        ended.append(delivery)
                if actions:
                    self.dispatcher.submit_all(unqueued)

        try:
            settle()
            _publish_all(watched)
        except BaseException:
            try:
                settle()
            finally:
                _publish_all(watched)
            raise
        return ended

    @contextlib.contextmanager
    def _batch(self) -> Iterator[tuple[list[Action], list[Delivery]]]:
        """Hold the lock while deliveries are confirmed. Then queue their callbacks, and wake waiters."""
        actions: list[Action] = []
        watched: list[Delivery] = []
        try:
            with self.lock:
                try:
                    yield actions, watched
                finally:
                    if actions:
                        self.dispatcher.submit_all(actions)
        finally:
            _publish_all(watched)


def _publish_all(deliveries: list[Delivery]) -> None:
    for delivery in deliveries:
        delivery._publish()


class WeakDeliveries(Deliveries):
    """A server's messages may wait for a day, so a delivery that nobody holds or waits for takes no memory.

    Each value is a weak reference to the delivery or, once something is to be called for it, the delivery
    itself. A ``WeakValueDictionary`` would add a fifth to the cost of a send. A weak reference's callback is
    ``pending.pop`` bound to the id as a method: a ``partial`` is three more objects, and adds a tenth.
    """

    def __init__(self, source: Source, dispatcher: Dispatcher, codec: Codec) -> None:
        super().__init__(source, dispatcher, codec)
        self._forget: Callable[..., object] = self.pending.pop

    def open(self, id: str, user: str = "") -> Delivery:
        delivery = Delivery(id, self, user)
        self.pending[id] = weakref.ref(delivery, MethodType(self._forget, id))
        return delivery

    def followed(self, id: str, follower: Follower) -> None:
        self.followers[id] = follower
        if len(self.followers) > MAX_FOLLOWED:
            self.followers.popitem(last=False)

    def _find(self, id: str) -> Delivery | None:
        found = self.pending.get(id)
        return found() if isinstance(found, weakref.ref) else found

    def _take(self, ids: list[str]) -> list[Delivery | None]:
        taken = map(self.pending.pop, ids, repeat(None))
        return [each() if isinstance(each, weakref.ref) else each for each in taken]

    def _orphaned(self, ack: Ack, unread: _Unread) -> None:
        unread.add(ack.id, self._failure(ack))

    def find(self, ids: Iterable[str]) -> list[Delivery]:
        return [delivery for id in ids if (delivery := self._find(id)) is not None]

    def waiting(self) -> list[Delivery]:
        return self.find(self.pending.copy())


def _ending_of(ack: Ack) -> str:
    if ack.error is None:
        return "succeeded"
    return "expired" if ack.outcome == EXPIRED else "refused"


def _blame(delivery: Delivery, error: Error, unread: _Unread | None) -> None:
    delivery._exception = error
    if unread is not None:
        delivery._unread = unread
        unread.add(delivery.id, error)
