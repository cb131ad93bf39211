"""`bad_words`, on a model that is biased to write a, or else b, or else c."""

import json

import pytest

from helpers import tiny
from helpers.harness import Server

A, B, C = (tiny.tokenizer().token_to_id(letter) for letter in "abc")
SPACED_A = tiny.CONFIG["vocab_size"]
BIAS = {A: 100, B: 70, C: 40}


@pytest.fixture(scope="module", params=[["--speculative-config", '{"method": "ngram"}'], ["-pp", 2]], ids=str)
def server(request, tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("model"), tiny.CONFIG | {"vocab_size": SPACED_A + 1})
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["Ġa"] = SPACED_A
    tokenizer["model"]["merges"] = [["Ġ", "a"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Server(folder, *request.param) as running:
        yield running


def reply(server, *bad_words, logit_bias=BIAS, **fields):
    # The prompt leads a proposer to draft what is banned.
    body = {"prompt": "aaaaabababbbbba", "max_tokens": 6, "temperature": 0, "logit_bias": logit_bias}
    return server.post("/v1/completions", bad_words=bad_words, **body, **fields)["choices"][0]["text"]


def test_a_word_s_last_token_cannot_follow_its_others_in_the_output(server):
    assert reply(server) == "aaaaaa"
    assert reply(server, "a") == "bbbbbb"
    assert reply(server, "aa", "bab") == "abacab"
    assert reply(server, "aaaa", n=2) == "aaabaa"


def test_a_word_is_banned_with_and_without_a_space(server):
    bias = {SPACED_A: 100, A: 80, B: 60, C: 40}
    assert reply(server, "b", logit_bias=bias) == " a" * 6
    assert reply(server, "a", logit_bias=bias) == reply(server, " a", logit_bias=bias) == "bbbbbb"
    assert reply(server, "a a", logit_bias={SPACED_A: 100, B: 60}) == " ab ab ab"


def test_constraints(server):
    assert reply(server, "aa", guided_regex="[ac]{5}") == "acaca"
    assert reply(server, "aa", guided_regex="aaa") == "aaa"
    body = {"prompt": "a", "bad_words": ["a"], "allowed_token_ids": [A]}
    assert server.refused("/v1/completions", body)["param"] == "bad_words"
