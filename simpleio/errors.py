"""Every exception that simpleio raises on its own account."""

import concurrent.futures


class Error(Exception):
    """The root of simpleio's exceptions."""


class RemoteError(Error):
    """The other side got the message, and its handler failed or there was none."""


class Reject(Error):
    """Raise this in a handler to refuse a message. The sender is shown its text."""


class QueueFull(Error):
    """There is no room for the message. Nothing was queued."""


class MessageTooLarge(Error, ValueError):
    """A body is past the limit of size or nesting, ours or a proxy's."""


class Expired(Error):
    """The message was not confirmed within its ``ttl``."""


class Closed(Error):
    """This end was closed before the work was done."""


class ProtocolError(Error):
    """The other side sent something that the protocol does not allow."""


class StoreError(Error):
    """A store or an outbox cannot be opened, read or written."""


class TransportError(Error):
    """A request failed. ``status`` is its HTTP status, or None if there was no answer."""

    def __init__(self, text: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(text)
        self.status = status
        self.retry_after = retry_after


# Before Python 3.11 these are two classes, and callers may catch either.
_TIMEOUTS = tuple(dict.fromkeys([TimeoutError, concurrent.futures.TimeoutError]))
Timeout: type[TimeoutError] = TimeoutError if len(_TIMEOUTS) == 1 else type("TimeoutError", _TIMEOUTS, {})
