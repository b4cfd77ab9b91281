"""A server as a Flask view.

A site expects its requests to be short, and a held poll is not. By its end the user may have logged out, so
writing its session back would log them in again, and what it has cached about them may be wrong. So the
session is saved only if this view changed it and did not wait, and a login is checked again without those
caches. While it waits, a poll gives back its database connection, or idle tabs would take them all.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import flask
from flask.sessions import NullSession

from ._foreign.frameworks import FLASK_LOGIN_USER, keep_flask_body, swap_flask_session
from .server import Server
from .server.http.wsgi import WsgiSite, respond

__all__ = ["view"]

log = logging.getLogger("simpleio")


def view(server: Server, *, stream: bool = False) -> Callable[..., flask.Response]:
    """A view for ``app.add_url_rule("/messages", view_func=view(server))``.

    ``authenticate`` gets ``flask.request``, and handlers run in its context. Before a poll is held, the
    application's ``teardown_appcontext`` functions run, so that it keeps no database connection.
    With ``stream``, polls may be answered with streams, so no hook may read this view's response.
    """

    def simpleio(**_: object) -> flask.Response:
        current = _FlaskRequest()
        site = WsgiSite(flask.request.environ, flask.request, current.read, current.reloaded, streams=stream)
        site.before_wait = current.before_wait
        status, headers, body = respond(server._gateway, site)
        content = body if isinstance(body, bytes) else flask.stream_with_context(body)
        response = flask.Response(content, status, headers)
        current.finish(response)
        return response

    # Unless the view takes OPTIONS, Flask answers it, which is what a site's own CORS hooks expect.
    methods = ["GET", "POST", "OPTIONS"] if server._gateway.browsers.does_cors else ["GET", "POST"]
    simpleio.methods = methods  # type: ignore[attr-defined]
    return simpleio


class _FlaskRequest:
    """The current request's state that belongs to the site: its body, its session and ``g``."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._waited = False
        self._set_by_hooks = set(flask.g)
        self._session_at_start = dict(flask.session)
        flask.session.modified = False  # many sites touch it in a hook, on every request

    def read(self, size: int) -> bytes:
        chunk = flask.request.stream.read(size)
        if not chunk and not self._chunks:  # a hook may have read the body first
            chunk = flask.request.get_data()
        self._chunks.append(chunk)
        return chunk

    def before_wait(self) -> None:
        """Tear down what ``authenticate`` opened. What a hook put in ``g`` stays, for later hooks to use."""
        self._waited = True
        names = vars(flask.g)
        names.pop(FLASK_LOGIN_USER, None)
        ours = {name: names.pop(name) for name in set(names) - self._set_by_hooks}
        with _temporary_g(ours):
            pass
        names.update({name: value for name, value in ours.items() if not hasattr(value, "close")})

    @contextmanager
    def reloaded(self) -> Iterator[flask.Request]:
        app = flask.current_app
        with _temporary_g({}):
            fresh = app.session_interface.open_session(app, flask.request)
            original = swap_flask_session(
                flask.globals.request_ctx, NullSession() if fresh is None else fresh
            )
            try:
                yield flask.request
            finally:
                swap_flask_session(flask.globals.request_ctx, original)

    def finish(self, response: flask.Response) -> None:
        if self._chunks:
            keep_flask_body(flask.request, b"".join(self._chunks))
        changed = flask.session.modified or dict(flask.session) != self._session_at_start
        if self._waited or not changed:
            unsaved = _UnsavedSession(flask.session)
            original = swap_flask_session(flask.globals.request_ctx, unsaved)
            vars(unsaved).update(vars(original))  # such as a server-side session's id
        if self._waited:  # a hook that renews a "remember me" cookie or a token would undo a logout too
            vars(response)["set_cookie"] = lambda *_, **__: None


class _UnsavedSession(NullSession):
    """Flask never saves a null session. Unlike Flask's own, this one lets later hooks write to it."""

    __setitem__ = dict.__setitem__  # type: ignore[assignment]
    __delitem__ = dict.__delitem__  # type: ignore[assignment]
    clear = dict.clear  # type: ignore[assignment]
    pop = dict.pop
    popitem = dict.popitem  # type: ignore[assignment]
    setdefault = dict.setdefault
    update = dict.update  # type: ignore[assignment]


@contextmanager
def _temporary_g(contents: dict[str, Any]) -> Iterator[None]:
    """Let ``g`` hold only ``contents``. At the end, tear that down and put back what ``g`` had."""
    app, names = flask.current_app, vars(flask.g)
    original = dict(names)
    names.clear()
    names.update(contents)
    try:
        yield
    finally:
        for teardown in reversed(app.teardown_appcontext_funcs):
            try:
                app.ensure_sync(teardown)(None)
            except Exception:  # it runs again when the request ends, where Flask reports a real fault
                log.debug("A teardown function failed in the middle of a request", exc_info=True)
        names.clear()
        names.update(original)
