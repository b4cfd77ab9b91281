"""Who a request is from: ready-made ``authenticate`` functions, and the check that keeps a login fresh."""

import hashlib
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from uuid import UUID

from ... import options
from ...errors import TransportError
from ...protocol.limits import MAX_ID
from ..rules import Rules
from ..steps import Ask, AskAgain, Steps

log = logging.getLogger("simpleio")

CHECKS_AT_ONCE = 4  # a publish wakes every held poll, and each check may take a database connection
LOGINS_AT_ONCE = 16  # then each of those clients acks, and polls again

#: What database and network libraries call an outage. Each has classes of its own with these names.
OUTAGES = frozenset({"OperationalError", "InterfaceError", "ConnectionError", "TimeoutError", "StoreError"})

#: In an environ or a scope: what a test uses in place of the real one.
AUTHENTICATE_KEY = "simpleio.authenticate"

Authenticate = Callable[[Any], str | int | UUID | Awaitable[str | int | UUID | None] | None]
Reload = Callable[[], AbstractContextManager[object]]

#: Stands for the client id, which is not yet read when ``authenticate`` runs. Compared by identity.
CLIENT_ID = type("ClientId", (str,), {})("the client id")


def anonymous(request: Any) -> str:
    """Let everyone in. The client id is the user, and its only secret."""
    return CLIENT_ID  # type: ignore[no-any-return]


def bearer_tokens(tokens: Mapping[str, str | int | UUID] | Authenticate) -> Authenticate:
    """Accept ``Authorization: Bearer <token>``.

    ``tokens`` maps each token to its user, and is copied. For tokens that change, pass a function that takes
    a token and returns its user or None. It is asked as often as any ``authenticate``. It may block, or be
    async under ASGI.
    """
    if not isinstance(tokens, Mapping):
        if not callable(tokens):
            raise TypeError(f"tokens must be a mapping or a function, not {type(tokens).__name__}")
        return partial(_ask_about_token, tokens)  # no function of this module: see `never_blocks`
    users = {
        _digest(options.text("a token", token, 4096)): options.name("a token's user", user, MAX_ID)
        for token, user in tokens.items()
    }

    def authenticate(request: Any) -> str | None:
        return users.get(_digest(token)) if (token := _token_of(request)) else None

    return authenticate


def _ask_about_token(user_of: Authenticate, request: Any) -> Any:
    return user_of(token) if (token := _token_of(request)) else None


def _token_of(request: Any) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return str(token).strip() if scheme.lower() == "bearer" else ""


def _digest(token: str) -> bytes:
    """Looking up a hash takes no longer for a guess that is nearly right."""
    return hashlib.sha256(token.strip().encode(errors="replace")).digest()


def never_blocks(hook: object) -> bool:
    """Whether it is `anonymous` or a table of tokens, which an event loop can run itself."""
    return getattr(hook, "__globals__", None) is globals()  # a wrapper would copy `__module__`


def permitted(
    name: str, hook: Callable[[Any, str], Any] | None, user: str | None, subject: str
) -> Steps[str | None]:
    """Ask the site's function of this ``name`` about a topic or a queue. Returns why not, if it refuses."""
    if hook is None:
        return f"the server has no {name} function, so it lets nobody in"
    try:
        is_allowed = yield Ask(hook, (user, subject))
    except Exception as error:
        raise _hook_failed(name, error) from None
    return None if is_allowed else f"the server's {name} function has refused it"


def _hook_failed(name: str, error: Exception) -> TransportError:
    """Logs it. An outage is a 503, as the store's is, so that every kind of client waits it out."""
    log.error("%s failed", name, exc_info=error)
    is_outage = any(kind.__name__ in OUTAGES for kind in type(error).__mro__)
    return TransportError(f"the server's {name} function failed", 503 if is_outage else 500)


class RequestLogin:
    """Who one request is from. The login may be revoked while the request is held, so it is checked again."""

    __slots__ = ("_authenticate", "_checked", "_rules", "user")

    def __init__(self, authenticate: Authenticate, rules: Rules) -> None:
        self._authenticate = authenticate
        self._rules = rules
        self._checked = 0.0
        self.user = ""  # with no login

    def identify(self, request: object) -> Steps[None]:
        try:
            self.user = self._name((yield Ask(self._authenticate, (request,))))
        except Exception as error:
            raise _hook_failed("authenticate", error) from None

    @property
    def named_user(self) -> str | None:
        """As the site's hooks are given it: None with no login, and on an anonymous server."""
        return None if self.user is CLIENT_ID or not self.user else self.user

    def require_user(self) -> None:
        if not self.user:
            raise TransportError("not authenticated", 401)

    def is_still_valid(self) -> Steps[bool]:
        """A failure is no error: ``authenticate`` may need what only the site's middleware can load.

        The client's next request passes through all of that, and reports a real fault.
        """
        if self.user is CLIENT_ID or time.monotonic() <= self._checked + self._rules.timings.login_fresh:
            return True
        try:
            if self._name((yield AskAgain(self._authenticate))) == self.user:
                return True
        except Exception:
            log.debug("authenticate failed when it ran again for a held request", exc_info=True)
        self._checked = -math.inf
        return False

    def _name(self, user: Any) -> str:
        self._checked = time.monotonic()
        if user or type(user) is int:
            return options.name("the user that authenticate returns", user, self._rules.max_id_length)
        return ""


class HookTurns:
    """Lets only a few threads run ``authenticate`` at once, or a crowd could exhaust the site's database."""

    def __init__(self) -> None:
        self.checks = threading.Semaphore(CHECKS_AT_ONCE)
        self._logins = threading.Semaphore(LOGINS_AT_ONCE)

    @contextmanager
    def login(self, release: Callable[[], object]) -> Iterator[None]:
        """A request that had to queue gives back what it borrowed before the next one starts."""
        queued = not self._logins.acquire(blocking=False)
        if queued:
            self._logins.acquire()
        try:
            yield
        finally:
            try:
                if queued:
                    release()
            finally:
                self._logins.release()
