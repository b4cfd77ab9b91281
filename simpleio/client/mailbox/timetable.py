"""When each lane should make its next request, and when a held poll should be given up for another.

Requests cost the server threads, and waiting costs the user time, so whatever can ride with a request that is
due anyway does. Invariant: these functions only read the core, and their answers change only when it does.
So a driver may sleep until the moment that it was given, provided that it asks again after every change.
"""

import math
from typing import TYPE_CHECKING

from ...protocol.messages import Request
from .attempts import COPY_LANES, Lane
from .phases import Phase

if TYPE_CHECKING:
    from .protocol import ClientProtocol

NEVER = math.inf
NOW = -math.inf
SETTLE = 0.02  # seconds that a poll's acks get to arrive before more acks abort it
SETTLE_EACH = 5e-5  # seconds more for each of those acks
MANY_ACKS = 500  # with more, a request asks not to be held, so that their places in the window come free


def ready_at(core: "ClientProtocol", lane: Lane) -> float:
    """When ``lane`` should begin its next request."""
    if lane in core.flying or core.lifecycle.closed:
        return NEVER
    if core.lifecycle.goodbye_due:
        carrier = Lane.SEND if core.peer.overlapping else Lane.POLL
        return NOW if lane is carrier else NEVER
    if not core.peer.overlapping:
        return _alone_at(core, lane)
    return max(_overlapped_at(core, lane), core.retry.send_at if lane is Lane.SEND else core.retry.retry_at)


def _alone_at(core: "ClientProtocol", lane: Lane) -> float:
    if lane is not Lane.POLL or core.flying:
        return NEVER
    poll_at = max(min(_poll_at(core), acks_at(core)), _linger_until(core), core.retry.retry_at)
    return min(max(messages_at(core), core.retry.send_at), poll_at)


def _overlapped_at(core: "ClientProtocol", lane: Lane) -> float:
    if lane is Lane.POLL:
        return max(_poll_at(core), _linger_until(core))
    if lane is Lane.SEND:
        return messages_at(core)
    if lane.copies:
        return _copy_at(core, lane)
    if core.polling.events is not None:
        return _acks_beside_stream_at(core)
    if Lane.POLL in core.flying:
        return min(acks_at(core), _nudge_at(core))
    poll_takes_acks = not core.acks_awaited and _poll_at(core) <= core.polling.ended + core.timings.linger
    return NEVER if poll_takes_acks else acks_at(core)


def _copy_at(core: "ClientProtocol", lane: Lane) -> float:
    if Lane.SEND not in core.flying or not core.offer.copies:
        return NEVER
    if (at := core.copies.ready_at(core.sender)) == NEVER:
        return NEVER
    all_is_well = core.phase is Phase.RUNNING and core.peer.session is not None and not core.retry.doubtful
    is_first_free = lane is next(each for each in COPY_LANES if each not in core.flying)
    return max(at, messages_at(core)) if all_is_well and is_first_free else NEVER


def abort_at(core: "ClientProtocol") -> float:
    """When the held poll should make way for another request."""
    poll = core.flying.get(Lane.POLL)
    if poll is None:
        return NEVER
    request, peer = poll.request, core.peer
    if poll.items or request.extra.bye:
        return NEVER
    if core.lifecycle.goodbye_due:
        return NOW
    if request.probe:  # what waits to be sent waits for its answer
        return NEVER
    if _holds_up_acks(core, request) or _window_has_opened(core, request) or _is_outdated(core, request):
        return NOW
    if core.polling.events is not None:
        return core.polling.events.late_at
    answer_is_coming = peer.honours_wait and not request.wait
    if peer.overlapping or answer_is_coming:
        return NEVER
    if not peer.greeted:
        return max(core.sender.ready_at(), poll.started + core.timings.greeting)
    settled = poll.started + SETTLE + SETTLE_EACH * len(request.acks)
    if core.acks_awaited and not request.acks:
        settled = NOW
    if poll.crowded:  # the same acks would lead the next batch, so only messages gain by it
        return max(messages_at(core), settled)
    return min(messages_at(core), max(acks_at(core), settled))


def _is_outdated(core: "ClientProtocol", poll: Request) -> bool:
    """It has a cursor that a rewind gives up, or is held in a stream that we have left."""
    left_behind = poll.extra.stream != core.sender.streams.current and bool(poll.wait)
    return left_behind or core.handling.rewound


def _holds_up_acks(core: "ClientProtocol", poll: Request) -> bool:
    """Its acks count as confirmed only when it is answered, and that may take the whole hold."""
    if not (poll.acks and core.acks_awaited):
        return False
    return bool(poll.wait) or core.peer.holds_every_request


def _window_has_opened(core: "ClientProtocol", poll: Request) -> bool:
    """It is held and asked for no messages, but now we want some."""
    if not poll.wait or poll.extra.window != 0:
        return False
    return core.inbox.roomy and core.asks_for_messages


def messages_at(core: "ClientProtocol") -> float:
    if core.offer.headers is None and core.sender.needing_headers:
        return NEVER  # the server might run them without their headers
    if core.login.has_strays and core.messages_flying:
        return NEVER  # their answers show which messages may have run as the earlier user
    if core.peer.greeted and core.lifecycle.sends_messages:
        return max(core.sender.ready_at(), core.send_pause.until)
    return NEVER


def acks_at(core: "ClientProtocol") -> float:
    if not core.queues.acks:
        return NEVER
    return NOW if core.inbox.ack_on_arrival or core.acks_awaited else core.queues.due


def _acks_beside_stream_at(core: "ClientProtocol") -> float:
    """No poll is coming that they could ride with, so each request for them is an extra one."""
    at, queues = acks_at(core), core.queues
    if at == NEVER or core.acks_awaited:
        return at
    window_is_filling = not core.inbox.roomy or len(queues.acks) > MANY_ACKS
    if queues.acks_can_wait and core.phase is Phase.RUNNING and not window_is_filling:
        return max(at, queues.acks_since + core.timings.gather)
    if core.inbox.unhandled:  # making the request now would take the interpreter from the next handler
        return max(at, queues.acks_since + core.timings.linger)
    return at


def _poll_at(core: "ClientProtocol") -> float:
    if core.handling.rewound:
        return NOW
    at = core.polling.next_at
    releases_another = core.peer.holds_every_request and bool(core.flying)
    if core.inbox.roomy or releases_another:
        return at
    return max(at, core.polling.ended + core.timings.full_inbox)


def _linger_until(core: "ClientProtocol") -> float:
    acks_are_coming = core.inbox.unhandled > 0 and not core.inbox.ack_on_arrival
    return core.polling.ended + core.timings.linger if acks_are_coming else NOW


def _nudge_at(core: "ClientProtocol") -> float:
    """When to send a second request, only so that the first is answered and shows us connected."""
    if not (core.peer.holds_every_request and core.retry.doubtful):
        return NEVER
    if core.polling.nudged or len(core.flying) > 1:
        return NEVER
    return core.flying[Lane.POLL].started + core.timings.greeting
