"""A server that takes its login and its store from Django's settings.

A site makes its server at import, before any test runner has announced itself. So the store is chosen at each
use, as the ORM's database is, and the site's own is not opened until it is needed.
"""

import inspect
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote, urlencode

from asgiref.sync import async_to_sync
from django.contrib.auth.signals import user_logged_out
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from .._foreign.frameworks import django_is_testing
from .._system.process import PerProcess
from ..server import Server, stores
from ..server.runtime import ServerRuntime

log = logging.getLogger("simpleio")

MEMORY = "memory://"


def server(database: str = "default", *, store: str | None = None, **options: Any) -> Server:
    """A `Server` whose users are the site's, named by their primary key. It takes `Server`'s options.

    Its store is ``database`` on PostgreSQL, and a file beside it on SQLite. For any other kind, pass
    ``store``. Under Django's test runner and pytest-django it is always ``memory://``.

    Django's logout ends the user's held requests.
    """
    options.setdefault("authenticate", _logged_in_user)
    return SiteServer(_store_for(database) if store is None else store, **options)


def _logged_in_user(request: Any) -> Any:
    return request.user.pk


class _SiteOrTests(PerProcess[ServerRuntime]):
    """A thread that outlives the tests still gets their store."""

    def __init__(self, for_site: Callable[[], ServerRuntime], for_tests: Callable[[], ServerRuntime]) -> None:
        super().__init__(for_site)
        self._tests = PerProcess(for_tests)

    def get(self) -> ServerRuntime:
        return self._tests.get() if django_is_testing() else self._tests.peek() or super().get()

    def peek(self) -> ServerRuntime | None:
        return self._tests.peek() or super().peek()


class SiteServer(Server):
    def __init__(self, store: str, **options: Any) -> None:
        super().__init__(store, **options)
        user_logged_out.connect(self._log_out)

    def _runtimes_on(self, store: str) -> PerProcess[ServerRuntime]:
        opener = partial(stores.opener, store, timings=self._rules.timings)
        if stores.scheme_of(store) != "sqlite":  # which would make its file
            opener()  # so that a bad URL or a missing extra shows now
        return _SiteOrTests(lambda: self._new_runtime(opener()), self._new_test_runtime)

    def _new_test_runtime(self) -> ServerRuntime:
        runtime = self._new_runtime(stores.opener(MEMORY))
        runtime.serving = True  # each forked worker of --parallel is a site of its own
        runtime.staging.keep_first_times_here()
        self._scheme = stores.scheme_of(MEMORY)
        return runtime

    def _log_out(self, request: Any, **_: Any) -> None:
        """Django sends the signal while the request still has its login."""
        try:
            if inspect.isawaitable(user := self._gateway.authenticate(request)):
                user = async_to_sync(_awaited)(user)
            if user is not None:
                self.disconnect(user)
        except Exception:  # or the session would not be ended
            log.exception("A user's held requests could not be ended at their logout")


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


def _store_for(database: str) -> str:
    connection: Any = connections[database]
    if connection.vendor == "postgresql":
        return "postgresql://?" + urlencode(_libpq_settings(connection), quote_via=quote)
    name = str(connection.settings_dict["NAME"])
    if connection.vendor == "sqlite" and connection.is_in_memory_db():
        return MEMORY
    if connection.vendor == "sqlite" and not name.startswith("file:"):
        path = Path(name).absolute()
        return f"sqlite:///{path.with_stem(path.stem + '.simpleio')}"
    raise ImproperlyConfigured(
        f"simpleio can share a PostgreSQL database, or keep a file beside a SQLite one that is named by its "
        f'path. The database {database!r} is neither, so pass a store, such as store="redis://localhost/0"'
    )


def _libpq_settings(connection: Any) -> dict[str, object]:
    """Django's parameters for psycopg, without those that are for psycopg alone."""
    settings: dict[str, object] = {
        name: value
        for name, value in connection.get_connection_params().items()
        if isinstance(value, str | int | PurePath) and name != "prepare_threshold"
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):  # the site's sends use our tables
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        settings["options"] = f"{settings.get('options', '')} -c role={escaped}"
    return settings
