"""The programs under test. Each appends what it does with mailboxes to one log.

A message's body is ``[sender, number]``. Its handler answers with the sender, the receiver and the number,
or raises if 97 divides the number. A client's name is its user's, and then anything after ``/`` or ``.``.
"""

import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import simpleio

from .basics import log, new_client, new_server
from .jobs import players as jobs
from .topics import players as topics


def handle(receiver, message):
    sender, number, *fatal = message.body
    if number % 1009 == 5 and message.attempt == 1:
        log("put off", sender, receiver, number)
        raise simpleio.Retry(0.02)
    log("handled", sender, receiver, number, message.id)
    if fatal:
        log("killed", os.getpid())
        os.kill(os.getpid(), signal.SIGKILL)
    if number % 500 == 250:
        time.sleep(1.2 if number % 10_000 == 250 else 0.02)
    return f"{sender} {receiver.partition('/')[0]} {number}" if number % 97 else 1 / 0


def settled(logged, sender, receiver, number, delivery):
    error = delivery.exception()
    log("settled", sender, receiver, number, type(error).__name__ if error else delivery.result())
    logged.release()


def offer(sender, receiver, send_many, numbers, logged):
    """Gives the deliveries. Each releases ``logged`` once its outcome is in the log."""
    log("offered", sender, receiver, numbers.start, numbers.stop)
    try:
        deliveries = send_many([[sender, n] for n in numbers])
    except simpleio.StoreError:
        return []
    log("sent", sender, receiver, numbers.start, numbers.stop)
    for n, delivery in zip(numbers, deliveries, strict=True):
        delivery.add_done_callback(partial(settled, logged, sender, receiver, n))
    return deliveries


def produce(sender, receiver, send_many, count, seconds, seed):
    """Send ``count`` messages in random batches, evenly over the time, and wait for them."""
    chance, start, number, sent = random.Random(f"{seed} {sender} {receiver}"), time.monotonic(), 0, 0
    logged = threading.Semaphore(0)
    while number < count:
        numbers = range(number, min(count, number + chance.choice([1, 1, 5, 40, 200])))
        sent, number = sent + len(offer(sender, receiver, send_many, numbers, logged)), numbers.stop
        time.sleep(max(0, start + seconds * number / count - time.monotonic()))
    for _ in range(sent):
        logged.acquire()


def site(max_held=24):
    server = new_server(max_held=max_held)
    server.on()(partial(handle, "server"))
    server.may_subscribe(lambda user, topic: True)
    server.may_work(lambda user, queue: True)
    if os.environ.get("SABOTAGE"):
        simpleio.server.inbound.deduplication.Numbered.sort = lambda self, box, peer: ([], self._envelopes)
    return server


def asgi_worker(descriptor):
    import uvicorn  # the other players start sooner without it

    config = uvicorn.Config(site(None).asgi, lifespan="off", log_level="critical")
    log("started")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def in_threads(tasks):
    threads = [threading.Thread(target=task, daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    return lambda: any(thread.is_alive() for thread in threads)


def pusher(users, ttl, plain_urls, **load):
    """While the store may yet be restored, messages have a ``ttl``: only that settles the lost ones."""
    server = new_server()

    def send_many(user, bodies):
        if not os.path.exists("restore-ahead"):
            return server.send_many(user, bodies)
        log("has a ttl", "server", user, bodies[0][1], bodies[-1][1] + 1, ttl)
        return server.send_many(user, bodies, ttl=ttl)

    for user in users:
        server.join(user, "all")
    log("started")
    in_threads(partial(topics.read_plainly, url, name) for name, url in plain_urls.items())
    tasks = [partial(produce, "server", user, partial(send_many, user), **load) for user in users]
    tasks += [partial(topics.publish, server, name, load["seconds"], load["seed"]) for name in plain_urls]
    tasks.append(partial(jobs.submit, server, load["seconds"], load["seed"], rate=20, longest=1))
    finish(in_threads([*tasks, partial(publish, server, users, load["seconds"])]))


def publish(server, users, seconds):
    start = time.monotonic()
    for number in range(int(seconds * 4)):
        for user in users:
            log("offered", "channel", user, number, number + 1)
        with suppress(simpleio.StoreError):
            for user in {*users} - {*server.publish("all", ["channel", number])}:
                log("posted", "channel", user, number, number + 1)
        time.sleep(max(0, start + (number + 1) / 4 - time.monotonic()))


def greeter(users):
    """Leaves two messages for each of the users, who are away, and waits for the replies."""
    server, logged, last = new_server(), threading.Semaphore(0), {}
    for user in users:
        send_many, number = partial(server.send_many, user), 0
        while not offer("server", user, send_many, range(number, number + 2), logged):
            number += 2  # the store failed, and may have kept them
            time.sleep(0.1)
        last[user] = number + 1
    Path("last-greetings.json").write_text(json.dumps(last))  # each user stays until it has had its own
    log("started")
    for _ in range(2 * len(users)):
        logged.acquire()
    finish(lambda: False)


def finish(busy):
    while busy():
        time.sleep(0.1)
    log("finished")
    while True:
        signal.pause()


def send_a_fatal_one(sender, receiver, send_many):
    """It goes between harmless ones."""
    log("fatal", sender, receiver, 2)

    def marked(bodies):
        return send_many([[*body, "fatal"] if body[1] == 2 else body for body in bodies])

    produce(sender, receiver, marked, 5, 0, 0)
    finish(lambda: False)


def killer(uri):
    send_a_fatal_one("killer", "server", new_client("killer", uri=uri).connect().send_many)


def killer_of_a_client():
    send_a_fatal_one("server", "victim", partial(new_server().send_many, "victim"))


def victim(uri):
    client = new_client("victim", uri=uri, client_id="victim")
    client.on()(partial(handle, "victim"))
    client.connect()
    finish(lambda: False)


def cloner(uri, name, together):
    """Copies an outbox with messages in it, and sends new ones from both, in turn or ``together``."""
    client = new_client(name, uri=uri, outbox=f"{name}.db")
    log("offered", name, "server", 0, 30)
    client.send_many([[name, number] for number in range(30)])
    log("posted", name, "server", 0, 30)
    client.close(0)
    shutil.copy(f"{name}.db", f"{name}-copy.db")

    def use(file):
        client = new_client(name, uri=uri, outbox=f"{file}.db").connect()
        produce(f"{name}.{file}", "server", client.send_many, 30, 0, 0)
        client.close()

    with ThreadPoolExecutor(2 if together else 1) as pool:
        list(pool.map(use, [name, f"{name}-copy"]))
    log("finished")


def device(clients, run, readers, runner, **load):
    """The clients in ``readers`` also subscribe, and ``runner`` takes jobs. SIGUSR1 asks for a fork."""
    forks, children, parent = [], [], os.getpid()
    signal.signal(signal.SIGUSR1, lambda *_: forks.append(None))
    made = {}

    def named(name):
        return name if os.getpid() == parent else f"{name}/{label(os.getpid())}"

    for name, options in clients.items():
        made[name] = client = new_client(name.partition("/")[0], **options)
        client.on()(lambda message, name=name: handle(named(name), message))
        client.signals.missed.connect(lambda *_, name=name, **__: log("missed", named(name)), client, False)
        if name in readers:
            topics.subscribe(client, f"Python {name}.{run}")
        if name == runner:
            jobs.work(client)
        client.connect()
    for client in made.values():
        client.wait_connected()
    busy = in_threads(
        partial(produce, f"{user}.{run}", "server", c.send_many, **load)
        for user, c in made.items()
        if "/" not in user
    )
    log("started")
    while busy() or children or any(client.stats()["pending"] for client in made.values()):
        if forks and busy():
            forks.pop()
            children.append(multiprocessing.get_context("fork").Process(target=child, args=[made]))
            children[-1].start()
        children = [each for each in children if each.is_alive()]
        time.sleep(0.05)
    finish(lambda: False)


@cache
def label(pid):
    """A long soak uses a process id twice."""
    return f"{pid}.{time.time_ns()}"


def child(clients):
    user, client = list(clients.items())[os.getpid() % len(clients)]
    produce(f"{user}/{label(os.getpid())}", "server", client.send_many, 20, 0, 0)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
