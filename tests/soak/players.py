"""The programs under test. Each appends what it does to one log, a JSON array a line.

A message's body is ``[sender, number]``. Its handler answers ``-number``, or raises if 97 divides that.
"""

import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from functools import partial

import simpleio

LOG = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def log(*fields):
    os.write(LOG, json.dumps([*fields, os.getpid(), time.time()]).encode() + b"\n")


def handle(receiver, message):
    sender, number = message.body
    log("handled", sender, receiver, number, message.id)
    if number % 500 == 250:
        time.sleep(1.2 if number % 10_000 == 250 else 0.02)
    return -number if number % 97 else 1 / 0


def settled(logged, sender, receiver, number, delivery):
    error = delivery.exception()
    log("settled", sender, receiver, number, type(error).__name__ if error else delivery.result())
    logged.release()


def produce(sender, receiver, send_many, count, seconds, seed):
    """Send ``count`` messages in random batches, evenly over the time, and wait for them."""
    chance, start, number, sent = random.Random(f"{seed} {sender} {receiver}"), time.monotonic(), 0, 0
    logged = threading.Semaphore(0)
    while number < count:
        numbers = range(number, min(count, number + chance.choice([1, 1, 5, 40, 200])))
        log("offered", sender, receiver, numbers.start, numbers.stop)
        try:
            deliveries = send_many([[sender, n] for n in numbers])
        except simpleio.StoreError:
            deliveries = []
        else:
            log("sent", sender, receiver, numbers.start, numbers.stop)
        for n, delivery in zip(numbers, deliveries, strict=False):
            delivery.add_done_callback(partial(settled, logged, sender, receiver, n))
        sent, number = sent + len(deliveries), numbers.stop
        time.sleep(max(0, start + seconds * number / count - time.monotonic()))
    for _ in range(sent):
        logged.acquire()


def new_server():
    logging.getLogger("simpleio").setLevel(logging.CRITICAL)
    return simpleio.Server(
        os.environ["STORE"], authenticate=lambda request: request.headers["User"], max_held=24
    )


def site():
    server = new_server()
    server.on()(partial(handle, "server"))
    if os.environ.get("SABOTAGE"):
        simpleio.server.core.deduplication.Numbered.sort = lambda self, box, peer: ([], self._envelopes)
    return server


def in_threads(jobs):
    threads = [threading.Thread(target=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    return lambda: any(thread.is_alive() for thread in threads)


def pusher(users, **load):
    server = new_server()
    busy = in_threads(
        partial(produce, "server", user, partial(server.send_many, user), **load) for user in users
    )
    while busy():
        time.sleep(0.1)
    log("finished")
    signal.pause()


def device(clients, run, **load):
    """SIGUSR1 asks for a fork."""
    logging.getLogger("simpleio").setLevel(logging.CRITICAL)
    forks, children, parent = [], [], os.getpid()
    signal.signal(signal.SIGUSR1, lambda *_: forks.append(None))
    made = {}
    for user, options in clients.items():
        made[user] = simpleio.Client(**options, headers={"User": user}, backoff=simpleio.Backoff(0.01, 0.5))
        made[user].on()(
            lambda m, user=user: handle(user if os.getpid() == parent else f"{user}/{os.getpid()}", m)
        )
        made[user].connect()
    for client in made.values():
        client.wait_connected()
    busy = in_threads(
        partial(produce, f"{user}.{run}", "server", c.send_many, **load) for user, c in made.items()
    )
    log("started")
    while busy() or children or any(client.stats()["pending"] for client in made.values()):
        if forks and busy():
            forks.pop()
            children.append(multiprocessing.get_context("fork").Process(target=child, args=[made]))
            children[-1].start()
        children = [each for each in children if each.is_alive()]
        time.sleep(0.05)
    log("finished")
    while True:
        signal.pause()


def child(clients):
    user, client = list(clients.items())[os.getpid() % len(clients)]
    produce(f"{user}/{os.getpid()}", "server", client.send_many, 20, 0, 0)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
