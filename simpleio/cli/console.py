"""Data to stdout, status to stderr, and how a command ends."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any

import msgspec

from .. import Message

DONE, UNCONFIRMED, MISTAKE, CLOSED_PIPE = 0, 1, 2, 141

_writing = threading.Lock()
_encoder = msgspec.json.Encoder()


class Stop(KeyboardInterrupt):
    """Ends the work as Ctrl-C does. Its argument is a signal's number."""


class OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _status(record.getMessage() + (f": {record.exc_info[1]}" if record.exc_info else ""))


def _status(text: str) -> str:
    """The other side's words may be in it, so it carries no control character to the terminal."""
    return "simpleio: " + "".join([c if c.isprintable() else " " for c in text])


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(_status(text), file=sys.stderr, flush=True)


def write(values: Iterable[Any]) -> None:
    """Write JSON Lines, past any buffer. Raises OSError."""
    data = memoryview(_encoder.encode_lines(values))
    with _writing:
        while data:
            data = data[os.write(1, data) :]


def record(message: Message) -> dict[str, Any]:
    return {"id": message.id, "event": message.event, "date": message.date, "body": message.body}


class Service:
    """A command that runs until it is stopped."""

    def __init__(self) -> None:
        self._ended = threading.Event()
        self._failure: OSError | None = None

    def end(self, failure: OSError | None = None) -> None:
        self._failure = self._failure or failure
        self._ended.set()

    def wait(self) -> int:
        with contextlib.suppress(KeyboardInterrupt):
            while not self._ended.wait(1):  # a signal may land on another thread
                pass
        if self._failure is not None:
            logging.disable()  # whatever follows is only its consequence
            raise self._failure
        return DONE
