"""How many messages to ask about in one request, on a link that cannot carry a long response.

A response counts only if it arrives whole, and we cannot know its size in advance: a poll brings messages,
and a batch brings replies. Where a gateway limits time or size, or a slow link keeps dropping, the same
request would fail again and again. So repeated failures make the portion smaller, down to one message.

Invariant: success restores the portion in a few round trips, since the failures may have been an outage.
"""

import math
from http import HTTPStatus

from ...errors import Error, TransportError


def may_be_for_size(error: Error) -> bool:
    """Whether less might have got through. A server that says why it refuses would refuse that too."""
    status = error.status if isinstance(error, TransportError) else None
    if status is None or status == HTTPStatus.REQUEST_TIMEOUT:
        return True
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.SERVICE_UNAVAILABLE


class Portion:
    def __init__(self, whole: int) -> None:
        self._whole = whole
        self._is_failing = False
        self.most = whole

    def failed(self, count: int) -> None:
        """The request was about ``count`` messages. One failure alone is more likely a dropped connection."""
        if self._is_failing:
            self.most = math.ceil(min(count, self.most) / 4)
        self._is_failing = True

    def succeeded(self) -> None:
        self._is_failing = False
        self.most = min(2 * self.most, self._whole)
