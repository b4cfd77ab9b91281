"""Turns an HTTP request into steps, for either driver: the login, the body, and then its kind's own.

A new kind of request is a generator of `simpleio.server.steps`, which `_route` picks.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol, cast

from ..inbound.handling import with_handlers
from ..mailbox.exchange import Exchange
from ..runtime import ServerRuntime
from ..steps import ReadBody, Steps, TooLateToRefuse, UseStore
from . import replies
from .auth import CLIENT_ID, Authenticate, RequestLogin
from .browsers import Browsers


class Incoming(Protocol):
    """What a driver tells of a request."""

    method: str
    query: str
    headers: Mapping[str, str]
    request: object  # as the site knows it, for `authenticate`
    authenticate: Authenticate | None  # what a test uses in place of the server's
    streams: bool  # whether a response can be written in parts

    def check_web_server(self, store_is_shared: bool) -> None:
        """Raises TransportError if we cannot work under it."""


@dataclass(frozen=True)
class Gateway:
    """A `Server` as its drivers see it. ``runtime`` gives that of the current process."""

    runtime: Callable[[], ServerRuntime]
    authenticate: Authenticate
    max_held: int | None
    browsers: Browsers

    def steps(self, runtime: ServerRuntime, incoming: Incoming) -> Steps[replies.Reply | None]:
        runtime.counts["requests"] += 1
        try:
            incoming.check_web_server(runtime.store.shared)
            runtime.serve()
            login = RequestLogin(incoming.authenticate or self.authenticate, runtime.rules)
            yield from login.identify(incoming.request)
            steps = yield from _route(runtime, incoming, login)
            body = yield from steps
            return None if body is None else replies.reply(200, body)
        except TooLateToRefuse:
            return None
        except replies.REFUSALS as error:
            runtime.counts["refused"] += 1
            return replies.refusal(error)


def _route(runtime: ServerRuntime, incoming: Incoming, login: RequestLogin) -> Steps[Steps[bytes | None]]:
    """Returns the rest of the request's steps, so that a held request does not keep its body alive."""
    login.require_user()
    rules, body = runtime.rules, None
    if incoming.method != "GET":
        length = replies.declared_length(incoming.method, incoming.headers, rules.max_request_size)
        body = yield ReadBody(length, rules.max_request_size)
    wire, request = replies.decode(body, incoming.query, incoming.headers, rules)
    anonymous = login.user is CLIENT_ID
    user = request.client if anonymous else login.user
    may_be_new = anonymous and request.extra.session is None  # a request in a session never makes a user
    if runtime.admission.is_needed(anonymous, may_be_new):
        yield UseStore(partial(runtime.admission.admit, user, anonymous, may_be_new))
    token, running = runtime.request_token(), runtime.heartbeat.running
    exchange = Exchange(
        user, wire, request, rules, token, running, anonymous, incoming.streams, login.is_still_valid
    )
    if request.envelopes:
        return with_handlers(exchange.steps(), runtime, user, request, token, wire.has_acks)
    return cast("Steps[bytes | None]", exchange.steps())  # with no messages, it asks for no handlers
