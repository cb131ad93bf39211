"""Structural tags, in the two forms that vLLM takes."""

import json
import re

import pytest

from helpers import tiny

TOKENS = tiny.tokenizer().get_vocab()
FLAG = {"type": "json_schema", "json_schema": {"type": "boolean"}, "style": "json"}
VALUE = "(true|false)"


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin, content=FLAG, end=">"):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def triggered(**more):
    return {"type": "triggered_tags", "triggers": ["<"], "tags": [tag("<a="), tag("<ab=")], **more}


def generate(server, **fields):
    bias = {TOKENS[text]: 8 for text in ["<", ">", "<|end|>"]}
    reply = server.post(
        "/v1/completions", prompt="a", n=16, seed=1, temperature=2, max_tokens=300, logit_bias=bias, **fields
    )
    return [choice["text"] for choice in reply["choices"] if choice["finish_reason"] == "stop"]


def test_a_trigger_starts_a_structure_within_free_text(server):
    structures = [{"begin": f"<{name}=", "schema": {"enum": [name]}, "end": "/>"} for name in "ab"]
    legacy = {"type": "structural_tag", "structures": structures, "triggers": ["<"]}
    texts = generate(server, response_format=legacy)
    assert texts == generate(server, structured_outputs={"structural_tag": json.dumps(legacy)})
    outside = [re.sub(r'<([ab])=\s*"\1"\s*/>', "", text) for text in texts]
    assert outside != texts and any(outside) and "<" not in "".join(outside)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        (triggered(at_least_one=True, stop_after_first=True), f"<ab?={VALUE}>"),
        (triggered(stop_after_first=True, excludes=["e"]), f"[^<e]*(<ab?={VALUE}>)?"),
        (tag("(", triggered(at_least_one=True), ">"), f"\\((<ab?={VALUE}>[^<>]*)+>"),
        (
            {"type": "sequence", "elements": [{"type": "any_text"}, tag("<", {"type": "any_text"}), const("!")]},
            "[^<]*<[^>]*>!",
        ),
        (
            tag("[", {"type": "tags_with_separator", "tags": [tag("<")], "separator": "\n"}, ["\n]", "]"]),
            f"\\[(<{VALUE}>(\n<{VALUE}>)*)?\n?]",
        ),
        (
            {"type": "repeat", "min": 2, "max": 3, "content": {"type": "or", "elements": [const("<"), const("<>")]}},
            "(<>?){2,3}",
        ),
        (tag("(", {"type": "optional", "content": {"type": "regex", "pattern": r"\d{2}"}}, ")"), r"\((\d\d)?\)"),
        (tag("<", {"type": "grammar", "grammar": 'root ::= "a" | "b"'}), "<[ab]>"),
        (tag("<s>", {"type": "any_text", "max_chars": 2}, "<s>"), "<s>.{0,2}<s>"),
    ],
)
def test_output_has_the_format(server, form, pattern):
    structured = {"structural_tag": {"format": form}, "disable_any_whitespace": True}
    texts = generate(server, structured_outputs=structured, skip_special_tokens=False)
    assert len(set(texts)) > 1
    for text in texts:
        assert re.fullmatch(pattern, text, re.DOTALL)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"format": {"type": "token_dispatch", "rules": []}}, "token_dispatch"),
        ({"format": FLAG | {"style": "qwen_xml"}}, "style"),
        ({"format": triggered(triggers=["["])}, "none of the triggers"),
        ({"format": {"type": "star", "content": {"type": "any_text"}}}, "any_text"),
        ({}, "structures"),
    ],
)
def test_the_rest_is_refused_by_name(server, fields, words):
    body = {"prompt": "a", "response_format": {"type": "structural_tag", **fields}}
    assert words in server.refused("/v1/completions", body)["message"]
