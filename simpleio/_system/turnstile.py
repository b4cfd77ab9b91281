"""Keeps a server's threads that send in loops from queueing for the memory store's lock.

A thread that waits for a lock is given it while it still lacks the interpreter. The running thread then has
to wait in its turn, and from then on every message costs a thread switch: 16 senders would run at a third of
one's speed. A thread that finds another inside sleeps for a moment instead, which lets that one finish.

This is only a courtesy, and a short one. It excludes nobody, so whatever runs inside still needs its locks.
"""

import time

PAUSE_S = 1e-4
PAUSES = 20  # at most


class Turnstile:
    """For work that takes microseconds. It is no context manager, which would cost each send 0.2 µs more."""

    __slots__ = ("_busy",)

    def __init__(self) -> None:
        self._busy = False

    def enter(self) -> None:
        if self._busy:
            for _ in range(PAUSES):
                time.sleep(PAUSE_S)
                if not self._busy:
                    break
        self._busy = True

    def leave(self) -> None:
        """If an exception skips this, the only cost is one wait for the next thread."""
        self._busy = False
