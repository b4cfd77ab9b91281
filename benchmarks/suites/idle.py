"""What idleness costs: a crowd on one worker, one client, and the import."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from statistics import median

import psutil

from ..bodies import TEXT
from ..contenders import crowds, ours
from ..report import Report, Row
from ..trials import Plan

CROWDS = {
    "simpleio": crowds.Ours,
    "python-socketio, WebSocket": crowds.SocketIO,
    "floor: a bare event stream": crowds.Line,
}


def run(plan: Plan, report: Report) -> None:
    count = 100 if plan.quick else 5000
    crowds.room_for((len(CROWDS) + 1) * count)
    with ExitStack() as stack:
        gathered = {name: stack.enter_context(crowds.gather(kind, count)) for name, kind in CROWDS.items()}
        times = plan.interleave(gathered, lambda crowd, _: crowd.publish()[0], 1)
    memory = {name: [crowd.memory] for name, crowd in gathered.items()}
    report.add(Row("5,000 idle clients, memory for each", "kB", False, memory))
    report.add(Row("A publish reaches 5,000 clients", "ms", False, times))
    imports = plan.interleave(
        {"simpleio": "simpleio", "floor: requests": "requests"}, _import, 3, warm_up=False
    )
    report.add(Row("import", "ms", False, imports))
    if sys.platform == "linux":
        report.add(Row("An idle client's wake-ups in 5 s", "count", False, {"simpleio": [_wake_ups(plan)]}))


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
