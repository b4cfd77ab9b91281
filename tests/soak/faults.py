"""What is done to the players. A fault that takes time yields the seconds until its next step."""

import os
import signal
import time
from contextlib import suppress
from itertools import chain, cycle

MORTAL = 2  # this many devices have outboxes, and are killed
TURN = 3  # seconds between two faults of a process or the store, at most
PAUSE, REVOCATION = 7, 3  # seconds
LONG = 12  # seconds. A shorter soak leaves out the faults that would outlast it.
SLOW = {"fatal message", "fatal message down", "worker paused", "failover"}
SETBACKS = ["store restored", "failover"]
ONCE = [*SETBACKS, "crowd", "fatal message", "fatal message down"]
AGAIN = [
    "worker killed",
    "worker paused",
    "login revoked",
    "fork",
    "device killed",
    "store interrupted",
    "rolling restart",
    "outbox cloned",
]


class Faults:
    def __init__(self, soak):
        self.soak, self.chance, self.note = soak, soak.chance, soak.note
        self.busy = set()  # workers that are paused or stopping, and revoked users

    def link(self):
        link = self.chance.choice(self.soak.links)
        kind = self.chance.choices(["cut", "stall", "refuse", "slow link"], [16, 2, 2, 1])[0]
        self.soak.faults[kind] += 1
        if kind == "slow link":
            link.upload_rate = 20_000
        else:
            getattr(link, kind)()
        yield self.chance.uniform(0, 0.5)
        link.upload_rate = None
        link.restore()

    def in_turn(self, seconds):
        """Each kind comes at least once."""
        soak = self.soak
        left_out = {*SETBACKS, "store interrupted"} - {*soak.store.faults}
        left_out |= (SLOW if seconds < LONG else set()) | (set() if soak.node else {"crowd"})
        once, again = ([kind for kind in kinds if kind not in left_out] for kinds in (ONCE, AGAIN))
        turns = max(len(once + again), int(seconds / TURN) - 2)
        for turn, kind in zip(range(1, turns + 1), chain(once, cycle(again)), strict=False):
            yield max(0, soak.started + min(TURN, seconds / (turns + 2)) * turn - time.monotonic())
            soak.faults[kind] += 1
            story = getattr(self, kind.replace(" ", "_"))()
            if kind in SETBACKS:  # the crowd's messages have no ttl
                yield from story
            else:
                (soak.folder / "restore-ahead").unlink(missing_ok=True)
                soak.begin(story)

    def signal(self, pid, number):
        with suppress(ProcessLookupError):  # a fatal message was quicker
            os.kill(pid, number)

    def a_worker(self):
        workers = self.soak.workers()
        return self.chance.choice([pid for pid in workers if pid not in self.busy] or workers)

    def worker_killed(self):
        self.note("killed", victim := self.a_worker())
        self.signal(victim, signal.SIGKILL)

    def worker_paused(self):
        victim, start = self.a_worker(), time.time()
        self.busy.add(victim)
        self.signal(victim, signal.SIGSTOP)
        yield PAUSE
        self.note("paused", victim, start)
        if victim in self.soak.workers():
            self.signal(victim, signal.SIGCONT)
        self.busy.discard(victim)

    def rolling_restart(self):
        for pid in self.soak.workers():
            if pid in self.soak.workers() and pid not in self.busy:
                self.busy.add(pid)
                self.note("stopped", pid)
                self.signal(pid, signal.SIGTERM)
                yield 0.5

    def fork(self):
        for device in self.soak.devices[MORTAL:]:
            device.send_signal(signal.SIGUSR1)

    def device_killed(self):
        soak, number = self.soak, self.chance.randrange(MORTAL)
        self.note("killed", soak.devices[number].pid)
        soak.programs.kill(soak.devices[number])
        soak.devices[number] = soak.start_device(number)

    def store_interrupted(self):
        self.soak.store.interrupt()

    def store_restored(self):
        return self.set_back(self.soak.store.restored())

    def failover(self):
        return self.set_back(self.soak.store.failover())

    def set_back(self, steps):
        copied = time.time()
        next(steps)
        has_copy = time.time()
        yield min(2, self.soak.load["seconds"] / 10)
        start = time.time()
        next(steps, None)
        self.note("restored", copied, start)
        self.note("undone", has_copy, start)

    def login_revoked(self):
        user = self.chance.choice([f"u{n}" for n in range(len(self.soak.links)) if f"u{n}" not in self.busy])
        self.busy.add(user)
        (mark := self.soak.folder / f"revoked-{user}").touch()
        start = time.time()
        yield REVOCATION
        self.note("revoked", user, start)
        mark.unlink()
        self.busy.remove(user)

    def outbox_cloned(self):
        soak = self.soak
        count, uri = soak.faults["outbox cloned"], self.chance.choice(soak.links).url
        soak.guests.append(soak.start("cloner", uri=uri, name=f"clone{count}", together=count % 2 == 0))

    def fatal_message(self):
        self.soak.guests.append(self.soak.start("killer", uri=self.soak.url))

    def fatal_message_down(self):
        """Its client is started again each time that it dies."""
        soak = self.soak
        soak.guests.append(sender := soak.start("killer_of_a_client"))
        victim = None
        while not soak.reached([sender], "finished"):
            if victim is None or victim.poll() is not None:
                victim = soak.start("victim", uri=soak.url)
            yield 0.2

    def crowd(self):
        """Known clients, for whom messages are waiting, all return at once."""
        soak = self.soak
        soak.visiting.append(soak.start_node(soak.url, soak.crowd, count=0, seconds=0, leave=True))
        while not soak.reached(soak.visiting, "finished"):
            yield 0.2
        soak.guests.append(greeter := soak.start("greeter", users=soak.crowd))
        while greeter.poll() is None and not soak.reached([greeter], "started"):
            yield 0.2
        soak.visiting.append(soak.start_node(soak.url, soak.crowd, count=2, seconds=0, leave=True))
