"""A message's headers: names and values, all text, that travel beside its body.

A peer that knows nothing of headers would drop them and run the handler, which might then act for the wrong
tenant. So such a peer is never given a message that has headers, and the delivery fails. The exception is
the headers of W3C tracing, which are just left out: turning tracing on must not stop any message.
"""

from collections.abc import Mapping

import msgspec

from .. import options
from .limits import MAX_HEADER_NAME, MAX_HEADERS, MAX_HEADERS_SIZE

TRACING = frozenset({"traceparent", "tracestate", "baggage"})


def checked(headers: Mapping[str, str]) -> dict[str, str] | None:
    """A copy, or None if there are none. Raises TypeError or ValueError, which never repeats a value."""
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a mapping of strings to strings, not {type(headers).__name__}")
    if len(headers) > MAX_HEADERS:
        raise ValueError(f"a message may have {MAX_HEADERS} headers, not {len(headers)}")
    copy = {}
    for name, value in headers.items():
        options.text("a header's name", name, MAX_HEADER_NAME)
        if not isinstance(value, str):
            raise TypeError(f"the header {name!r} must be a string, not {type(value).__name__}")
        if len(value) > MAX_HEADERS_SIZE:  # before it is copied and encoded
            raise ValueError(
                f"a header has {len(value)} characters, and the limit is {MAX_HEADERS_SIZE} bytes"
            )
        copy[str.__str__(name)] = str.__str__(value)  # plain text, also from a subclass such as an enum
    if (size := wire_size(copy)) > MAX_HEADERS_SIZE:
        raise ValueError(f"the headers have {size} bytes as JSON, and the limit is {MAX_HEADERS_SIZE}")
    return copy or None


def wire_size(headers: dict[str, str]) -> int:
    return len(msgspec.json.encode(headers))


def are_essential(headers: dict[str, str] | None) -> bool:
    """Whether the message must not be handled without them."""
    return headers is not None and not TRACING.issuperset(headers)
