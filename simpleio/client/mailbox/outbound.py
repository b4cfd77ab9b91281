"""The way up: when the client's messages may leave, and what an answer means for them.

`Sender` holds the messages. This decides for it, and is the only part that knows of replaying an earlier
run's streams, of messages that can never be sent, and of the server's pauses.

Invariant: a batch that the server took and did not confirm goes again only after a pause, or it would spin.
The pause is bounded, and ends as soon as any answer shows that the server has moved on.
"""

from collections.abc import Mapping

from ...errors import Closed, Error, ProtocolError
from ...protocol.messages import Ack, Request, Response, ResponseAdditions
from ..link.calls import NEVER, NOW
from ..link.retry import MAX_RETRY_AFTER_S
from .attempts import Attempt, Lane
from .copies import Copies
from .peers import Remote
from .phases import Lifecycle, Phase
from .queues import Outgoing
from .sender import Sender

RESEND_S = 0.1  # before messages that our server left unconfirmed go again, unless it names a pause
NO_HEADERS = "the message has headers, which the server cannot take: it needs this version and protocol lpio"
OTHER_USER = "the credentials now name another user, and the message had been sent: outcome unknown"


class Outbound:
    def __init__(
        self, sender: Sender, remote: Remote, lifecycle: Lifecycle, flying: Mapping[Lane, Attempt]
    ) -> None:
        self._sender = sender
        self._remote = remote
        self._lifecycle = lifecycle
        self._flying = flying
        self._copies = Copies()
        self._paused_until = NOW
        self._busy_answers = 0  # in a row, which said that our last batch is still running

    # When

    def ready_at(self) -> float:
        """When there will be a batch that may leave."""
        remote = self._remote
        if remote.offer.headers is None and self._sender.needing_headers:
            return NEVER  # the server might run them without their headers
        if remote.login.has_strays and self._messages_flying:
            return NEVER  # their answers show which messages may have run as the earlier user
        if remote.peer.greeted and self._lifecycle.sends_messages:
            return max(self._sender.ready_at(), self._paused_until)
        return NEVER

    def copy_at(self) -> float:
        """When a copy should join the batch in flight."""
        if Lane.SEND not in self._flying or not self._remote.offer.copies:
            return NEVER
        if (at := self._copies.ready_at(self._sender)) == NEVER:
            return NEVER
        all_is_well = self._lifecycle.phase is Phase.RUNNING and self._remote.peer.session is not None
        return max(at, self.ready_at()) if all_is_well else NEVER

    def has_left_behind(self, poll: Request) -> bool:
        """Whether the poll is held in a stream that we no longer speak in."""
        return poll.extra.stream != self._sender.streams.current and bool(poll.wait)

    @property
    def server_is_busy(self) -> bool:
        """Then one message is enough to ask whether it has finished."""
        return self._busy_answers > 0

    @property
    def _messages_flying(self) -> bool:
        return any(attempt.items for attempt in self._flying.values())

    # Messages that can never be sent

    @property
    def has_unsendable(self) -> bool:
        """Whether some messages must be given up before any is sent."""
        return self._lacks_headers or (self._remote.login.has_strays and not self._messages_flying)

    @property
    def _lacks_headers(self) -> bool:
        return self._remote.offer.headers is False and bool(self._sender.needing_headers)

    def refuse_unsendable(self) -> list[tuple[Outgoing, Error]]:
        sender = self._sender
        if self._lacks_headers:
            return [
                (item, ProtocolError(NO_HEADERS)) for item in sender.remove_in_order(sender.needing_headers)
            ]
        self._remote.login.strays_given_up()
        sent = [item for item in sender.pending.values() if item.sends]
        return [(item, Closed(OTHER_USER)) for item in sender.remove(sent)]

    # Requests

    def before_request(self) -> None:
        """Leave a replayed stream that is all settled.

        First one request tells its session so, and the server then drops the replies that it kept.
        """
        sender = self._sender
        if not sender.stream_is_over or self._lifecycle.goodbye_due:
            return
        if self._remote.peer.session is None:
            sender.change_stream()
        elif sender.streams.end_told:
            sender.change_stream()
            self._remote.leave_session()

    def departed(self, now: float) -> None:
        """A request with messages has begun."""
        self._copies.departed(now)

    def settle(self, attempt: Attempt, response: Response, now: float) -> list[Ack]:
        """Settle the messages that the response confirms, and queue the attempt's others again.

        Returns the acks that were news.
        """
        sender, asked, answer = self._sender, attempt.request.extra, response.extra
        if attempt.items:
            self._copies.batch_answered(attempt, now)
        confirmed = sender.confirm(response.acks)
        unconfirmed = sender.unsettled(attempt.items)
        acted_on = attempt.was_acted_on(response)
        left_over = acted_on and bool(unconfirmed)
        if left_over and answer.session is None:
            sender.await_acks(unconfirmed, attempt.started)
        else:
            sender.put_back(unconfirmed, left=acted_on or not answer.overlap)
            if confirmed:
                sender.renew_patience(unconfirmed)
        if self._remote.peer.session is not None:
            sender.stop_awaiting_acks()
        if sender.streams.replaying and asked.stream == sender.streams.current:
            sender.streams.told(asked.floor)
        if left_over and answer.retry:
            self._end_pause()
            sender.hold_back(unconfirmed[0], now + min(answer.retry, MAX_RETRY_AFTER_S))
        elif confirmed:
            self._end_pause()
        elif left_over:
            self._pause(answer, now)
        return confirmed

    def settle_copy(self, copy: Attempt, acks: list[Ack], now: float) -> list[Ack]:
        """Like `settle`, for a copy, which owns nothing. One that failed has no ``acks``."""
        confirmed = self._sender.confirm(acks)
        self._copies.ended(not self._sender.unsettled(copy.items), now)
        if confirmed:  # the batch may have found the server busy with this copy
            self._end_pause()
        return confirmed

    def _pause(self, answer: ResponseAdditions, now: float) -> None:
        asked = min(answer.pause, MAX_RETRY_AFTER_S)
        usual = 0 if answer.session is None else RESEND_S
        self._paused_until = now + (asked or usual) * min(1 + self._busy_answers, 4)
        if asked:
            self._busy_answers += 1

    def _end_pause(self) -> None:
        self._paused_until, self._busy_answers = NOW, 0
