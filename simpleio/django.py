"""A server as a Django view."""

from collections.abc import Callable

from django.conf import settings
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.views.decorators.csrf import csrf_exempt

from .server import Server

__all__ = ["view"]


def view(server: Server) -> Callable[..., HttpResponse]:
    """A view for ``path("messages", view(server))``.

    ``authenticate`` gets Django's request, and handlers may use the ORM. The view needs no CSRF token:
    it takes messages only as ``application/json``, which no other site's page can send unasked.
    """

    @csrf_exempt
    def simpleio(request: HttpRequest, *_: object, **__: object) -> HttpResponse:
        environ = {**request.META, "wsgi.input_terminated": False}  # Django reads no body without a length
        status, headers, body = server.respond(environ, request, request.read)
        return HttpResponse(body, status=status, headers=dict(headers))

    # With ATOMIC_REQUESTS, a message would be on record as handled before its handler's work was committed.
    for alias in settings.DATABASES:
        transaction.non_atomic_requests(alias)(simpleio)
    simpleio.login_required = False  # type: ignore[attr-defined]  # `authenticate` decides, with a 401
    return simpleio
