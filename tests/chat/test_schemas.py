"""Schemas as pydantic and zod write them. A random model shows what the grammar allows."""

import json
import math
import re
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, StringConstraints, TypeAdapter

from helpers import tiny

TOKENS = tiny.tokenizer().get_vocab()
# It ends strings and recursion soon. A high temperature evens out the other choices.
BIAS = {TOKENS['"']: 12, TOKENS["l"]: 10}
FLAG = {"type": "boolean"}


class Color(str, Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    color: Color = Field(Color.RED, description="Beside a reference", deprecated=True)


class Negation(BaseModel):
    kind: Literal["not", "un"]
    inner: Annotated["Leaf | Negation", Field(discriminator="kind", description="It recurs")]


def generate(server, schema, bias=BIAS, n=8):
    body = {"prompt": "a", "n": n, "seed": 1, "temperature": 2, "max_tokens": 500, "logit_bias": bias}
    reply = server.post("/v1/completions", **body, structured_outputs={"json": schema, "disable_any_whitespace": True})
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
    return [choice["text"] for choice in reply["choices"]]


def record(keys, **more):
    return {"type": "object", "propertyNames": keys, "additionalProperties": FLAG, **more}


def requiring(key):
    return {"type": "object", "properties": {key: FLAG}, "required": [key]}


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[Leaf | Negation, Field(discriminator="kind")],
        Annotated[dict[Color, bool], Field(min_length=1)],
        dict[Annotated[str, StringConstraints(pattern=r"^a\d", max_length=3)], bool],
        set[Color],
        tuple[Color, bool],
        UUID4,
        Annotated[Path, Field(json_schema_extra={"maxLength": 3})],
        Annotated[float, Field(gt=3, lt=3.25)],
        Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    ],
)
def test_pydantic_reads_what_its_schema_gives(server, annotation):
    adapter = TypeAdapter(annotation)
    texts = generate(server, adapter.json_schema())
    assert len(set(texts)) > 1
    for text in texts:
        adapter.validate_json(text)
        jsonschema.validate(json.loads(text), adapter.json_schema())


@pytest.mark.parametrize(
    "schema",
    [
        record({"type": "string", "enum": ["a", "b"]}, required=["a"]),
        record({"type": "string", "minLength": 2, "maxLength": 3, "pattern": "^[a-c]+$"}, minProperties=1),
        {"type": "array", "items": [FLAG, {"anyOf": [{"not": {}}, FLAG]}], "additionalItems": False},
        {"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38},
        {"oneOf": [requiring("a"), requiring("b")]},
        {"parts": {"a b": requiring("a")}, "$ref": "#/parts/a%20b", **requiring("b"), "additionalProperties": FLAG}
        | {"maxProperties": 2},
    ],
)
def test_output_meets_a_schema_that_is_rewritten(server, schema):
    texts = generate(server, schema)
    assert len(set(texts)) > 1
    validator = jsonschema.Draft7Validator if "additionalItems" in schema else jsonschema.Draft202012Validator
    for text in texts:
        validator(schema).validate(json.loads(text))


def test_a_pattern_with_lookaheads_is_enforced(server):
    pattern = r"^(?=.*[A-C])(?!.*BB)(?=.*\d)[A-C\d]{3}$"
    texts = generate(server, {"type": "string", "format": "password", "pattern": pattern}, n=16)
    assert len(set(texts)) > 4 and all(re.search(pattern, json.loads(text)) for text in texts)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"a": {"items": {"type": "string"}, "uniqueItems": True}}}, "uniqueItems at #/properties/a"),
        ({"$defs": {"A": {"not": FLAG}}, "$ref": "#/$defs/A"}, "not at #/$defs/A"),
        ({"type": "string", "pattern": r"(a)\1"}, "backreferences"),
        ({"type": "string", "pattern": "(?<!a)b"}, "lookbehind"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "integer", "minimum": 1e30}, "minimum at #"),
        ({"$ref": "#/nowhere"}, "#/nowhere"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(server, schema, words):
    assert words in server.refused("/v1/completions", {"prompt": "a", "guided_json": schema})["message"]


@pytest.mark.parametrize(
    ("schema", "favoured", "form"),
    [
        ({"type": "integer"}, "9", "9{20}"),
        ({}, "9", r"9{20}(\.9{24})?([eE][+-]?9+)?"),
        ({"type": "number"}, ".1", r"1{20}\.1{24}([eE][+-]?1{3})?"),
        ({"type": "number", "minimum": 0}, "1", r"1{309}(\.1{24})?"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, "0", r"0\.0{347}[1-9]"),
        ({"type": "integer", "multipleOf": 10}, "1", "1{20}0"),
        ({"type": "string", "minLength": 30, "maxLength": 30}, "1", '"1{30}"'),
    ],
)
def test_a_number_ends_however_much_the_model_likes_digits(server, schema, favoured, form):
    bias = {TOKENS[text]: 100 - 50 * (text == ".") for text in favoured}
    for text in generate(server, {"type": "array", "items": schema, "minItems": 1, "maxItems": 1}, bias, n=2):
        assert re.fullmatch(rf"\[{form}\]", text)
        assert math.isfinite(float(text.strip('["]')))
