"""Turns an HTTP request into steps, for either driver: the login, the body, and then its kind's own.

A new kind of request is a generator of `simpleio.server.steps`, which `Gateway.steps` picks.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast
from urllib.parse import parse_qs

import msgspec

from ...errors import ProtocolError
from ...protocol import jobs, topics
from ...protocol.bodies.codec import parse
from ...protocol.sse import EVENT_STREAM
from ..inbound.handling import with_handlers
from ..jobs import workers
from ..log.records import RESERVED
from ..mailbox.exchange import Exchange
from ..runtime import ServerRuntime
from ..steps import ReadBody, Steps, TooLateToRefuse, UseStore
from ..topics.subscribers import RETRY, Gate, SubscriberExchange, plain_request
from . import replies
from .auth import CLIENT_ID, Authenticate, RequestLogin
from .browsers import Browsers

_subscriptions = msgspec.json.Decoder(topics.SubscribeRequest)
_work = msgspec.json.Decoder(jobs.WorkRequest)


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


@dataclass
class Gateway:
    """A `Server` as its drivers see it. ``runtime`` gives that of the current process."""

    runtime: Callable[[], ServerRuntime]
    authenticate: Authenticate
    max_held: int | None
    browsers: Browsers
    gate: Gate = Gate()  # noqa: RUF009 (it is a tuple)
    may_work: Callable[[Any, str], Any] | None = None

    def steps(self, runtime: ServerRuntime, incoming: Incoming) -> Steps[replies.Reply | None]:
        runtime.counts["requests"] += 1
        is_plain_stream = _is_plain_stream(incoming)
        try:
            incoming.check_web_server(runtime.store.shared)
            runtime.serve()
            login = RequestLogin(incoming.authenticate or self.authenticate, runtime.rules)
            yield from login.identify(incoming.request)
            query = incoming.query.split("&")
            if is_plain_stream or topics.QUERY in query:
                steps = yield from _subscriber(runtime, incoming, login, self.gate)
            elif jobs.QUERY in query:
                steps = yield from _worker(runtime, incoming, login, self.may_work)
            else:
                steps = yield from _exchange(runtime, incoming, login)
            if (body := (yield from steps)) is None:
                return None
            return replies.whole_stream(body) if is_plain_stream else replies.reply(200, body)
        except TooLateToRefuse:
            return None
        except replies.REFUSALS as error:
            runtime.counts["refused"] += 1
            refusal = replies.refusal(error)
            if is_plain_stream and refusal[0] in (429, 503):  # at which an `EventSource` would stop for good
                return replies.whole_stream(RETRY)
            return refusal


def _is_plain_stream(incoming: Incoming) -> bool:
    """A GET with a ``client`` is a poll, whatever else the site has in its URL."""
    if incoming.method != "GET" or "topic" not in incoming.query:
        return False
    query = parse_qs(incoming.query, keep_blank_values=True)
    return "topic" in query and "client" not in query


def _read_body(incoming: Incoming, limit: int) -> Steps[bytes]:
    body: bytes = yield ReadBody(replies.declared_length(incoming.method, incoming.headers, limit), limit)
    return body


def _hold(runtime: ServerRuntime, incoming: Incoming) -> float:
    wait, longest = replies.preferred_wait(incoming.headers), runtime.rules.longest_hold
    return longest if wait is None else min(wait, longest)


# Each of these returns the rest of the request's steps, so that a held request does not keep its body alive.


def _subscriber(
    runtime: ServerRuntime, incoming: Incoming, login: RequestLogin, gate: Gate
) -> Steps[Steps[bytes | None]]:
    if not gate.public:
        login.require_user()
    rules, hold = runtime.rules, _hold(runtime, incoming)
    subscriber = SubscriberExchange(runtime.feeds, rules, login.named_user, not login.user, hold)
    if _is_plain_stream(incoming):
        query = parse_qs(incoming.query, keep_blank_values=True)
        wanted = plain_request(query, incoming.headers.get("Last-Event-ID"))
        return subscriber.answer_plainly(wanted, gate, incoming.streams)
    request = parse(_subscriptions, (yield from _read_body(incoming, rules.max_request_size)))
    can_stream = incoming.streams and EVENT_STREAM in incoming.headers.get("Accept", "")
    return subscriber.answer(request, gate, can_stream)


def _worker(
    runtime: ServerRuntime,
    incoming: Incoming,
    login: RequestLogin,
    may_work: Callable[[Any, str], Any] | None,
) -> Steps[Steps[bytes | None]]:
    login.require_user()
    rules, hold = runtime.rules, _hold(runtime, incoming)
    request = parse(_work, (yield from _read_body(incoming, rules.max_request_size)))
    return workers.answer(request, login.named_user, may_work, rules, hold, login.is_still_valid)


def _exchange(runtime: ServerRuntime, incoming: Incoming, login: RequestLogin) -> Steps[Steps[bytes | None]]:
    login.require_user()
    rules = runtime.rules
    body = None if incoming.method == "GET" else (yield from _read_body(incoming, rules.max_request_size))
    wire, request = replies.decode(body, incoming.query, incoming.headers, rules)
    anonymous = login.user is CLIENT_ID
    user = request.client if anonymous else login.user
    if user.startswith(RESERVED):
        raise ProtocolError(f"a user's name must not begin with {RESERVED!r}")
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
