"""Real signals leak no lock of ours, and take none from its owner."""

import signal
import subprocess
import sys

import pytest
from support import PATIENCE

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")

INTERRUPTIBLE = """
import signal, threading
from simpleio._system.threads import Condition, new_lock

signal.signal(signal.SIGALRM, signal.default_int_handler)

def enter_for_ever(lock, seconds):
    signal.setitimer(signal.ITIMER_REAL, seconds)
    while True:
        with lock:
            pass

def interrupt(lock, seconds):
    try:
        enter_for_ever(lock, seconds)
    except KeyboardInterrupt:
        pass
"""


def run(program):
    """In a process of its own, because pytest-timeout may be using this one's timer."""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("make", ["new_lock()", "Condition()"])
def test_an_interrupt_leaves_the_lock_as_it_was(make):
    run(f"""{INTERRUPTIBLE}
lock = {make}
for n in range(500):
    interrupt(lock, (50 + n % 100) / 1e6)
    assert not lock._is_owned()
    with lock:
        interrupt(lock, (50 + n % 100) / 1e6)
        assert lock._is_owned()
    assert not lock._is_owned()
""")


def test_an_interrupted_wait_leaves_the_lock_with_its_owner():
    run(f"""{INTERRUPTIBLE}
lock, taken = new_lock(), threading.Event()
threading.Thread(target=lambda: (lock.acquire(), taken.set(), threading.Event().wait()), daemon=True).start()
taken.wait()
interrupt(lock, 0.05)
assert not lock.acquire(blocking=False)
""")


def test_greenlets_exclude_each_other():
    pytest.importorskip("gevent")
    run("""
from gevent import monkey, spawn
monkey.patch_all()
from simpleio._system.threads import new_lock

lock = new_lock()
with lock:
    assert not spawn(lock.acquire, blocking=False).get()
""")
