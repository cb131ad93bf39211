"""A random model knows no format, so whatever form its output has is the grammar's doing."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

import jsonschema
import pydantic
import pytest

from helpers import costly
from helpers.harness import until

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
        "born": {"type": "string", "format": "date"},
    },
    "required": ["name", "age", "tags", "born"],
    "$defs": {"tag": {"enum": ["é", 'say "a"', None]}},
}


def texts(server, **fields):
    choices = server.post("/v1/completions", prompt="a", n=16, seed=1, max_tokens=500, **fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["text"] for choice in choices]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}, "ignore_eos": True},
        {"guided_json": json.dumps(SCHEMA), "temperature": 2, "top_k": 3, "repetition_penalty": 1.5},
        {"guided_json": SCHEMA, "logit_bias": {"223": 100, "201": 100}},
    ],
)
def test_output_meets_the_schema_and_ends(server, fields):
    for text in texts(server, **fields):
        jsonschema.validate(json.loads(text), SCHEMA)


@pytest.mark.parametrize(
    ("kind", "given", "pattern"),
    [
        ("regex", r"\d{3}/[a-cé]+\.", r"\d{3}/[a-cé]+\."),
        ("choice", ["yes", "yes please", 'n"o\\'], r'yes|yes please|n"o\\'),
        (
            "grammar",
            'root ::= item ("," item){1,2}\nitem ::= [a-c] | "<" [0-9] ">" # a comment',
            r"(([a-c]|<\d>),?){2,3}",
        ),
        ("grammar", 'start: "(" WORD ")"\nWORD: /[x-z]{2}/', r"\([x-z]{2}\)"),
    ],
)
def test_patterns_choices_and_grammars(server, kind, given, pattern):
    new = texts(server, structured_outputs={kind: given})
    old = texts(server, **{f"guided_{kind}": given})
    assert new == old and len(set(new)) > 1 and all(re.fullmatch(pattern, text) for text in new)


def test_any_object(server):
    closers = {"95": 4, "4": 4}
    for text in texts(server, response_format={"type": "json_object"}, logit_bias=closers):
        assert isinstance(json.loads(text), dict)


def test_the_client_parses_a_model_of_pydantic(client):
    class Colour(Enum):
        RED = "red"
        BLUE = "blue"

    class Car(pydantic.BaseModel):
        colour: Colour
        is_new: bool

    reply = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Car)
    assert isinstance(reply.choices[0].message.parsed, Car)
    assert isinstance(client.responses.parse(model="tiny", input="Hello", text_format=Car).output_parsed, Car)


def test_output_that_is_cut_off_says_so(server):
    reply = server.post("/v1/completions", prompt="a", max_tokens=3, guided_json=SCHEMA)
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_json": {"type": "colour"}}, "guided_json"),
        ({"guided_json": {"$ref": "#/nothing"}}, "guided_json"),
        ({"guided_json": {"$ref": "#"}}, "guided_json"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "guided_json"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar"),
        ({"guided_grammar": "root ::= " + "(" * 100_000}, "guided_grammar"),
        ({"guided_grammar": "start: " + "(" * 100_000}, "guided_grammar"),
        ({"guided_regex": "(" * 100_000}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"guided_regex": "a", "min_tokens": 3}, "min_tokens"),
    ],
)
def test_a_bad_constraint_is_named(server, fields, param):
    error = server.refused("/v1/completions", {"prompt": "a", "stream": True} | fields)
    assert error["param"] == param and len(error["message"]) < 600


@pytest.mark.serial
def test_compiling_stalls_nobody(server):
    properties = {f"field{i}": {"type": "string", "pattern": f"^[a-z]{{{i % 50}}}{i}$"} for i in range(2000)}
    # With this many optional properties the grammar would be refused.
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    body = {"prompt": "a", "max_tokens": 1, "guided_json": schema}
    with ThreadPoolExecutor(6) as pool:
        slow = [pool.submit(server.post, "/v1/completions", **body) for _ in range(6)]
        until(lambda: costly.workers(server))
        answered_meanwhile = 0
        while not any(request.done() for request in slow):
            server.post("/v1/completions", prompt="a", max_tokens=1)
            answered_meanwhile += 1
    assert answered_meanwhile > 2
    assert [request.result()["choices"][0]["text"] for request in slow] == ["{"] * 6
