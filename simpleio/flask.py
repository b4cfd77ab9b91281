"""A server as a Flask view."""

from collections.abc import Callable

import flask

from .server import Server

__all__ = ["view"]


def view(server: Server) -> Callable[..., flask.Response]:
    """A view for ``app.add_url_rule("/messages", view_func=view(server))``.

    ``authenticate`` gets ``flask.request``, and handlers run in its context.
    """

    def simpleio(**_: object) -> flask.Response:
        request = flask.request
        kept = iter([request.get_data])  # a hook may have read the body first

        def read(size: int) -> bytes:
            return request.stream.read(size) or next(kept, bytes)()

        status, headers, body = server.respond(request.environ, request, read)
        return flask.Response(body, status, headers)

    simpleio.methods = ["GET", "POST"]  # type: ignore[attr-defined]
    return simpleio
