"""Turns the bytes of a streamed response into the bodies of its events.

Invariant: only a whole event is given out, and exactly as it was sent. A response that is not chunked ends
when its connection does, so only an unfinished event shows that it was cut.
"""

import codecs
from collections.abc import Iterable, Iterator

from ...errors import MessageTooLarge, ProtocolError, TransportError
from ...protocol.sse import EVENT_STREAM, SSEParser


def is_event_stream(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower() == EVENT_STREAM


def event_bodies(chunks: Iterable[bytes], max_size: int) -> Iterator[bytes]:
    """Raises ProtocolError for an event that is too large or not text, and TransportError for a cut one."""
    parser = SSEParser(max_size)
    check_text = codecs.getincrementaldecoder("utf-8")().decode  # the parser would replace bad bytes
    for chunk in chunks:
        try:
            check_text(chunk)
            events = parser.feed(chunk)
        except UnicodeDecodeError:
            raise ProtocolError("an event of the response is not UTF-8") from None
        except MessageTooLarge:
            raise ProtocolError(f"an event of the response is larger than {max_size} bytes") from None
        for event in events:
            if event.type == "message":
                yield event.data.encode()
    if parser.unfinished:
        raise TransportError("the response was cut in the middle of an event")
