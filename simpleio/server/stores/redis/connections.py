"""Connections to one Redis node.

No command is ever sent twice unless Redis has said that it did not run, because a write whose answer is lost
may have been made. Whatever answers at the address may be another Redis than before, so each connection is
checked before its first use, and again now and then. After a failover the old primary keeps its connections
open and refuses their writes, so its first refusal has them all made afresh.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import (
    AskError,
    AuthenticationError,
    MovedError,
    NoPermissionError,
    NoScriptError,
    OutOfMemoryError,
    ReadOnlyError,
    TryAgainError,
)
from redis.retry import Retry

from ...._foreign.redis_py import socket_of
from ...._system.forks import keep_from_children
from ....errors import StoreError
from ..remote import PATIENCE_S, RECHECK_S
from ..remote.queries import or_raise
from .scripts import Script

CONNECTIONS = 8  # in each process, one of them for announcements
LARGE = 6000  # bytes of an argument that is sent as it is, without a copy

Command = tuple[Any, ...]
RunCommands = Callable[[Sequence[Command]], list[Any]]  # sends commands in one trip, and gives their answers


class RedisRefusal(StoreError):
    """Redis has answered with an error."""


class ReadOnly(RedisRefusal):
    """It is a replica."""


class Redirected(RedisRefusal):
    """A cluster's node ran nothing: try at ``address``, just ``once`` or from now on, or else try later."""

    address: tuple[str, int] | None = None
    once = False


class NotSent(StoreError):
    """There was no connection, so nothing ran."""


def describe(error: Exception) -> str:
    """Redis quotes the arguments of a command that it does not know, and a login's include the password."""
    return f"Redis: {str(error).partition(', with args beginning with')[0]}"


def cause_of(error: Exception) -> str:
    """Its `StoreError.cause`. Redis 6 gives a script's error as a plain one, which quotes the real code."""
    if isinstance(error, AuthenticationError | NoPermissionError):
        return "login refused"
    if isinstance(error, ReadOnlyError) or " -READONLY " in str(error):
        return "read-only"
    if isinstance(error, OutOfMemoryError) or " -OOM " in str(error):
        return "full"
    if "MISCONF " in str(error) and "No space left" in str(error):
        return "full"
    return "down"


def _pool(url: str, **options: Any) -> Any:
    pool = redis.BlockingConnectionPool.from_url(
        url,
        max_connections=CONNECTIONS,
        timeout=PATIENCE_S,
        socket_timeout=PATIENCE_S,
        socket_connect_timeout=PATIENCE_S,
        retry=Retry(NoBackoff(), 0),
        **options,
    )
    pool.connection_kwargs["decode_responses"] = False
    return pool


def is_valid(url: str) -> bool:
    try:
        _pool(url).make_connection()
    except (ValueError, TypeError, redis.RedisError):
        return False
    return True


def _pack(commands: Sequence[Command]) -> list[bytes]:
    """Redis's wire format. With redis-py's own packer, a publish takes a tenth more processor time."""
    chunks: list[bytes] = []
    parts: list[bytes] = []
    for command in commands:
        parts.append(b"*%d\r\n" % len(command))
        for argument in command:
            if isinstance(argument, str):
                argument = argument.encode()
            elif isinstance(argument, (int, float)):
                argument = repr(argument).encode()
            if len(argument) < LARGE:
                parts.append(b"$%d\r\n%b\r\n" % (len(argument), argument))
            else:
                chunks += (b"".join([*parts, b"$%d\r\n" % len(argument)]), argument)
                parts = [b"\r\n"]
    return [*chunks, b"".join(parts)]


def _trip(connection: Any, commands: Sequence[Command]) -> list[Any]:
    answers = []
    try:
        connection.send_packed_command(_pack(commands))
        for _ in commands:
            try:
                answers.append(connection.read_response())
            except redis.ResponseError as error:
                answers.append(error.with_traceback(None))
    except BaseException:
        connection.disconnect()  # or the next user would read these answers
        raise
    return answers


def _refusal(error: redis.ResponseError) -> RedisRefusal:
    if isinstance(error, TryAgainError):
        return Redirected("Redis: a slot of the cluster is still being moved")
    if isinstance(error, AskError):
        redirected = Redirected(
            f"Redis: this is a node of a cluster (see redis+cluster://), and says {error}"
        )
        redirected.address, redirected.once = error.node_addr, not isinstance(error, MovedError)
        return redirected
    cause = cause_of(error)
    kind = ReadOnly if cause == "read-only" else RedisRefusal
    return kind(describe(error).partition(" script: ")[0], cause)


def _exchange(connection: Any, commands: Sequence[Command], asking: bool = False) -> list[Any]:
    """A refusal is given as that command's answer. ``asking`` is for one command that follows an ASK."""
    first = [("ASKING",)] if asking else []
    sent = [("EVALSHA", each[0].sha, *each[1:]) if isinstance(each[0], Script) else each for each in commands]
    answers = _trip(connection, [*first, *sent])[len(first) :]
    for at, command in enumerate(commands):
        if isinstance(answers[at], NoScriptError):
            answers[at] = _trip(connection, [*first, ("EVAL", command[0].source, *command[1:])])[-1]
        if isinstance(answers[at], redis.ResponseError):
            answers[at] = _refusal(answers[at])
    return answers


def all_answered(answers: list[Any]) -> list[Any]:
    """Raises the first that is an error."""
    return list(map(or_raise, answers))


def _run_on(connection: Any, commands: Sequence[Command]) -> list[Any]:
    return all_answered(_exchange(connection, commands))


def _is_idle(connection: Any) -> bool:
    """False if Redis has closed it meanwhile, or if it was inherited through a fork."""
    try:
        return connection.pid == os.getpid() and not connection.can_read()
    except (redis.RedisError, OSError):
        return False


class RedisConnections:
    """``check`` runs commands on one connection, and raises StoreError if that Redis will not do."""

    def __init__(self, url: str, check: Callable[[RunCommands], None]) -> None:
        self._pool = _pool(url, redis_connect_func=self._connected)
        self._check = check
        self._check_at: dict[Any, float] = {}  # for each connection made since the last demotion
        self._lock = threading.RLock()
        self._borrowers = 0
        self._spare: Any = None  # kept out of the pool, whose bookkeeping would slow each send
        self._subscribed: Any = None  # the connection on which `_relay` waits
        self.closed = threading.Event()

    def _connected(self, connection: Any) -> None:
        keep_from_children(socket_of(connection))
        connection.on_connect()
        self._check_at[connection] = 0.0

    @contextlib.contextmanager
    def _borrowing(self) -> Iterator[None]:
        """After `close` the last one out disconnects: redis-py would cut commands that are under way."""
        try:
            with self._lock:
                self._borrowers += 1
            yield
        except redis.RedisError as error:
            raise StoreError(describe(error), cause_of(error)) from None
        finally:
            with self._lock:
                self._borrowers -= 1
                if self.closed.is_set() and not self._borrowers:
                    self._pool.disconnect()

    def run(self, commands: Sequence[Command]) -> list[Any]:
        return all_answered(self.try_each(commands))

    def try_each(self, commands: Sequence[Command]) -> list[Any]:
        """Gives refusals as answers. A lone command that a replica has refused gets a second connection."""
        if len(commands) == 1:  # of several, the earlier ones may have run
            with contextlib.suppress(ReadOnly):
                if not isinstance((answers := self.exchange(commands))[0], ReadOnly):
                    return answers
        return self.exchange(commands)

    def exchange(self, commands: Sequence[Command], asking: bool = False) -> list[Any]:
        """Gives refusals as answers. If it raises `NotSent` or `ReadOnly`, none of the commands ran."""
        with self._borrowing():
            connection = self._take()
            try:
                self._prepare(connection)
                answers = _exchange(connection, commands, asking)
            finally:
                self._give_back(connection)
        if ReadOnly in map(type, answers):
            self._check_at = {}
        return answers

    def _take(self) -> Any:
        with self._lock:
            spare, self._spare = self._spare, None
        if spare is not None:
            if _is_idle(spare):
                return spare
            spare.disconnect()
            self._pool.release(spare)
        try:
            return self._pool.get_connection()
        except redis.RedisError as error:
            raise NotSent(describe(error), cause_of(error)) from None

    def _give_back(self, connection: Any) -> None:
        with self._lock:
            if self._spare is None and not self.closed.is_set():
                self._spare = connection
                return
        self._pool.release(connection)

    def _prepare(self, connection: Any) -> None:
        try:
            if connection not in self._check_at:
                connection.disconnect()
                connection.connect()
            if self._check_at.get(connection, 0.0) <= time.monotonic():
                self._check(partial(_run_on, connection))
                if connection in self._check_at:
                    self._check_at[connection] = time.monotonic() + RECHECK_S
        except ReadOnly:
            self._check_at = {}
            raise
        except redis.RedisError as error:
            raise NotSent(describe(error), cause_of(error)) from None

    def subscribe(self, channel: str, hear: Callable[[bytes | None], None]) -> None:
        """Runs until `close`. ``hear`` gets each message, and None whenever some may have been lost."""
        while not self.closed.is_set():
            try:
                self.subscribe_once(channel, hear, lambda: True)
            except StoreError:
                self.closed.wait(0.25)

    def subscribe_once(
        self, channel: str, hear: Callable[[bytes | None], None], is_wanted: Callable[[], bool]
    ) -> None:
        """Likewise, but only for as long as one connection lasts and ``is_wanted``."""
        client: Any = redis.Redis(connection_pool=self._pool)
        with self._borrowing(), contextlib.closing(client.pubsub()) as subscription:
            subscription.subscribe(channel)
            self._subscribed = subscription.connection
            try:
                self._relay(subscription, hear, is_wanted)
            finally:
                with self._lock:
                    self._subscribed = None

    def _relay(
        self, subscription: Any, hear: Callable[[bytes | None], None], is_wanted: Callable[[], bool]
    ) -> None:
        """Returns when Redis has stayed silent after a ping, or has been demoted."""
        heard, pinged = time.monotonic(), False
        while not self.closed.is_set() and subscription.connection in self._check_at and is_wanted():
            silence = time.monotonic() - heard
            if silence > 2 * PATIENCE_S:
                return
            if silence > PATIENCE_S and not pinged:
                subscription.ping()
                pinged = True
            # Unlike `get_message`, `can_read` does not reconnect when `close` cuts the wait short.
            if subscription.connection.can_read(0.25) and (message := subscription.get_message()):
                heard, pinged = time.monotonic(), False
                if message["type"] == "subscribe":
                    hear(None)
                elif message["type"] == "message":
                    hear(message["data"])

    def close(self) -> None:
        with self._borrowing():
            self.closed.set()
            with self._lock, contextlib.suppress(OSError):
                if self._subscribed is not None and (waited_on := socket_of(self._subscribed)) is not None:
                    socket.socket.shutdown(waited_on, socket.SHUT_RDWR)  # beneath TLS, which is in use
