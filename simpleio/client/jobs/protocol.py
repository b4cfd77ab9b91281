"""A worker's side of the conversation with one queue.

Each request states all that the worker holds, so only the latest counts. One lane waits for jobs and cancels.
Another carries what cannot wait for that, such as a report, and its answer brings the next jobs.
A third only keeps the time for closing, since a process that is ending may be unable to start a thread.

======== ===================================== ======== =========================================
From     When                                  To       A request lists it as
======== ===================================== ======== =========================================
(none)   the latest request's answer gives it  running  ``holding``
running  its handler ends                      finished ``finished``; ``holding`` if it won't fit
finished a request with its report is answered (none)
either   an answer says that it is ``gone``    (none)   nothing, but its handler keeps the slot
running  closing has no more time for it       left     ``holding``
left     its handler ends before the goodbye   finished ``finished``, as a retry
======== ===================================== ======== =========================================

Invariant: a job starts only from the answer to the latest request, and every later request names its claim
until the server has said that it is over. So the server may give again whatever a request does not name.
"""

from collections import Counter, deque
from dataclasses import dataclass
from enum import Enum

from msgspec import Raw

from ...errors import Error, ProtocolError
from ...protocol.jobs import Assignment, Report, WorkRequest, WorkResponse
from ...protocol.messages import weight
from ..link import content_filter
from ..link.calls import NEVER, NOW, HttpCall
from ..link.failures import LASTING_STATUSES, may_be_for_size, status_of
from ..link.polling import Polling
from ..link.retry import RetryState
from ..timings import Timings

NO_QUEUES = "the server may be too old for job queues, or may not be simpleio's"


class WorkLane(Enum):
    POLL = "work"
    TIMER = "work-timer"  # it makes no request, and only calls `advance`
    REPORT = "work-report"


@dataclass(eq=False, slots=True)
class Claim:
    job: Assignment
    batch: int  # the number of the request that brought it
    cancelled: bool = False  # for whatever reason, its handler should stop


class WorkCall(HttpCall, frozen=True, eq=False):
    lane: WorkLane
    request: WorkRequest


class WorkerProtocol:
    """An `http.lanes.Core`, which reports a request's error or None. A lasting refusal is reported once.

    The driver takes each claim from ``ready``, runs its handler, and calls `finish`.
    """

    def __init__(
        self,
        queue: str,
        worker: str,
        run: str,
        concurrency: int,
        retry: RetryState,
        poll_timeout: float,
        ack_timeout: float,
        timings: Timings,
    ) -> None:
        self.retry = retry
        self.flying: dict[WorkLane, WorkCall] = {}
        self.ready: deque[Claim] = deque()
        self.claims: dict[str, Claim] = {}  # by token
        self.cancels = 0  # how often a claim's ``cancelled`` has been set
        self.waiting: int | None = None  # jobs in the queue, as of the last answer
        self.refusal: str | None = None  # while it lasts
        self.is_closing = False
        self._names = queue, worker, run
        self._concurrency = concurrency
        self._ack_timeout = ack_timeout
        self._timings = timings
        self._polling = Polling(poll_timeout, timings)
        self._filter = content_filter.ContentFilter()  # its budget bounds a request's reports and progress
        self._offline_after = NEVER  # until the server has said
        self._number = 0
        self._latest: WorkCall | None = None  # while it is in flight
        self._ended = NOW  # when that last ended
        self._running: Counter[int] = Counter()  # the slots that are taken, by batch
        self._reports: dict[str, Report] = {}  # by token, until they are confirmed
        self._progress: dict[str, Raw] = {}  # likewise
        self._report_at = self._abort_at = NEVER
        self._progress_at = self._poll_at = NOW
        self._cut_off_at = self._done_at = NEVER
        self._is_cut_off = self._is_done = self._has_left = False

    # The handlers' side

    def finish(self, claim: Claim, report: Report, now: float) -> None:
        """Its handler has ended."""
        self._running[claim.batch] -= 1
        if not self._running[claim.batch]:
            del self._running[claim.batch]
        # Jobs that came together often end together, and then share a request.
        due = now + self._timings.linger if claim.batch in self._running else NOW
        self._report_at = min(self._report_at, due)
        if self.holds(claim):
            self._reports[claim.job.claim] = report
        elif self.claims.get(claim.job.claim) is claim:  # closing has stopped it, so another may start now
            self._reports[claim.job.claim] = Report(claim.job.claim, retry=report.retry or 0.0)

    def progress(self, claim: Claim, json: Raw) -> None:
        if self.holds(claim):
            self._progress[claim.job.claim] = json

    def holds(self, claim: Claim) -> bool:
        """Whether what its handler says still counts."""
        return self.claims.get(claim.job.claim) is claim and not self._is_cut_off

    def _cancel(self, claim: Claim) -> None:
        claim.cancelled = True
        self.cancels += 1

    # The program's side

    def hurry(self) -> None:
        """Give up the poll in flight, and drop every delay that is ours to drop."""
        self._abort_at = NOW
        self.retry.retry_now()
        self._polling.hurry()

    def close(self, deadline: float, now: float) -> None:
        """Take no more jobs. The end of the time is kept for our goodbye, and then the mailbox's."""
        if not self.is_closing:
            self.retry.retry_now()
            self._report_at = NOW  # it has no free slots any more
            self._has_left = not self._number or (self.retry.failures > 0 and not self.claims)
            self.is_closing = True
        goodbye = min(self._timings.goodbye, max(0, deadline - now) / 4)
        self._cut_off_at = min(self._cut_off_at, deadline - 2 * goodbye)
        self._done_at = min(self._done_at, deadline - goodbye)
        if not self.claims and not self._running:
            self._done_at = min(self._done_at, now + self._timings.goodbye)
        self.advance(now)

    def advance(self, now: float) -> bool:
        """After `close`, cancel the jobs whose time is up. Returns whether anything has changed."""
        if now < self.ready_at(WorkLane.TIMER):
            return False
        if now >= self._cut_off_at and not self._is_cut_off:
            for claim in self.claims.values():
                self._cancel(claim)
            self.retry.retry_now()
            self._is_cut_off = True
        self._is_done = now >= self._done_at
        return True

    def delays_close(self, now: float) -> bool:
        return self.is_closing and now < self._done_at and bool(self._running or not self._has_left)

    @property
    def _is_leaving(self) -> bool:
        return self.is_closing and (self._is_cut_off or len(self.claims) == len(self._reports))

    # Requests

    @property
    def _renewal(self) -> float:
        """The longest of each wait between two requests: a hold, the patience for its end, and a delay."""
        return self._offline_after / 4

    def ready_at(self, lane: WorkLane) -> float:
        if lane is WorkLane.TIMER:
            return min(
                NEVER if self._is_cut_off else self._cut_off_at, NEVER if self._is_done else self._done_at
            )
        if self._has_left or WorkLane.REPORT in self.flying:
            return NEVER
        news_at = self._report_at
        if self._is_leaving:  # handlers that have been cancelled get half of the goodbye's time to stop
            news_at = (
                NOW if len(self.claims) == len(self._reports) else (self._cut_off_at + self._done_at) / 2
            )
        elif self._reports and news_at == NEVER:  # they did not fit, or their request failed
            news_at = NOW
        if lane is WorkLane.REPORT:
            at = min(news_at, self._progress_at) if self._progress and not self._is_leaving else news_at
        elif self.flying or news_at != NEVER:
            return NEVER
        else:
            at = max(self._poll_at, min(self._polling.next_at, self._ended + self._renewal))
        return max(at, min(self.retry.retry_at, self._ended + self._renewal / 2))

    def abort_at(self) -> float:
        return self._abort_at if WorkLane.POLL in self.flying else NEVER

    def begin(self, lane: WorkLane, now: float) -> WorkCall:
        self._number += 1
        request = WorkRequest(*self._names, self._number)
        size = self._load(request, now) if lane is WorkLane.REPORT and not self._filter.probe_due else 0
        reported = {report.claim for report in request.finished}
        request.holding = [token for token in self.claims if token not in reported]
        request.cancelled = [token for token in request.holding if self.claims[token].cancelled]
        unreported = len(self._reports) - len(reported)
        request.free = 0 if self.is_closing else self._concurrency - self._running.total() - unreported
        request.bye = self._is_leaving and not unreported
        longest_hold = self._renewal * (1 if self.claims else 3)
        is_held = lane is WorkLane.POLL and not self.retry.doubtful
        wait = self._polling.hold(now, longest_hold) if is_held else 0
        is_renewal = self.claims and not size  # which must be tried again before its claims can lapse
        patience = min(self._ack_timeout, self._renewal * (1 if is_renewal else max(1, self.retry.failures)))
        call = WorkCall(now, self.retry.round, wait + patience, wait, False, size, lane, request)
        if lane is WorkLane.POLL:
            self._polling.begin(call)
            self._abort_at = NEVER
        else:  # the server ends the poll, unless that is stuck on the way
            self._abort_at = min(self._abort_at, now + min(self._timings.quick, self._renewal))
            self._report_at = NEVER
        self.flying[lane] = self._latest = call
        return call

    def _load(self, request: WorkRequest, now: float) -> int:
        """Add the reports and the progress that fit, and at least one. Returns their size."""
        budget, size = self._filter.budget.at(now), 0
        for report in self._reports.values():
            if size and size + _size_of(report) > budget:
                break
            request.finished.append(report)
            size += _size_of(report)
        if is_due := bool(self._progress) and self._progress_at <= now:
            self._progress_at = now + self._timings.progress
        for token, json in self._progress.items():
            if is_due or token in self._reports:
                if size and size + weight(token, json, None) > budget:
                    break
                request.progress[token] = json
                size += weight(token, json, None)
        return size

    def succeeded(self, call: WorkCall, response: WorkResponse, now: float) -> Error | None:
        if not self._end(call, now):
            return None
        request = call.request
        self.retry.succeed()
        self._filter.probe_passed()
        if call.size:
            self._filter.passed(report.claim for report in request.finished)
        self._offline_after, self.waiting, self.refusal = response.offline_after, response.waiting, None
        self._has_left, self._poll_at = request.bye, NOW
        for token, json in request.progress.items():
            if (latest := self._progress.pop(token)) is not json:
                self._progress[token] = latest  # at the back, so that each job gets its turn
        for report in request.finished:
            self._forget(report.claim)
        for token in (*response.cancel, *response.gone):
            if token in self.claims:
                self._cancel(self.claims[token])
        for token in response.gone:
            self._forget(token)
        if response.jobs and not self.is_closing:  # or else the next request gives them back
            self._take(response.jobs[: request.free], request, now)
        if call.lane is WorkLane.POLL:
            had_cause = bool(response.jobs or response.cancel or response.gone) or not call.wait
            self._polling.answered(call, now, had_cause=had_cause, is_ours=True, pause=response.pause)
        return None

    def _take(self, jobs: list[Assignment], request: WorkRequest, now: float) -> None:
        for job in jobs:
            if job.claim not in self.claims:
                claim = self.claims[job.claim] = Claim(job, request.number)
                self._running[claim.batch] += 1
                self.ready.append(claim)
        # Quick jobs are reported before a poll is worth making. With no free slot, it only brings cancels.
        self._poll_at = now + (self._timings.linger if len(jobs) < request.free else self._timings.quick_job)

    def _forget(self, token: str) -> None:
        self.claims.pop(token, None)
        self._reports.pop(token, None)
        self._progress.pop(token, None)

    def failed(self, call: WorkCall, error: Error, now: float, *, left: bool = True) -> Error | None:
        if not self._end(call, now):
            return None
        status = status_of(error)
        if call.size and left and (status == 413 or may_be_for_size(error)):
            self._filter.budget.failed(call.size, now)
        if status == 413 and self._make_smaller(call.request, error):
            return None
        if status in content_filter.FILTER_STATUSES:
            self._suspect_a_filter(call, now)
        if left and call.wait:
            self._polling.cut(call, now)
        if status == 400:  # an older server takes this for a mailbox's request
            error = ProtocolError(f"{error} ({NO_QUEUES})")
        self.retry.fail(error, call.round, now)
        self._has_left = self.is_closing and not self.claims
        if status in (*LASTING_STATUSES, 413, 429):
            if self.refusal == str(error):
                return None
            self.refusal = str(error)
        return error

    timed_out = failed

    def _suspect_a_filter(self, call: WorkCall, now: float) -> None:
        """A request with no content comes next, which also renews the claims. Progress is not tried again."""
        claims = [report.claim for report in call.request.finished]
        if call.request.progress:
            for token in call.request.progress:
                del self._progress[token]
            self._filter.probe_due = True
        elif not claims:
            self._filter.empty_refused()
        elif self._filter.refused(claims, call.size, now):
            why = "the handler did run, but a content filter on the way refuses its outcome"
            self._reports[claims[0]] = Report(claims[0], error=why)

    def _make_smaller(self, request: WorkRequest, error: Error) -> bool:
        """After a 413. What is too large even alone is given up. False if the next request is no smaller."""
        if len(request.finished) + len(request.progress) > 1:
            return True
        for token in request.progress:
            del self._progress[token]
            return True
        for report in request.finished:
            size = len(report.result) + len(report.data) + len(report.error or "")
            why = f"the handler did run, but its outcome of {size} bytes is too large to send: {error}"
            if len(why) + len(str(size)) < size:
                self._reports[report.claim] = Report(report.claim, error=why)
                return True
        return False

    def streamed(self, call: WorkCall, response: WorkResponse, now: float) -> Error | None:
        raise AssertionError("a worker asks for no stream")

    def stream_ended(self, call: WorkCall, now: float) -> Error | None:
        raise AssertionError("a worker asks for no stream")

    def abort(self, call: WorkCall, now: float) -> None:
        self._end(call, now)

    def _end(self, call: WorkCall, now: float) -> bool:
        """False if it had ended already, or is not the latest."""
        if self.flying.get(call.lane) is call:
            del self.flying[call.lane]
            if call.lane is WorkLane.POLL:
                self._polling.end(now)
        if call is not self._latest:
            return False
        self._latest, self._ended = None, now
        return True


def _size_of(report: Report) -> int:
    return weight(report.claim, report.result, report.error) + len(report.data)
