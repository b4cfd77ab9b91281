"""The promise through restores, clones, crashes, second devices, clock steps, passes and retries."""

import copy
from dataclasses import dataclass, field

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from model import LONG, Network, explore, in_both_tiers, number, picks

import simpleio
from simpleio.client.mailbox.answers import Journal
from simpleio.client.mailbox.replay import Leftover
from simpleio.protocol.messages import Ack
from simpleio.server.inbound.batches import Handle, Handled

events = st.sampled_from("ab")
ttls = st.sampled_from([LONG, LONG, 5])
OUTBOX, CHOSEN = "1", "2"  # the ids of the client that has an outbox, and of one that only has a chosen id


@dataclass
class Outbox:
    messages: dict = field(default_factory=dict)
    acks: dict = field(default_factory=dict)


@dataclass
class Run:
    """One client object, and what its user has seen."""

    id: str
    interest: frozenset
    outbox: Outbox
    journal: Journal
    finished: set  # what had been answered under its id, and confirmed, when it began
    deliveries: dict = field(default_factory=dict)  # the number in each message that it sent, by id
    answered: list = field(default_factory=list)


class Restarts(Network):
    @initialize(overlap=st.sampled_from([True, True, False]), streams=st.sampled_from([True, True, False]))
    def start(self, overlap, streams=True):
        self.set_up("lpio", overlap, streams)
        self.runs, self.store_copies, self.outbox_copies = {}, [], []
        self.sent_up, self.sent_down = [], []  # the id of each message up, and the event of each one down
        self.deliveries, self.unsettled, self.successes = {}, set(), []
        self.ran_up, self.ran_down = set(), set()
        self.on_record = []  # the messages up that have run since a record of that could last be lost
        self.finished = set()  # likewise for those down, with the client's id
        self.first_since_restore, self.short_lived = 0, set()
        self.next_result = "succeed"
        self.launch(OUTBOX, frozenset("a"), Outbox())
        self.things_go_on(2)

    def choose(self, pick):
        core = self.cores[pick % len(self.cores)]
        return core, self.runs[core]

    def server_learns(self, ack):
        self.unsettled.discard(ack.id)
        if (sent := self.deliveries.pop(ack.id, None)) is not None and ack.error is None:
            self.successes.append((sent, sent in self.ran_down, bytes(ack.body)))

    def client_learns(self, core, attempt, outcome):
        run = self.runs[core]
        for ack in outcome.confirmed:
            if (sent := run.deliveries.pop(ack.id, None)) is not None and ack.error is None:
                self.successes.append((sent, sent in self.ran_up, bytes(ack.body)))

    # Sending

    @rule(pick=picks, count=st.integers(1, 3), ttl=ttls)
    def a_client_sends(self, pick, count, ttl):
        core, run = self.choose(pick)
        for _ in range(count):
            body, deadline = b"%d" % len(self.sent_up), self.now + ttl
            item = core.sender.number(body, None, deadline)
            run.outbox.messages[item.id] = Leftover(item.id, body, None, deadline)
            run.deliveries[item.id] = len(self.sent_up)
            core.sender.add(item, self.now)
            self.sent_up.append(item.id)

    @rule(count=st.sampled_from([1, 1, 2, 5]), event=events, ttl=ttls, to=st.sampled_from(["", "", OUTBOX]))
    def the_server_sends(self, count, event, ttl, to):
        numbers = range(len(self.sent_down), len(self.sent_down) + count)
        for id, sent in zip(self.append(numbers, event, ttl, to), numbers, strict=False):
            self.deliveries[id] = sent
            self.unsettled.add(id)
            self.sent_down.append(event)
            if ttl < LONG:
                self.short_lived.add(sent)

    # Handlers

    @rule(result=st.sampled_from(["refuse", "retry"]))
    def the_next_server_handler_will(self, result):
        self.next_result = result

    def run_handlers(self, step, reach):
        acks = []
        for envelope in step.envelopes[:reach]:
            if envelope.expires is not None and envelope.expires <= self.now + self.skew:
                break
            result, self.next_result = self.next_result, "succeed"
            if result == "retry":
                return Handled(acks, retry_after=1)
            sent, stream = number(envelope), envelope.id.partition(".")[0]
            earlier = [each for each in self.on_record if self.sent_up[each].startswith(stream)]
            assert sent > max(earlier, default=-1), "it ran twice, or out of order"
            self.on_record.append(sent)
            if result == "succeed":
                self.ran_up.add(sent)
            acks.append(
                Ack(envelope.id, envelope.body) if result == "succeed" else Ack(envelope.id, error="no")
            )
        return Handled(acks)

    @rule(pick=picks, reach=st.integers(1, 3))
    def a_handler_kills_its_worker(self, pick, reach):
        self.lanes_run()
        while self.requests:
            self.a_request_arrives(0)
        if busy := [each for each in self.exchanges if isinstance(each[-1], Handle)]:
            self.exchanges.remove(exchange := busy[pick % len(busy)])
            recorded = list(self.on_record)
            self.run_handlers(exchange[-1], reach if self.has_lease(exchange[2]) else 0)
            self.on_record = recorded
            self.fail(exchange[0], simpleio.TransportError("cut"))

    @rule(pick=picks, result=st.sampled_from(["succeed", "refuse", "retry", "kill", "go on"]))
    def a_client_handles(self, pick, result):
        core, run = self.choose(pick)
        if core.inbound.handlers_at() <= self.now:
            core.inbound.take_for_handler(run.interest, self.now)
        if (envelope := core.inbound.head.running) is None or result == "go on":
            return
        if result == "kill":
            self.a_client_restarts(pick, run.interest, goodbye=False)
        elif result == "retry":
            core.inbound.handled(simpleio.Retry(1), self.now)
        else:
            self.note_answer(core, run, number(envelope))
            if result == "succeed":
                self.ran_down.add(number(envelope))
            ack = Ack(envelope.id, envelope.body) if result == "succeed" else Ack(envelope.id, error="no")
            core.inbound.handled(ack, self.now)

    def note_answer(self, core, run, sent):
        assert sent not in run.answered, "one client object ran it twice"
        assert sent not in run.finished, "it ran again, although its ack had been confirmed"
        alike = [each for each in run.answered if self.sent_down[each] == self.sent_down[sent]]
        # A client may drop a message as expired before the store does, and a rewind then brings it back.
        may_be_late = sent < self.first_since_restore or (
            sent in self.short_lived and core.inbound.head.expired
        )
        assert may_be_late or sent > max(alike, default=-1), "it ran out of order"
        run.answered.append(sent)

    @rule(pick=picks, event=events)
    def a_handler_is_added(self, pick, event):
        core, run = self.choose(pick)
        run.interest |= {event}
        core.inbound.want(run.interest, self.now)

    @rule(rounds=st.integers(1, 4))
    def things_go_on(self, rounds, seconds=0.6):
        for _ in range(rounds):
            self.all_goes_well()
            for pick in range(len(self.cores)):
                self.a_client_handles(pick, "succeed")
            self.time_passes(seconds)

    @rule()
    def every_response_is_lost(self):
        self.lanes_run()
        while self.flying():
            self.a_connection_breaks(0, silent=True)
        while self.requests:
            self.a_request_arrives(0)
        while self.exchanges:
            self.the_server_works(0, 9)

    # Clients come and go

    def launch(self, id, interest, outbox):
        chosen, journal = id in (OUTBOX, CHOSEN), Journal()
        core = self.new_core(id, chosen, journal)
        finished = {sent for client, sent in self.finished if client == id}
        self.runs[core] = Run(id, interest, outbox, journal, finished)
        core.sender.restore(list(outbox.messages.values()), self.now)
        core.inbox.restore(list(outbox.acks.values()), self.now)
        core.inbound.want(interest, self.now)

    @rule(pick=picks)
    def an_outbox_is_written(self, pick):
        core, run = self.choose(pick)
        outbox = run.outbox
        outbox.messages = {id: each for id, each in outbox.messages.items() if id in core.sender.pending}
        outbox.acks = {id: ack for id, ack in (outbox.acks | run.journal.take()).items() if ack is not None}

    @rule(pick=picks, interest=st.frozensets(events, min_size=1), goodbye=st.booleans())
    def a_client_restarts(self, pick, interest, goodbye):
        core, run = self.choose(pick)
        if goodbye:
            core.close(2, self.now)
            while core.advance(self.now, handlers_can_run=True) is not None:
                self.an_outbox_is_written(pick)
                self.things_go_on(1, seconds=0.2)
            self.an_outbox_is_written(pick)
        if not core.inbox.owed:
            self.finished |= {(run.id, sent) for sent in run.answered if sent >= self.first_since_restore}
        self.cores.remove(core)
        id = run.id if run.id in (OUTBOX, CHOSEN) else self.new_token()
        self.launch(id, interest, run.outbox if id == OUTBOX else Outbox())

    @precondition(lambda self: len(self.cores) < 3)
    @rule(chosen=st.booleans(), interest=st.frozensets(events, min_size=1))
    def another_client_comes(self, chosen, interest):
        self.launch(CHOSEN if chosen else self.new_token(), interest, Outbox())

    # Copies

    @rule()
    def copies_are_made(self):
        self.store_copies.append(copy.deepcopy(self.data))
        outbox = next(self.runs[core].outbox for core in self.cores if self.runs[core].id == OUTBOX)
        self.outbox_copies.append(Outbox(dict(outbox.messages), dict(outbox.acks)))

    @precondition(lambda self: self.store_copies)
    @rule(pick=picks)
    def the_store_goes_back(self, pick):
        self.open_store(copy.deepcopy(self.store_copies[pick % len(self.store_copies)]))
        self.first_since_restore = len(self.sent_down)
        for record in (
            self.unsettled,
            self.on_record,
            self.finished,
            *(r.finished for r in self.runs.values()),
        ):
            record.clear()

    @precondition(lambda self: self.outbox_copies)
    @rule(pick=picks, cloned=st.booleans())
    def an_outbox_is_restored(self, pick, cloned):
        if not cloned or len(self.cores) >= 3:
            self.cores[:] = [core for core in self.cores if self.runs[core].id != OUTBOX]
        outbox = self.outbox_copies[pick % len(self.outbox_copies)]
        self.launch(OUTBOX, frozenset("ab"), Outbox(dict(outbox.messages), dict(outbox.acks)))

    @precondition(lambda self: len(self.cores) > 1)
    @rule(pick=picks)
    def a_client_dies(self, pick):
        core, run = self.choose(pick)
        if run.id != OUTBOX or sum(self.runs[each].id == OUTBOX for each in self.cores) > 1:
            self.cores.remove(core)

    @rule(seconds=st.sampled_from([-30, -2, 2, 30]))
    def the_stores_clock_steps(self, seconds):
        self.skew += seconds
        self.tidy()

    # The promise. Repeats and order are checked as each handler runs.

    @invariant()
    def a_delivery_succeeds_only_if_its_own_message_ran(self):
        for sent, ran, reply in self.successes:
            assert ran and reply == b"%d" % sent, "a delivery got an outcome that is not its own"

    def teardown(self):
        """Once all heals, with the oldest copy of each client left alive, everything is settled."""
        self.cores[:] = {self.runs[core].id: core for core in reversed(self.cores)}.values()
        for pick in range(len(self.cores)):
            for event in "ab":
                self.a_handler_is_added(pick, event)
        for _ in range(300):
            if not (self.unsettled or any(core.sender.pending or core.inbox.owed for core in self.cores)):
                break
            self.things_go_on(1, seconds=3)
        else:
            raise AssertionError(
                f"unsettled: {self.unsettled}, {[list(c.sender.pending) for c in self.cores]}"
            )
        self.a_delivery_succeeds_only_if_its_own_message_ran()
        self.the_counts_match_the_entries()


@in_both_tiers
def test_whatever_happens(runs):
    explore(Restarts, runs, steps=60)


@pytest.mark.parametrize("tokens_repeat", [False, True])
def test_the_model_notices_if_ids_are_used_again_after_a_restore(tokens_repeat):
    model = Restarts()
    model.start(overlap=True)
    if tokens_repeat:
        model.new_token = lambda: "always-alike"
    model.copies_are_made()
    model.the_server_sends(1, "a", LONG, "")
    while not model.ran_down:
        model.things_go_on(1)
    model.the_store_goes_back(0)  # while the ack is still to be sent
    model.the_server_sends(1, "a", LONG, "")
    model.things_go_on(6)
    assert len(model.successes) == 1
    if tokens_repeat:
        with pytest.raises(AssertionError, match="not its own"):
            model.a_delivery_succeeds_only_if_its_own_message_ran()
    else:
        model.a_delivery_succeeds_only_if_its_own_message_ran()


def test_a_delivery_that_a_clone_has_settled_does_not_succeed_without_its_reply():
    model = Restarts()
    model.start(overlap=True)
    model.a_client_sends(0, 1, LONG)
    model.copies_are_made()
    original = model.cores.pop()  # it is offline for now
    model.an_outbox_is_restored(0, cloned=True)
    model.the_next_server_handler_will("refuse")
    model.things_go_on(6)
    model.cores[:] = [original]
    model.teardown()
    assert not model.successes


@pytest.mark.parametrize("late_copy", [False, True])
def test_a_cursor_from_before_a_restore_never_comes_to_fit(late_copy):
    model = Restarts()
    model.start(overlap=True)
    model.copies_are_made()
    model.the_server_sends(2, "a", LONG, "")
    model.things_go_on(6)
    model.the_store_goes_back(0)
    model.the_server_sends(1, "a", LONG, "")
    model.the_server_sends(1, "a", 5, "")  # it has the cursor's number, and is gone by the next poll
    model.the_server_sends(1, "a", LONG, "")
    if late_copy:  # of the first poll, so the store hands the new messages to nobody
        model.a_late_copy_arrives(0)
    else:
        model.every_response_is_lost()
    model.time_passes(11)
    model.things_go_on(6)
    assert model.ran_down == {0, 1, 2, 4}
