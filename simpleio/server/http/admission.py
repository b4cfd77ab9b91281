"""Keeps anonymous visitors, who name themselves, from a login's mail and from filling the store.

A visitor may give any user's name as a client id. So the first login that is served leaves a mark in the
store, and from then on every server refuses visitors there.

To count the users at each request would cost too much. So the store is counted once a second, and this
process adds the newcomers that it has let in since.
"""

import logging
import math
import time
from collections.abc import Callable

from ...errors import StoreError, TransportError
from ..mailbox.clients import only_for_logins
from ..stores.contract import Store

log = logging.getLogger("simpleio")

LOGIN_MARK = "", "logins"  # a member of a channel that no site can name
UNNOTICED_S = 1.0  # for which what other processes have done to the store goes unnoticed
RETRY_AFTER_S = 10


class Admission:
    def __init__(self, store: Store, max_anonymous: int, is_new: Callable[[str], bool]) -> None:
        self._store = store
        self._limit = max_anonymous
        self._is_new = is_new
        self._users = 0  # at the last count
        self._let_in: set[str] = set()  # since then; they may have been counted already
        self._counted = -math.inf
        self._checked = {False: -math.inf, True: -math.inf}  # when a login, and a visitor, last passed
        self._warned = False

    def is_needed(self, anonymous: bool, may_be_new: bool) -> bool:
        """Whether to call `admit`, which may block. ``may_be_new`` is for a visitor who may make a user."""
        return may_be_new or time.monotonic() > self._checked[anonymous] + UNNOTICED_S

    def admit(self, user: str, anonymous: bool, may_be_new: bool) -> None:
        """Raises TransportError and StoreError."""
        if not self.is_needed(anonymous, may_be_new):  # another has checked while this waited for a thread
            return
        began, is_marked = time.monotonic(), bool(self._store.members(LOGIN_MARK[0]))
        if anonymous and is_marked:
            raise only_for_logins()
        if not (anonymous or is_marked):
            self._mark()
        self._checked[anonymous] = began
        if may_be_new:
            self._count_in(user)

    def _mark(self) -> None:
        try:
            self._store.set_member(*LOGIN_MARK, True)
        except StoreError as error:
            if error.cause != "full":  # then only its clients can make room for the mark
                raise

    def _count_in(self, user: str) -> None:
        if time.monotonic() > self._counted + UNNOTICED_S:
            self._counted, earlier = time.monotonic(), self._let_in.copy()
            self._users = self._store.count()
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
            raise TransportError(why, 429, RETRY_AFTER_S)
