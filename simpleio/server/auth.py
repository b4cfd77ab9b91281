"""Who a request is from: ready-made ``authenticate`` functions, and the check that keeps a login fresh."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .. import options
from ..errors import TransportError
from ..protocol.limits import MAX_ID

log = logging.getLogger("simpleio")

FRESH = 1.0  # seconds for which the result of `authenticate` is trusted
CHECKS_AT_ONCE = 4  # a publish wakes every held poll, and each check may take a database connection
LOGINS_AT_ONCE = 16  # then each of those clients acks, and polls again

Authenticate = Callable[[Any], str | int | None]
Reload = Callable[[], AbstractContextManager[object]]

#: Stands for the client id, which is not yet read when ``authenticate`` runs. Compared by identity.
CLIENT_ID = type("ClientId", (str,), {})("the client id")


def anonymous(request: Any) -> str:
    """Let everyone in. The client id is the user, and its only secret."""
    return CLIENT_ID  # type: ignore[no-any-return]


def bearer_tokens(tokens: Mapping[str, str]) -> Authenticate:
    """Accept ``Authorization: Bearer <token>``. ``tokens`` maps each token to its user, and is copied."""
    users = {
        _digest(options.text("a token", token, 4096)): options.text("a token's user", user, MAX_ID)
        for token, user in tokens.items()
    }

    def authenticate(request: Any) -> str | None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return users.get(_digest(token)) if scheme.lower() == "bearer" and token.strip() else None

    return authenticate


def _digest(token: str) -> bytes:
    """Looking up a hash takes no longer for a guess that is nearly right."""
    return hashlib.sha256(token.strip().encode(errors="replace")).digest()


class Login:
    """One request's credentials. They may be revoked while the request is held, so they are checked again."""

    def __init__(
        self,
        authenticate: Authenticate,
        request: object,
        reload: Reload | None,
        release: Callable[[], object] | None,
        longest: int,
    ) -> None:
        self._authenticate = authenticate
        self._request = request
        self._reload = reload or (lambda: nullcontext(request))
        self.release = release
        self._longest = longest
        self._user: str | None = None
        self._checked = 0.0

    def user(self) -> str:
        """Raises TransportError, with a 401 or a 500."""
        try:
            self._user = self._identify(self._request)
        except Exception:
            log.exception("authenticate failed")
            raise TransportError("the server's authenticate function failed", 500) from None
        if self._user is None:
            raise TransportError("not authenticated", 401)
        return self._user

    @property
    def stale(self) -> bool:
        return self._user is not CLIENT_ID and time.monotonic() > self._checked + FRESH

    def still_valid(self) -> bool:
        """A failure is no error: ``authenticate`` may need what only the site's middleware can load.

        The client's next request passes through all of that, and reports a real fault.
        """
        try:
            with self._reload() as request:
                return self._identify(request) == self._user
        except Exception:
            log.debug("authenticate failed when it ran again for a held request", exc_info=True)
            return False

    def _identify(self, request: object) -> str | None:
        user = self._authenticate(request)
        self._checked = time.monotonic()
        if user or type(user) is int:
            return options.name("the user that authenticate returns", user, self._longest)
        return None


class Turns:
    """Lets only a few requests run ``authenticate`` at once, or a crowd could exhaust the site's database."""

    def __init__(self) -> None:
        self._checks = threading.Semaphore(CHECKS_AT_ONCE)
        self._logins = threading.Semaphore(LOGINS_AT_ONCE)

    def identify(self, login: Login) -> str:
        """The request's user. One that had to queue gives back what it borrowed before the next starts."""
        if login.release is None:
            return login.user()
        if self._logins.acquire(blocking=False):
            try:
                return login.user()
            finally:
                self._logins.release()
        with self._logins:
            try:
                return login.user()
            finally:
                login.release()

    def still_valid(self, login: Login) -> bool:
        if not login.stale:
            return True
        with self._checks:
            return login.still_valid()
