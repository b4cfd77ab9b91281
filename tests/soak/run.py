"""Starts the players, and does things to them. All of it is on loopback, and ends by itself."""

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
from programs import Programs

from simpleio.testing import FaultyLink

from .checker import check

DEVICES, EACH, MORTAL = 5, 4, 2  # the first MORTAL devices have outboxes, and are killed
MODES = [{}, {"protocol": "simpleio"}, {"overlap": False}, {"protocol": "simpleio"}]
DRAIN = 90  # seconds after the last fault, by which everything must be through
THREADS = 40
KILL_EVERY = 4  # seconds


class Soak:
    def __init__(self, stack, folder, store, messages, seconds, seed, sabotage):
        self.programs = stack.enter_context(closing(Programs(folder)))
        self.log = stack.enter_context((folder / "log").open("a", buffering=1))
        self.unread = stack.enter_context((folder / "log").open("rb"))
        self.chance, self.faults, self.states = random.Random(seed), Counter(), set()
        self.redis = self.programs.redis("--appendfsync", "always") if store == "redis" else None
        self.env = {
            "STORE": self.redis.url if self.redis else "sqlite:///store.db",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent.parent), *sys.path]),
            "SABOTAGE": "1" if sabotage else "",
        }
        options = (f"--threads={THREADS}", "--preload", "--log-level=critical")
        self.master = self.programs.gunicorn("soak.players:site()", *options, workers=4, env=self.env)
        self.links = [
            stack.enter_context(FaultyLink(self.master.url, late_copies=0.02, seed=seed + n))
            for n in range(DEVICES * EACH)
        ]
        self.load = {"count": messages // (2 * len(self.links)), "seconds": seconds, "seed": seed}
        self.started, self.runs = time.monotonic(), Counter()
        self.devices = [self.start_device(number) for number in range(DEVICES)]
        self.await_state(self.devices, "started")
        self.pusher = self.start("pusher", users=[f"u{n}" for n in range(len(self.links))], **self.load)
        self.started = time.monotonic()

    def note(self, *fields):
        self.log.write(json.dumps([*fields, 0, time.time()]) + "\n")

    def start(self, role, **arguments):
        return self.programs.start(
            sys.executable, "-m", "soak.players", role, json.dumps(arguments), env=self.env
        )

    def start_device(self, number):
        clients = {}
        for n in range(number * EACH, (number + 1) * EACH):
            mode = {"outbox": f"u{n}.db", "overlap": n % EACH > 0} if number < MORTAL else MODES[n % EACH]
            clients[f"u{n}"] = {"uri": self.links[n].url, **mode}
            if "protocol" in mode:
                self.note("has no replies", f"u{n}")
        self.runs[number] += 1
        left = max(0.01, 1 - (time.monotonic() - self.started) / self.load["seconds"])
        load = {
            **self.load,
            "count": int(self.load["count"] * left) + 1,
            "seconds": self.load["seconds"] * left,
        }
        return self.start("device", clients=clients, run=self.runs[number], **load)

    def await_state(self, processes, state):
        deadline = time.monotonic() + DRAIN
        while any((process.pid, state) not in self.states for process in processes):
            if time.monotonic() > deadline:
                return False
            for line in self.unread:
                if not line.endswith(b"\n"):
                    self.unread.seek(-len(line), os.SEEK_CUR)
                    break
                if line.startswith((b'["started"', b'["finished"')):
                    kind, pid, _ = json.loads(line)
                    self.states.add((pid, kind))
            time.sleep(0.1)
        return True

    def sample(self):
        workers = [worker.pid for worker in psutil.Process(self.master.pid).children()]
        for pid in [self.pusher.pid, *(device.pid for device in self.devices), *workers]:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                sizes = {"threads": process.num_threads(), "descriptors": process.num_fds()}
                if pid in workers:  # gunicorn's pool fills as it pleases
                    sizes["threads"] = max(0, sizes["threads"] - THREADS)
                self.note("sample", pid, {**sizes, "memory": process.memory_info().rss})

    def disturb_a_link(self):
        link, kind = (
            self.chance.choice(self.links),
            self.chance.choices(["cut", "stall", "refuse"], [8, 1, 1])[0],
        )
        getattr(link, kind)()
        self.faults[kind] += 1
        return link

    def disturb_a_process(self, turn):
        kinds = ["worker killed", "fork", "device killed", "Redis killed" if self.redis else "worker killed"]
        kind = kinds[turn % len(kinds)]
        self.faults[kind] += 1
        if kind == "worker killed":
            victim = self.chance.choice(psutil.Process(self.master.pid).children())
            self.note("killed", victim.pid)
            victim.kill()
        elif kind == "fork":
            for device in self.devices[MORTAL:]:
                device.send_signal(signal.SIGUSR1)
        elif kind == "device killed":
            number = self.chance.randrange(MORTAL)
            self.note("killed", self.devices[number].pid)
            self.programs.kill(self.devices[number])
            self.devices[number] = self.start_device(number)
        else:
            self.programs.kill(self.redis)
            self.redis = self.programs.redis("--appendfsync", "always", port=self.redis.port)

    def play(self, faults):
        seconds, mend, turns, samples = self.load["seconds"], {}, 0, 0
        for number in range(faults):
            time.sleep(max(0, self.started + seconds * number / faults - time.monotonic()))
            now = time.monotonic() - self.started
            mend.setdefault(self.disturb_a_link(), now + self.chance.uniform(0, 0.5))
            for link in [link for link, at in mend.items() if at <= now]:
                link.restore()
                del mend[link]
            if now > (turns + 0.5) * min(KILL_EVERY, seconds / 4):
                self.disturb_a_process(turns)
                turns += 1
            if now > samples:
                self.sample()
                samples += 1
        for link in self.links:
            link.restore()
        return self.await_state([self.pusher, *self.devices], "finished")


def soak(folder, store, messages, faults, seconds, seed, sabotage=False):
    """Gives the broken promises, and counts."""
    with ExitStack() as stack:
        run = Soak(stack, folder, store, messages, seconds, seed, sabotage)
        drained = run.play(faults)
        run.faults["late copy"] = sum(link.copies for link in run.links)
        deadline = time.monotonic() + 30
        while True:  # a message that is confirmed on arrival may still be in an inbox
            lines = (folder / "log").read_bytes().split(b"\n")[:-1]
            broken, counts = check(lines)
            if not broken or not all("lost" in each for each in broken) or time.monotonic() > deadline:
                return broken + ["not everything got through"] * (not drained), counts + run.faults
            time.sleep(1)
