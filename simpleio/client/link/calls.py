"""What the link's rules and the lanes know of a request, whatever it carries."""

import math

from msgspec import Struct

# Two moments, for answers to "when?".
NEVER = math.inf
NOW = -math.inf


class HttpCall(Struct, eq=False, frozen=True):
    """One try at one request. A core extends this with what the request carries."""

    started: float
    round: int  # `RetryState.round`, as it was then
    timeout: float  # seconds of silence after which it is given up
    wait: float  # seconds for which it asks to be held
    accepts_stream: bool  # it may be answered with an event stream
    size: int  # roughly, in bytes
