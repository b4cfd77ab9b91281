"""Data to stdout, status to stderr, and how a command ends."""

import contextlib
import json
import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from .. import Message, TopicMessage

DONE, UNCONFIRMED, MISTAKE, CLOSED_PIPE = 0, 1, 2, 141

_writing = threading.Lock()
_encoder = msgspec.json.Encoder()


class Stop(KeyboardInterrupt):
    """Ends the work as Ctrl-C does, with SIGTERM's status."""


class OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _status(record.getMessage() + (f": {record.exc_info[1]}" if record.exc_info else ""))


@contextlib.contextmanager
def standard_streams() -> Iterator[None]:
    """Keep a closed stream from being mistaken for another file, or from changing the exit status."""
    for number, mode in enumerate([os.O_WRONLY, os.O_RDONLY, os.O_WRONLY]):
        try:
            os.fstat(number)
        except OSError:
            os.open(os.devnull, mode)  # takes its number; stdin and stdout still fail when they are used
    try:
        yield
    finally:
        for stream in filter(None, [sys.stdout, sys.stderr]):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _status(text: str) -> str:
    """The other side's words may be in it, so it carries no control character to the terminal."""
    return "simpleio: " + "".join([c if c.isprintable() else " " for c in text])


def say(text: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            # In one write, or another thread's log line could come before the newline.
            print(f"{_status(text)}\n", end="", file=sys.stderr, flush=True)


def escaped(text: str) -> str:
    """With JSON's escapes for whatever a terminal might obey, such as controls and bidi overrides."""
    if text.isprintable():
        return text
    return "".join([c if c.isprintable() else json.dumps(c)[1:-1] for c in text])


def write(values: Iterable[Any]) -> None:
    """Write JSON Lines, past any buffer. Even a pipe may end at a terminal. Raises OSError."""
    write_text("\n".join(map(escaped, _encoder.encode_lines(values).decode().split("\n"))))


def write_text(text: str) -> None:
    data = memoryview(text.encode())
    with _writing:
        while data:
            data = data[os.write(1, data) :]


def record(message: Message) -> dict[str, Any]:
    fields = {"id": message.id, "event": message.event, "date": message.date, "body": message.body}
    if isinstance(message, TopicMessage):
        fields.update(key=message.key, position=message.position, ttl=message.ttl)
    return fields


class Service:
    """A command that runs until it is stopped."""

    def __init__(self) -> None:
        self._ended = threading.Event()
        self._failure: Exception | None = None

    def end(self, failure: Exception | None = None) -> None:
        if failure is not None:
            logging.disable()  # whatever follows is only its consequence
        self._failure = self._failure or failure
        self._ended.set()

    def wait(self, ready: str = "") -> int:
        """Once ``ready`` has been said, a signal is the normal end."""
        with contextlib.suppress(KeyboardInterrupt):
            if ready:
                say(ready)
            while not self._ended.wait(1):  # a signal may land on another thread
                pass
        if self._failure is not None:
            raise self._failure
        return DONE
