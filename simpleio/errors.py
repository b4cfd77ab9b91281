"""Every exception that simpleio raises on its own account."""

import concurrent.futures
import math
from typing import Any


class Error(Exception):
    """The root of simpleio's exceptions."""


class RemoteError(Error):
    """The other side got the message, and it failed there. ``data`` is what a `Reject` carried, or None."""

    def __init__(self, *args: object, data: Any = None) -> None:
        super().__init__(*args)
        self.data = data


class Reject(Error):
    """Raise this in a handler to refuse a message. The sender gets its text, and ``data`` as JSON."""

    def __init__(self, *args: object, data: Any = None) -> None:
        super().__init__(*args)
        self.data = data


class Retry(Error):
    """Raise this in a handler to run the message again in ``after`` seconds, still ahead of later ones."""

    def __init__(self, after: float = 1) -> None:
        if isinstance(after, bool) or not isinstance(after, int | float) or not 0 <= after < math.inf:
            raise ValueError(f"after must be a finite number of seconds, 0 or more, not {after!r}")
        super().__init__(after)
        self.after = after


class QueueFull(Error):
    """There is no room for the message. Nothing was queued."""


class MessageTooLarge(Error, ValueError):
    """A body is past the limit of size or nesting, ours or a proxy's."""


class Expired(Error):
    """The message was not confirmed within its ``ttl``, or was dropped from its queue before that."""


class Closed(Error):
    """This end was closed before the work was done."""


class ProtocolError(Error):
    """The other side sent something that the protocol does not allow."""


class StoreError(Error):
    """A store or an outbox cannot be opened, read or written.

    The text is for the operator, and may name a host, a path or an account. ``cause`` is for anybody:
    ``read-only``, ``full``, ``locked``, ``login refused``, ``damaged``, or for all else ``down``.
    """

    def __init__(self, text: str = "", cause: str | None = None) -> None:
        super().__init__(text)
        self.cause = cause or "down"


class TransportError(Error):
    """A request failed. ``status`` is its HTTP status, or None if there was no answer."""

    def __init__(self, text: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(text)
        self.status = status
        self.retry_after = retry_after


# Before Python 3.11 these are two classes, and callers may catch either.
_TIMEOUTS = tuple(dict.fromkeys([TimeoutError, concurrent.futures.TimeoutError]))
Timeout: type[TimeoutError] = TimeoutError if len(_TIMEOUTS) == 1 else type("TimeoutError", _TIMEOUTS, {})
