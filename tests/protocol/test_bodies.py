"""What can be a body, and how a handler's type is enforced."""

import enum
import json
import math
import random
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID

import msgspec
import pydantic
import pytest
from support import PATIENCE

import simpleio
from simpleio.protocol.bodies import types
from simpleio.protocol.bodies.codec import Codec
from simpleio.protocol.limits import MAX_DEPTH
from simpleio.testing import pair

encode = Codec(1 << 20).encode
ID, DAY = UUID(int=1), date(2020, 1, 2)
Text, Whole, Real, Items, Table = (type("Sub", (base,), {}) for base in (str, int, float, list, dict))
Point = namedtuple("Point", "x y")
Level, Colour = enum.IntEnum("Level", "LOW"), enum.Enum("Colour", {"RED": "red"})
Word = enum.Enum("Word", {"A": "a"}, type=str)


@dataclass
class Box:
    item: Any


class Record(msgspec.Struct, rename="camel"):
    the_item: Any


class Model(pydantic.BaseModel):
    item: Any = None
    count: int = 0


@dataclass
class Counted:
    count: int


class CountedStruct(msgspec.Struct):
    count: Literal[1]


class CountedDict(TypedDict):
    count: int


KEYS = ["a", "é\n", "1", 1, -(10**30), True, None, 1.5, 1e16, 1e-5, -0.0, Text("t"), Whole(3), Real(2.5)]
KEYS += [Level.LOW, Word.A]
LEAVES = [*KEYS, False, "null", "😀", 5e-324, math.nan, -math.inf, ID, DAY, b"x", Colour.RED, Box(1), {1}]


def random_body(rng, depth=3):
    if not depth or rng.random() < 0.3:
        return rng.choice([*LEAVES, rng.random() * 10 ** rng.randint(-30, 30)])
    items = [random_body(rng, depth - 1) for _ in range(rng.randrange(4))]
    kind = rng.choice([list, tuple, Items, Point, dict, dict, Table, OrderedDict])
    if kind is Point:
        return Point(items, None)
    if not issubclass(kind, dict):
        return kind(items)
    body = kind(zip(rng.choice([rng.sample(KEYS, 3), "xyz"]), items, strict=False))
    if kind is OrderedDict and body:
        body.move_to_end(next(iter(body)))
    return body


@pytest.mark.parametrize("default", [None, repr, lambda value: {"was": [type(value).__name__]}])
def test_whatever_json_takes_keeps_its_value(default):
    rng, codec, taken = random.Random(1), Codec(1 << 20, default), 0
    for _ in range(5000):
        body = random_body(rng)
        try:
            expected = json.dumps(body, allow_nan=False, default=default)
        except TypeError:
            continue
        except ValueError:
            with pytest.raises(ValueError, match="NaN"):
                codec.encode(body)
            continue
        taken += 1
        assert repr(json.loads(codec.encode(body))) == repr(json.loads(expected))  # with order and types
    assert taken > 2000


def test_richer_types():
    body = [
        Box({ID: DAY}),
        Record(Decimal("9.50")),
        Box(Model(item=DAY)),
        {Colour.RED: {b"x"}},
        Box(Text("t")),
    ]
    assert json.loads(encode(body)) == [
        {"item": {str(ID): "2020-01-02"}},
        {"theItem": "9.50"},
        {"item": {"item": "2020-01-02", "count": 0}},
        {"red": ["eA=="]},
        {"item": "t"},
    ]
    for bad in (object(), Box(object()), {(1, 2): 3}):
        with pytest.raises(TypeError):
            encode(bad)


def test_json_default_is_asked_first_and_may_decline():
    codec = Codec(1000, lambda value: date.toordinal(value))
    assert json.loads(codec.encode([DAY, ID, Box(DAY)])) == [737426, str(ID), {"item": 737426}]


@pytest.mark.parametrize("number", [math.nan, math.inf, Real("-inf"), Decimal("NaN")])
def test_nan_and_infinity_are_refused_everywhere(number):
    for body in (
        number,
        [number],
        {number: 1},
        {number},
        Box([number]),
        Record(number),
        Model(item=[number]),
    ):
        with pytest.raises(ValueError, match="NaN"):
            encode(body)


@pytest.mark.parametrize("limit", [1000, 1_000_000])
def test_a_dataclass_that_contains_itself_is_refused_without_pydantic(limit):
    program = f"""
import dataclasses, sys, simpleio
from simpleio.protocol.bodies.codec import Codec
sys.setrecursionlimit({limit})
box = dataclasses.make_dataclass("Box", ["item"])(None)
box.item = [box]
try:
    Codec(1000).encode(box)
except simpleio.MessageTooLarge:
    print("pydantic" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=30).strip() == b"False"


@pytest.mark.parametrize("kind", [Counted, CountedStruct, CountedDict, Model])
def test_a_handler_gets_its_type_or_does_not_run(kind, caplog):
    seen = []
    with pair(user=ID) as (server, client):
        server.on("one", body=kind)(lambda message: seen.append(message.body))
        client.on(body=list[kind])(lambda message: seen.extend(message.body))
        for send in (lambda body: client.send(body, "one"), lambda body: server.send(ID, [body], "any")):
            send(kind(count=1)).result(PATIENCE)
            for secret in ("s3cret", [987654], *[987654] * (kind is CountedStruct)):
                with pytest.raises(simpleio.RemoteError, match=r"does not fit.*count") as caught:
                    send({"count": secret}).result(PATIENCE)
                assert str(secret) not in str(caught.value) + caplog.text
        assert server.online() == [str(ID)]
    assert seen == [kind(count=1)] * 2


@pytest.mark.parametrize("kind", [Exception, list[Exception], "Order", 5, Counted | Box])
def test_a_type_that_cannot_be_used_raises_at_once(kind):
    with pytest.raises(TypeError, match="cannot be used"):
        simpleio.Client("http://127.0.0.1:9/").on(body=kind)


def test_a_reject_logs_no_traceback(caplog):
    with pair() as (server, client):

        @server.on()
        def refuse(message):
            raise simpleio.Reject("no such host")

        assert isinstance(client.send().exception(PATIENCE), simpleio.RemoteError)
    assert "no such host" in caplog.text
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {"a": inner}])
def test_nesting_around_long_text_is_measured_exactly(wrap):
    codec, body = Codec(1 << 20), "x" * 100_000
    for _ in range(MAX_DEPTH):
        body = wrap(body)
    assert codec.decode(msgspec.Raw(codec.encode(body))) == body
    with pytest.raises(simpleio.MessageTooLarge):
        codec.decode(msgspec.Raw(json.dumps(wrap(body)).encode()))


@pydantic.dataclasses.dataclass
class Checked:
    count: int = pydantic.Field(gt=0)


@dataclass
class Constrained:
    counts: list[Annotated[int, pydantic.Field(gt=0)]]


@pytest.mark.parametrize("kind", [Checked, list[Checked], Constrained, dict[str, Constrained]])
def test_a_type_whose_checks_would_be_skipped_is_refused(kind):
    with pytest.raises(TypeError, match="pydantic model"):
        types.decoder(kind)


@pytest.mark.parametrize("text", [b'["NaN"]', b'["-Infinity"]'])
def test_a_decimal_that_is_no_number_is_refused(text):
    with pytest.raises(simpleio.ProtocolError, match="NaN and infinity"):
        Codec(100).decode(msgspec.Raw(text), types.decoder(list[Decimal]))


def test_a_default_that_is_not_finite_is_no_fault():
    @dataclass
    class Offer:
        price: Decimal
        cap: Decimal = Decimal("Infinity")

    assert types.decoder(Offer)(b'{"price": "1"}') == Offer(Decimal(1))
