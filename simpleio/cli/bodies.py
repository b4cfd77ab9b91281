"""The messages that a command is given, as its argument or as lines of stdin."""

import argparse
import codecs
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from .. import Delivery, Error, QueueFull
from ..protocol.bodies import require_shallow
from ..protocol.limits import MAX_MESSAGE
from .console import say

Lines = list[tuple[int, str]]  # each with its number, which is 0 for an argument


def parse(text: str, as_json: bool) -> Any:
    try:
        return msgspec.json.decode(require_shallow(text.encode())) if as_json else text
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except msgspec.MsgspecError as error:
        raise ValueError(f"it is not one whole JSON value: {error}") from None


def where(number: int) -> str:
    return f"line {number}" if number else "BODY"


def send_all(
    options: argparse.Namespace, send_many: Callable[[list[Any]], list[Delivery]]
) -> Iterator[list[tuple[int, Delivery]]]:
    """Send what has come so far as one batch, again and again. A bad line raises, after those before it."""

    def send(lines: Lines) -> Iterator[list[tuple[int, Delivery]]]:
        try:
            deliveries = send_many([parse(text, options.json) for _, text in lines])
        except (ValueError, Error) as error:
            # After any other failure the batch may be stored, so its halves must not be sent again.
            if len(lines) == 1 or not isinstance(error, ValueError | QueueFull):
                why = "it is not UTF-8 text: save it as UTF-8" if isinstance(error, UnicodeError) else error
                kind = ValueError if isinstance(error, ValueError) else type(error)
                raise kind(f"{where(lines[0][0])}: {why}") from None
            yield from send(lines[: len(lines) // 2])
            yield from send(lines[len(lines) // 2 :])
        else:
            yield [(number, delivery) for (number, _), delivery in zip(lines, deliveries, strict=True)]

    for lines in filter(None, _read()) if options.body is None else [[(0, options.body)]]:
        yield from send(lines)


def _read() -> Iterator[Lines]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("surrogateescape"), True)
    number, rest = 1, ""
    if os.isatty(0):
        say("type one message a line; Ctrl-D ends")
    while chunk := os.read(0, 1 << 16):
        *lines, rest = (rest + decoder.decode(chunk)).split("\n")
        yield [line for line in enumerate(lines, number) if line[1].strip()]
        number += len(lines)
        if len(rest) > MAX_MESSAGE:
            raise ValueError(f"line {number}: it is longer than the limit of {MAX_MESSAGE} bytes")
    lines = (rest + decoder.decode(b"", True)).split("\n")
    yield [line for line in enumerate(lines, number) if line[1].strip()]
