"""The hubs, workers and submitter under test. They write what concerns jobs to ``jobs.log``.

A job's id is its number, and its body says what its first attempt is to do. Its result, or its error's text,
names the run: the id, the attempt and the process.
"""

import asyncio
import json
import logging
import os
import random
import socket
import sys
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import simpleio
from simpleio.client.jobs.protocol import WorkerProtocol

from .. import basics
from ..basics import new_client, new_server
from .checker import OFFLINE_AFTER_S, SLOTS

ENDINGS = {simpleio.RemoteError: "failed", simpleio.Expired: "expired", CancelledError: "cancelled"}

log = basics.log_to("jobs.log")


def hub(descriptor, is_asgi):
    server, listener = new_server(offline_after=OFFLINE_AFTER_S), socket.socket(fileno=descriptor)
    server.may_work(lambda user, queue: True)
    if is_asgi:
        import uvicorn

        basics.log("started")
        uvicorn.Server(uvicorn.Config(server.asgi, lifespan="off", log_level="critical")).run([listener])
    else:
        import waitress

        logging.getLogger("waitress").setLevel(logging.CRITICAL)
        basics.log("started")
        waitress.serve(server, sockets=[listener], threads=32)


def run_job(job):
    log("began", job.id, job.attempt)
    job.progress(job.attempt)
    job.sleep(job.body["seconds"] if job.attempt == 1 else 0)
    ending = job.body["ending"] if job.attempt == 1 else "done"
    if job.cancelled and int(job.id) % 2:
        ending = "put off"
    log("over", job.id, job.attempt, ending)
    name = f"{job.id} {job.attempt} {os.getpid()}"
    if ending == "done":
        return name
    raise simpleio.Retry(0.05) if ending == "put off" else simpleio.Reject(name)


def work(client):
    """It logs when each answered request was sent. Silence between those is what lets a claim lapse."""
    succeeded = WorkerProtocol.succeeded

    def log_the_answer(core, call, response, now):
        log("answered", time.time() - (simpleio.client.clock.now() - call.started))
        return succeeded(core, call, response, now)

    WorkerProtocol.succeeded = log_the_answer
    client.work("q", concurrency=SLOTS)(run_job)


def worker(uri):
    work(client := new_client("runner", uri=uri))
    client.connect()
    basics.log("started")
    client.wait_closed()


async def persist(function, *arguments, **options):
    """Each of these calls is safe to repeat."""
    while True:
        try:
            return await asyncio.to_thread(function, *arguments, **options)
        except simpleio.StoreError:
            await asyncio.sleep(0.1)


async def outcome_of(job):
    try:
        return "done", await job
    except KeyError:
        return "unknown", None
    except tuple(ENDINGS) as error:
        return ENDINGS[type(error)], str(error)


async def cancel(job, after):
    await asyncio.sleep(after)
    log("cancelling", job.id)
    try:
        if await persist(job.cancel):
            log("will never start", job.id)
    except KeyError:
        log("ended", job.id, "unknown", None)


async def follow(queue, id, longest, chance):
    [seconds] = chance.choices([0, 0.01, 0.3, longest], [60, 30, 8, 2.5])
    [ending] = chance.choices(["done", "failed", "put off"], [8, 1, 1])
    delay, ttl = chance.choice([(0, 600)] * 8 + [(0.5, 600), (0, 0.002)])
    log("offered", id, delay, ttl)
    job = await persist(queue.submit, {"seconds": seconds, "ending": ending}, ttl, id=id, delay=delay)
    log("submitted", id)
    is_cancelled = chance.random() < 0.15
    if is_cancelled:  # at about the time of its result
        await cancel(job, chance.uniform(0, 1.2 * seconds + 0.005))
    log("ended", id, *(outcome := await outcome_of(job)))
    if outcome[0] == "failed" and not is_cancelled and chance.random() < 0.5:
        log("retrying", id)
        try:
            await asyncio.to_thread(queue.retry, id)
        except simpleio.StoreError:  # a second call might retry its next failure
            return job
        log("ended", id, *await outcome_of(job))
    return job


def submit(server, seconds, seed, rate, longest):
    """At the end it asks for each outcome again, to show that none has changed."""
    queue = server.queue("q")

    async def play():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(6))  # the same on any machine
        start, tasks = time.monotonic(), []
        for number in basics.turns(seconds, rate):
            await asyncio.sleep(start + number / rate - time.monotonic())
            chance = random.Random(f"{seed} {number}")
            tasks.append(asyncio.create_task(follow(queue, str(number), longest, chance)))
        jobs = await asyncio.gather(*tasks)
        for job, outcome in zip(jobs, await asyncio.gather(*map(outcome_of, jobs)), strict=True):
            log("kept", job.id, *outcome)

    asyncio.run(play())


def submitter(seconds, seed):
    server = new_server(offline_after=OFFLINE_AFTER_S)
    basics.log("started")
    submit(server, seconds, seed, rate=60, longest=2 * OFFLINE_AFTER_S)
    basics.log("finished")


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
