"""The ``redis://`` and ``rediss://`` stores: any number of processes on any number of machines.

A Redis is refused if it would break the promise in silence: if it may evict mailboxes, if this account cannot
tell other processes of a commit, or if its data has a format that this version does not know.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from ..._system.threads import join, persist, spawn
from ...errors import StoreError
from ..core.transaction import Damaged, Transaction
from . import redis_migration
from . import redis_scripts as scripts
from .contract import Listener, Opener, T
from .optimistic import Clock, Optimistic
from .redis_backend import RedisBackend
from .redis_connections import Connections, ReadOnly, Refused, Run, is_valid

log = logging.getLogger("simpleio")


class RedisStore:
    shared = True

    def __init__(self, url: str, allow_eviction: bool, listener: Listener) -> None:
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._allow_eviction = allow_eviction
        self._listener = listener
        self._connections = Connections(url, self._check)
        self._run = self._connections.run
        self._channel = f"simpleio:news:{self._connections.database}"  # databases share their channels
        self._clock = Clock()
        backend = RedisBackend(self._run, self._clock, self._channel)
        self._transactions = Optimistic("Redis", backend, self._clock)
        self._warned = False
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None

    def _check(self, run: Run) -> None:
        self._check_settings(_info(run))
        run([("PUBLISH", self._channel, "")])  # an account without channels would fail after each commit
        found = run([("GET", scripts.FORMAT_KEY)])[0]
        if found is None:
            found = run([("SETNX", scripts.FORMAT_KEY, scripts.VERSION), ("GET", scripts.FORMAT_KEY)])[1]
        if found in redis_migration.FORMATS:
            redis_migration.migrate(run)
        elif found != scripts.VERSION:
            raise StoreError(
                f"Redis has the format {found!r:.40} in {scripts.FORMAT_KEY}; "
                f"this simpleio reads {scripts.VERSION.decode()}"
            )

    def _check_settings(self, info: dict[str, str]) -> None:
        if info.get("role") == "slave":
            raise ReadOnly("Redis: this is a read only replica, and the store needs the primary")
        policy = info.get("maxmemory_policy", "")
        may_evict = policy.startswith("allkeys-") and info.get("maxmemory", "0") != "0"
        if may_evict and not self._allow_eviction:
            raise StoreError(
                f"Redis has `maxmemory-policy {policy}`, so it would delete mailboxes in silence when it is "
                "full: set `noeviction`, or accept that with ?eviction=allow in the store's URL"
            )
        if info.get("aof_enabled") == "0" and not self._warned:
            self._warned = True
            log.warning("Redis has `appendonly no`: if it crashes, it loses messages that it has taken")

    def update(self, user: str, action: Callable[[Transaction], T]) -> T:
        return self._transactions.update(user, action)

    def update_each(self, users: Sequence[str], action: Callable[[Transaction], T]) -> list[T | Damaged]:
        return self._transactions.update_each(users, action)

    def listen(self) -> None:
        if self._thread is None:
            with self._lock:
                if self._thread is None:
                    subscribe = partial(self._connections.subscribe, self._channel, self._hear)
                    self._thread = spawn("watch", lambda: persist(subscribe))

    def _hear(self, message: bytes | None) -> None:
        if message is None:
            self._listener.announced(None)
        elif message:  # an empty one tests the account
            topic, _, user = message.decode(errors="replace").partition(" ")
            self._listener.announced((user, topic))

    def _now(self) -> float:
        asked = time.monotonic()
        seconds, microseconds = self._run([("TIME",)])[0]
        now = int(seconds) + int(microseconds) / 1e6
        self._clock.learn(now, asked)
        return now

    def _each_tag(self, command: str, name: str, *arguments: object) -> list[Any]:
        return self._run([(command, scripts.key(tag, name), *arguments) for tag in range(scripts.TAGS)])

    def due(self, lag: float, limit: int) -> list[str]:
        moment, found = self._now() - lag, list[tuple[float, bytes]]()
        for rows in self._each_tag(
            "ZRANGEBYSCORE", "schedule", "-inf", moment, "WITHSCORES", "LIMIT", 0, limit
        ):
            is_paired = bool(rows) and isinstance(rows[0], list)  # as version 3 of Redis's protocol has them
            pairs = rows if is_paired else zip(rows[::2], rows[1::2], strict=True)
            found += [(float(score), user) for user, score in pairs]
        return [user.decode() for _, user in sorted(found)[:limit]]

    def postpone(self, user: str, seconds: float) -> None:
        self._run(
            [("ZADD", scripts.key(scripts.tag_of(user), "schedule"), "XX", self._now() + seconds, user)]
        )

    def count(self) -> int:
        return int(sum(self._each_tag("ZCARD", "schedule")))

    def users(self) -> list[str]:
        return [user.decode() for users in self._each_tag("ZRANGE", "schedule", 0, -1) for user in users]

    def online(self) -> list[str]:
        found = self._each_tag("ZRANGEBYSCORE", "presence", f"({self._now()!r}", "inf")
        return [user.decode() for users in found for user in users]

    def set_member(self, channel: str, user: str, member: bool) -> None:
        self._run([("SADD" if member else "SREM", scripts.channel_key(channel), user)])

    def members(self, channel: str) -> list[str]:
        return [user.decode() for user in self._run([("SMEMBERS", scripts.channel_key(channel))])[0]]

    def close(self) -> None:
        self._connections.close()
        join([self._thread], 1)


def _info(run: Run) -> dict[str, str]:
    try:
        text = run([("INFO",)])[0]
    except Refused:  # a hosted Redis may not tell
        return {}
    lines = text.decode(errors="replace").splitlines()
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def opener(url: str) -> Opener:
    """The URL may hold a password, so no error repeats it."""
    try:
        parts = urlsplit(url)
    except ValueError:
        pass
    else:
        options = parse_qsl(parts.query)
        theirs = [option for option in options if option != ("eviction", "allow")]
        url, database = f"{url.partition('?')[0]}?{urlencode(theirs)}", parts.path.strip("/")
        if (not database or database.isdecimal()) and is_valid(url):  # redis-py would take database 0
            return partial(RedisStore, url, theirs != options)
    raise ValueError(
        "write redis://[user:password@]host[:port][/number], "
        "with only eviction=allow and redis-py's options after it"
    )
