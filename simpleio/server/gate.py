"""Bounds the users of an anonymous server, where anyone can make up another."""

import logging
import math
import time

from ..errors import TransportError
from .hub import Hub

log = logging.getLogger("simpleio")

RECOUNT = 1.0  # seconds for which other processes' newcomers go unnoticed
RETRY_AFTER = 10


class Gate:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._users = 0  # at the last count
        self._let_in: set[str] = set()  # since then; they may have been counted already
        self._counted = -math.inf
        self._warned = False

    def admit(self, user: str) -> None:
        hub, limit = self._hub, self._hub.rules.max_anonymous
        if time.monotonic() > self._counted + RECOUNT:
            self._counted, earlier = time.monotonic(), self._let_in.copy()
            self._users = hub.store.count()
            self._let_in -= earlier  # only now: the count may be slow, or fail, while others come in
        if user in self._let_in:
            return
        if self._users + len(self._let_in) < limit:
            self._let_in.add(user)
        elif hub.run(user, lambda box: box.state.empty):
            if not self._warned:
                self._warned = True
                log.warning("Refusing new clients: the store has max_anonymous=%d users", limit)
            raise TransportError(f"the server already has max_anonymous={limit} users", 429, RETRY_AFTER)
