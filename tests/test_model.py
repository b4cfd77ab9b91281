"""One client and one server keep the promise over a bad link, and while closing."""

import itertools
import math

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from model import LONG, RULES, WINDOW, Network, explore, in_both_tiers, number, picks

import simpleio
from simpleio.client.mailbox.attempts import Lane
from simpleio.client.mailbox.inbox import SHORT_TTL_S
from simpleio.client.mailbox.phases import Phase
from simpleio.protocol.messages import Ack
from simpleio.server.inbound.batches import Handled

# The protocol, whether requests overlap, and whether polls ask for event streams
MODES = [
    ("lpio", True, True),
    ("simpleio", True, True),
    ("lpio", True, False),
    ("lpio", False, False),
    ("simpleio", True, False),
]


class Conversation(Network):
    @initialize(mode=st.sampled_from(MODES))
    def start(self, mode):
        self.set_up(*mode)
        self.core = self.new_core("7")
        self.core.inbound.want(None, self.now)
        self.stream = self.core.sender.streams.fresh
        self.sender, self.inbox = self.core.sender, self.core.inbox
        self.in_handler = None
        self.close_by = math.inf
        self.phases = [self.core.phase]
        self.closed_cleanly = None  # once it is closed: whether that needed no warning about acks
        self.sent_up, self.sent_down, self.got_up, self.got_down = [], [], [], []
        self.replies_up, self.replies_down, self.given_up = {}, {}, set()

    def run_handlers(self, step, reach):
        envelopes = step.envelopes[:reach]
        self.got_up += map(number, envelopes)
        return Handled([Ack(envelope.id, envelope.body) for envelope in envelopes])

    def server_learns(self, ack):
        assert ack.id not in self.replies_down and ack.error is None
        self.replies_down[ack.id] = bytes(ack.body)

    def client_learns(self, core, attempt, outcome):
        assert not outcome.missed
        self.given_up |= {item.id for item, _ in outcome.refused}
        for ack in outcome.confirmed:
            assert ack.id not in self.replies_up and ack.error is None
            self.replies_up[ack.id] = bytes(ack.body)

    def may_begin(self, core):
        self.closing_goes_on()
        return core.lifecycle.started

    def tidy(self):
        super().tidy()
        self.closing_goes_on()

    # What users do

    @precondition(lambda self: self.core.phase is not Phase.CLOSED)
    @rule(count=st.integers(1, 3))
    def client_sends(self, count):
        for _ in range(count):
            item = self.sender.number(b"%d" % len(self.sent_up), None, float("inf"))
            self.sender.add(item, self.now)
            self.sent_up.append(item.id)

    @precondition(lambda self: self.core.phase is Phase.RUNNING)
    @rule(count=st.integers(2, 4))
    def a_steady_flow_begins_from_afar(self, count):
        """Copies need a round trip that has been timed, and then messages while a batch is in flight."""
        self.client_sends(1)
        self.lanes_run()
        self.time_passes(0.05)
        self.all_goes_well()
        for _ in range(count):
            self.client_sends(1)
            self.lanes_run()
            self.time_passes(0.02)

    @precondition(lambda self: self.sender.pending)
    @rule(pick=picks)
    def a_message_expires(self, pick):
        item = list(self.sender.pending.values())[pick % len(self.sender.pending)]
        self.sender.remove([item])
        self.given_up.add(item.id)

    @rule(count=st.integers(1, 5), ttl=st.sampled_from([LONG, SHORT_TTL_S]))
    def server_sends(self, count, ttl):
        """Either ttl outlasts a run. With the short one, no protocol confirms on arrival."""
        self.sent_down += self.append(range(len(self.sent_down), len(self.sent_down) + count), ttl=ttl)

    @rule()
    def a_handler_starts(self):
        if self.core.inbound.handlers_at() <= self.now and (
            envelope := self.core.inbound.take_for_handler(None, self.now)
        ):
            self.got_down.append(number(envelope))
            self.in_handler = envelope

    @rule()
    def client_handles(self):
        self.a_handler_starts()
        if (envelope := self.in_handler) is not None:
            self.in_handler = None
            self.core.inbound.handled(Ack(envelope.id, envelope.body), self.now)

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
            self.closed_cleanly = not self.core.inbound.may_come_again
            self.given_up |= {item.id for item in self.core.give_up()}
            self.stop_lanes()
        else:
            assert self.now < wait.until <= self.close_by
            if wait.reconnect:
                self.core.start()

    @precondition(lambda self: self.core.flying)
    @rule(pick=picks, status=st.sampled_from([403, 413]))
    def a_proxy_refuses(self, pick, status):
        """Batches are cut anew, although copies of the longer ones may have run, or may yet."""
        attempt = list(self.core.flying.values())[pick % len(self.core.flying)]
        if attempt.items and not attempt.request.acks:
            self.fail(attempt, simpleio.TransportError("no", status))

    # The promise

    def notes(self):
        return self.store.update("alice", lambda transaction: transaction._notes)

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
        assert len(self.notes()) / 2 <= self.transact(lambda box: box.state.known_clients) <= 1
        assert self.core.remote.peer.overlapping or len(self.core.flying) <= 1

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
        assert not (self.inbox.owed or self.entries() or self.notes())


@in_both_tiers
def test_whatever_happens(runs):
    explore(Conversation, runs, steps=80)


@pytest.mark.parametrize("mode", MODES)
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
    assert set(model.replies_up if heals else model.given_up) == {f"{model.stream}.1"}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("answered", [set(), {0}, {1}, {2}])
def test_copies_run_each_message_once_whichever_arrives_first(order, answered):
    model = Conversation()
    model.start(("lpio", True))
    model.all_goes_well()
    model.a_steady_flow_begins_from_afar(3)
    sends = [each for each in model.requests if each[0].items]
    assert [len(attempt.items) for attempt, *_ in sends] == [1, 2, 3]
    for place in order:
        model.a_request_arrives(model.requests.index(sends[place]))
        model.the_server_works(-1, 9)
        if place in answered:
            model.a_response_arrives(-1)
        else:
            model.responses.pop()
            model.fail(sends[place][0], simpleio.TransportError("cut"))
    assert model.got_up == [0, 1, 2, 3]
    model.teardown()


def test_a_copy_that_is_told_to_wait_holds_every_request_back():
    model = Conversation()
    model.start(("lpio", True))
    model.all_goes_well()
    model.a_steady_flow_begins_from_afar(2)
    model.fail(model.core.flying[Lane.COPY_1], simpleio.TransportError("slow down", 429, 30))
    model.fail(model.core.flying[Lane.SEND], simpleio.TransportError("cut"))
    assert min(map(model.core.ready_at, Lane)) >= model.now + 30


def test_lost_answers_do_not_let_the_recorded_replies_outgrow_a_response():
    model = Conversation()
    model.start(("lpio", True))
    model.all_goes_well()
    for _ in range(40):
        model.client_sends(1)
        model.lanes_run()
        model.a_request_arrives(-1)
        model.the_server_works(-1, 9)
        attempt, response = model.responses.pop()
        assert len(response) < RULES.response_budget
        model.fail(attempt, simpleio.TransportError("lost", 503))  # which makes no batch smaller
        model.core.hurry()
    assert 1 < len(model.got_up) < 20
    model.teardown()


@pytest.mark.parametrize("protocol", ["lpio", "simpleio"])
def test_an_event_that_is_lost_with_its_stream_comes_again_in_order(protocol):
    model = Conversation()
    model.start((protocol, True))
    for _ in range(3):
        model.all_goes_well()
    [stream] = model.streams
    for _ in range(2):
        model.server_sends(1, LONG)
        model.wake(stream, notices_hang_up=False)
    model.deliver(stream)
    assert model.inbox.received == len(stream.in_transit) == 1
    model.fail(stream.attempt, simpleio.TransportError("cut"))
    model.server_sends(1, LONG)
    model.wake(stream, notices_hang_up=False)  # the server has not heard, and writes on
    assert len(stream.in_transit) == 2
    model.teardown()
    assert model.got_down == [0, 1, 2]
