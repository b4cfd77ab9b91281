"""HTTP in and out: reads a WSGI request, and turns each refusal into a status that names its cause."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from ..errors import Closed, ProtocolError, StoreError, TransportError
from ..protocol.formats import decode_request
from ..protocol.messages import Request
from ..protocol.wire import ADDITIONS_HEADER, Encoded
from . import hosts
from .auth import CLIENT_ID, Login
from .desk import Desk
from .rules import Rules

Environ = dict[str, Any]
Reply = tuple[int, list[tuple[str, str]], bytes]

AUTHENTICATE_KEY = "simpleio.authenticate"  # in the environ: what a test has put in place of the real one
SHARED_STORES = "use a sqlite:/// or redis:// store"
_WAIT = re.compile(r"\bwait\s*=\s*\"?(\d{1,9}(?:\.\d{1,9})?)", re.IGNORECASE)
_EXTRA_HEADERS = {401: ("WWW-Authenticate", "Bearer"), 405: ("Allow", "GET, POST")}


class Headers(Mapping[str, str]):
    """A request's headers, by any capitalisation."""

    def __init__(self, environ: Environ) -> None:
        self._environ = environ

    def __getitem__(self, name: str) -> str:
        key = name.upper().replace("-", "_")
        value: str = self._environ[key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"]
        return value

    def __iter__(self) -> Iterator[str]:
        for key in self._environ:
            if key.startswith("HTTP_") or key in ("CONTENT_TYPE", "CONTENT_LENGTH"):
                yield key.removeprefix("HTTP_").replace("_", "-").title()

    def __len__(self) -> int:
        return sum(1 for _ in self)


class HttpRequest:
    """What ``authenticate`` gets outside a framework: ``headers``, and the WSGI ``environ``."""

    def __init__(self, environ: Environ) -> None:
        self.environ = environ
        self.headers = Headers(environ)


def respond(
    desk: Desk,
    login: Login,
    max_held: int | None,
    environ: Environ,
    read: Callable[[int], bytes],
    before_wait: Callable[[], object] | None,
) -> Reply:
    try:
        return _reply(200, _answer(desk, login, max_held, environ, read, before_wait))
    except TransportError as error:
        status, text, retry_after = error.status or 500, str(error), error.retry_after
    except ProtocolError as error:
        status, text, retry_after = 400, str(error), None
    except Closed as error:
        status, text, retry_after = 503, str(error), None
    except StoreError:
        status, text, retry_after = 503, "the server's store is unavailable", 1
    desk.hub.counts["refused"] += 1
    _, headers, body = _reply(status, msgspec.json.encode({"error": text[:500]}))
    if status in _EXTRA_HEADERS:
        headers.append(_EXTRA_HEADERS[status])
    if retry_after:
        headers.append(("Retry-After", str(retry_after)))
    return status, headers, body


def _reply(status: int, body: bytes) -> Reply:
    headers = [
        ("Content-Type", "application/json;charset=UTF-8"),
        ("Content-Length", str(len(body))),
        ("Cache-Control", "no-store"),
    ]
    return status, headers, body


def _answer(
    desk: Desk,
    login: Login,
    max_held: int | None,
    environ: Environ,
    read: Callable[[int], bytes],
    before_wait: Callable[[], object] | None,
) -> bytes:
    hub = desk.hub
    hub.counts["requests"] += 1
    if not hub.store.shared and hosts.has_several_workers(environ):
        raise TransportError(f"memory:// cannot serve from several processes: {SHARED_STORES}", 500)
    hub.serving = True
    hub.start()
    user = desk.identify(login)
    wire, request = decode_request(_read(environ, read, hub.rules.max_request_size))
    _check(request, hub.rules)
    if wait := _WAIT.search(environ.get("HTTP_PREFER", "")):
        request.wait = float(wait[1])
    if user is CLIENT_ID:
        user = request.client
        if request.extra.session is None:  # a request in a session never makes a user
            desk.gate.admit(user)
    limit = hosts.max_held(environ, max_held, hub.holds.elsewhere) if request.extra.poll else 0
    response = desk.answer(user, request, wire.has_acks, limit, before_wait)
    desk.keep_fresh(login, response)
    return wire.encode_response(response, request)


def _read(environ: Environ, read: Callable[[int], bytes], limit: int) -> Encoded:
    additions = Headers(environ).get(ADDITIONS_HEADER)
    if environ["REQUEST_METHOD"] == "GET":
        return Encoded(None, environ.get("QUERY_STRING", ""), additions)
    if environ["REQUEST_METHOD"] != "POST":
        raise TransportError("the method must be GET or POST", 405)
    if environ.get("CONTENT_TYPE", "").partition(";")[0].strip().lower() != "application/json":
        raise TransportError("Content-Type must be application/json", 415)
    if environ.get("HTTP_CONTENT_ENCODING", "identity").lower() != "identity":
        raise TransportError("a request must have no Content-Encoding", 415)
    declared = environ.get("CONTENT_LENGTH") or ""
    if not declared and not environ.get("wsgi.input_terminated"):
        raise TransportError("Content-Length is required", 411)
    if declared and not (declared.isdecimal() and len(declared) < 20):
        raise ProtocolError("Content-Length is not a length")
    length = int(declared or 0)
    body = b"" if length > limit else _read_up_to(read, length if declared else limit + 1)
    if max(length, len(body)) > limit:
        raise TransportError(f"the request is larger than {limit} bytes", 413)
    if len(body) < length:
        raise ProtocolError("the body is shorter than its Content-Length")
    return Encoded(body, "", additions)


def _read_up_to(read: Callable[[int], bytes], size: int) -> bytes:
    chunks = []
    try:
        while size > 0 and (chunk := read(size)):
            chunks.append(chunk)
            size -= len(chunk)
    except OSError:
        raise ProtocolError("the body could not be read to its end") from None
    return b"".join(chunks)


def _check(request: Request, rules: Rules) -> None:
    if len(request.client) > rules.max_id_length:
        raise ProtocolError(f"`client` is longer than {rules.max_id_length} characters")
    if max([len(envelope.id) for envelope in request.envelopes], default=0) > rules.max_id_length:
        raise ProtocolError(f"an `id` in `messages` is longer than {rules.max_id_length} characters")
