"""Starts two hubs, four workers and a submitter, and does each kind of fault to them in turn."""

import json
import os
import random
import signal
import socket
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import cycle
from pathlib import Path

from programs import Programs

from simpleio.testing import FaultyLink

from ..run import Stories, lines_of
from ..stores import STORES
from .checker import OFFLINE_AFTER_S, check

WORKERS = 4
ABSENCE_S = 2 * OFFLINE_AFTER_S  # long enough for a claim to lapse
TURN_S = 1.5  # between faults of a process or the store
DRAIN_S = 60
KINDS = [
    "store restored",
    "worker killed",
    "worker paused",
    "hub killed",
    "worker stopped",
    "hubs away",
    "worker cut off",
    "hub paused",
    "store interrupted",
]


class JobSoak(Stories):
    def __init__(self, stack, folder, store, seconds, seed):
        super().__init__(stack, folder)
        self.programs = stack.enter_context(closing(Programs(folder)))
        self.store, self.seconds = STORES[store](self.programs), seconds
        self.chance, self.faults, self.busy = random.Random(seed), Counter(), set()
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=2048))
        self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/"
        self.links = [
            stack.enter_context(FaultyLink(url, late_copies=0.05, seed=seed + n)) for n in range(WORKERS)
        ]
        stack.callback(self.programs.close)  # before the links give up their ports
        self.hubs = [self.start_hub(number) for number in range(2)]
        self.workers = [self.start("worker", uri=link.url) for link in self.links]
        self.await_state([*self.hubs, *self.workers], "started")
        self.submitter = self.start("submitter", seconds=seconds, seed=seed)
        self.await_state([self.submitter], "started")

    def start(self, role, descriptors=(), **arguments):
        path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
        command = sys.executable, "-m", "soak.jobs.players", role, json.dumps(arguments)
        env = {"STORE": self.store.url, "PYTHONPATH": path}
        return self.programs.start(*command, env=env, pass_fds=descriptors)

    def start_hub(self, number):
        """A WSGI and an ASGI one accept from one socket, so each worker meets both."""
        descriptor = self.listener.fileno()
        return self.start("hub", [descriptor], descriptor=descriptor, is_asgi=bool(number))

    def play(self):
        self.begin(self.in_turn())
        self.begin(self.cuts())
        return self.wait(
            lambda: not self.stories and self.submitter.poll() is not None, self.seconds + DRAIN_S
        )

    # Faults. One that takes time yields the seconds until its next step.

    def cuts(self):
        end = time.monotonic() + self.seconds
        while time.monotonic() < end:
            self.chance.choice(self.links).cut()
            self.faults["cut"] += 1
            yield 0.05

    def in_turn(self):
        """Each kind comes at least once. The submitter is still at work during a restore."""
        end = time.monotonic() + self.seconds
        kinds = [kind for kind in KINDS if not kind.startswith("store") or kind in self.store.faults]
        for turn, kind in enumerate(cycle(kinds)):
            if turn >= len(kinds) and time.monotonic() > end - ABSENCE_S:
                return
            self.faults[kind] += 1
            story = getattr(self, kind.replace(" ", "_"))()
            if kind in ("store restored", "hubs away"):
                yield from story
            else:
                self.begin(story)
            yield TURN_S

    def a_worker(self):
        return self.chance.choice([n for n in range(WORKERS) if n not in self.busy])

    def worker_killed(self):
        self.programs.kill(self.workers[number := self.a_worker()])
        self.workers[number] = self.start("worker", uri=self.links[number].url)

    def worker_stopped(self):
        self.note("stopped", (victim := self.workers[number := self.a_worker()]).pid)
        victim.terminate()
        self.workers[number] = self.start("worker", uri=self.links[number].url)

    def worker_paused(self):
        self.busy.add(number := self.a_worker())
        yield from self.pause([self.workers[number]], ABSENCE_S)
        self.busy.remove(number)

    def worker_cut_off(self):
        self.busy.add(number := self.a_worker())
        self.chance.choice([self.links[number].stall, self.links[number].refuse])()
        yield ABSENCE_S
        self.links[number].restore()
        self.busy.remove(number)

    def hub_killed(self):
        self.programs.kill(self.hubs[number := self.chance.randrange(2)])
        self.hubs[number] = self.start_hub(number)

    def hub_paused(self):
        return self.pause([self.chance.choice(self.hubs)], OFFLINE_AFTER_S)

    def hubs_away(self):
        for seconds in self.pause(self.hubs, ABSENCE_S):
            start = time.time()
            yield seconds
            self.note("hubs away", start, time.time())

    def pause(self, processes, seconds):
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        yield seconds
        for process in processes:
            process.send_signal(signal.SIGCONT)

    def store_interrupted(self):
        self.store.interrupt()

    def store_restored(self):
        yield 0.5
        copied, steps = time.time(), self.store.restored()
        next(steps)
        yield 0.5
        start = time.time()
        next(steps, None)
        self.note("restored", copied, start)


def soak(folder, store, seconds, seed):
    """Gives the broken promises, and counts."""
    with ExitStack() as stack:
        run = JobSoak(stack, folder, store, seconds, seed)
        is_through = run.play() and run.submitter.returncode == 0
        run.faults["late copy"] = sum(link.copies for link in run.links)
    broken, counts = check(lines_of(folder / "log") + lines_of(folder / "jobs.log"))
    return broken + ["not everything got through"] * (not is_through), counts + run.faults
