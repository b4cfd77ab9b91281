"""Pools of workers, each in a process of its own. A job does nothing but return the time at which it ran.

As a program, this is such a worker: ``python -m benchmarks.contenders.pools KIND URL QUEUE SLOTS CLIENTS``.
"""

import asyncio
import os
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import celery
import nats

import simpleio

from .. import stores
from ..bodies import SMALL
from ..processes import HOST, free_port, gunicorn, program, uvicorn, wait_listening
from ..trials import PATIENCE, CheckFailed, Unavailable

Result = Callable[[], float]


def _empty(job: object) -> float:
    return time.monotonic()


@dataclass
class Pool:
    """``submit`` takes a queue's name, and gives a function that waits for the job's result."""

    submit: Callable[[str], Result]
    workers: Callable[[str], AbstractContextManager[object]]

    def backlog(self, count: int) -> float:
        """Jobs a second, from the first start to the last. Results are read once the last has come."""
        queue = secrets.token_hex(4)
        results = [self.submit(queue) for _ in range(count + 1)]
        with self.workers(queue):
            results[-1]()
            times = [result() for result in results]
        return count / (max(times) - min(times))

    def round_trips(self, count: int, settle: float = 0) -> list[float]:
        """Milliseconds from each submit to its result."""
        queue, times = secrets.token_hex(4), []
        with self.workers(queue):
            self.submit(queue)()
            time.sleep(settle)
            for _ in range(count):
                time.sleep(0.005)
                start = time.perf_counter()
                self.submit(queue)()
                times.append(1000 * (time.perf_counter() - start))
        return times


def _workers(
    kind: str, url: str, slots: int, clients: int = 1
) -> Callable[[str], AbstractContextManager[object]]:
    return lambda queue: program([sys.executable, "-m", __name__, kind, url, queue, str(slots), str(clients)])


# simpleio


def hub() -> simpleio.Server:
    server = simpleio.Server(os.environ["BENCHMARK_STORE"], authenticate=simpleio.server.anonymous)
    server.may_work(lambda user, queue: True)
    return server


def asgi_hub() -> Any:
    return hub().asgi


@contextmanager
def served(store: str, asgi: bool = False) -> Iterator[tuple[simpleio.Server, str]]:
    """A submitter in this process, and the URL of a hub in another."""
    env = {"BENCHMARK_STORE": store}
    with (
        closing(simpleio.Server(store, authenticate=simpleio.server.anonymous)) as submitter,
        uvicorn(f"{__name__}:asgi_hub", env) if asgi else gunicorn(f"{__name__}:hub()", env) as running,
    ):
        yield submitter, running.url


def ours(submitter: simpleio.Server, url: str, slots: int, clients: int = 1, body: Any = SMALL) -> Pool:
    def submit(queue: str) -> Result:
        job = submitter.queue(queue).submit(body)
        return lambda: job.result(PATIENCE)

    return Pool(submit, _workers("simpleio", url, slots, clients))


def _work_for_simpleio(url: str, queue: str, slots: int, clients: int) -> None:
    pool = [simpleio.Client(url) for _ in range(clients)]
    for client in pool:
        client.work(queue, concurrency=slots)(_empty)
        client.connect()
    threading.Event().wait()


# Celery


def _celery(url: str) -> tuple[celery.Celery, Any]:
    app = celery.Celery(broker=url, backend=url)
    app.conf.update(task_acks_late=True, worker_prefetch_multiplier=64)
    return app, app.task(name="empty")(_empty)


@contextmanager
def on_celery(url: str, body: Any = SMALL) -> Iterator[Pool]:
    """With its solo pool, which is its fastest for empty jobs."""
    app, task = _celery(url)

    def submit(queue: str) -> Result:
        id = task.apply_async([body], queue=queue)
        return lambda: id.get(PATIENCE)

    with closing(app):
        yield Pool(submit, _workers("celery", url, 1))


def _work_for_celery(url: str, queue: str, slots: int, clients: int) -> None:
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=error"]
    _celery(url)[0].start(
        ["--quiet", "worker", "--pool=solo", "--concurrency=1", f"--queues={queue}", *quiet]
    )


# JetStream


@contextmanager
def jetstream() -> Iterator[str]:
    if not (path := shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")):
        raise Unavailable("nats-server is not installed")
    port = free_port()
    with (
        stores.folder() as folder,
        program([path, "-js", "-sd", folder, "-a", HOST, "-p", str(port), "-l", f"{folder}/log"]) as process,
    ):
        wait_listening(process, port)
        yield f"nats://{HOST}:{port}"


def jetstream_backlog(url: str, slots: int, count: int) -> float:
    """Jobs a second, fetched ``slots`` at a time in this process. It keeps no results, and does not sync."""

    async def run() -> float:
        queue, connection = secrets.token_hex(4), await nats.connect(url)
        stream = connection.jetstream()
        await stream.add_stream(name=queue, subjects=[queue], retention="workqueue")
        for _ in range(count):
            await stream.publish(queue, b'{"n":0,"user":"alice","action":"move","x":120,"y":45,"seen":true}')
        worker, left, start = await stream.pull_subscribe(queue, "pool"), count, time.monotonic()
        while left:
            for job in await worker.fetch(min(slots, left), PATIENCE):
                await job.ack()
                left -= 1
        await connection.flush()
        seconds = time.monotonic() - start
        await asyncio.sleep(0.2)
        if (await stream.stream_info(queue)).state.messages:
            raise CheckFailed("some jobs were not acknowledged")
        await connection.close()
        return count / seconds

    return asyncio.run(run())


if __name__ == "__main__":
    kind, url, queue, slots, clients = sys.argv[1:]
    {"simpleio": _work_for_simpleio, "celery": _work_for_celery}[kind](url, queue, int(slots), int(clients))
