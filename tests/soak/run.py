"""Starts the players, and keeps time for the faults. All of it is on loopback, and ends by itself."""

import json
import os
import random
import re
import shutil
import socket
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
from programs import Programs

from simpleio.testing import FaultyLink

from .checker import check
from .faults import LONG, MORTAL, Faults
from .jobs import checker as jobs
from .stores import STORES
from .topics import checker as topics

DEVICES, EACH = 5, 4
MODES = [{}, {"protocol": "simpleio"}, {"overlap": False}, {"protocol": "simpleio"}]
DRAIN = 150  # seconds after the last fault, by which everything must be through
THREADS = 40
OFFLINE_AFTER = 40  # the servers' default, so a killed device's jobs wait for a minute


class Stories:
    """The log in ``folder``, and the faults that go on while a soak waits for something in it."""

    def __init__(self, stack, folder):
        self.log = stack.enter_context((folder / "log").open("a", buffering=1))
        self.unread = stack.enter_context((folder / "log").open("rb"))
        self.states, self.stories = set(), []

    def note(self, *fields):
        self.log.write(json.dumps([*fields, 0, time.time()]) + "\n")

    def reached(self, processes, state):
        for line in self.unread:
            if not line.endswith(b"\n"):
                self.unread.seek(-len(line), os.SEEK_CUR)
                break
            if line.startswith((b'["started"', b'["finished"')):
                kind, pid, _ = json.loads(line)
                self.states.add((pid, kind))
        return all((process.pid, state) in self.states for process in processes)

    def await_state(self, processes, state, patience=DRAIN):
        return self.wait(lambda: self.reached(processes, state), patience)

    def wait(self, condition, patience):
        deadline = time.monotonic() + patience
        while not condition():
            if time.monotonic() > deadline:
                return False
            self.advance()
            time.sleep(0.1)
        return True

    def advance(self):
        """A fault that takes time is a generator, which yields the seconds until its next step."""
        for entry in [entry for entry in self.stories if entry[0] <= time.monotonic()]:
            self.stories.remove(entry)
            self.begin(entry[1])

    def begin(self, story):
        if (delay := next(story or iter(()), None)) is not None:
            self.stories.append((time.monotonic() + delay, story))


class Soak(Stories):
    def __init__(self, stack, folder, store, messages, seconds, seed, sabotage):
        super().__init__(stack, folder)
        self.programs = stack.enter_context(closing(Programs(folder)))
        self.chance, self.faults = random.Random(seed), Counter()
        self.folder, self.store, self.node = folder, STORES[store](self.programs), shutil.which("node")
        self.env = {
            "STORE": self.store.url,
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent.parent), *sys.path]),
            "SABOTAGE": "1" if sabotage else "",
        }
        self.note("replies name their message")
        self.crowd = [f"c{n}" for n in range(min(1000, messages // 200))]
        self.visiting = []
        self.start_workers(stack)
        self.links = [
            stack.enter_context(FaultyLink(self.url, late_copies=0.02, seed=seed + n))
            for n in range(DEVICES * EACH + 1)
        ]
        # The players end first, or they would call a link's port after another test has been given it.
        stack.callback(self.programs.close)
        users = [f"u{n}" for n in range(DEVICES * EACH + bool(self.node))]
        self.load = {"count": messages // (2 * len(users)) + 1, "seconds": seconds, "seed": seed}
        self.started, self.runs = time.monotonic(), Counter()
        self.devices = [self.start_device(number) for number in range(DEVICES)]
        self.await_state([*self.devices, *self.asgi], "started")
        reading = {"topics": [*topics.KEEP], "history": topics.HISTORY}
        self.guests = (
            [self.start_node(self.links[-1].url, users[-1:], **reading, **self.load)] if self.node else []
        )
        if "store restored" in self.store.faults:
            (folder / "restore-ahead").touch()
        plain_urls = {name: link.url for name, link in zip(topics.KEEP, self.links, strict=False)}
        self.pusher = self.start(
            "pusher", users=users, ttl=max(5, seconds / 3), plain_urls=plain_urls, **self.load
        )
        self.await_state([self.pusher], "started")
        self.started = time.monotonic()

    def start_workers(self, stack):
        """Two WSGI and two ASGI workers accept from one socket, so each client meets both kinds."""
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=2048))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port, self.descriptor = listener.getsockname()[1], listener.fileno()
        self.url = f"http://127.0.0.1:{port}/"
        options = (
            f"--threads={THREADS}",
            "--preload",
            "--log-level=critical",
            f"--bind=fd://{self.descriptor}",
        )
        self.master = self.programs.gunicorn(
            "soak.players:site()", *options, workers=2, port=port, env=self.env, pass_fds=[self.descriptor]
        )
        self.asgi = [self.start_asgi() for _ in range(2)]

    def start_asgi(self):
        return self.start("asgi_worker", [self.descriptor], descriptor=self.descriptor)

    def start_node(self, url, users, **load):
        script = Path(__file__).with_name("players.mjs")
        return self.programs.start(self.node, script, json.dumps({"url": url, "users": users, **load}))

    def workers(self):
        """The ids of those that are alive. An ASGI worker that has ended is replaced."""
        self.asgi = [worker if worker.poll() is None else self.start_asgi() for worker in self.asgi]
        return [worker.pid for worker in [*psutil.Process(self.master.pid).children(), *self.asgi]]

    def start(self, role, descriptors=(), **arguments):
        return self.programs.start(
            sys.executable,
            "-m",
            "soak.players",
            role,
            json.dumps(arguments),
            env=self.env,
            pass_fds=descriptors,
        )

    def start_device(self, number):
        clients = {}
        for n in range(number * EACH, (number + 1) * EACH):
            mode = {"outbox": f"u{n}.db", "overlap": n % EACH > 0} if number < MORTAL else MODES[n % EACH]
            clients[f"u{n}"] = {"uri": self.links[n].url, **mode}
            if "protocol" in mode:
                self.note("has no replies", f"u{n}")
        if number >= MORTAL:
            user, twin = f"u{number * EACH}", f"u{number * EACH}/twin"
            clients[twin] = {"uri": self.links[number * EACH + 1].url, "stream": False}
            self.note("also receives", user, twin)
        self.runs[number] += 1
        left = max(0.01, 1 - (time.monotonic() - self.started) / self.load["seconds"])
        load = {
            **self.load,
            "count": int(self.load["count"] * left) + 1,
            "seconds": self.load["seconds"] * left,
        }
        busiest = f"u{number * EACH + number % EACH}"
        readers = [busiest, *(name for name in clients if "/" in name)]
        runner = busiest if number >= MORTAL or self.load["seconds"] >= LONG else None
        return self.start(
            "device", clients=clients, run=self.runs[number], readers=readers, runner=runner, **load
        )

    def advance(self):
        if any(worker.poll() is not None for worker in self.asgi):
            self.workers()
        super().advance()

    def sample(self):
        if not self.reached(self.visiting, "finished"):  # a crowd's open connections are no leak
            return
        workers = self.workers()
        for pid in [self.pusher.pid, *(device.pid for device in self.devices), *workers]:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                sizes = {"threads": process.num_threads(), "descriptors": process.num_fds()}
                if pid in workers:  # their pools fill as they please
                    sizes["threads"] = max(0, sizes["threads"] - THREADS)
                self.note("sample", pid, {**sizes, "memory": process.memory_info().rss})

    def play(self, faults, drain):
        seconds, samples, mischief = self.load["seconds"], 0, Faults(self)
        self.begin(mischief.in_turn(seconds))
        for number in range(faults):
            time.sleep(max(0, self.started + seconds * number / faults - time.monotonic()))
            self.begin(mischief.link())
            self.advance()
            if time.monotonic() - self.started > samples:
                self.sample()
                samples += 1

        def through():
            return not self.stories and self.reached(
                [self.pusher, *self.devices, *self.guests, *self.visiting], "finished"
            )

        return self.wait(through, drain)


def lines_of(path):
    return path.read_bytes().split(b"\n")[:-1]


def check_all(folder):
    """The checkers of topics and jobs are also given the faults that concern them."""
    lines = lines_of(folder / "log")
    faults = [line for line in lines if line.startswith((b'["killed"', b'["restored"', b'["undone"'))]
    broken, counts = check(lines)
    of_topics, topic_counts = topics.check(faults + lines_of(folder / "topics.log"))
    of_jobs, job_counts = jobs.check(faults + lines_of(folder / "jobs.log"), OFFLINE_AFTER)
    counts.update({**topic_counts, **{f"jobs: {name}": count for name, count in job_counts.items()}})
    return broken + of_topics + of_jobs, counts


def soak(folder, store, messages, faults, seconds, seed, sabotage=False):
    """Gives the broken promises, and counts. A sabotaged run cannot drain, so it is judged at once."""
    with ExitStack() as stack:
        run = Soak(stack, folder, store, messages, seconds, seed, sabotage)
        drained = run.play(faults, 0 if sabotage else DRAIN)
        run.faults["late copy"] = sum(link.copies for link in run.links)
        run.faults["seconds"] = round(time.monotonic() - run.started)
        deadline = time.monotonic() + (30 if drained else 0)
        while True:  # a message that is confirmed on arrival, or by another client, may still be on its way
            broken, counts = check_all(folder)
            if (
                not broken
                or not all(re.search("(was|were) lost", each) for each in broken)
                or time.monotonic() > deadline
            ):
                return broken + ["not everything got through"] * (not drained), counts + run.faults
            time.sleep(1)
