"""The ``redis://`` and ``rediss://`` stores, alone, under Sentinel or as a cluster.

A Redis is refused if it would break the promise in silence: if it may evict mailboxes, if this account cannot
tell other processes of a commit, or if its data has a format that this version does not know.
"""

import logging
import threading
from functools import partial
from typing import Any

from ...._system.access import Access, needs_migrating
from ...._system.threads import join, persist, spawn
from ....errors import StoreError
from ....protocol.ids import new_token
from ...kinds import is_listed
from ...log.records import RESERVED
from ...rules import Timings
from ..buffered import heartbeat_text
from ..contract import HEARTBEAT_KEPT_S, Opener, StoreListener
from ..remote.optimistic import OptimisticStore, StoreClock
from . import migration, scripts
from .backend import RedisBackend, RedisTransaction
from .connections import ReadOnly, RedisConnections, RedisRefusal, RunCommands
from .nodes import Nodes
from .scripts import on_tag
from .url import Location, parse

log = logging.getLogger("simpleio")


class RedisStore(OptimisticStore[RedisTransaction]):
    def __init__(self, location: Location, access: Access, timings: Timings, listener: StoreListener) -> None:
        self._access = access
        self.name = location.name
        self._allow_eviction = location.allow_eviction
        self._is_cluster = location.topology == "cluster"
        self._listener = listener
        self._connections = self._connect(location)
        self._run = self._connections.run
        database = int(location.options.get("db", location.database or 0))
        channels = f"simpleio:news:{database}:"  # databases share their channels
        self._channel = channels + listener.origin
        self._token = new_token()
        # In a cluster each tag may be on another machine, with another time.
        clocks = (
            [StoreClock() for _ in range(scripts.TAGS)] if self._is_cluster else [StoreClock()] * scripts.TAGS
        )
        self._clocks = clocks
        backend = RedisBackend(self._connections.try_each, clocks, channels)
        super().__init__("Redis", backend, lambda key: clocks[scripts.tag_of(key)], timings)
        self._warned: set[str] = set()
        self._thread: threading.Thread | None = None

    def _connect(self, location: Location) -> RedisConnections | Nodes:
        if self._is_cluster:  # only one of its nodes has the format key
            return Nodes(location, self._check_node, self._check_format)
        if location.topology == "sentinel":
            return Nodes(location, self._check)
        return RedisConnections(location.url_of(location.seeds[0]), self._check)

    def _check(self, run: RunCommands) -> None:
        self._check_node(run)
        self._check_format(run)

    def _check_node(self, run: RunCommands) -> None:
        if self._access is Access.LOOK:  # no setting makes it unsafe to look
            return
        self._check_settings(_info(run))
        run([("PUBLISH", self._channel, "")])  # an account without channels would fail after each commit

    def _check_format(self, run: RunCommands) -> None:
        found = run([("GET", scripts.FORMAT_KEY)])[0]
        if self._access is not Access.OWN:
            if found is None:
                raise StoreError(f"there is no simpleio store in {self.name}")
            if found in migration.FORMATS:
                raise StoreError(f"cannot use {self.name}: {needs_migrating('store')}")
        if found is None:
            found = run([("SETNX", scripts.FORMAT_KEY, scripts.VERSION), ("GET", scripts.FORMAT_KEY)])[1]
        if found in migration.FORMATS:
            nodes = self._connections
            primaries = nodes.each_primary() if self._is_cluster and isinstance(nodes, Nodes) else [run]
            migration.migrate(run, primaries)
        elif found != scripts.VERSION:
            raise StoreError(
                f"Redis has the format {found!r:.40} in {scripts.FORMAT_KEY}; "
                f"this simpleio reads {scripts.VERSION.decode()}"
            )

    def _check_settings(self, info: dict[str, str]) -> None:
        if info.get("role") == "slave":
            raise ReadOnly("Redis: this is a read only replica, and the store needs the primary", "read-only")
        policy = info.get("maxmemory_policy", "")
        may_evict = policy.startswith("allkeys-") and info.get("maxmemory", "0") != "0"
        if may_evict and not self._allow_eviction:
            raise StoreError(
                f"Redis has `maxmemory-policy {policy}`, so it would delete mailboxes in silence when it is "
                "full: set `noeviction`, or accept that with ?eviction=allow in the store's URL"
            )
        if not policy and not self._allow_eviction:
            self._warn(
                "Redis does not tell its eviction policy, so it may delete mailboxes when it is full: give "
                "the account `+info`, or check for `noeviction` and add ?eviction=allow to the store's URL"
            )
        if info.get("aof_enabled") == "0":
            self._warn("Redis has `appendonly no`: if it crashes, it loses messages that it has taken")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(text)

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
            news, _, key = message.decode(errors="replace").partition(" ")
            self._listener.announced((key, news))

    def _each_tag(self, command: str, name: str, *arguments: object) -> list[Any]:
        sets = [scripts.tagged(tag, name) for tag in range(scripts.TAGS)]
        return self._run([on_tag(scripts.COMMAND, [each], command, *arguments) for each in sets])

    def due(self, lag: float, limit: int) -> list[str]:
        tags = [
            [scripts.tagged(tag, "schedule"), scripts.tagged(tag, "sweeper")] for tag in range(scripts.TAGS)
        ]
        found: list[tuple[float, bytes]] = []
        for rows in self._run([on_tag(scripts.DUE, each, lag, limit, self._token) for each in tags]):
            found += zip(map(float, rows[1::2]), rows[::2], strict=True)
        return [key.decode() for _, key in sorted(found)[:limit]]

    def postpone(self, key: str, seconds: float) -> None:
        self._run([on_tag(scripts.POSTPONE, [scripts.tagged(scripts.tag_of(key), "schedule")], key, seconds)])

    def count(self) -> int:
        return int(
            sum(self._run([on_tag(scripts.COUNT, scripts.tag_keys(tag)) for tag in range(scripts.TAGS)]))
        )

    def keys(self, prefix: str) -> list[str]:
        if prefix.startswith(RESERVED):
            tags = self._each_tag("SMEMBERS", "reserved")
        else:
            tags = self._each_tag("ZRANGE", "schedule", 0, -1)
        return [key for found in tags for key in map(bytes.decode, found) if is_listed(key, prefix)]

    def online(self) -> list[str]:
        found = self._run(
            [on_tag(scripts.ONLINE, [scripts.tagged(tag, "presence")]) for tag in range(scripts.TAGS)]
        )
        return [user.decode() for users in found for user in users]

    def _set_member(self, channels: list[str], user: str, member: bool) -> None:
        keys = scripts.member_keys(user, channels)
        self._run([on_tag(scripts.MEMBERSHIP, keys, "SADD" if member else "SREM", user, *channels)])

    def set_member(self, channel: str, user: str, member: bool) -> None:
        self._set_member([channel], user, member)

    def members(self, channel: str) -> list[str]:
        return self._names_in(scripts.channel_key(channel))

    def _names_in(self, key: str) -> list[str]:
        return [name.decode() for name in self._run([on_tag(scripts.COMMAND, [key], "SMEMBERS")])[0]]

    def leave_channels(self, user: str) -> None:
        if joined := self._names_in(*scripts.member_keys(user, [])):
            self._set_member(joined, user, False)

    def heartbeat(self, tokens: list[str]) -> None:
        beat = self._listener.origin, heartbeat_text(tokens) if tokens else "", HEARTBEAT_KEPT_S
        self._run([on_tag(scripts.HEARTBEAT, scripts.HEARTBEAT_KEYS, *beat)])

    def close(self) -> None:
        self._connections.close()
        join([self._thread], 1)


def _info(run: RunCommands) -> dict[str, str]:
    try:
        text = run([("INFO",)])[0]
    except RedisRefusal:  # a hosted Redis may not tell
        return {}
    lines = text.decode(errors="replace").splitlines()
    return {name: value for name, _, value in (line.partition(":") for line in lines)}


def opener(url: str, access: Access, timings: Timings) -> Opener:
    return partial(RedisStore, parse(url), access, timings)
