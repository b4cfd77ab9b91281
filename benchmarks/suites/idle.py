"""What idleness costs: a crowd on one worker, one client, and the import."""

import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from statistics import median

import psutil

from ..bodies import TEXT
from ..contenders import crowds, ours
from ..contenders.remote import RemoteEnd
from ..processes import Served, gunicorn
from ..report import Report, Row
from ..trials import PATIENCE, CheckFailed, Plan

Crowd = tuple[str, type[crowds.Line]]

CROWDS: dict[str, Crowd] = {
    "simpleio": ("ours", crowds.Ours),
    "python-socketio, polling": ("socket_io", crowds.SocketIO),
    "floor: a bare held request": ("floor", crowds.Line),
}


def run(plan: Plan, report: Report) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 20_000), most))
    samples = plan.interleave(CROWDS, _crowd, 5000)
    for at, (measure, unit) in enumerate([("memory for each", "kB"), ("a publish reaches all", "ms")]):
        figures = {name: [each[at] for each in runs] for name, runs in samples.items()}
        report.add(Row(f"5,000 idle clients, {measure}", unit, False, figures))
    imports = plan.interleave({"simpleio": "simpleio", "floor: requests": "requests"}, _import, 7)
    report.add(Row("import", "ms", False, imports))
    if sys.platform == "linux":
        report.add(Row("An idle client's wake-ups in 5 s", "count", False, {"simpleio": [_wake_ups(plan)]}))


def _crowd(crowd: Crowd, count: int) -> tuple[float, float]:
    options = [f"--worker-connections={count + 10}", "--graceful-timeout=0"]
    with gunicorn(f"{crowds.__name__}:{crowd[0]}()", worker_class="gevent", options=options) as served:
        return asyncio.run(_attend(served, [crowd[1](served.url, number) for number in range(count)]))


async def _attend(served: Served, lines: list[crowds.Line]) -> tuple[float, float]:
    control = RemoteEnd(served.url)
    control.call("publish", "")
    [worker] = psutil.Process(served.pid).children()
    before = worker.memory_info().rss
    for line in lines:
        await line.open()
        await line.greet()
    times, answers = [], [b""] * len(lines)
    for _ in range(3):
        for line, last in zip(lines, answers, strict=True):
            line.poll(last)
        while worker.cpu_percent(0.3) > 20:
            pass
        if not times:
            memory = (worker.memory_info().rss - before) / len(lines) / 1000
        start = time.perf_counter()
        publishing = asyncio.to_thread(control.call, "publish", TEXT)
        answers = (await asyncio.wait_for(asyncio.gather(publishing, _answers(lines)), PATIENCE))[1]
        times.append(time.perf_counter() - start)
        if not all(answer.count(TEXT.encode()) == 1 for answer in answers):
            raise CheckFailed("a client did not get the message once")
    for line in lines:
        line.writer.close()
    return memory, median(times) * 1000


async def _answers(lines: list[crowds.Line]) -> list[bytes]:
    return [await line.answer() for line in lines]


def _import(module: str, count: int) -> float:
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as cache:  # the first run compiles, as installing does
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        times = [
            float(subprocess.check_output([sys.executable, "-c", code], env=env)) for _ in range(count + 1)
        ]
    return 1000 * median(times[1:])


def _wake_ups(plan: Plan) -> float:
    def switches() -> int:
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("simpleio")]
        return sum(psutil.Process(thread.native_id).num_ctx_switches().voluntary for thread in threads)

    with ours.start() as pair:
        pair.request(TEXT)
        time.sleep(0.5)
        before = switches()
        time.sleep(0.1 if plan.quick else 5)
        return switches() - before
