"""The messages that a command is given, as its argument, as a file or as lines of stdin."""

import argparse
import codecs
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from .. import Delivery, Error, QueueFull
from ..protocol.bodies.codec import require_shallow
from ..protocol.limits import MAX_MESSAGE
from .console import say

T = TypeVar("T")

Lines = list[tuple[int, str]]  # each with its number, which is 0 for an argument or a file
SentLines = list[tuple[int, Delivery]]  # likewise

MAX_FILE = 32 * MAX_MESSAGE  # characters of JSON, whose indentation is not sent
NOT_UTF8 = "it is not UTF-8 text: save it as UTF-8"
TOO_LONG = f"it is longer than the limit of {MAX_MESSAGE} bytes"


class NotJson(ValueError):
    pass


def parse(text: str, as_json: bool) -> Any:
    try:
        return msgspec.json.decode(require_shallow(text.encode())) if as_json else text
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except msgspec.MsgspecError as error:
        raise NotJson(f"it is not one whole JSON value: {error}") from None


def where(number: int, options: argparse.Namespace) -> str:
    return f"line {number}" if number else options.file or "BODY"


def read_file(options: argparse.Namespace) -> None:
    """Make the text of ``--file`` the BODY, with no BOM and with plain newlines."""
    if options.file is None:
        return
    if options.body is not None:
        raise ValueError("give BODY or --file, not both")
    longest = MAX_FILE if options.json else MAX_MESSAGE
    try:
        with open(options.file, encoding="utf-8-sig") as file:
            options.body = file.read(longest + 1)
    except UnicodeError:
        raise ValueError(f"{options.file}: {NOT_UTF8}") from None
    if len(options.body) > longest:
        raise ValueError(f"{options.file}: {TOO_LONG}")


def _explain(error: Exception, number: int, text: str) -> str:
    if isinstance(error, UnicodeError):
        return NOT_UTF8
    opens_document = text.lstrip().startswith(("{", "[")) and text.rstrip().endswith(("{", "[", ","))
    if number and opens_document and isinstance(error, NotJson):
        return f"{error}; to send a document of several lines as one body, use --file PATH"
    return str(error)


def send_all(
    options: argparse.Namespace, send_many: Callable[[list[Any]], list[T]]
) -> Iterator[list[tuple[int, T]]]:
    """Send what has come so far as one batch, again and again. A bad line raises, after those before it."""

    def send(lines: Lines) -> Iterator[list[tuple[int, T]]]:
        try:
            deliveries = send_many([parse(text, options.json) for _, text in lines])
        except (ValueError, Error) as error:
            # After any other failure the batch may be stored, so its halves must not be sent again.
            if len(lines) == 1 or not isinstance(error, ValueError | QueueFull):
                kind = ValueError if isinstance(error, ValueError) else type(error)
                raise kind(f"{where(lines[0][0], options)}: {_explain(error, *lines[0])}") from None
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
            raise ValueError(f"line {number}: {TOO_LONG}")
    lines = (rest + decoder.decode(b"", True)).split("\n")
    yield [line for line in enumerate(lines, number) if line[1].strip()]
