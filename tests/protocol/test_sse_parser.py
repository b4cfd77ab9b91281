"""The event-stream format."""

import itertools
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import simpleio
from simpleio.wrangler import SSEParser, SSEvent, encode_event

seeded = settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=[HealthCheck.too_slow]
)


def parse(*chunks, **options):
    parser = SSEParser(**options)
    return [(e.type, e.data, e.last_event_id) for chunk in chunks for e in parser.feed(chunk)]


def bytewise(data):
    return [data[n : n + 1] for n in range(len(data))]


RULES = {
    "one BOM": (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n", [("message", "a", "")]),
    "two BOMs": (b"\xef\xbb\xbf\xef\xbb\xbfdata: a\n\n", []),
    "comments": (b": one\n:\n\ndata: a\n:data: b\n\n", [("message", "a", "")]),
    "no colon": (b"data\n\ndata\ndata\n\n", [("message", "", ""), ("message", "\n", "")]),
    "one space": (b"data:a: b\ndata: c\ndata:  d \n\n", [("message", "a: b\nc\n d ", "")]),
    "id persists": (b"id: 1\n\ndata: a\n\nid\ndata: b\n\n", [("message", "a", "1"), ("message", "b", "")]),
    "id with NUL": (b"id: 1\nid: 2\0\ndata: a\n\n", [("message", "a", "1")]),
    "unknown fields": (b"Data: x\ndata : x\n data: x\nfoo: x\ndata: a\n\n", [("message", "a", "")]),
    "type resets": (b"event: x\nevent: y\ndata: a\n\ndata: b\n\n", [("y", "a", ""), ("message", "b", "")]),
    "type alone": (b"event: x\n\nevent:\n\n", [("x", "", "")]),
    "invalid UTF-8": (b"data: \xff\xe2\x82\n\n", [("message", "\ufffd\ufffd", "")]),
    "unfinished": (b"data: a\n\ndata: b\n", [("message", "a", "")]),
    "line ends": (b"data: a\rdata: b\r\ndata: c\n\r", [("message", "a\nb\nc", "")]),
    "not line ends": (
        "data: \u2028\x85\x0b\x0c\x1c\n\n".encode(),
        [("message", "\u2028\x85\x0b\x0c\x1c", "")],
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_the_whatwg_rules(rule):
    stream, events = RULES[rule]
    assert parse(stream) == parse(*bytewise(stream)) == events


def test_retry():
    parser = SSEParser()
    parser.feed("retry: 250\nretry: 1s\nretry: -1\nretry: ٣\nretry:\n".encode())
    assert parser.retry == 250


PIECES = [
    "data",
    "event",
    "id",
    ":",
    ": ",
    " ",
    "\n",
    "\r",
    "\r\n",
    "\n\n",
    "x",
    "é",
    "😀",
    "\u2028",
    "\0",
    "\ufeff",
]
streams = st.lists(st.sampled_from([piece.encode() for piece in PIECES] + [b"\xf0\x9f"]), max_size=60).map(
    b"".join
)


@seeded
@given(streams, st.lists(st.integers(0, 150)))
def test_every_chunking_gives_the_same_events(stream, cuts):
    stream = b"data: " + stream + b"\n\n"
    chunks = [stream[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert parse(*chunks) == parse(*bytewise(stream)) == parse(stream) != []


texts = st.text() | st.lists(st.sampled_from(PIECES)).map("".join)


@seeded
@given(texts, texts, texts)
def test_any_text_survives_and_forges_nothing(data, type, id):
    assert parse(encode_event(data)) == [("message", re.sub("\r\n?", "\n", data), "")]
    if re.search("[\r\n]", type + id) or "\0" in id:
        with pytest.raises(ValueError, match="one line"):
            encode_event("", type, id)
    else:
        assert SSEParser().feed(encode_event("x", type, id)) == [SSEvent(type or "message", "x", id)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", [b"x" * 32_000_000, b"x\ndata: " * 2_000_000], ids=["one line", "many lines"]
)
def test_a_huge_event_in_small_reads(line):
    """Quadratic work would not end within the test's timeout."""
    stream = b"data: " + line + b"\n\n"
    [(_, data, _)] = parse(*(stream[n : n + 100] for n in range(0, len(stream), 100)))
    assert data == line.decode().replace("data: ", "")


@pytest.mark.parametrize("split", [lambda data: [data], bytewise])
def test_the_limit_counts_bytes_of_data(split):
    fits = "é" * 20 + "\n" + "x" * 59
    assert len(parse(*split((encode_event(fits) + b": ping\n" * 50) * 3), max_event_size=100)) == 3
    for stream in (encode_event(fits + "x"), b"data\n" * 102, b"x" * 200, b"event: " + b"x" * 200 + b"\n"):
        with pytest.raises(simpleio.MessageTooLarge):
            parse(*split(stream), max_event_size=100)
