"""The worker's pure core, at moments that a real network seldom gives."""

import pytest
from msgspec import Raw

from simpleio import Backoff, TransportError
from simpleio.client.jobs.protocol import WorkerProtocol, WorkLane
from simpleio.client.link.calls import NEVER
from simpleio.client.link.retry import RetryState
from simpleio.client.timings import Timings
from simpleio.protocol.jobs import Assignment, Report, WorkResponse


def answer(tokens="", **fields):
    return WorkResponse(40, [Assignment(token, token, Raw(b"1"), 1, 0) for token in tokens], **fields)


def holding(tokens, concurrency):
    """A core that was given these jobs at time 0, and their claims."""
    core = WorkerProtocol("q", "w", "r", concurrency, RetryState(Backoff(), 5), 35, 10, Timings())
    core.succeeded(core.begin(WorkLane.POLL, 0), answer(tokens), 0)
    return core, [core.ready.popleft() for _ in tokens]


def finish(core, claim, now=0, size=0):
    core.finish(claim, Report(claim.job.claim, Raw(b"1" * size)), now)


def test_only_the_answer_to_the_latest_request_counts():
    core, (a,) = holding("a", 2)
    poll = core.begin(WorkLane.POLL, 1)
    finish(core, a, 2)
    report = core.begin(WorkLane.REPORT, 2)
    core.succeeded(poll, answer("b", gone=["a"]), 2)
    assert not core.ready and not a.cancelled
    core.succeeded(report, answer("b"), 2)
    assert [claim.job.id for claim in core.ready] == list(core.claims) == ["b"]


def test_a_poll_that_a_report_does_not_end_is_given_up():
    core, (a,) = holding("a", 1)
    core.begin(WorkLane.POLL, 1)
    assert core.abort_at() == NEVER
    finish(core, a, 2)
    core.succeeded(core.begin(WorkLane.REPORT, 2), answer(), 2)
    assert core.abort_at() < 3


def test_a_report_waits_only_for_the_jobs_that_came_with_it():
    core, (a, _) = holding("ab", 2)
    finish(core, a, 1)
    assert 1 < core.ready_at(WorkLane.REPORT) < 1.01
    core.succeeded(core.begin(WorkLane.REPORT, 2), answer("c"), 2)
    finish(core, core.ready.popleft(), 3)
    assert core.ready_at(WorkLane.REPORT) <= 3


def test_a_report_that_does_not_fit_keeps_its_claim_and_its_slot():
    core, claims = holding("ab", 2)
    for claim in claims:
        finish(core, claim, size=600_000)
    call = core.begin(WorkLane.REPORT, 1)
    assert (len(call.request.finished), call.request.holding, call.request.free) == (1, ["b"], 1)
    core.succeeded(call, answer(), 1)
    assert core.ready_at(WorkLane.REPORT) <= 1


def test_a_job_whose_claim_is_gone_keeps_its_slot_until_it_ends():
    core, (a,) = holding("a", 1)
    core.succeeded(core.begin(WorkLane.POLL, 1), answer(gone=["a"]), 1)
    poll = core.begin(WorkLane.POLL, 1).request
    assert a.cancelled and (poll.holding, poll.free) == ([], 0)
    finish(core, a, 2)
    assert core.ready_at(WorkLane.REPORT) <= 2
    request = core.begin(WorkLane.REPORT, 2).request
    assert (request.finished, request.free) == ([], 1)


@pytest.mark.parametrize("retry_after", [None, 300])
def test_requests_come_well_within_offline_after_however_they_fail(retry_after):
    (core, _), now = holding("a", 1), 1
    for _ in range(20):
        call = core.begin(WorkLane.POLL, now)
        core.timed_out(call, TransportError("no answer", None, retry_after), now + call.timeout)
        assert core.ready_at(WorkLane.POLL) - now <= 30
        now = core.ready_at(WorkLane.POLL)


def test_a_gateway_that_refuses_any_size_costs_no_small_result():
    core, (a,) = holding("a", 1)
    finish(core, a, size=10)
    errors = [core.failed(core.begin(WorkLane.REPORT, n), TransportError("large", 413), n) for n in range(3)]
    assert [error is None for error in errors] == [False, True, True] and core.ready_at(WorkLane.REPORT) > 2
    assert core.begin(WorkLane.REPORT, 9).request.finished[0].error is None


def test_each_job_gets_its_turn_when_progress_does_not_fit():
    (core, claims), sent = holding([f"t{n}" for n in range(400)], 400), set()
    for now in (1, 2):
        for claim in claims:
            core.progress(claim, Raw(b"1" * 4000))
        call = core.begin(WorkLane.REPORT, now)
        core.progress(claims[0], Raw(b"2"))
        core.succeeded(call, answer(), now)
        assert call.size < 1_000_000
        sent |= call.request.progress.keys()
    assert len(sent) == 400


def test_jobs_that_come_after_a_close_do_not_start():
    core, _ = holding("", 1)
    poll = core.begin(WorkLane.POLL, 1)
    core.close(7, 2)
    core.succeeded(poll, answer("a"), 2)
    bye = core.begin(WorkLane.REPORT, 2)
    assert not core.ready and bye.request.bye and not bye.request.holding and core.delays_close(2)
    core.succeeded(bye, answer(), 2)
    assert (
        not core.delays_close(2) and core.ready_at(WorkLane.POLL) == core.ready_at(WorkLane.REPORT) == NEVER
    )


def test_the_goodbye_waits_a_moment_to_give_back_the_jobs_that_a_close_has_cancelled():
    core, (a, b) = holding("ab", 2)
    core.close(5, 0)
    assert core.ready_at(WorkLane.TIMER) == 4 and not core.advance(3) and not a.cancelled
    assert core.advance(4) and a.cancelled and b.cancelled
    finish(core, a, 4, size=1)
    assert core.ready_at(WorkLane.REPORT) == 4.25 and core.ready_at(WorkLane.POLL) == NEVER
    bye = core.begin(WorkLane.REPORT, 4.25).request
    assert (bye.bye, bye.holding, bye.finished) == (True, ["b"], [Report("a", retry=0)])
    assert core.ready_at(WorkLane.TIMER) == 4.5 and core.advance(4.5) and not core.delays_close(4.5)
    assert core.ready_at(WorkLane.TIMER) == NEVER


def test_a_result_outlasts_a_login_that_is_refused():
    core, (a,) = holding("a", 1)
    finish(core, a, size=10)
    for now in range(20):
        core.failed(core.begin(WorkLane.REPORT, now), TransportError("expired", 403), now)
    core.succeeded(core.begin(WorkLane.REPORT, 20), answer(), 20)
    assert core.begin(WorkLane.REPORT, 21).request.finished == [Report("a", Raw(b"1" * 10))]


def test_a_poll_waits_for_quick_jobs_but_not_once_they_are_reported():
    core, (a,) = holding("a", 1)
    assert core.ready_at(WorkLane.POLL) > 0
    finish(core, a)
    core.succeeded(core.begin(WorkLane.REPORT, 0), answer(), 0)
    assert core.ready_at(WorkLane.POLL) <= 0
