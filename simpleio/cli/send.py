"""``simpleio send``: messages up, replies out."""

import argparse
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from .. import Client
from .._system.threads import join, spawn
from ..options import message as check_message
from . import arguments, bodies
from .bodies import SentLines
from .console import DONE, UNCONFIRMED, say, write

SLICE, SLICES = 100, 1000  # how far the input may run ahead of the replies that are printed


def add_to(commands: Any) -> None:
    parser = commands.add_parser("send", help="send messages to a server, and print the replies")
    arguments.for_client(parser)
    arguments.for_input(parser)
    arguments.for_uplink(parser, "give up when nothing is confirmed for this long")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    check_message(options.event, None)
    bodies.read_file(options)
    client = arguments.client(options, receive=False, outbox=options.outbox, queue_timeout=1e9)
    feed = _Feed(client, options)
    try:
        with _progress(options) as show:
            feed.follow(show)
    except TimeoutError as error:
        feed.cause = str(error)
    except (KeyboardInterrupt, BrokenPipeError) as error:
        feed.cause = "stdout was closed" if isinstance(error, OSError) else "interrupted"
        raise
    except Exception as error:
        feed.cause = feed.cause or str(error)
        raise
    finally:
        feed.finish()
    return UNCONFIRMED if feed.cause else DONE


class _Feed:
    """A thread reads and sends, so that replies are printed while the input is still open."""

    def __init__(self, client: Client, options: argparse.Namespace) -> None:
        self._client = client
        self._options = options
        self._batches: queue.Queue[SentLines | Exception | None] = queue.Queue(SLICES)
        self._reader: threading.Thread | None = None
        self._read_to = 0
        self._reading = True
        self.cause = ""

    def _read(self) -> None:
        send_many = partial(self._client.send_many, event=self._options.event)
        try:
            for batch in bodies.send_all(self._options, send_many):
                self._read_to = batch[-1][0]
                for start in range(0, len(batch), SLICE):
                    self._batches.put(batch[start : start + SLICE])
        except Exception as error:
            self._batches.put(error)
        else:
            self._reading = False
            self._batches.put(None)

    def follow(self, show: Callable[[list[Any], int], None]) -> None:
        self._client.connect()
        self._reader = spawn("input", self._read)
        while isinstance(batch := self._next(), list):
            replies: list[Any] = []
            for number, delivery in batch:
                if not delivery.done():
                    show(replies, 0)
                    replies = []
                    self._wait(delivery.exception)
                if (error := delivery.exception()) is not None:
                    self.cause = f"{bodies.where(number, self._options)}: {error}"
                    say(self.cause)
                elif (reply := delivery.result()) is not None:
                    replies.append(reply)
            show(replies, len(batch))
        self._wait(self._flush)  # what an earlier run left in the outbox
        if batch is not None:
            raise batch

    def _next(self) -> SentLines | Exception | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._batches.get(timeout=1)  # a signal may land on another thread

    def _flush(self, timeout: float) -> None:
        if not self._client.flush(timeout):
            raise TimeoutError

    def _wait(self, wait: Callable[[float], object]) -> None:
        confirmed, since = -1, 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                wait(0.1)
                return
            stats = self._client.stats()
            if stats["confirmed"] > confirmed:
                confirmed, since = stats["confirmed"], time.monotonic() - 0.1
            if getattr(stats["last_error"], "status", None) == 401 and not stats["connected"]:
                raise TimeoutError(f"{stats['last_error']}; check SIMPLEIO_TOKEN")
            if time.monotonic() > since + self._options.timeout:
                why = stats["last_error"] or "no answer"
                raise TimeoutError(f"nothing was confirmed for {self._options.timeout:g} s: {why}")

    def finish(self) -> None:
        logging.disable()  # the line below says what the client would log
        left = len(self._client.close(0 if self.cause else 5))
        stats = self._client.stats()
        if missing := stats["failed"] + stats["refused"]:
            self.cause = self.cause or "an earlier run's messages failed"
            text = f"{missing} of {stats['confirmed'] + stats['failed']} not confirmed: {self.cause}"
            if left and self._options.outbox:
                text += f"; {left} stay in {self._options.outbox}"
            join([self._reader], 0.2)  # it may be about to note a batch that it has just queued
            if self._reading and self._options.body is None:
                text += f"; the input after line {self._read_to} was not sent"
            say(text)


@contextlib.contextmanager
def _progress(options: argparse.Namespace) -> Iterator[Callable[[list[Any], int], None]]:
    """Gives a function that prints replies, and counts messages as done."""
    if options.body is not None or os.isatty(0) or not os.isatty(2) or not find_spec("tqdm"):
        yield lambda replies, done: write(replies)
        return
    from tqdm import tqdm

    def show(replies: list[Any], done: int) -> None:
        if replies:
            bar.clear()
            write(replies)
        bar.update(done)

    with tqdm(unit=" messages", unit_scale=True) as bar:
        yield show
