"""What travels between a queue's worker and the server. docs/protocols.rst describes it."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from .messages import NO_BODY, Count, ErrorText, Id, Token

QUERY = "simpleio=work"  # in the query of a worker's POST
MAX_SLOTS = 1000  # jobs that one worker runs at once
MAX_PROGRESS = 4096  # bytes of JSON
MAX_RETRY_S = 1e9  # that a report can ask for

_FEW = Meta(max_length=MAX_SLOTS)


class Report(Struct, omit_defaults=True, gc=False):
    """How a claim ended: with a ``result``, an ``error`` and its ``data``, or a time until its ``retry``."""

    claim: Token
    result: Raw = NO_BODY
    error: ErrorText | None = None
    data: Raw = NO_BODY
    retry: Annotated[float, Meta(ge=0, le=MAX_RETRY_S)] | None = None


class WorkRequest(Struct, omit_defaults=True):
    """States facts, so any request can stand in for all the earlier ones of its ``run``."""

    queue: str
    worker: Id  # its client's id
    run: Token
    number: Count  # rises with each request of the run
    free: Annotated[int, Meta(ge=0, le=MAX_SLOTS)] = 0
    holding: Annotated[list[Token], _FEW] = []  # the claims that it has not reported in this request
    cancelled: Annotated[list[Token], _FEW] = []  # those of them that it knows to be cancelled
    finished: Annotated[list[Report], _FEW] = []
    progress: Annotated[dict[Token, Raw], _FEW] = {}  # by claim
    bye: bool = False


class Assignment(Struct, omit_defaults=True, gc=False):
    """A job, and the claim under which to run it. It ``waited`` this many seconds after it was due."""

    claim: Token
    id: str
    body: Raw
    attempt: int
    waited: float
    headers: dict[str, str] | None = None


class WorkResponse(Struct, omit_defaults=True):
    """Confirms the request's reports."""

    offline_after: float  # seconds of silence after which the worker's claims are in danger
    jobs: list[Assignment] = []
    cancel: list[Token] = []  # claims whose jobs have been cancelled
    gone: list[Token] = []  # claims that it no longer holds
    waiting: int = 0  # due jobs that are left in the queue
    pause: float = 0  # seconds to wait before a request that has nothing to report
