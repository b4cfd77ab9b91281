"""Bounds the users of an anonymous server, where anyone can make up another.

Counting them on each request would cost too much. So the store is counted once a second, and this process
adds the newcomers that it has let in since.
"""

import logging
import math
import time
from collections.abc import Callable

from ..errors import TransportError

log = logging.getLogger("simpleio")

RECOUNT = 1.0  # seconds for which other processes' newcomers go unnoticed
RETRY_AFTER = 10


class AnonymousUsers:
    def __init__(self, limit: int, count: Callable[[], int], is_new: Callable[[str], bool]) -> None:
        self._limit = limit
        self._count = count
        self._is_new = is_new
        self._users = 0  # at the last count
        self._let_in: set[str] = set()  # since then; they may have been counted already
        self._counted = -math.inf
        self._warned = False

    def admit(self, user: str) -> None:
        """Raises TransportError, with a 429."""
        if time.monotonic() > self._counted + RECOUNT:
            self._counted, earlier = time.monotonic(), self._let_in.copy()
            self._users = self._count()
            self._let_in -= earlier  # only now: the count may be slow, or fail, while others come in
        if user in self._let_in:
            return
        if self._users + len(self._let_in) < self._limit:
            self._let_in.add(user)
        elif self._is_new(user):
            if not self._warned:
                self._warned = True
                log.warning("Refusing new clients: the store has max_anonymous=%d users", self._limit)
            why = f"the server already has max_anonymous={self._limit} users"
            raise TransportError(why, 429, RETRY_AFTER)
