"""Servers in their own processes, on loopback. Each is stopped, by its id, when its ``with`` block ends."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gunicorn.config import Config

from .trials import PATIENCE

HOST = "127.0.0.1"
THREADS = 8
CHECKOUT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Served:
    url: str
    pid: int  # uvicorn's only process, or gunicorn's master


@contextmanager
def program(
    command: Sequence[str], env: Mapping[str, str] | None = None, pass_fds: Sequence[int] = ()
) -> Iterator[subprocess.Popen[bytes]]:
    """Run ``command`` in the checkout, in a process group of its own, with ``env`` added to ours."""
    process = subprocess.Popen(
        command,
        cwd=CHECKOUT,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def gunicorn(
    app: str, env: Mapping[str, str] | None = None, worker_class: str = "gthread", options: Sequence[str] = ()
) -> Iterator[Served]:
    """Serve ``app``, such as ``"module:factory()"``, on one worker. ``options`` override the settings here.

    The URL can be used at once: a request waits until the worker is up, and fails if it cannot start.
    """
    command = [sys.executable, "-m", "gunicorn", "--workers=1", f"--worker-class={worker_class}"]
    command += [f"--threads={THREADS}", "--graceful-timeout=1", "--log-level=warning"]
    command += ["--keep-alive=600"]  # connections outlast the other contenders' turns
    if "control_socket_disable" in Config().settings:
        command.append("--no-control-socket")  # its default path is shared by all of a user's gunicorns
    with socket.create_server((HOST, 0)) as listener:
        # gunicorn sets this too, but a connection made before then would stall 40 ms on each response.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url, fd = f"http://{HOST}:{listener.getsockname()[1]}", listener.fileno()
        with program([*command, f"--bind=fd://{fd}", *options, app], env, [fd]) as process:
            listener.close()
            yield Served(url, process.pid)


@contextmanager
def uvicorn(factory: str, env: Mapping[str, str] | None = None) -> Iterator[Served]:
    """Serve what ``factory``, such as ``"module:function"``, returns, on one worker."""
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", factory, f"--host={HOST}", f"--port={port}"]
    command += ["--loop=uvloop", "--http=httptools", "--lifespan=off", "--log-level=warning"]
    command += ["--timeout-keep-alive=600", "--timeout-graceful-shutdown=1"]
    command += ["--ws-ping-interval=900"]  # python-socketio has pings of its own
    with program(command, env) as process:
        wait_listening(process, port)
        yield Served(f"http://{HOST}:{port}", process.pid)


def free_port() -> int:
    """For a program that cannot be handed a socket."""
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def wait_listening(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection((HOST, port), timeout=1).close()
        except OSError:
            time.sleep(0.02)
        else:
            return
    raise RuntimeError(f"{process.args!r} did not listen on port {port}")
