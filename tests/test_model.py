"""The pure client and the pure server, wired together over a link that drops, repeats and delays."""

import itertools
import json

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec import Raw

import simpleio
from simpleio.client.engine import Engine, Lane
from simpleio.client.inbox import Inbox
from simpleio.client.link import Link
from simpleio.client.sender import Sender
from simpleio.protocol.formats import WIRES
from simpleio.protocol.messages import Ack
from simpleio.server import roster, spans
from simpleio.server.mailbox import Mailbox
from simpleio.server.rules import Rules
from simpleio.server.stores.memory import MemoryShelf
from simpleio.server.visit import Visit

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
        queue = simpleio.Multiplexer()
        self.sender = Sender(queue, "s", 10)
        self.inbox = Inbox(queue, not self.wire.has_acks, WINDOW)
        link = Link(simpleio.Backoff(), 5)
        self.engine = Engine("7", self.sender, self.inbox, link, self.wire.has_acks, mode[1], True, 35)
        self.engine.wanted = True
        self.shelf = MemoryShelf()
        self.now = 0.0
        self.tokens = itertools.count()
        self.requests, self.history, self.visits, self.responses = [], [], [], []
        self.sent_up, self.sent_down, self.got_up, self.got_down = [], [], [], []
        self.replies_up, self.replies_down, self.given_up = {}, {}, set()

    def transact(self, action):
        self.shelf.now = self.now
        box = Mailbox(self.shelf, RULES, "here")
        result = action(box)
        for ack in box.outcomes:
            assert ack.id not in self.replies_down
            self.replies_down[ack.id] = bytes(ack.body)
        return result

    # What users do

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
            self.sent_down += [f"{self.shelf.state.stream}.{first + n}" for n in range(count)]

    @rule()
    def client_handles(self):
        if (envelope := self.inbox.take()) is not None:
            self.got_down.append(json.loads(bytes(envelope.body)))
            self.inbox.handled(envelope, Ack(envelope.id, envelope.body), self.now)

    # What threads do

    @rule()
    def lanes_run(self):
        if self.engine.abort_at() <= self.now:
            self.engine.abort(self.engine.flying[Lane.POLL], self.now)
        for lane in Lane:
            if self.engine.ready_at(lane) <= self.now:
                attempt = self.engine.begin(lane, self.now)
                encoded = self.wire.encode_request(attempt.request)
                self.requests.append((attempt, encoded, attempt.request.wait))
                self.history.append(encoded)

    @precondition(lambda self: self.requests)
    @rule(pick=picks)
    def a_request_arrives(self, pick):
        attempt, encoded, wait = self.requests.pop(pick % len(self.requests))
        visit = Visit(self.wire.decode_request(encoded), f"here.{next(self.tokens)}", wait)
        self.transact(visit.arrive)
        self.visits.append((attempt, visit))

    @precondition(lambda self: self.visits)
    @rule(pick=picks, reach=st.integers(1, 9))
    def the_server_works(self, pick, reach):
        attempt, visit = self.visits.pop(pick % len(self.visits))
        if visit.todo:
            envelopes = visit.todo[:reach]
            self.got_up += [json.loads(bytes(envelope.body)) for envelope in envelopes]
            acks = [Ack(envelope.id, Raw(bytes(envelope.body))) for envelope in envelopes]
            self.transact(lambda box: visit.record(box, acks))
        elif visit.waiting:
            self.transact(visit.look)
        self.responses.append((attempt, self.wire.encode_response(visit.response, visit.request)))

    @precondition(lambda self: self.responses)
    @rule(pick=picks)
    def a_response_arrives(self, pick):
        attempt, data = self.responses.pop(pick % len(self.responses))
        if attempt is not None:
            outcome = self.engine.succeeded(
                attempt, self.wire.decode_response(data, attempt.request), self.now
            )
            assert not outcome.missed
            for ack in outcome.confirmed:
                assert ack.id not in self.replies_up
                self.replies_up[ack.id] = bytes(ack.body)

    @rule()
    def all_goes_well(self):
        self.lanes_run()
        while self.requests:
            self.a_request_arrives(0)
        while self.visits:
            self.the_server_works(0, 9)
        while self.responses:
            self.a_response_arrives(0)

    @rule(seconds=st.sampled_from([0.01, 0.6, 11, 50]))
    def time_passes(self, seconds):
        self.now += seconds
        for _, visit in self.visits:
            if visit.todo:
                self.transact(visit.renew)
        self.transact(roster.tidy)

    # What the network does. A request that the client has given up may still arrive.

    @precondition(lambda self: self.engine.flying)
    @rule(pick=picks, silent=st.booleans())
    def a_connection_breaks(self, pick, silent):
        attempt = list(self.engine.flying.values())[pick % len(self.engine.flying)]
        (self.engine.timed_out if silent else self.engine.failed)(
            attempt, simpleio.TransportError("cut"), self.now
        )

    @precondition(lambda self: self.engine.flying)
    @rule(pick=picks, status=st.sampled_from([403, 413]))
    def a_proxy_refuses(self, pick, status):
        """Batches are cut anew, although copies of the longer ones may have run, or may yet."""
        attempt = list(self.engine.flying.values())[pick % len(self.engine.flying)]
        if attempt.items and not attempt.request.acks:
            outcome = self.engine.failed(attempt, simpleio.TransportError("no", status), self.now)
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
        assert len(self.sender.queue.messages) <= 2 * len(self.sender.pending)
        assert len(self.shelf.entries) == self.shelf.state.count <= MAILBOX
        assert len(self.shelf.notes) <= len(self.shelf.state.peers) <= 1
        assert self.engine.overlapping or len(self.engine.flying) <= 1

    def teardown(self):
        """Once the network heals, everything is settled and nothing is kept."""
        for _ in range(60 + len(self.sent_up)):
            self.all_goes_well()
            self.client_handles()
            self.time_passes(1.1)
        self.once_and_in_order()
        self.only_what_was_handled_is_confirmed()
        assert set(self.replies_up) == set(self.sent_up) - self.given_up
        assert set(self.replies_down) == set(self.sent_down) and len(self.got_down) == len(self.sent_down)
        assert not (self.sender.pending or self.inbox.owed or self.shelf.entries or self.shelf.notes)


TestConversation = Conversation.TestCase
TestConversation.settings = settings(
    max_examples=150, stateful_step_count=80, derandomize=True, deadline=None
)

numbers = st.sets(st.integers(1, 30))


@settings(derandomize=True, deadline=None)
@given(numbers, numbers, st.integers(0, 30))
def test_spans_behave_as_sets(a, b, count):
    left, right = spans.of(list(a)), spans.of(list(b))
    for operation, expected in [(spans.union, a | b), (spans.minus, a - b), (spans.both, a & b)]:
        assert operation(left, right) == spans.of(list(expected))
    assert list(spans.each(spans.first(left, count))) == sorted(a)[:count]
