"""A server beside Django's ASGI application.

Django gives each request that passes through its middleware a thread, for as long as the request lasts. Ours
do not pass through it. So a held request costs no thread, and no middleware can write its session back.
"""

import io
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext

from django.conf import settings
from django.core.handlers.asgi import ASGIRequest

from ..server import Server
from ..server.http.asgi import AsgiSite, Receive, Scope, Send
from .logins import load_login

Application = Callable[[Scope, Receive, Send], Awaitable[None]]


def asgi(server: Server, path: str, application: Application) -> Application:
    """An ASGI application that serves ``server`` at ``path``, and leaves all else to ``application``.

    No middleware runs for ``path``. ``authenticate`` gets a Django request with ``session``, ``user`` and
    ``auser``. Handlers and hooks may be plain or async, and may use the ORM.
    """
    if not isinstance(server, Server) or not isinstance(path, str) or not callable(application):
        raise TypeError('write simpleio.django.asgi(server, "/messages", get_asgi_application())')
    ours = path.strip("/")

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and _path_in_site(scope) == ours:
            await server.asgi.serve(_Site(scope, receive), send)
        else:
            await application(scope, receive, send)

    return route


def _path_in_site(scope: Scope) -> str:
    prefix = settings.FORCE_SCRIPT_NAME or scope.get("root_path", "")
    return str(scope["path"]).removeprefix(prefix.rstrip("/") + "/").strip("/")


class _Site(AsgiSite):
    def __init__(self, scope: Scope, receive: Receive) -> None:
        super().__init__(scope, receive)
        self.request = _request_of(scope)

    def reloaded(self) -> AbstractContextManager[object]:
        return nullcontext(_request_of(self.request.scope))


def _request_of(scope: Scope) -> ASGIRequest:
    request = ASGIRequest(scope, io.BytesIO())
    load_login(request, request.COOKIES.get(settings.SESSION_COOKIE_NAME))
    return request
