"""A server as a Django view.

A site expects its requests to be short, and a held poll is not. By its end the user may have logged out, so
writing its session back would log them in again, and ``request.user`` may be out of date. So the session is
saved only if this view changed it and did not wait, and a login is checked again on a freshly loaded session
and user. While it waits, a poll gives back its database connections, or idle tabs would take them all.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import transaction
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.views.decorators.csrf import csrf_exempt

from .._foreign.django_orm import release_async_connections, release_connections
from .._foreign.frameworks import forget_django_user, keep_django_body
from ..server import Server
from ..server.http import asgi, replies, wsgi
from .logins import load_login

V = TypeVar("V", bound=Callable[..., Any])


def view(server: Server, *, stream: bool = False) -> Callable[..., HttpResponseBase]:
    """A view for ``path("messages", view(server))``.

    ``authenticate`` gets Django's request, and handlers may use the ORM. The view needs no CSRF token:
    it takes messages only as ``application/json``, which no other site's page can send unasked. With
    ``stream``, polls may be answered with streams, so no middleware may read this view's response.
    """

    def simpleio(request: HttpRequest, *_: object, **__: object) -> HttpResponseBase:
        environ = {**request.META, "wsgi.input_terminated": False}  # Django reads no body without a length
        current = _DjangoRequest(request)
        site = wsgi.WsgiSite(
            environ, request, current.read, current.reloaded, release_connections, current.before_wait
        )
        # Under ASGI, Django would gather all the events before it sent any.
        site.streams = stream and "wsgi.version" in environ
        return current.response(*wsgi.respond(server._gateway, site))

    return _exempt(simpleio)


def async_view(server: Server, *, stream: bool = False) -> Callable[..., Awaitable[HttpResponseBase]]:
    """Like `view`, for Django under ASGI. Handlers and ``authenticate`` may be async or plain.

    Plain ones run on our own threads, and may use the ORM. Under WSGI this view holds no polls.
    """

    async def simpleio(request: HttpRequest, *_: object, **__: object) -> HttpResponseBase:
        site = _DjangoAsgiSite(request, stream)
        return site.current.response(*await server.asgi.respond(site))

    return _exempt(simpleio)


def _exempt(view: V) -> V:
    decorated: Any = csrf_exempt(view)
    # With ATOMIC_REQUESTS, a message would be on record as handled before its handler's work was committed.
    for alias in settings.DATABASES:
        decorated = transaction.non_atomic_requests(alias)(decorated)
    decorated.login_required = False  # `authenticate` decides, with a 401
    return cast(V, decorated)


class _DjangoAsgiSite(asgi.AsgiSite):
    starts_early = False
    borrows = True
    lends_to_handlers = True  # the thread on which the async ORM runs

    def __init__(self, request: HttpRequest, streams: bool) -> None:
        self.holds = hasattr(request, "scope")  # under WSGI, an async view still takes a thread
        self.request, self.streams = request, streams and self.holds
        self.method, self.query = request.method or "", request.META.get("QUERY_STRING", "")
        self.headers = request.headers
        self.current = _DjangoRequest(request)

    async def read(self, limit: int) -> bytes:
        body = self.current.read(limit + 1)  # Django has already received it
        replies.check_size(len(body), limit)
        return body

    async def hang_up(self) -> None:
        await asyncio.Future()  # Django cancels the view instead

    def reloaded(self) -> AbstractContextManager[object]:
        return nullcontext(self.current.fresh_copy())

    async def prepare(self) -> None:
        """Django has done so."""

    async def release(self) -> None:
        await release_async_connections()

    async def before_wait(self) -> None:
        await sync_to_async(self.current.before_wait)()


class _DjangoRequest:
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
        release_connections()

    @contextmanager
    def reloaded(self) -> Iterator[HttpRequest]:
        try:
            yield self.fresh_copy()
        finally:
            release_connections()

    def fresh_copy(self) -> HttpRequest:
        """A copy, so that nothing which a check does to the session is saved."""
        fresh: Any = copy.copy(self._request)
        vars(fresh).update(vars(self._request))  # copying leaves out what cannot be pickled
        forget_django_user(fresh)
        if self._session is not None:
            load_login(fresh, self._session.session_key)
        return cast(HttpRequest, fresh)

    def response(
        self, status: int, headers: replies.HeaderList, body: wsgi.Body | asgi.Body
    ) -> HttpResponseBase:
        kind = HttpResponse if isinstance(body, bytes) else StreamingHttpResponse
        response = kind(body, status=status, headers=dict(headers))
        self._finish(response)
        return response

    def _finish(self, response: HttpResponseBase) -> None:
        if self._chunks:
            keep_django_body(self._request, b"".join(self._chunks))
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
