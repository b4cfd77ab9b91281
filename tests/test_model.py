"""The client's core and the server's exchange, wired together over a link that drops, repeats and delays.

This file only stands in for the drivers: the threads, the clock, the store and the users' handlers.
"""

import itertools
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec import Raw
from msgspec.structs import replace

import simpleio
from simpleio.client.core.attempts import Lane
from simpleio.client.core.phases import Phase
from simpleio.client.core.protocol import ClientProtocol, Settings
from simpleio.protocol.formats import WIRES
from simpleio.protocol.messages import Ack
from simpleio.server.core import sessions, spans
from simpleio.server.core.exchange import Exchange
from simpleio.server.core.mailbox import Mailbox
from simpleio.server.core.rules import Rules
from simpleio.server.core.steps import Authenticate, Handle, Record, Transact, Wait, Woke, Write
from simpleio.server.stores.memory import MemoryTransaction

WINDOW, MAILBOX = 4, 8
RULES = Rules(
    hold=25,
    ttl=1e6,
    offline_after=40,
    max_message_size=1000,
    max_request_size=3000,
    max_mailbox=MAILBOX,
    max_mailbox_bytes=10**6,
    max_id_length=64,
    max_clients=4,
    max_anonymous=4,
)
picks = st.integers(0, 1000)


class Conversation(RuleBasedStateMachine):
    @initialize(mode=st.sampled_from([("lpio", True), ("lpio", False), ("simpleio", True)]))
    def start(self, mode):
        self.wire = WIRES[mode[0]]
        options = Settings(
            has_acks=self.wire.has_acks,
            overlap=mode[1],
            receive=True,
            poll_timeout=35,
            ack_timeout=10,
            backoff=simpleio.Backoff(),
            disconnected_after=5,
            window=WINDOW,
        )
        self.core = ClientProtocol(options, "7", "s")
        self.core.want_messages()
        self.core.start()
        self.sender, self.inbox = self.core.sender, self.core.inbox
        self.in_handler = None
        self.close_by = math.inf
        self.phases = [self.core.phase]
        self.closed_cleanly = None  # once it is closed: whether that needed no warning about acks
        self.store = MemoryTransaction()
        self.now = 0.0
        self.tokens = itertools.count()
        self.requests, self.history, self.exchanges, self.responses = [], [], [], []
        self.sent_up, self.sent_down, self.got_up, self.got_down = [], [], [], []
        self.replies_up, self.replies_down, self.given_up = {}, {}, set()

    def transact(self, action):
        self.store.now = self.now
        box = Mailbox(self.store, RULES, "here")
        result = action(box)
        for ack in box.effects.outcomes:
            assert ack.id not in self.replies_down
            self.replies_down[ack.id] = bytes(ack.body)
        return result

    # What users do

    @precondition(lambda self: self.core.phase is not Phase.CLOSED)
    @rule(count=st.integers(1, 3))
    def client_sends(self, count):
        for _ in range(count):
            item = self.sender.number(b"%d" % len(self.sent_up), None, float("inf"))
            self.sender.add(item, self.now)
            self.sent_up.append(item.id)

    @precondition(lambda self: self.sender.pending)
    @rule(pick=picks)
    def a_message_expires(self, pick):
        item = list(self.sender.pending.values())[pick % len(self.sender.pending)]
        self.sender.remove([item])
        self.given_up.add(item.id)

    @rule(count=st.integers(1, 5))
    def server_sends(self, count):
        bodies = [b"%d" % (len(self.sent_down) + n) for n in range(count)]
        if first := self.transact(lambda box: box.append(bodies, None, 1e6, "here")):
            self.sent_down += [f"{self.store.state.stream}.{first + n}" for n in range(count)]

    @rule()
    def a_handler_starts(self):
        if self.in_handler is None and (envelope := self.core.take_for_handler()) is not None:
            self.got_down.append(json.loads(bytes(envelope.body)))
            self.in_handler = envelope

    @rule()
    def client_handles(self):
        self.a_handler_starts()
        if (envelope := self.in_handler) is not None:
            self.in_handler = None
            self.core.handled(envelope, Ack(envelope.id, envelope.body), self.now)

    @precondition(lambda self: len(self.history) > 3)
    @rule(timeout=st.sampled_from([0, 1, 5, 100]), disconnect_first=st.booleans())
    def client_closes(self, timeout, disconnect_first):
        if disconnect_first:
            self.stop_lanes()
        self.core.close(timeout, self.now)
        self.close_by = min(self.close_by, self.now + timeout)
        self.closing_goes_on()

    # What the client's threads do

    def stop_lanes(self):
        for attempt in list(self.core.flying.values()):
            self.core.abort(attempt, self.now)
        self.core.stop()

    def closing_goes_on(self):
        if self.close_by == math.inf or self.closed_cleanly is not None:
            return
        wait = self.core.advance(self.now, handlers_can_run=True)
        if wait is None:
            self.closed_cleanly = not self.core.may_come_again
            self.given_up |= {item.id for item in self.core.give_up()}
            self.stop_lanes()
        else:
            assert self.now < wait.until <= self.close_by
            if wait.reconnect:
                self.core.start()

    @rule()
    def lanes_run(self):
        self.closing_goes_on()
        if not self.core.started:
            return
        if self.core.abort_at() <= self.now:
            self.core.abort(self.core.flying[Lane.POLL], self.now)
        for lane in Lane:
            if self.core.ready_at(lane) <= self.now:
                attempt = self.core.begin(lane, self.now)
                assert not (attempt.items and self.core.phase is Phase.GOODBYE)
                encoded = self.wire.encode_request(attempt.request)
                self.requests.append((attempt, encoded, attempt.request.wait))
                self.history.append(encoded)

    # What the server's driver does. An exchange rests at its handlers, its wait or its response.

    def drive(self, steps, result):
        while True:
            step = steps.send(result)
            if isinstance(step, Transact | Record):
                result = self.transact(step.action)
            elif isinstance(step, Authenticate):
                result = True
            else:
                return step

    @precondition(lambda self: self.requests)
    @rule(pick=picks)
    def a_request_arrives(self, pick):
        attempt, encoded, wait = self.requests.pop(pick % len(self.requests))
        request = replace(self.wire.decode_request(encoded), wait=wait)
        steps = Exchange(request, RULES, f"here.{next(self.tokens)}").steps()
        self.exchanges.append((attempt, request, steps, self.drive(steps, None)))

    @precondition(lambda self: self.exchanges)
    @rule(pick=picks, reach=st.integers(1, 9))
    def the_server_works(self, pick, reach):
        attempt, request, steps, step = self.exchanges.pop(pick % len(self.exchanges))
        if isinstance(step, Handle):
            envelopes = step.envelopes[:reach]
            self.got_up += [json.loads(bytes(envelope.body)) for envelope in envelopes]
            step = self.drive(steps, [Ack(envelope.id, Raw(bytes(envelope.body))) for envelope in envelopes])
        for woke in (Woke.NEWS, Woke.TIMEOUT):
            if isinstance(step, Wait):
                step = self.drive(steps, woke)
        assert isinstance(step, Write)
        self.responses.append((attempt, self.wire.encode_response(step.response, request)))

    @precondition(lambda self: self.responses)
    @rule(pick=picks)
    def a_response_arrives(self, pick):
        attempt, data = self.responses.pop(pick % len(self.responses))
        if attempt is not None:
            outcome = self.core.succeeded(attempt, self.wire.decode_response(data, attempt.request), self.now)
            assert not outcome.missed
            for ack in outcome.confirmed:
                assert ack.id not in self.replies_up
                self.replies_up[ack.id] = bytes(ack.body)

    @rule()
    def all_goes_well(self):
        self.lanes_run()
        while self.requests:
            self.a_request_arrives(0)
        while self.exchanges:
            self.the_server_works(0, 9)
        while self.responses:
            self.a_response_arrives(0)

    @rule(seconds=st.sampled_from([0.01, 0.6, 11, 50]))
    def time_passes(self, seconds):
        self.now += seconds
        for *_, step in self.exchanges:
            if isinstance(step, Handle):
                self.transact(step.renew)
        self.transact(sessions.tidy)
        self.closing_goes_on()

    # What the network does. A request that the client has given up may still arrive.

    @precondition(lambda self: self.core.flying)
    @rule(pick=picks, silent=st.booleans())
    def a_connection_breaks(self, pick, silent):
        attempt = list(self.core.flying.values())[pick % len(self.core.flying)]
        (self.core.timed_out if silent else self.core.failed)(
            attempt, simpleio.TransportError("cut"), self.now
        )

    @precondition(lambda self: self.core.flying)
    @rule(pick=picks, status=st.sampled_from([403, 413]))
    def a_proxy_refuses(self, pick, status):
        """Batches are cut anew, although copies of the longer ones may have run, or may yet."""
        attempt = list(self.core.flying.values())[pick % len(self.core.flying)]
        if attempt.items and not attempt.request.acks:
            outcome = self.core.failed(attempt, simpleio.TransportError("no", status), self.now)
            self.given_up |= {item.id for item, _ in outcome.refused}

    @precondition(lambda self: self.history)
    @rule(pick=picks)
    def a_late_copy_arrives(self, pick):
        self.requests.append((None, self.history[pick % len(self.history)], 25))
        self.a_request_arrives(len(self.requests) - 1)

    # The promise

    @invariant()
    def once_and_in_order(self):
        assert self.got_down == list(range(len(self.got_down)))
        assert self.got_up == sorted(set(self.got_up))
        skipped = set(range(max(self.got_up, default=0))) - set(self.got_up)
        assert {self.sent_up[n] for n in skipped} <= self.given_up

    @invariant()
    def only_what_was_handled_is_confirmed(self):
        for id, reply in self.replies_up.items():
            assert self.sent_up.index(id) in self.got_up
            assert reply == b"%d" % self.sent_up.index(id) or not self.wire.has_acks
        for id, reply in self.replies_down.items():
            assert reply == b"%d" % self.sent_down.index(id) or not self.wire.has_acks

    @invariant()
    def memory_is_bounded(self):
        assert self.inbox.unhandled <= WINDOW and self.inbox.owed <= 2 * WINDOW
        assert len(self.core.queues.messages) <= 2 * len(self.sender.pending)
        assert len(self.store.entries) == self.store.state.count <= MAILBOX
        assert len(self.store.notes) <= len(self.store.state.peers) <= 1
        assert self.core.peer.overlapping or len(self.core.flying) <= 1

    @invariant()
    def closing_goes_forwards_and_ends_in_time(self):
        assert self.core.phase.value >= self.phases[-1].value
        self.phases.append(self.core.phase)
        assert self.now < self.close_by or self.core.phase is Phase.CLOSED
        if self.core.phase is Phase.CLOSED:
            assert all(self.core.ready_at(lane) == math.inf for lane in Lane)

    @invariant()
    def a_close_without_a_warning_leaves_nothing_to_be_handled_again(self):
        if self.closed_cleanly:
            assert set(self.sent_down[: len(self.got_down)]) <= set(self.replies_down)

    def teardown(self):
        """Once the network heals, everything is settled and nothing is kept for a client that runs."""
        for _ in range(60 + len(self.sent_up)):
            self.all_goes_well()
            self.client_handles()
            self.time_passes(1.1)
        self.once_and_in_order()
        self.only_what_was_handled_is_confirmed()
        assert set(self.replies_up) == set(self.sent_up) - self.given_up
        assert not self.sender.pending
        if self.close_by != math.inf:
            self.time_passes(100)
            assert self.core.phase is Phase.CLOSED
            self.a_close_without_a_warning_leaves_nothing_to_be_handled_again()
            return
        assert set(self.replies_down) == set(self.sent_down) and len(self.got_down) == len(self.sent_down)
        assert not (self.inbox.owed or self.store.entries or self.store.notes)


TestConversation = Conversation.TestCase
TestConversation.settings = settings(
    max_examples=200, stateful_step_count=80, derandomize=True, deadline=None
)


@pytest.mark.parametrize("mode", [("lpio", True), ("lpio", False), ("simpleio", True)])
@pytest.mark.parametrize("heals", [True, False])
def test_a_response_that_is_lost_during_close(mode, heals):
    model = Conversation()
    model.start(mode)
    model.all_goes_well()
    model.client_sends(1)
    model.client_closes(5, disconnect_first=False)
    model.lanes_run()
    model.a_request_arrives(-1)  # the poll may have gone first
    model.the_server_works(0, 9)
    while model.core.flying:
        model.a_connection_breaks(0, silent=False)
    assert model.got_up == [0] and model.core.phase is Phase.FLUSHING
    phases = set()
    for _ in range(30):
        model.time_passes(0.2)
        phases.add(model.core.phase)
        if heals:
            model.all_goes_well()
    assert model.got_up == [0] and model.core.phase is Phase.CLOSED
    assert (Phase.GOODBYE in phases) is heals
    assert set(model.replies_up if heals else model.given_up) == {"s.1"}


numbers = st.sets(st.integers(1, 30))


@settings(derandomize=True, deadline=None)
@given(numbers, numbers, st.integers(0, 30))
def test_spans_behave_as_sets(a, b, count):
    left, right = spans.of(list(a)), spans.of(list(b))
    for operation, expected in [(spans.union, a | b), (spans.minus, a - b), (spans.both, a & b)]:
        assert operation(left, right) == spans.of(list(expected))
    assert list(spans.each(spans.first(left, count))) == sorted(a)[:count]
