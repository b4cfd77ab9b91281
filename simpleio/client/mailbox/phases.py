"""The phases of a client's life, and when one gives way to the next.

Closing has one deadline and several things to finish, in an order that matters. A handler on the server may
need our answer before it can confirm our message, so we go on receiving at first. A handled message whose
ack never leaves is handled again, so we stop receiving while there is still time for acks. After a goodbye
the server may forget what it has run, so it comes last, when no settled message can be sent again.

Invariant: the phase changes only by `MOVES`, only forwards, and is CLOSED by the deadline.
"""

from dataclasses import dataclass
from enum import Enum, auto

from ..link.calls import NEVER
from ..timings import Timings

HELD_ACKS_WAIT_S = 1.0  # another implementation may read our last acks and still hold their request
EXIT_STALL_S = 5.0  # that an exit waits for a server that is reachable and confirms nothing
INTERRUPTED_CLOSE_S = 1.0  # that closing may take after Ctrl-C


class Phase(Enum):
    RUNNING = auto()
    FLUSHING = auto()
    DRAINING = auto()
    GOODBYE = auto()
    CLOSED = auto()


class Trigger(Enum):
    CLOSE = auto()  # `close` was called
    HALT = auto()  # the program was halted, so nobody is left to take a message
    FLUSHED = auto()  # our messages are confirmed, or half of the time is up
    DRAINED = auto()  # nothing is left to wait for, and there is a session to end
    END = auto()  # the goodbye is over or cannot be said, the time is up, or the wait was interrupted


# RUNNING    Sends and receives. Whether it is connected is another matter: see `RetryState`.
# FLUSHING   The same, but nothing waits to be collected into a batch.
# DRAINING   Takes nothing more in. Waits for the running handler, then our messages, then our acks.
# GOODBYE    Sends no more messages. Waits until the outbox has erased what is settled, and ends the session.
# CLOSED     Makes no request: a later one would tell the server that what we gave up is settled.
#
# A trigger that a phase does not list changes nothing, because any thread may close at any moment.
MOVES: dict[Phase, dict[Trigger, Phase]] = {
    Phase.RUNNING: {Trigger.CLOSE: Phase.FLUSHING, Trigger.HALT: Phase.DRAINING, Trigger.END: Phase.CLOSED},
    Phase.FLUSHING: {
        Trigger.FLUSHED: Phase.DRAINING,
        Trigger.HALT: Phase.DRAINING,
        Trigger.END: Phase.CLOSED,
    },
    Phase.DRAINING: {Trigger.DRAINED: Phase.GOODBYE, Trigger.END: Phase.CLOSED},
    Phase.GOODBYE: {Trigger.END: Phase.CLOSED},
    Phase.CLOSED: {},
}


@dataclass(frozen=True, kw_only=True)
class ClosingState:
    """What closing depends on, at one moment."""

    messages_pending: bool
    handlers_busy: bool
    acks_owed: bool
    acks_get_answered: bool  # a request with nothing but acks is answered at once
    session_alive: bool  # there is a session, and the last request worked
    outbox_erased: bool  # no later run can send a settled message again


@dataclass(frozen=True)
class ClosingWait:
    """Ask again when anything has changed, or at ``until``. With ``reconnect``, start the lanes first."""

    until: float
    reconnect: bool = False


class Lifecycle:
    """Owns the phase, and the times at which closing stops waiting."""

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self.phase = Phase.RUNNING
        self.started = False  # between `connect` and `disconnect`, which change no phase
        self.takes_messages = True  # this and the next follow from the phase, and are read for each message
        self.closed = False
        self.sends_messages = True
        self.goodbye_due = False
        self._deadline = NEVER
        self._flush_until = NEVER
        self._acks_until: float | None = None
        self._goodbye_until = NEVER

    def move(self, trigger: Trigger) -> None:
        self.phase = MOVES[self.phase].get(trigger, self.phase)
        self.takes_messages = self.phase in (Phase.RUNNING, Phase.FLUSHING)
        self.closed = self.phase is Phase.CLOSED
        if self.phase is Phase.GOODBYE:
            self.sends_messages = False
        if self.closed:
            self.goodbye_due = False

    def close(self, timeout: float, now: float) -> None:
        """Begin to close. If that has begun already, the earlier deadline holds."""
        self._deadline = min(self._deadline, now + timeout)
        self._flush_until = min(self._flush_until, now + timeout / 2)
        self.move(Trigger.CLOSE)

    def advance(self, state: ClosingState, now: float) -> ClosingWait | None:
        """After `close`, make every move that is due. Returns what to wait for, or None once closed."""
        if self.phase is Phase.FLUSHING:
            if self._can_flush(state) and now < self._flush_until:
                return ClosingWait(self._flush_until)
            self.move(Trigger.FLUSHED)
        if self.phase is Phase.DRAINING:
            wait = self._drain(state, now)
            if wait is not None and now < wait.until:
                return wait
            may_say_goodbye = state.session_alive and not self._can_flush(state)
            self.move(Trigger.DRAINED if may_say_goodbye else Trigger.END)
            self._goodbye_until = now + self._timings.goodbye
        if self.phase is Phase.GOODBYE:
            if state.outbox_erased and not self.goodbye_due:
                self.goodbye_due = True
                self._goodbye_until = now + self._timings.goodbye
            if now < (until := min(self._goodbye_until, self._deadline)):
                return ClosingWait(until)
            self.move(Trigger.END)
        return None

    def _can_flush(self, state: ClosingState) -> bool:
        """Whether there are messages that waiting could get confirmed."""
        return state.messages_pending and self.started and self.sends_messages

    def _drain(self, state: ClosingState, now: float) -> ClosingWait | None:
        if self._acks_until is None:
            if state.handlers_busy:
                return ClosingWait(self._deadline)
            if self.sends_messages and not self.started:
                # The user has disconnected, so messages stay. But what was handled must not come again.
                self.sends_messages = False
                if state.acks_owed:
                    return ClosingWait(self._deadline, reconnect=True)
            if self._can_flush(state):
                return ClosingWait(self._deadline)
            self._acks_until = NEVER if state.acks_get_answered else now + HELD_ACKS_WAIT_S
        if self._can_flush(state):  # a message that was sent meanwhile
            return ClosingWait(self._deadline)
        if state.acks_owed and self.started:
            return ClosingWait(min(self._acks_until, self._deadline))
        return None


class ExitPatience:
    """How long a process that is ending waits, before it closes a client: while messages get confirmed."""

    def __init__(self, target: int, confirmed: int, now: float, deadline: float, outage: float) -> None:
        self._outage = outage
        self.target = target  # messages from this number on were sent after the exit began
        self._confirmed = confirmed
        self._progressed = now
        self._deadline = deadline

    def lasts(self, confirmed: int, failing: bool, now: float) -> bool:
        if confirmed != self._confirmed:
            self._confirmed, self._progressed = confirmed, now
        stall = self._outage if failing else EXIT_STALL_S
        return now <= min(self._progressed + stall, self._deadline)
