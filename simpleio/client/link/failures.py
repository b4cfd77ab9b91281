"""What a request's error says about the way to the server."""

from http import HTTPStatus

from ...errors import Error, TransportError

LASTING_STATUSES = (400, 401, 403, 404, 405, 500)  # waiting will hardly mend them, so each is told once


def status_of(error: Error) -> int | None:
    """None if there was no answer, or none that could be read."""
    return error.status if isinstance(error, TransportError) else None


def may_be_for_size(error: Error) -> bool:
    """Whether less might have got through. A server that says why it refuses would refuse that too."""
    status = status_of(error)
    if status is None or status == HTTPStatus.REQUEST_TIMEOUT:
        return True
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.SERVICE_UNAVAILABLE
