"""Sends each command to the primary that has its keys, under Sentinel or in a cluster.

Primaries change, by a failover or a slot move. A command is sent again only when it is certain that it did
not run: the node could not be reached, is a replica, or answered MOVED, ASK or TRYAGAIN. Any other failure is
the caller's, since the commit may have been made. It also has the primaries looked up afresh.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ....errors import StoreError
from ..remote import PATIENCE_S, RECHECK_S
from .connections import (
    Command,
    NotSent,
    ReadOnly,
    Redirected,
    RedisConnections,
    RedisRefusal,
    RunCommands,
    all_answered,
)
from .discovery import Primaries, discover, slot_of
from .scripts import FORMAT_KEY, Script
from .url import Address, Location

#: Seconds between look-ups while nothing fails. A cluster's old primary redirects its clients, but one that
#: the sentinels have replaced goes on taking writes, which will be lost, until they demote it.
LOOK_EVERY_S = {"sentinel": 1.0, "cluster": RECHECK_S}
LOOK_SOON_S = 1.0  # between look-ups while commands are turned away
LOOK_PAUSE_S = 0.1  # between look-ups, however much fails
TRY_PAUSE_S = 0.02  # between tries while a slot is moving

Check = Callable[[RunCommands], None]


class Nodes:
    """Like `RedisConnections`, for several nodes.

    ``check_node`` is run on each connection. ``check_data`` is run on the nodes as a whole.
    """

    def __init__(self, location: Location, check_node: Check, check_data: Check | None = None) -> None:
        self._location = location
        self._check_node = check_node
        self._check_data = check_data
        self._check_data_at = 0.0
        self._primaries: Primaries = []
        self._failure: tuple[str, str] | None = None  # the text and cause, if the last look-up failed
        self._looked_at = self._look_at = -RECHECK_S
        self._changes = 0  # how often the primaries have changed
        self._nodes: dict[Address, RedisConnections] = {}
        self._looking = threading.RLock()
        self._lock = threading.RLock()
        self._closed = threading.Event()

    # Where the primaries are

    def _look(self) -> None:
        """If the look-up fails, the known primaries stay in use: they can outlive all the sentinels."""
        started = time.monotonic()
        try:
            found = discover(self._location, list(self._nodes))
        except StoreError as error:
            self._failure = (str(error), error.cause)
        else:
            self._failure = None
            if found != self._primaries:
                self._adopt(found)
        self._looked_at = time.monotonic()
        pause = max(LOOK_EVERY_S[self._location.topology], 10 * (self._looked_at - started))
        self._look_at = self._looked_at + pause

    def _adopt(self, primaries: Primaries) -> None:
        with self._lock:
            self._primaries = primaries
            self._changes += 1
            self._check_data_at = 0.0
            for address in self._nodes.keys() - set(primaries):
                self._nodes.pop(address).close()

    def _look_if_due(self) -> None:
        if time.monotonic() >= self._look_at and self._looking.acquire(blocking=False):
            try:
                self._look()
            finally:
                self._looking.release()

    def _look_again(self) -> None:
        """Threads that fail together share one look-up."""
        with self._looking:
            if time.monotonic() - self._looked_at > LOOK_PAUSE_S:
                self._look()

    def _primary_of(self, key: str) -> Address:
        slot = slot_of(key) if self._location.topology == "cluster" else 0
        if not self._primaries or self._primaries[slot] is None:
            self._look_again()
        if not self._primaries or (address := self._primaries[slot]) is None:
            if self._failure is not None:
                raise StoreError(*self._failure)
            raise StoreError(f"Redis: no node of the cluster serves slot {slot}")
        return address

    def _node(self, address: Address) -> RedisConnections:
        with self._lock:
            if (node := self._nodes.get(address)) is None:
                node = self._nodes[address] = RedisConnections(
                    self._location.url_of(address), self._check_node
                )
                if self._closed.is_set():
                    node.close()
            return node

    # Commands

    def each_primary(self) -> list[RunCommands]:
        """For commands that have no key. The primaries are those of the latest look-up."""
        return [self._node(address).run for address in set(self._primaries) if address is not None]

    def run(self, commands: Sequence[Command]) -> list[Any]:
        return all_answered(self.try_each(commands))

    def try_each(self, commands: Sequence[Command]) -> list[Any]:
        """Gives errors as answers, since one node may be down while the others work."""
        self._look_if_due()
        if self._check_data is not None and time.monotonic() >= self._check_data_at:
            self._check_data(lambda checks: all_answered(self._route(checks)))
            self._check_data_at = time.monotonic() + RECHECK_S
        return self._route(commands)

    def _route(self, commands: Sequence[Command]) -> list[Any]:
        """One trip to each node, and then one at a time for the commands that were turned away."""
        places: dict[Address, list[int]] = {}
        for at, command in enumerate(commands):
            places.setdefault(self._primary_of(_key_of(command)), []).append(at)
        answers: list[Any] = [None] * len(commands)
        deadline = time.monotonic() + PATIENCE_S
        for address, some in places.items():
            for at, answer in zip(some, self._exchange(address, [commands[at] for at in some]), strict=True):
                try:
                    answers[at] = self._follow(commands[at], address, answer, deadline)
                except StoreError as error:  # its slot has no primary now
                    answers[at] = error
        return answers

    def _exchange(self, address: Address, commands: list[Command], asking: bool = False) -> list[Any]:
        try:
            return self._node(address).exchange(commands, asking)
        except (NotSent, ReadOnly) as error:
            return [error] * len(commands)
        except StoreError as error:
            self._look_at = 0.0
            return [error] * len(commands)

    def _follow(self, command: Command, address: Address, answer: Any, deadline: float) -> Any:
        key = _key_of(command)
        while isinstance(answer, NotSent | ReadOnly | Redirected) and time.monotonic() < deadline:
            tried, asking = address, False
            if not isinstance(answer, Redirected):
                self._look_again()
                if (address := self._primary_of(key)) == tried:
                    break
            elif answer.address is None:  # the slot is moving, and the keys are not all on one node
                time.sleep(TRY_PAUSE_S)
                address = self._primary_of(key)
            else:
                host, port = answer.address
                address, asking = (host or tried[0], port), answer.once
                if not asking:
                    self._primaries[slot_of(key)] = address
                    self._look_at = min(self._look_at, self._looked_at + LOOK_SOON_S)
            answer = self._exchange(address, [command], asking)[0]
        if isinstance(answer, RedisRefusal):  # the cluster may be down, and come back with other primaries
            self._look_at = min(self._look_at, self._looked_at + LOOK_SOON_S)
        return answer

    def subscribe(self, channel: str, hear: Callable[[bytes | None], None]) -> None:
        """Any node of a cluster hears every channel. A failover may lose some, so it subscribes anew."""
        while not self._closed.is_set():
            with contextlib.suppress(StoreError):
                node = self._node(self._primary_of(FORMAT_KEY))
                node.subscribe_once(channel, hear, partial(self._is_unchanged, self._changes))
            if not self._closed.wait(LOOK_PAUSE_S):
                self._look_again()

    def _is_unchanged(self, changes: int) -> bool:
        self._look_if_due()
        return changes == self._changes

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for node in self._nodes.values():
                node.close()


def _key_of(command: Command) -> str:
    """All of a command's keys are in one slot."""
    key: str = command[2] if isinstance(command[0], Script) else command[1]
    return key
