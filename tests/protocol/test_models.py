"""With one model at both ends, a handler gets an equal value or the message fails."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasGenerator,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    RootModel,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
    field_validator,
)
from support import PATIENCE

import simpleio
from simpleio.protocol.bodies import types
from simpleio.protocol.bodies.codec import Codec
from simpleio.testing import pair

encode = Codec(1 << 20).encode


def model(kind=int, default=0, **config):
    return create_model("Model", __config__=ConfigDict(**config), count=(kind, default))


def holding(kind, value):
    return model(kind, ...)(count=value)


def seven(default=0, **config):
    return model(int, default, **config).model_construct().model_copy(update={"count": 7})


def handled(value):
    return types.decoder(type(value))(encode(value))


class Renamed(BaseModel, frozen=True):
    kind: Literal["renamed"] = "renamed"
    count: int = Field(0, serialization_alias="Count")


class Plain(BaseModel):
    kind: Literal["plain"] = "plain"
    count: int = 0


class Longer(Plain):
    more: int = 0


class Tree(BaseModel):
    children: list["Tree"] = Field([], serialization_alias="Children")


class Computed(BaseModel, extra="forbid"):
    count: int = 0

    @computed_field(alias="Double")
    def double(self) -> int:
        return 2 * self.count


class Swapped(BaseModel):
    a: int = Field(0, serialization_alias="b")
    b: int = Field(0, serialization_alias="a")


@dataclass
class Inner:
    count: Annotated[int, Field(serialization_alias="Count")] = 0


class Pair(NamedTuple):
    number: int
    renamed: Renamed


SEVEN = Renamed(count=7)
Revealed = Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value, when_used="json")]
EQUAL = {
    "alias": seven(Field(0, alias="n")),
    "serialization alias": seven(Field(0, serialization_alias="n")),
    "validation alias": seven(Field(0, validation_alias="n")),
    "both, and required": seven(Field(validation_alias="n", serialization_alias="m"), extra="forbid"),
    "choices": seven(Field(0, validation_alias=AliasChoices("n", "m"))),
    "path": seven(Field(0, validation_alias=AliasPath("a", "b"))),
    "by name": seven(Field(0, validation_alias="n"), populate_by_name=True),
    "generated for writing": seven(alias_generator=AliasGenerator(serialization_alias=str.upper)),
    "generated for reading": seven(alias_generator=AliasGenerator(validation_alias=str.upper)),
    "nested": holding(dict[str, list[Renamed | None]], {"a": [None, SEVEN, SEVEN]}),
    "tuple": holding(tuple[Plain, Renamed], (Plain(count=1), SEVEN)),
    "named tuple": holding(Pair, Pair(1, SEVEN)),
    "set": holding(set[Renamed], {SEVEN, Renamed(count=8)}),
    "tagged union": holding(Annotated[Plain | Renamed, Field(discriminator="kind")], SEVEN),
    "dataclass": holding(Inner, Inner(7)),
    "root": RootModel[list[Renamed]]([SEVEN]),
    "recursive": Tree(children=[Tree(children=[Tree()])]),
    "computed": Computed(count=7),
    "deferred": seven(Field(0, serialization_alias="n"), defer_build=True),
    "excluded at its default": model(int, Field(0, exclude=True))(),
    "revealed secret": holding(Revealed, "s3cret"),
}
CHANGED = {
    "secret": holding(SecretStr, "s3cret"),
    "nested secret": holding(list[SecretBytes], [b"s3cret"]),
    "secret in Any": holding(Any, {"a": SecretStr("s3cret")}),
    "secret whose mask is invalid": holding(Annotated[SecretStr, Field(max_length=6)], "s3cret"),
    "excluded": seven(Field(0, exclude=True)),
    "swapped aliases": Swapped(a=7),
    "path inside its own name": seven(Field(0, validation_alias=AliasPath("count", "a"))),
    "lossy serializer": holding(Annotated[float, PlainSerializer(round)], 7.5),
    "validator that changes it again": holding(Annotated[int, AfterValidator(lambda n: n + 1)], 7),
    "subclass": holding(Plain, Longer(more=7)),
    "bytes": model(bytes, ser_json_bytes="base64")(count=b"abc"),
}
UNREADABLE = {
    "excluded and required": seven(Field(exclude=True)),
    "path into a list": seven(Field(0, validation_alias=AliasPath("a", 1))),
    "union with no tag": holding(Plain | Renamed, SEVEN),
}


@pytest.mark.parametrize("name", EQUAL)
def test_a_model_arrives_equal_and_travels_as_pydantic_writes_it(name):
    value = EQUAL[name]
    assert handled(value) == value
    assert json.loads(encode(value)) == value.model_dump(mode="json", by_alias=True)


@pytest.mark.parametrize("name", CHANGED)
def test_a_model_that_would_arrive_changed_is_not_sent(name):
    with pytest.raises(TypeError, match="would arrive") as caught:
        encode({"inside": [CHANGED[name]]})
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_model_that_cannot_read_itself_goes_only_to_plain_handlers(name):
    value = UNREADABLE[name]
    assert json.loads(encode(value)) == value.model_dump(mode="json", by_alias=True)
    with pytest.raises(simpleio.ProtocolError, match="does not fit"):
        handled(value)


def test_names_that_a_model_reads_keep_their_meaning():
    class Person(BaseModel):
        name: str = Field("", validation_alias="title")
        login: str = Field("", validation_alias="name")

    decode = types.decoder(Person)
    assert decode(b'{"name": "a"}').model_dump() == {"name": "", "login": "a"}
    assert decode(b'{"name": "a", "login": "b"}').login == "a"


def test_a_field_of_any_type_gets_plain_values():
    value = holding(Any, [date(2020, 1, 2), {1: (2,)}, SEVEN])
    assert handled(value).count == ["2020-01-02", {"1": [2]}, {"kind": "renamed", "Count": 7}]


def test_an_iterable_field_is_sent_whole():
    assert encode(holding(Iterable[int], iter([1, 2]))) == b'{"count":[1,2]}'


def test_a_model_may_name_a_class_that_is_defined_after_its_handler():
    early = model("Later", ...)
    decode = types.decoder(early)
    early.model_rebuild(_types_namespace={"Later": Renamed})
    assert decode(b'{"count": {"Count": 7}}').count == SEVEN


def test_bodies_and_replies_between_peers():
    with pair() as (server, client):
        server.on("count", body=Renamed)(lambda message: message.body.count)
        server.on("secret")(lambda message: CHANGED["secret"])
        assert client.send(SEVEN, "count").result(PATIENCE) == 7
        with pytest.raises(TypeError, match=r"Model\.count"):
            client.send(CHANGED["secret"], "count")
        with pytest.raises(simpleio.RemoteError, match="reply cannot be sent"):
            client.send(event="secret").result(PATIENCE)


@dataclass
class WithField:
    count: int = Field(gt=0)


class StructWithField(msgspec.Struct):
    count: int = Field(gt=0)


@dataclass
class WithValidator:
    count: int

    @field_validator("count")
    @classmethod
    def never(cls, count):
        raise ValueError


@pytest.mark.parametrize("kind", [WithField, list[WithField], StructWithField, WithValidator])
def test_pydantics_checks_outside_a_model_are_refused(kind):
    with pytest.raises(TypeError, match="would be skipped"):
        types.decoder(kind)


def test_an_attribute_that_is_never_sent_is_refused():
    attrs = pytest.importorskip("attrs")

    @attrs.define
    class Private:
        _count: int = 0

    with pytest.raises(TypeError, match="private"):
        types.decoder(Private)


def test_a_sqlmodel_table_can_be_sent_and_is_no_type_for_a_body():
    sqlmodel = pytest.importorskip("sqlmodel")

    class Stock(sqlmodel.SQLModel):
        count: int = sqlmodel.Field(gt=0)

    class Row(Stock, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)

    for kind in (Row, list[Row], model(list[Row], [])):
        with pytest.raises(TypeError, match="table=True"):
            types.decoder(kind)
    with pytest.raises(simpleio.ProtocolError, match="greater_than"):
        types.decoder(Stock)(b'{"count": 0}')

    engine = sqlmodel.create_engine("sqlite://")
    Row.__table__.create(engine)
    with sqlmodel.Session(engine) as session:
        session.add(row := Row(count=7))
        session.commit()  # which empties the row until one of its fields is read
        assert json.loads(encode(row)) == {"id": 1, "count": 7}
    engine.dispose()
