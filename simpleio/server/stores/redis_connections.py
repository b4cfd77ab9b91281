"""Connections to Redis: the only module that knows redis-py.

No command is ever sent twice unless Redis has said that it did not run, because a write whose answer is lost
may have been made. Whatever answers at the address may be another Redis than before, so each connection is
checked before its first use, and again now and then. After a failover the old primary keeps its connections
open and refuses their writes, so its first refusal has them all made afresh.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError
from redis.retry import Retry

from ...errors import StoreError
from .redis_scripts import Script

CONNECTIONS = 8  # in each process, one of them for announcements
PATIENCE = 5.0  # seconds to wait for an answer or a free connection
RECHECK = 30.0  # seconds

Command = tuple[Any, ...]
Run = Callable[[Sequence[Command]], list[Any]]  # sends commands in one trip, and gives their answers


class Refused(StoreError):
    """Redis has answered with an error."""


class ReadOnly(Refused):
    """It is a replica."""


def script(which: Script, keys: Sequence[str], *arguments: object) -> Command:
    return (which, len(keys), *keys, *arguments)


def _pool(url: str, **options: Any) -> Any:
    pool = redis.BlockingConnectionPool.from_url(
        url,
        max_connections=CONNECTIONS,
        timeout=PATIENCE,
        socket_timeout=PATIENCE,
        socket_connect_timeout=PATIENCE,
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


def _trip(connection: Any, commands: Sequence[Command]) -> list[Any]:
    answers = []
    try:
        connection.send_packed_command(connection.pack_commands(commands))
        for _ in commands:
            try:
                answers.append(connection.read_response())
            except redis.ResponseError as error:
                answers.append(error.with_traceback(None))
    except BaseException:
        connection.disconnect()  # or the next user would read these answers
        raise
    return answers


def _run_on(connection: Any, commands: Sequence[Command]) -> list[Any]:
    answers = _trip(
        connection,
        [("EVALSHA", each[0].sha, *each[1:]) if isinstance(each[0], Script) else each for each in commands],
    )
    for at, command in enumerate(commands):
        if isinstance(answers[at], NoScriptError):
            answers[at] = _trip(connection, [("EVAL", command[0].source, *command[1:])])[0]
        if isinstance(error := answers[at], redis.ResponseError):
            kind = ReadOnly if "read only" in str(error) else Refused
            raise kind(f"Redis: {str(error).partition(' script: ')[0]}")
    return answers


class Connections:
    """``check`` is given a connection's own `Run`, and raises StoreError if that Redis will not do."""

    def __init__(self, url: str, check: Callable[[Run], None]) -> None:
        self._pool = _pool(url, redis_connect_func=self._connected)
        self.database = self._pool.connection_kwargs.get("db", 0)
        self._check = check
        self._check_at: dict[Any, float] = {}  # for each connection made since the last demotion
        self._lock = threading.RLock()
        self._borrowers = 0
        self.closed = threading.Event()

    def _connected(self, connection: Any) -> None:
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
            raise StoreError(f"Redis: {error}") from None
        finally:
            with self._lock:
                self._borrowers -= 1
                if self.closed.is_set() and not self._borrowers:
                    self._pool.disconnect()

    def run(self, commands: Sequence[Command]) -> list[Any]:
        try:
            return self._run(commands)
        except ReadOnly:
            if len(commands) > 1:  # the earlier ones may have run
                raise
        return self._run(commands)

    def _run(self, commands: Sequence[Command]) -> list[Any]:
        with self._borrowing():
            connection = self._pool.get_connection()
            try:
                if connection not in self._check_at:
                    connection.disconnect()
                    connection.connect()
                if self._check_at.get(connection, 0.0) <= time.monotonic():
                    self._check(partial(_run_on, connection))
                    if connection in self._check_at:
                        self._check_at[connection] = time.monotonic() + RECHECK
                return _run_on(connection, commands)
            except ReadOnly:
                self._check_at = {}
                raise
            finally:
                self._pool.release(connection)

    def subscribe(self, channel: str, hear: Callable[[bytes | None], None]) -> None:
        """Runs until `close`. ``hear`` gets each message, and None whenever some may have been lost."""
        client: Any = redis.Redis(connection_pool=self._pool)
        while not self.closed.is_set():
            try:
                with self._borrowing(), contextlib.closing(client.pubsub()) as subscription:
                    subscription.subscribe(channel)
                    self._relay(subscription, hear)
            except StoreError:
                self.closed.wait(0.25)

    def _relay(self, subscription: Any, hear: Callable[[bytes | None], None]) -> None:
        """Returns when Redis has stayed silent after a ping, or has been demoted."""
        heard, pinged = time.monotonic(), False
        while not self.closed.is_set() and subscription.connection in self._check_at:
            silence = time.monotonic() - heard
            if silence > 2 * PATIENCE:
                return
            if silence > PATIENCE and not pinged:
                subscription.ping()
                pinged = True
            if (message := subscription.get_message(timeout=0.25)) is not None:
                heard, pinged = time.monotonic(), False
                if message["type"] == "subscribe":
                    hear(None)
                elif message["type"] == "message":
                    hear(message["data"])

    def close(self) -> None:
        with self._borrowing():
            self.closed.set()
