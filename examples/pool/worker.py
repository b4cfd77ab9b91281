"""One worker of the pool. Run ``TOKEN=... python worker.py URL``.

The program that it runs is fixed here. A job gives it one checked number, and no shell is involved.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import simpleio

PROGRAM = [sys.executable, "-u", Path(__file__).with_name("primes.py")]

login = {"Authorization": f"Bearer {os.environ.pop('TOKEN')}"}  # so the program does not inherit it
name = f"{socket.gethostname()}-{os.getpid()}"
client = simpleio.Client(sys.argv[1], headers=login, client_id=name, receive=False)


@dataclass
class Search:
    limit: int


def log(job, line):
    client.send({"job": job.id, "line": line}, event="log")


def follow(job, output):
    """Pass on the program's lines, and give the last."""
    line = ""
    for line in map(str.rstrip, output):
        log(job, line)
        if percent := re.match(r"(\d+)%", line):
            job.progress(int(percent[1]))
    return line


@client.work("primes", concurrency=2, body=Search)
def run(job):
    log(job, f"attempt {job.attempt}, on {name}")
    command = [*PROGRAM, str(job.body.limit)]
    with (
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # Ctrl-C is for the worker: here it would fail the job
        ) as process,
        ThreadPoolExecutor(1) as reader,  # so that a program that prints nothing can still be stopped
    ):
        last_line = reader.submit(follow, job, process.stdout)
        while process.poll() is None and not job.cancelled:
            job.sleep(0.1)
        if process.poll() is None:
            process.kill()
            raise simpleio.Retry(0)  # a cancelled job then ends as cancelled, and any other goes back
    if process.returncode:
        raise RuntimeError(f"exit status {process.returncode}: {last_line.result()}")
    return last_line.result()


with contextlib.suppress(KeyboardInterrupt), client:
    client.wait_closed()
