"""The command line, against a server in its own process. ``send`` and ``listen`` include their start."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial

from simpleio.wrangler import fire_and_forget, one_shot_command

from .. import stores
from ..bodies import TEXT, numbered
from ..contenders import ours
from ..contenders.remote import RemoteEnd
from ..processes import HOST, free_port, gunicorn, program, wait_listening
from ..report import Report, Row, tenfold
from ..trials import PATIENCE, CheckFailed, Plan
from .wrangler import calling, echoing

COMMAND = [sys.executable, "-m", "simpleio"]


def run(plan: Plan, report: Report) -> None:
    with gunicorn(f"{ours.__name__}:application('', 6)") as served, stores.folder() as folder:
        url, server = served.url, RemoteEnd(served.url)
        server.call("address", "c", True)
        commands = {
            "send": partial(_send, server, [url]),
            "send --outbox": partial(_send, server, [url, "--outbox", f"{folder}/outbox.db"]),
            "listen": partial(_listen, server, url),
        }
        for name, command in commands.items():
            report.add(tenfold(plan, f"{name}: lines", command, 10_000))
        address = (HOST, free_port())
        with program([*COMMAND, "relay", url, "--event=echo", f"--listen={address[1]}"]) as relay:
            wait_listening(relay, address[1])
            calls = {
                "relay, fireAndForget": partial(fire_and_forget, address, TEXT),
                "relay, oneShotCommand": partial(one_shot_command, address, TEXT),
            }
            report.add_each(
                calls, "{}: one at a time", "per second", True, plan.interleave(calls, calling, 300)
            )
            rates = plan.interleave({"simpleio": address}, partial(echoing, greeted=True), 10_000)
            report.add(Row("relay, appConnect: echoed by the server", "per second", True, rates))


def _send(server: RemoteEnd, arguments: list[str], count: int) -> float:
    lines = "\n".join(numbered(TEXT, count)).encode()
    start = time.perf_counter()
    subprocess.run([*COMMAND, "send", *arguments, "--event=data"], input=lines, check=True, timeout=PATIENCE)
    seconds = time.perf_counter() - start
    server.check(TEXT, count)
    return count / seconds


def _listen(server: RemoteEnd, url: str, count: int) -> float:
    command = [*COMMAND, "listen", url, "--client-id=c", f"--count={count}"]
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL):
            server.burst(TEXT, count)
        seconds = time.perf_counter() - start
        output.seek(0)
        if [json.loads(line)["body"] for line in output] != numbered(TEXT, count):
            raise CheckFailed("listen printed other messages than were sent")
    return count / seconds
