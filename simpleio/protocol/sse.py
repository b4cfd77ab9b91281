"""The event-stream format, to and from bytes. Pure."""

from msgspec import Struct

from .. import options
from ..errors import MessageTooLarge

EVENT_STREAM = "text/event-stream"
MAX_EVENT_SIZE = 64 << 20
_FIELD_NAME = 16  # bytes that a line may have besides its value


class SSEvent(Struct, gc=False):
    """``last_event_id`` is the latest ``id`` in the stream, or empty."""

    type: str
    data: str
    last_event_id: str = ""


def encode_event(data: str, type: str = "message", id: str | None = None) -> bytes:
    """Each line break in ``data`` arrives as a line feed. One in ``type`` or ``id`` raises ``ValueError``."""
    if not isinstance(data, str):
        raise TypeError(f"an event's data must be a string, not {data.__class__.__name__}")
    head = "" if type == "message" else _field("event", type)
    if id is not None:
        head += _field("id", id)
    if "\r" in data:
        data = data.replace("\r\n", "\n").replace("\r", "\n")
    data = data.replace("\n", "\ndata: ")
    return f"{head}data: {data}\n\n".encode()


def _field(name: str, value: str) -> str:
    if "\n" in value or "\r" in value or (name == "id" and "\0" in value):
        raise ValueError(
            f"an event's type and id must be one line each, and its id have no NUL: {value!r:.60}"
        )
    return f"{name}: {value}\n"


class SSEParser:
    """Follows the WHATWG rules, but also gives an event that has a type and no data.

    ``retry`` is the stream's latest reconnection time, in milliseconds, or None.
    """

    def __init__(self, max_event_size: int = MAX_EVENT_SIZE) -> None:
        self._limit = options.count("max_event_size", max_event_size)
        self.retry: int | None = None
        self._first = True
        self._after_cr = False
        self._line = bytearray()  # unfinished
        self._type = self._id = ""
        self._data: list[str] = []  # of the unfinished event, one piece for each chunk
        self._data_size = 0

    @property
    def unfinished(self) -> bool:
        """Whether part of an event has been fed."""
        return bool(self._line or self._type or self._data)

    def feed(self, chunk: bytes) -> list[SSEvent]:
        """The events that ``chunk`` completes.

        Raises ``MessageTooLarge`` once an event's data, or any one line, is past ``max_event_size`` bytes.
        """
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = chunk.rfind(b"\n") + 1
        events = self._take_lines(chunk, end) if end else []
        self._line += chunk[end:]
        self._check(len(self._line) - _FIELD_NAME)
        return events

    def _take_lines(self, chunk: bytes, end: int) -> list[SSEvent]:
        risky = self._data_size + len(self._line) + end > self._limit
        start = chunk.index(b"\n")
        self._line += chunk[:start]  # the first line may be long, and is not searched again
        lines = chunk[start : end - 1].decode(errors="replace").split("\n")
        lines[0] = self._line.decode(errors="replace")
        self._line.clear()
        if self._first:
            self._first, lines[0] = False, lines[0].removeprefix("\ufeff")
        events = self._parse(lines)
        if risky:
            self._check(max(len(line.encode()) for line in lines) - _FIELD_NAME)
            self._check(max([self._data_size - 1, *(len(event.data.encode()) for event in events)]))
        return events

    def _parse(self, lines: list[str]) -> list[SSEvent]:
        events = []
        type, id, data, earlier = self._type, self._id, [], self._data
        for line in lines:
            if line:
                name, _, value = line.partition(": ")
                if ":" in name:
                    name, _, value = line.partition(":")
                if name == "data":
                    data.append(value)
                elif name == "event":
                    type = value
                elif name == "id":
                    if "\0" not in value:
                        id = value
                elif name == "retry" and value.isascii() and value.isdecimal() and len(value) < 100:
                    self.retry = int(value)
            elif data or type or earlier:
                if earlier:
                    data, self._data_size = earlier + data, 0
                    earlier.clear()
                events.append(SSEvent(type or "message", "\n".join(data), id))
                type = ""
                data.clear()
        self._type, self._id = type, id
        if data:
            earlier.append("\n".join(data))
            self._data_size += len(earlier[-1].encode()) + 1
        return events

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise MessageTooLarge(f"an event is larger than {self._limit} bytes")
