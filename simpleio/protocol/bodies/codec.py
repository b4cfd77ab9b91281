"""Bodies to and from JSON, within the limits of size and nesting.

The encoder and the decoders recurse in C, and before Python 3.12 only the recursion limit stops them. At
its usual value that is enough, and costs nothing: we catch ``RecursionError``. In a program that has raised
the limit they would overflow the stack and kill the process, so there we measure the nesting first. JSON
from outside must therefore reach a decoder only through `Codec.decode`, `parse` or `require_shallow`.
"""

import codecs
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from ...errors import MessageTooLarge, ProtocolError
from ..limits import MAX_DEPTH, SAFE_RECURSION
from .values import is_plain, simplify

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_skip = msgspec.json.Decoder(Raw).decode
_TOO_DEEP = f"the body is nested more than {MAX_DEPTH} deep"
_ROOM = 3 * MAX_DEPTH  # each level may take a conversion or two


class Codec:
    def __init__(self, max_size: int, default: Callable[[Any], Any] | None = None) -> None:
        if default is not None and not callable(default):
            raise TypeError("json_default must be a function")
        self._max_size = max_size
        self._default = default

    def encode(self, body: Any) -> bytes:
        """Raises TypeError or ValueError for what is not JSON, and MessageTooLarge past a limit."""
        try:
            is_shallow = type(body) is str or type(body) is int or is_plain(body, MAX_DEPTH)
            data = _encode(body if is_shallow else simplify(body, self._default, _ROOM))
        except RecursionError:
            raise MessageTooLarge(f"{_TOO_DEEP}, or contains itself") from None
        if len(data) > self._max_size or (not is_shallow and len(data) > 2 * MAX_DEPTH):
            self._check(data)
        return data

    def encode_all(self, bodies: Iterable[Any]) -> list[bytes]:
        if isinstance(bodies, str | bytes | dict):
            raise TypeError(f"send_many takes a list of bodies, not one {type(bodies).__name__}")
        return [self.encode(body) for body in bodies]

    def decode(self, raw: Raw, decode: Callable[[Any], Any] = _decode) -> Any:
        """``decode`` may be one from `body_types`. A missing body counts as null."""
        size = len(raw)
        if size > 2 * MAX_DEPTH or size > self._max_size:
            self._check(raw)
        try:
            return decode(raw if size else b"null")
        except UnicodeError:
            raise ProtocolError("the body is not valid Unicode") from None
        except (ValueError, msgspec.MsgspecError) as error:
            raise ProtocolError(f"the body cannot be decoded: {error}") from None

    def _check(self, data: bytes | Raw) -> None:
        if len(data) > self._max_size:
            raise MessageTooLarge(f"the body has {len(data)} bytes, and the limit is {self._max_size}")
        if memoryview(data)[0] in b"[{" and _deeper_than(MAX_DEPTH, bytes(data)):
            raise MessageTooLarge(_TOO_DEEP)


_LONG = 1 << 14  # bytes
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def _opens_at_most(limit: int, data: bytes) -> bool:
    """Whether it has that few opening brackets. ``find`` crosses a megabyte in 0.06 ms, ``count`` in 0.6."""
    if len(data) < _LONG:
        return data.count(b"[") + data.count(b"{") <= limit
    for bracket in b"[{":
        at = -1
        while (at := data.find(bracket, at + 1)) >= 0:
            if (limit := limit - 1) < 0:
                return False
    return True


def _deeper_than(depth: int, data: bytes) -> bool:
    """Measures without recursion. Text whose many brackets do not pair up counts as too deep."""
    if _opens_at_most(depth, data):
        return False
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_SQUARE, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    for _ in range(depth):
        if not (brackets := brackets.replace(b"[]", b"")):  # each pass takes off one level
            return False
    return True


def _endangers_stack(data: bytes) -> bool:
    return sys.getrecursionlimit() > SAFE_RECURSION and _deeper_than(_CLIP, data)


def require_shallow(data: bytes) -> bytes:
    """Return JSON that any decoder may be given. Raises RecursionError where a decoder could crash."""
    if _endangers_stack(data):
        raise RecursionError(_TOO_DEEP)
    return data


def is_json(data: bytes) -> bool:
    """Whether it is exactly one JSON value, in UTF-8. It builds none."""
    try:
        _skip(require_shallow(data))
        data.decode()
    except (ValueError, RecursionError, msgspec.DecodeError):
        return False
    return True


def parse(decoder: "msgspec.json.Decoder[T]", data: bytes) -> T:
    """Decode a request or response whose bodies stay raw. Raises ProtocolError, which names the field."""
    data = data.removeprefix(codecs.BOM_UTF8)
    if _endangers_stack(data):
        data = _clip(data)
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except RecursionError:
            return decoder.decode(_clip(_spoil_surrogates(data)))
        except msgspec.DecodeError:
            return decoder.decode(_clip(_spoil_surrogates(data)) if b"\\u" in data else data)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ProtocolError(
            "a field is not valid Unicode" if isinstance(error, UnicodeError) else str(error)
        ) from None


# A lone surrogate or very deep nesting in one body stops the decoder for the whole document. These two
# rewrite such a body so that the document decodes, and the body is still refused when its turn comes.
_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE | re.DOTALL)
_NESTING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?|(\[+|\{)|([\]}]+)', re.DOTALL)
_CLIP = MAX_DEPTH + 10


def _spoil_surrogates(data: bytes) -> bytes:
    return _ESCAPE.sub(lambda match: b"\xff" if match[1] else match[0], data)


def _clip(data: bytes) -> bytes:
    """Replace each value that is nested below _CLIP with a zero."""
    kept, start, depth = [], 0, 0
    for match in _NESTING.finditer(data):
        before = depth
        if match[1]:
            depth += len(match[1])
            if before <= _CLIP < depth:
                kept.append(data[start : match.start() + _CLIP - before] + b"0")
        elif match[2]:
            depth -= len(match[2])
            if depth <= _CLIP < before:
                start = match.start() + before - _CLIP
    return b"".join(kept) + (data[start:] if depth <= _CLIP else b"")
