"""A worker's request, as steps. It is answered when there is a job, a cancel or a report to confirm."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from ... import options
from ...errors import ProtocolError, TransportError
from ...protocol.jobs import WorkRequest, WorkResponse
from ..http.auth import permitted
from ..log.records import RESERVED
from ..rules import Rules
from ..steps import UNHELD_PAUSE_S, AskAgain, Listen, Steps, TooLateToRefuse, Transact, WaitForNews, Woke
from .queue import JobQueue, cancels_for, key_of

TIMER_SLACK_S = 0.005  # so that the store's clock has surely reached the moment that was waited for

_encode = msgspec.json.Encoder().encode


def own_key(news: str) -> str:
    """What a worker's request listens to for its `cancels_for`, even with no free slot. No record has it."""
    return RESERVED + news


def answer(
    request: WorkRequest,
    user: str | None,
    may_work: Callable[[Any, str], Any] | None,
    rules: Rules,
    hold: float,
    is_still_valid: Callable[[], Steps[bool]],
) -> Steps[bytes | None]:
    try:
        key = key_of(options.text("`queue`", request.queue, rules.max_id_length))
        options.text("`worker`", request.worker, rules.max_id_length)
    except ValueError as error:
        raise ProtocolError(str(error)) from None
    if (why := (yield from permitted("may_work", may_work, user, request.queue))) is not None:
        raise TransportError(why, 403)
    if is_urgent := bool(request.finished or request.bye):
        hold = 0
    own = own_key(cancels_for(request.run))
    keys = (key, own) if request.free else (own,)
    is_held = yield Listen((user, request.run, key), keys, hold, line=key)

    def hear(queue: JobQueue) -> tuple[WorkResponse | None, WorkResponse, float, float]:
        response = queue.hear(request, user, hold if is_held else 0)
        return response, queue.nothing(), queue.now, math.inf if response else queue.next_move_at()

    def look_again(may_take: bool, queue: JobQueue) -> tuple[WorkResponse | None, float, float]:
        return queue.look_again(request, user, may_take), queue.now, queue.next_move_at()

    def may_still_work() -> Steps[bool]:
        """Its login or its right may have been revoked. If the hook fails, the next request reports that."""
        with suppress(Exception):
            if may_work is not None and (yield from is_still_valid()):
                return bool((yield AskAgain(lambda _: may_work(user, request.queue))))
        return False

    response: WorkResponse | None
    response, nothing, arrived, next_move = yield Transact(key, hear)
    try:
        while response is None:
            until = min(hold, next_move - arrived + TIMER_SLACK_S) if request.free else hold
            woke = yield WaitForNews(until)
            if not (woke is Woke.NEWS or (woke is Woke.TIMEOUT and until < hold)):
                break
            may_take = yield from may_still_work()
            response, now, next_move = yield Transact(key, partial(look_again, may_take))
            if woke is Woke.TIMEOUT:  # it is at least this old, so it may have arrived before it was heard
                arrived = min(arrived, now - until)
    except TooLateToRefuse:
        pass
    response = response or nothing
    is_refused_a_place = not is_held and not is_urgent and (hold or not rules.longest_hold)
    if is_refused_a_place and not response.jobs:
        response.pause = min(UNHELD_PAUSE_S, rules.offline_after / 4)
    return _encode(response)
