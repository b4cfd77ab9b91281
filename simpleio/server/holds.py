"""The polls that this process is holding."""

import threading

from .._system import forks

_occupied: set["Holds"] = set()  # one for each `Server` that is holding a poll
forks.around_fork(after_in_child=_occupied.clear)


class Hold:
    __slots__ = ("released", "woken")

    def __init__(self) -> None:
        self.woken = threading.Event()
        self.released = False

    def release(self) -> None:
        self.released = True
        self.woken.set()


class Holds:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_user: dict[str, dict[str, Hold]] = {}
        self._closed = False
        self.count = 0

    @property
    def elsewhere(self) -> int:
        """The polls that this process's other servers hold, as a rule on the same threads."""
        return sum(holds.count for holds in list(_occupied) if holds is not self)

    def enter(self, user: str, client: str, limit: int) -> Hold | None:
        """Release this client's older poll, and take a slot if fewer than ``limit`` are taken."""
        with self._lock:
            self._remove(user, client)
            if self.count >= limit or self._closed:
                return None
            self.count += 1
            _occupied.add(self)
            hold = self._by_user.setdefault(user, {})[client] = Hold()
            return hold

    def leave(self, user: str, client: str, hold: Hold) -> None:
        with self._lock:
            if not hold.released:
                self._remove(user, client)

    def _remove(self, user: str, client: str) -> None:
        holds = self._by_user.get(user)
        if holds and client in holds:
            holds.pop(client).release()
            self.count -= 1
            if not self.count:
                _occupied.discard(self)
            if not holds:
                del self._by_user[user]

    def wake(self, user: str) -> None:
        if holds := self._by_user.get(user):
            for hold in list(holds.values()):
                if not hold.woken.is_set():
                    hold.woken.set()

    def wake_all(self) -> None:
        for user in list(self._by_user):
            self.wake(user)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.release_all()

    def release_all(self) -> None:
        with self._lock:
            for user, holds in list(self._by_user.items()):
                for client in list(holds):
                    self._remove(user, client)
