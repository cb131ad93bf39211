"""generation_config.json and --hf-overrides: each key is honoured, refused or reported."""

import json
from functools import partial

import pytest

from helpers import tiny
from helpers.harness import Server, refusal, run, served_scores

A, B, C = (tiny.tokenizer().token_to_id(letter) for letter in "abc")
# This bias outweighs any logit, and ranks a before b before c.
BIAS = {A: 100, B: 70, C: 40}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def reply(server, logit_bias=BIAS, **fields):
    body = {"prompt": "x", "max_tokens": 5, "temperature": 0, "logit_bias": logit_bias} | fields
    return server.post("/v1/completions", **body)["choices"][0]["text"]


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"suppress_tokens": [A, 999]}, "bbbbb"),
        ({"begin_suppress_tokens": [A, B]}, "caaaa"),
        ({"bad_words_ids": [[A, A], [B, A, B]]}, "abaca"),
        ({"stop_strings": ["aaa"]}, ""),
    ],
)
def test_what_the_model_rules_out(tmp_path, settings, text):
    speculation = '{"method": "ngram", "num_speculative_tokens": 3}'
    with Server(tiny.write(tmp_path, generation=settings), "--speculative-config", speculation) as server:
        assert reply(server) == text
        # A request that leaves nothing else gets what it asks for.
        assert reply(server, allowed_token_ids=[A], stop="z") == "aaaaa"


def test_a_reply_ends_only_after_the_least_length_and_not_at_a_stale_id(tmp_path):
    generation = {"eos_token_id": tiny.EOS, "min_new_tokens": 2}
    with Server(tiny.write(tmp_path, tiny.CONFIG | {"eos_token_id": A}, generation=generation)) as server:
        assert reply(server, {tiny.EOS: 100, A: 70}) == "aa"
    (tmp_path / "generation_config.json").unlink()
    with Server(tmp_path) as server:
        assert reply(server) == ""


def test_defaults_for_sampling_and_special_tokens(tmp_path):
    generation = {"do_sample": False, "temperature": 2.0, "skip_special_tokens": False}
    with Server(tiny.write(tmp_path, generation=generation)) as server:
        assert reply(server, {}, temperature=None) == reply(server, {})
        assert reply(server, {tiny.BOS: 100}) == "<s>" * 5
        assert reply(server, {tiny.BOS: 100}, skip_special_tokens=True) == ""


def test_the_models_config_stands_in_for_a_generation_config(tmp_path):
    folder = tiny.write(tmp_path, tiny.CONFIG | {"repetition_penalty": 100.0, "num_beams": 2})
    (folder / "generation_config.json").unlink(missing_ok=True)
    assert "num_beams" in refusal("complete", folder, "a")
    with Server(folder, "--hf-overrides", '{"num_beams": 1}') as server:
        text = partial(reply, server, {}, max_tokens=100, ignore_eos=True)
        assert text() == text(repetition_penalty=100.0) != text(repetition_penalty=1.0)
        assert "no effect" not in server.log()


def test_only_the_operators_length_is_a_ceiling(tmp_path, model):
    folder = tiny.write(tmp_path, generation={"max_new_tokens": 2})
    override = [model, "--override-generation-config", '{"max_new_tokens": 3, "top_q": 1}']
    for flags, text in [([folder], "aaaaa"), ([model, "--generation-config", folder], "aa"), (override, "aaa")]:
        with Server(*flags) as server:
            assert reply(server) == text
            assert ('"top_q" in --override-generation-config has no effect' in server.log()) == (flags == override)


@pytest.mark.parametrize("setting", [{"num_beams": 4}, {"forced_bos_token_id": 0}, {"no_repeat_ngram_size": 3}])
def test_other_ways_to_choose_tokens_are_refused_with_a_way_out(tmp_path, setting):
    [key] = setting
    folder = tiny.write(tmp_path, generation=setting | {"typical_p": 1.0})
    assert key in refusal("complete", folder, "a")
    run("complete", folder, "a", "--max-tokens", 1, "--override-generation-config", json.dumps({key: None}))


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ({"rope_theta": 500.0}, {"rope_parameters": YARN}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}, {"rope_parameters": YARN}),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}, {"rope_scaling": YARN}),
        ({"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope_parameters": YARN}),
        (
            {"rope_parameters": YARN | {"factor": 2.0}},
            {"rope_theta": 500, "text_config": {"rope_parameters": {"factor": 4}}},
        ),
    ],
)
def test_a_rope_override_counts_and_keeps_the_models_base(tmp_path, yarn_scores, config, overrides):
    folder = tiny.write(tmp_path, tiny.CONFIG | {"rope_theta": None} | config)
    with Server(folder, "--hf-overrides", json.dumps(overrides)) as server:
        assert server.scores(tiny.TOKENS) == yarn_scores and "no effect" not in server.log()


@pytest.fixture(scope="module")
def yarn_scores(tmp_path_factory):
    return served_scores(tiny.write(tmp_path_factory.mktemp("yarn"), tiny.CONFIG | {"rope_scaling": YARN}))


def test_an_override_that_nothing_reads_gets_a_notice(model):
    overrides = {"rms_norm_eps": 1e-6, "eos_token_id": 2, "rms_eps": 1, "rope_parameters": YARN | {"beta_quick": 1}}
    result = run("plan", model, "--hf-overrides", json.dumps(overrides))
    notices = [line for line in (result.stdout + result.stderr).splitlines() if "--hf-overrides has no effect" in line]
    assert [line.split('"')[1] for line in notices] == ["rms_eps", "rope_parameters.beta_quick"]
