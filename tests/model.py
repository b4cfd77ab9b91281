"""The client's core and the server's exchange, wired together over a link that drops, repeats and delays.

This file only stands in for the drivers: the threads, the clock and the network. The machines that build on
it, in ``test_model.py`` and ``test_model_restarts.py``, add the users, their handlers and the promise.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

import simpleio
from simpleio.client.http.events import event_bodies
from simpleio.client.mailbox.attempts import Lane
from simpleio.client.mailbox.protocol import ClientProtocol, Settings
from simpleio.client.timings import Timings
from simpleio.protocol.formats import WIRES
from simpleio.server.inbound.batches import Handle, Isolate, RecordAcks
from simpleio.server.log.records import STATUSES, Sent
from simpleio.server.mailbox import clients
from simpleio.server.mailbox.exchange import Exchange
from simpleio.server.mailbox.moves import Mailbox
from simpleio.server.rules import Rules
from simpleio.server.steps import Gather, Listen, Transact, WaitForNews, Woke, Write
from simpleio.server.stores.memory import Data, MemoryStore

WINDOW, MAILBOX, LONG = 4, 8, 1e6
RULES = Rules(
    hold=25,
    ttl=LONG,
    offline_after=40,
    max_message_size=1000,
    max_request_size=3000,
    max_mailbox=MAILBOX,
    max_mailbox_bytes=10**6,
    max_id_length=64,
    max_clients=4,
    max_anonymous=4,
    max_attempts=2,
)
picks = st.integers(0, 1000)
in_both_tiers = pytest.mark.parametrize("runs", [20, pytest.param(200, marks=pytest.mark.slow)])


def explore(machine, runs, steps):
    options = {"derandomize": True, "deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
    run_state_machine_as_test(
        machine, settings=settings(max_examples=runs, stateful_step_count=steps, **options)
    )


def number(message):
    """Each message's body is a number, and a handler replies with that."""
    return int(bytes(message.body))


@dataclass(eq=False)
class EventStream:
    """A response in parts. ``steps`` is its exchange, which rests at a wait, or None once that has ended."""

    attempt: object
    steps: object
    until: float
    in_transit: deque = field(default_factory=deque)  # events arrive in order, or not at all


class Network(RuleBasedStateMachine):
    """One user. ``cores`` has the live clients, and ``skew`` is how far the store's clock is off."""

    def set_up(self, protocol, overlap, streams=True):
        self.may_stream, self.streams, self.hang_ups = streams, [], {}
        self.wire, self.overlap = WIRES[protocol], overlap
        self.now, self.skew = 1000.0, 0.0  # at 0, every user would seem to have just logged out
        self.tokens, self.token_of = itertools.count(), {}
        self.cores, self.requests, self.history, self.exchanges, self.responses = [], [], [], [], []
        self.open_store(Data())

    # What a machine adds

    def run_handlers(self, step, reach):
        """Run at most ``reach`` of the server's handlers, and return a `Handled`."""
        raise NotImplementedError

    def server_learns(self, ack):
        """The outcome of one of the server's messages."""
        raise NotImplementedError

    def client_learns(self, core, attempt, outcome):
        """One of this client's requests has ended."""
        raise NotImplementedError

    def may_begin(self, core):
        """Called before a client's lanes run."""
        return True

    # The store

    def new_token(self):
        return f"{next(self.tokens):012}"

    def open_store(self, data):
        self.data, self.store = data, MemoryStore(data, lambda: self.now + self.skew)

    def transact(self, action):
        def run(transaction):
            box = Mailbox(transaction, RULES, "here")
            return action(box), box.effects.outcomes

        result, outcomes = self.store.update("alice", run)
        for ack in outcomes:
            self.server_learns(ack)
        return result

    def append(self, numbers, event=None, ttl=LONG, client=""):
        """Returns the ids of the messages, or none if the mailbox is full."""
        sent = Sent(self.new_token(), "here", [b"%d" % n for n in numbers], event, ttl, client)
        first = self.transact(sent.offer_to)
        return [f"{sent.token}.{first + n}" for n in range(len(numbers))] if first else []

    def entries(self):
        def scan(transaction):
            return [entry for status in STATUSES for entry in transaction.scan(status, 0, 10 * MAILBOX)]

        return self.store.update("alice", scan)

    @invariant()
    def the_counts_match_the_entries(self):
        entries, state = self.entries(), self.transact(lambda box: box.state)
        assert state.counts == [sum(entry.status == status for entry in entries) for status in STATUSES]
        assert state.size == sum(entry.size for entry in entries)
        assert len(entries) <= MAILBOX

    @invariant()
    def each_owed_ack_is_in_one_place(self):
        for core in self.cores:
            flying = sum(len(attempt.request.acks) for attempt in core.flying.values())
            assert core.inbox.owed == len(core.queues.acks) + flying

    # What the client's threads do

    def new_core(self, id, chosen=False, journal=None):
        settings = Settings(
            has_acks=self.wire.has_acks,
            overlap=self.overlap,
            receive=True,
            poll_timeout=35,
            ack_timeout=10,
            backoff=simpleio.Backoff(),
            disconnected_after=5,
            event_streams=self.may_stream,
            timings=Timings(stream_pause=5),  # or one fault would leave the rest of a run to plain polls
            window=WINDOW,
            chosen=chosen,
        )
        stream = self.new_token()
        core = ClientProtocol(settings, id, stream, journal=journal)
        core.start()
        self.cores.append(core)
        return core

    @rule()
    def lanes_run(self):
        for core in filter(self.may_begin, self.cores):
            if core.abort_at() <= self.now:
                core.abort(core.flying[Lane.POLL], self.now)
            for lane in Lane:
                core.sender.expire(self.now)
                if core.ready_at(lane) <= self.now:
                    attempt = core.begin(lane, self.now)
                    assert core.lifecycle.sends_messages or not attempt.items
                    encoded = self.wire.encode_request(attempt.request)
                    self.requests.append((attempt, encoded, attempt.wait, attempt.accepts_stream))
                    self.history.append((encoded, attempt.accepts_stream))

    def flying(self):
        return [attempt for core in self.cores for attempt in core.flying.values()]

    def end(self, attempt, how):
        """Tell the client that is still waiting for this attempt, if there is one, how it ended."""
        for core in self.cores:
            if attempt in core.flying.values():
                report = how(core)
                assert not isinstance(report.error, simpleio.ProtocolError), "the server broke the protocol"
                self.client_learns(core, attempt, report)

    def fail(self, attempt, error):
        self.end(attempt, lambda core: core.failed(attempt, error, self.now))

    # What the server's driver does. An exchange rests at its handlers, its wait or its first write.

    def drive(self, steps, result):
        while True:
            try:
                step = steps.send(result)
            except StopIteration as end:
                return end.value
            if isinstance(step, Transact | RecordAcks):
                result = self.transact(step.action)
            elif isinstance(step, Listen):
                self.hang_ups[steps], result = step.at_hang_up, True
            elif isinstance(step, Isolate | Gather):
                result = True
            else:
                return step

    def has_lease(self, steps):
        """It has none if the store has gone back to before its batch began."""
        clients = self.transact(lambda box: [*box.state.clients.values(), *box.roster.clients.values()])
        return any(each.lease == self.token_of[steps] for c in clients for each in c.sessions.values())

    @precondition(lambda self: self.requests)
    @rule(pick=picks)
    def a_request_arrives(self, pick):
        attempt, encoded, wait, accepts_stream = self.requests.pop(pick % len(self.requests))
        request = replace(self.wire.decode_request(encoded), wait=wait, accepts_stream=accepts_stream)
        token = f"here.{next(self.tokens)}"
        steps = Exchange("alice", self.wire, request, RULES, token, can_stream=True).steps()
        self.token_of[steps] = token
        try:
            self.exchanges.append((attempt, request, steps, self.drive(steps, None)))
        except simpleio.TransportError as error:
            self.fail(attempt, error)

    @precondition(lambda self: self.exchanges)
    @rule(pick=picks, reach=st.integers(1, 9))
    def the_server_works(self, pick, reach):
        attempt, _, steps, step = self.exchanges.pop(pick % len(self.exchanges))
        while isinstance(step, Handle):
            step = self.drive(steps, self.run_handlers(step, reach if self.has_lease(steps) else 0))
        if isinstance(step, Write):
            self.streams.append(stream := EventStream(attempt, steps, self.now + RULES.hold))
            return self.write(stream, step)
        for woke in (Woke.NEWS, Woke.TIMEOUT):
            if isinstance(step, WaitForNews):
                step = self.drive(steps, woke)
        assert isinstance(step, bytes)
        self.responses.append((attempt, step))

    @precondition(lambda self: self.responses)
    @rule(pick=picks)
    def a_response_arrives(self, pick):
        attempt, data = self.responses.pop(pick % len(self.responses))
        if attempt is not None:
            response = self.wire.decode_response(data, attempt.request)
            self.end(attempt, lambda core: core.succeeded(attempt, response, self.now))

    @rule()
    def all_goes_well(self):
        self.lanes_run()
        while self.requests:
            self.a_request_arrives(0)
        while self.exchanges:
            self.the_server_works(0, 9)
        while self.responses:
            self.a_response_arrives(0)
        for stream in list(self.streams):
            self.wake(stream, notices_hang_up=True)
            while stream.in_transit:
                self.deliver(stream)
            if stream.steps is None:
                self.deliver(stream)

    # Event streams. Unlike a plain poll, one stays open while other things happen.

    def write(self, stream, step):
        while isinstance(step, Write):
            stream.in_transit += event_bodies([step.data], RULES.max_request_size)
            step = self.drive(stream.steps, None)
        if not isinstance(step, WaitForNews):
            assert step is None
            stream.steps = None

    def wake(self, stream, notices_hang_up, woke=Woke.NEWS):
        if stream.steps is None:
            return
        if notices_hang_up and stream.attempt not in self.flying():
            self.transact(self.hang_ups[stream.steps].action)
            woke = Woke.RELEASED
        self.write(stream, self.drive(stream.steps, Woke.TIMEOUT if self.now >= stream.until else woke))

    def deliver(self, stream):
        attempt = stream.attempt
        if stream.in_transit:
            data = stream.in_transit.popleft()
            if attempt is not None:
                event = self.wire.decode_response(data, attempt.request)
                self.end(attempt, lambda core: core.streamed(attempt, event, self.now))
        elif stream.steps is None:
            self.streams.remove(stream)
            self.end(attempt, lambda core: core.stream_ended(attempt, self.now))

    @precondition(lambda self: self.streams)
    @rule(pick=picks, notices_hang_up=st.booleans(), woke=st.sampled_from([Woke.NEWS] * 3 + [Woke.RELEASED]))
    def a_stream_is_woken(self, pick, notices_hang_up, woke):
        self.wake(self.streams[pick % len(self.streams)], notices_hang_up, woke)

    @precondition(lambda self: self.streams)
    @rule(pick=picks)
    def an_event_arrives(self, pick):
        self.deliver(self.streams[pick % len(self.streams)])

    @rule(seconds=st.sampled_from([0.01, 0.6, 11, 50]))
    def time_passes(self, seconds):
        self.now += seconds
        self.tidy()

    def tidy(self):
        self.store.heartbeat([self.token_of[steps] for _, _, steps, _ in self.exchanges] or ["here.idle"])
        if self.store.due(0, 1):
            self.transact(clients.tidy)

    # What the network does. A request that the client has given up may still arrive.

    @precondition(lambda self: self.flying())
    @rule(pick=picks, silent=st.booleans())
    def a_connection_breaks(self, pick, silent):
        attempt, error = self.flying()[pick % len(self.flying())], simpleio.TransportError("cut")
        self.end(attempt, lambda core: (core.timed_out if silent else core.failed)(attempt, error, self.now))

    @precondition(lambda self: self.history)
    @rule(pick=picks)
    def a_late_copy_arrives(self, pick):
        encoded, accepts_stream = self.history[pick % len(self.history)]
        self.requests.append((None, encoded, 25, accepts_stream))
        self.a_request_arrives(len(self.requests) - 1)
