"""The ``redis://`` and ``rediss://`` stores: any number of processes on any number of machines."""

import contextlib
import logging
import math
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..._system.threads import join, persist, spawn
from ...errors import StoreError
from ...protocol.ids import new_token
from ..core.spans import Spans
from ..core.transaction import Transaction
from . import redis_scripts as scripts
from .buffered import BufferedTransaction
from .contract import Listener, Opener, T

log = logging.getLogger("simpleio")

CONNECTIONS = 8  # in each process, one of them for announcements
PATIENCE = 5.0  # seconds to wait for an answer, a free connection or a user's lock
BOOK_AFTER = 0.005  # seconds of waiting for a lock, after which a busy process cannot take it again first
USERS_A_TRIP = 100


class _Transaction(BufferedTransaction):
    def __init__(self, user: str, token: str, begun: list[Any], fetch: Callable[..., Any]) -> None:
        super().__init__(user, int(begun[0]) + int(begun[1]) / 1e6, begun[2])
        self._token = token
        self._fetch = fetch

    def fetch(self, seqs: Spans, whole: bool) -> bytes:
        bounds = [bound for span in seqs for bound in span]
        data: bytes = self._fetch(scripts.keys(self.user), [self._token, "e" if whole else "h", *bounds])
        return data

    def fetch_note(self, key: str) -> bytes | None:
        data: bytes | None = self._fetch(scripts.keys(self.user), [self._token, f"n{key}"])
        return data

    def changes(self, channel: str) -> list[bytes | str]:
        """The arguments of the COMMIT script."""
        packed = self.packed()
        fields = {f"n{key}": value for key, value in self.notes.items()}
        if packed != self.saved:
            fields["state"] = packed
        plan = {
            "user": self.user,
            "grows": bool(self.added),
            "dropped": self.dropped,
            "removed": [field for field, value in fields.items() if value is None],
            "changed": packed != self.saved,
            "due": repr(math.inf if packed is None else self.state.due),
            "online": self.state.online,
            "channel": channel,
            "news": [f"{topic} {self.user}" for topic in self.topics],
        }
        arguments: list[bytes | str] = [self._token, msgspec.json.encode(plan)]
        for seq, head, entry in self.added:
            arguments += (b"h%d" % seq, head, b"e%d" % seq, entry)
        return arguments + [part for pair in fields.items() if pair[1] is not None for part in pair]  # type: ignore[misc]


def _pool(url: str) -> redis.BlockingConnectionPool:
    pool: redis.BlockingConnectionPool = redis.BlockingConnectionPool.from_url(
        url,
        max_connections=CONNECTIONS,
        timeout=PATIENCE,
        socket_timeout=PATIENCE,
        socket_connect_timeout=PATIENCE,
        retry=Retry(NoBackoff(), 0),  # a write whose answer is lost must not be made twice
    )
    pool.connection_kwargs["decode_responses"] = False
    return pool


class RedisStore:
    shared = True

    def __init__(self, url: str, listener: Listener) -> None:
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._pool = _pool(url)
        self._redis: Any = redis.Redis(connection_pool=self._pool)
        self._channel = f"simpleio:news:{self._pool.connection_kwargs.get('db', 0)}"  # databases share them
        self._begin, self._fetch, self._commit, self._abandon = map(
            self._redis.register_script, (scripts.BEGIN, scripts.FETCH, scripts.COMMIT, scripts.ABANDON)
        )
        self._listener = listener
        self._lock = threading.RLock()
        self._borrowers = 0
        self._turns: weakref.WeakValueDictionary[str, threading.RLock] = weakref.WeakValueDictionary()
        self._checked = self._warned = False
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    @contextlib.contextmanager
    def _borrowing(self) -> Iterator[None]:
        """After `close` the last one out disconnects: redis-py would cut commands that are under way."""
        try:
            with self._lock:
                self._borrowers += 1
            yield
        finally:
            with self._lock:
                self._borrowers -= 1
                if self._closed.is_set() and not self._borrowers:
                    self._pool.disconnect()

    @contextlib.contextmanager
    def _using(self) -> Iterator[Any]:
        try:
            with self._borrowing():
                if not self._checked:
                    self._check()
                yield self._redis
        except redis.RedisError as error:
            self._checked = False  # it may come back as another Redis
            why = str(error).rpartition("caused error: ")[2]  # a pipeline's error quotes its command first
            raise StoreError(f"Redis: {why}") from None

    def _check(self) -> None:
        if self._redis.get(scripts.FORMAT_KEY) is None:
            self._redis.setnx(scripts.FORMAT_KEY, scripts.VERSION)
        if (found := self._redis.get(scripts.FORMAT_KEY)) != scripts.VERSION:
            raise StoreError(
                f"Redis has the format {found!r:.40} in {scripts.FORMAT_KEY}; "
                f"this simpleio reads {scripts.VERSION.decode()}"
            )
        self._redis.publish(self._channel, "")  # an account without channels would fail after each commit
        self._checked = True
        with contextlib.suppress(redis.ResponseError):  # a hosted Redis may not tell
            if not self._warned and not self._redis.info("persistence").get("aof_enabled", True):
                self._warned = True
                log.warning("Redis has `appendonly no`: if it crashes, it loses messages that it has taken")

    def update(self, user: str, action: Callable[[Transaction], T]) -> T:
        with self._lock:
            turn = self._turns.setdefault(user, threading.RLock())  # so that one thread at a time asks Redis
        if not turn.acquire(timeout=PATIENCE):
            raise StoreError("Redis: a user's data stayed locked")
        try:
            with self._using():
                token = new_token()
                return self._transact({user: self._await_lock(user, token)}, token, action)[user]
        finally:
            turn.release()

    def update_each(self, users: Sequence[str], action: Callable[[Transaction], T]) -> list[T]:
        results: dict[str, T] = {}
        for start in range(0, len(users), USERS_A_TRIP):
            some, token = users[start : start + USERS_A_TRIP], new_token()
            with self._using():
                begun = self._run(self._begin, {user: [token, 0] for user in some})
                results |= self._transact(
                    {u: b for u, b in zip(some, begun, strict=True) if b}, token, action
                )
        return [results[user] if user in results else self.update(user, action) for user in users]

    def _await_lock(self, user: str, token: str) -> list[Any]:
        keys, started, waited = scripts.keys(user), time.monotonic(), 0.0
        while not (begun := self._begin(keys, [token, int(waited > BOOK_AFTER)])):
            if (waited := time.monotonic() - started) > PATIENCE:
                raise StoreError("Redis: a user's data stayed locked")
            time.sleep(random.uniform(0, min(0.0005 + waited / 10, 0.01)))
        return list(begun)

    def _transact(
        self, begun: dict[str, Any], token: str, action: Callable[[Transaction], T]
    ) -> dict[str, T]:
        try:
            users_data = [_Transaction(user, token, each, self._fetch) for user, each in begun.items()]
            results = {transaction.user: action(transaction) for transaction in users_data}
            self._run(
                self._commit,
                {transaction.user: transaction.changes(self._channel) for transaction in users_data},
            )
        except (redis.ConnectionError, redis.TimeoutError):
            raise  # the locks expire
        except BaseException:
            with contextlib.suppress(redis.RedisError):
                self._run(self._abandon, {user: [token] for user in begun})
            raise
        return results

    def _run(self, script: Any, arguments: dict[str, list[Any]]) -> list[Any]:
        """Run a script for each user, in one trip."""
        client = self._redis if len(arguments) == 1 else self._redis.pipeline(transaction=False)
        results = [script(scripts.keys(user), each, client) for user, each in arguments.items()]
        return results if client is self._redis else list(client.execute())

    def listen(self) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = spawn("watch", lambda: persist(self._watch))

    def _watch(self) -> None:
        while not self._closed.is_set():
            try:
                with self._borrowing(), contextlib.closing(self._redis.pubsub()) as subscription:
                    subscription.subscribe(self._channel)
                    self._hear(subscription)
            except redis.RedisError:
                self._closed.wait(0.25)

    def _hear(self, subscription: Any) -> None:
        """Returns when Redis has stayed silent after a ping."""
        heard, pinged = time.monotonic(), False
        while not self._closed.is_set() and (silence := time.monotonic() - heard) < 2 * PATIENCE:
            if silence > PATIENCE and not pinged:
                subscription.ping()
                pinged = True
            if (message := subscription.get_message(timeout=0.25)) is not None:
                heard, pinged = time.monotonic(), False
                if message["type"] == "subscribe":
                    self._listener(None)
                elif message["type"] == "message" and message["data"]:  # an empty one tests the account
                    topic, _, user = message["data"].decode(errors="replace").partition(" ")
                    self._listener((user, topic))

    def _indexed(self, name: str, ask: Callable[[Any, str], object]) -> list[str]:
        return [user.decode() for users in self._each_tag(name, ask) for user in users]

    def _each_tag(self, name: str, ask: Callable[[Any, str], object]) -> list[Any]:
        pipeline = self._redis.pipeline(transaction=False)
        for tag in range(scripts.TAGS):
            ask(pipeline, scripts.index(name, tag))
        return list(pipeline.execute())

    def due(self, lag: float) -> list[str]:
        with self._using() as client:
            seconds, microseconds = client.time()
            moment = seconds + microseconds / 1e6 - lag
            return self._indexed("due", lambda pipeline, key: pipeline.zrangebyscore(key, "-inf", moment))

    def count(self) -> int:
        with self._using():  # whatever is kept has a time at which it is due
            return int(sum(self._each_tag("due", lambda pipeline, key: pipeline.zcard(key))))

    def online(self) -> list[str]:
        with self._using():
            return self._indexed("online", lambda pipeline, key: pipeline.smembers(key))

    def set_member(self, channel: str, user: str, member: bool) -> None:
        with self._using() as client:
            (client.sadd if member else client.srem)(scripts.channel_key(channel), user)

    def members(self, channel: str) -> list[str]:
        with self._using() as client:
            return [user.decode() for user in client.smembers(scripts.channel_key(channel))]

    def close(self) -> None:
        with self._borrowing():
            self._closed.set()
            join([self._thread], 1)


def opener(url: str) -> Opener:
    """The URL may hold a password, so no error repeats it."""
    try:
        database = urlsplit(url).path.strip("/")
        if not database or database.isdecimal():  # redis-py would quietly take database 0
            _pool(url).make_connection()  # type: ignore[no-untyped-call]
            return partial(RedisStore, url)
    except (ValueError, TypeError, redis.RedisError):
        pass
    raise ValueError(
        "write redis://[user:password@]host[:port][/number], with only redis-py's options after it"
    )
