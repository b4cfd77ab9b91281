"""The rules of HTTP that every driver shares: what a request must look like, and how each refusal is told."""

import re
from collections.abc import Mapping

import msgspec

from ...errors import Closed, Error, ProtocolError, StoreError, TransportError
from ...protocol.formats import decode_request
from ...protocol.messages import Request
from ...protocol.sse import EVENT_STREAM
from ...protocol.wire import ADDITIONS_HEADER, Encoded, Wire
from ..rules import Rules

HeaderList = list[tuple[str, str]]
Reply = tuple[int, HeaderList, bytes]

#: What `refusal` answers. Anything else is a fault of ours, and is left to the web server.
REFUSALS = (TransportError, ProtocolError, Closed, StoreError)
SHARED_STORES = "use a sqlite:///, postgresql:// or redis:// store"

_WAIT = re.compile(r"\bwait\s*=\s*\"?(\d{1,9}(?:\.\d{1,9})?)", re.IGNORECASE)
_JSON = ("Content-Type", "application/json;charset=UTF-8")
_EXTRA_HEADERS = {401: ("WWW-Authenticate", "Bearer"), 405: ("Allow", "GET, POST")}


def declared_length(method: str, headers: Mapping[str, str], limit: int) -> int | None:
    """Check the head of a request that is not a GET. None if it does not say how long its body is."""
    if method != "POST":
        raise TransportError("the method must be GET or POST", 405)
    if headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise TransportError("Content-Type must be application/json", 415)
    if headers.get("Content-Encoding", "identity").lower() != "identity":
        raise TransportError("a request must have no Content-Encoding", 415)
    if not (declared := headers.get("Content-Length")):
        return None
    if not (declared.isdecimal() and len(declared) < 20):
        raise ProtocolError("Content-Length is not a length")
    check_size(int(declared), limit)
    return int(declared)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TransportError(f"the request is larger than {limit} bytes", 413)


def decode(body: bytes | None, query: str, headers: Mapping[str, str], rules: Rules) -> tuple[Wire, Request]:
    """A GET has no ``body``."""
    wire, request = decode_request(Encoded(body, query, headers.get(ADDITIONS_HEADER)))
    if len(request.client) > rules.max_id_length:
        raise ProtocolError(f"`client` is longer than {rules.max_id_length} characters")
    if request.envelopes and max([len(each.id) for each in request.envelopes]) > rules.max_id_length:
        raise ProtocolError(f"an `id` in `messages` is longer than {rules.max_id_length} characters")
    request.wait = preferred_wait(headers)
    request.accepts_stream = EVENT_STREAM in headers.get("Accept", "")
    return wire, request


def preferred_wait(headers: Mapping[str, str]) -> float | None:
    return float(wait[1]) if (wait := _WAIT.search(headers.get("Prefer", ""))) else None


def reply(status: int, body: bytes) -> Reply:
    headers = [
        _JSON,
        ("Content-Length", str(len(body))),
        ("Cache-Control", "no-store"),
    ]
    return status, headers, body


def stream_headers() -> HeaderList:
    """They ask proxies to pass each event on as it comes."""
    return [
        ("Content-Type", EVENT_STREAM),
        ("Cache-Control", "no-store, no-transform"),
        ("X-Accel-Buffering", "no"),
    ]


def whole_stream(events: bytes) -> Reply:
    return 200, [*stream_headers(), ("Content-Length", str(len(events)))], events


def held_headers() -> HeaderList:
    """For a reply whose head goes out before its body is known. A proxy must not keep that back."""
    return [_JSON, ("Cache-Control", "no-store"), ("X-Accel-Buffering", "no")]


def cookies(headers: Mapping[str, str]) -> dict[str, str]:
    """Not ``SimpleCookie``, which drops them all if any one on the site is malformed."""
    pairs = [each.partition("=") for each in headers.get("Cookie", "").split(";")]
    return {name.strip(): value.strip().strip('"') for name, equals, value in pairs if equals}


def several_workers() -> TransportError:
    return TransportError(f"memory:// cannot serve from several processes: {SHARED_STORES}", 500)


def refusal(error: Error) -> Reply:
    """A status, and a body that names the cause."""
    status, text, retry_after = 503, str(error), None
    if isinstance(error, TransportError):
        status, retry_after = error.status or 500, error.retry_after
    elif isinstance(error, ProtocolError):
        status = 400
    elif isinstance(error, StoreError):
        text, retry_after = f"the server's store is unavailable: {error.cause}", 1
    _, headers, body = reply(status, msgspec.json.encode({"error": text[:500]}))
    if status in _EXTRA_HEADERS:
        headers.append(_EXTRA_HEADERS[status])
    if retry_after:
        headers.append(("Retry-After", str(retry_after)))
    return status, headers, body
