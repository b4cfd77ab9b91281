"""A server as a Django view.

A site expects its requests to be short, and a held poll is not. By its end the user may have logged out, so
writing its session back would log them in again, and ``request.user`` may be out of date. So the session is
saved only if this view changed it and did not wait, and a login is checked again on a freshly loaded session
and user. While it waits, a poll gives back its database connections, or idle tabs would take them all.
"""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse
from django.utils.functional import SimpleLazyObject
from django.views.decorators.csrf import csrf_exempt

from .server import Server

__all__ = ["view"]


def view(server: Server) -> Callable[..., HttpResponse]:
    """A view for ``path("messages", view(server))``.

    ``authenticate`` gets Django's request, and handlers may use the ORM. The view needs no CSRF token:
    it takes messages only as ``application/json``, which no other site's page can send unasked.
    """

    def simpleio(request: HttpRequest, *_: object, **__: object) -> HttpResponse:
        environ = {**request.META, "wsgi.input_terminated": False}  # Django reads no body without a length
        current = _Request(request)
        status, headers, body = server.respond(
            environ,
            request,
            current.read,
            reload=current.reloaded,
            release=_release_connections,
            before_wait=current.before_wait,
        )
        response = HttpResponse(body, status=status, headers=dict(headers))
        current.finish(response)
        return response

    decorated: Callable[..., HttpResponse] = csrf_exempt(simpleio)
    # With ATOMIC_REQUESTS, a message would be on record as handled before its handler's work was committed.
    for alias in settings.DATABASES:
        decorated = transaction.non_atomic_requests(alias)(decorated)
    decorated.login_required = False  # type: ignore[attr-defined]  # `authenticate` decides, with a 401
    return decorated


class _Request:
    """A request's state that belongs to the site: its body, its session and its database connections."""

    def __init__(self, request: HttpRequest) -> None:
        self._request = request
        self._chunks: list[bytes] = []
        self._waited = False
        self._session: Any = getattr(request, "session", None)
        self._modified_by_middleware = getattr(self._session, "modified", False)
        if self._session is not None:
            self._session.modified = False

    def read(self, size: int) -> bytes:
        """Not ``request.body``, whose limit is meant for forms: the server has its own."""
        self._chunks.append(self._request.read(size))
        return self._chunks[-1]

    def before_wait(self) -> None:
        self._waited = True
        _release_connections()

    @contextmanager
    def reloaded(self) -> Iterator[HttpRequest]:
        """A copy of the request, so that nothing which the check does to its session is saved."""
        fresh: Any = copy.copy(self._request)
        vars(fresh).update(vars(self._request))  # copying leaves out what cannot be pickled
        for cached in ("user", "_cached_user", "_acached_user"):
            vars(fresh).pop(cached, None)
        if self._session is not None:
            fresh.session = type(self._session)(self._session.session_key)
            fresh.user = SimpleLazyObject(lambda: auth.get_user(fresh))
        try:
            yield fresh
        finally:
            _release_connections()

    def finish(self, response: HttpResponse) -> None:
        if self._chunks:  # as `request.body` leaves things, for middleware that reads it after us
            body = b"".join(self._chunks)
            self._request._stream.close()
            vars(self._request).update(_body=body, _stream=io.BytesIO(body))
        if self._has_new_session_key():  # a login: the old key is gone, so the browser must learn this one
            self._session.modified |= self._modified_by_middleware
            return
        if self._session is not None and (self._waited or not self._session.modified):
            # SessionMiddleware neither saves an empty session, nor deletes a cookie that did not come.
            self._session.is_empty = lambda: True
            self._request.COOKIES.pop(settings.SESSION_COOKIE_NAME, None)
        if self._waited:  # middleware that renews a token's cookie would undo a logout too
            vars(response)["set_cookie"] = lambda *_, **__: None

    def _has_new_session_key(self) -> bool:
        key = getattr(self._session, "session_key", None)
        return key is not None and key != self._request.COOKIES.get(settings.SESSION_COOKIE_NAME)


def _release_connections() -> None:
    """Close this thread's connections, or return them to their pools. Django opens others when needed.

    One that is in a transaction stays, as in a ``TestCase``: closing it would lose the site's work.
    """
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None and connection.get_autocommit():
            connection.close()
