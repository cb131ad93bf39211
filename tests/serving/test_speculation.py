"""Speculative decoding with draft heads, and with grammars and penalties."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from helpers import draft_heads, tiny
from helpers.draft_heads import DEBUG, always_draft, logged_drafts
from helpers.harness import Server, plan, refusal, run, until

GREEDY = {"prompt": tiny.TOKENS, "max_tokens": 60, "temperature": 0, "logprobs": 1, "ignore_eos": True}
CONSTRAINED = [
    {"structured_outputs": {"regex": "([a-c]{30},){5}"}, "ignore_eos": False, "max_tokens": 200},
    {"frequency_penalty": 0.05, "repetition_penalty": 1.1, "allowed_token_ids": [70, 71, 72]},
    {"bad_words": ["ab", "cc"], "allowed_token_ids": tiny.tokenizer().encode("abc").ids[1:], "temperature": 1},
]


def complete(server, **fields):
    return server.post("/v1/completions", **GREEDY | {"seed": 1} | fields)["choices"]


def counts(server):
    return np.array([server.metric(f"spec_decode_num_{kind}_tokens_total") for kind in ["accepted", "draft"]])


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    return draft_heads.write_model(tmp_path_factory.mktemp("predictable"))


@pytest.fixture(scope="module")
def expected(predictable):
    with Server(predictable) as server:
        return [complete(server, **fields) for fields in [{}, *CONSTRAINED]]


@pytest.mark.parametrize("kind", ["mtp", "specforge", "speculators", "ngram", "draft_model"])
def test_drafts_are_accepted_and_change_no_bit(predictable, expected, kind, tmp_path):
    if kind in ["specforge", "speculators"]:
        settings = {"model": str(draft_heads.write_eagle3(tmp_path / "head", kind))}
    else:
        settings = {"method": kind} | ({"model": str(predictable)} if kind == "draft_model" else {})
    with Server(predictable, *always_draft(**settings)) as server:
        assert complete(server) == expected[0]
        accepted, drafted = counts(server)
        assert kind == "ngram" or accepted > 0.8 * drafted > 20
        for fields, choices in zip(CONSTRAINED, expected[1:], strict=True):
            before = counts(server)
            assert complete(server, **fields) == choices
            assert counts(server)[0] > before[0], fields


def test_a_head_that_is_never_right_changes_no_bit(predictable, expected, tmp_path):
    tensors = load_file(predictable / "model.safetensors")
    tensors["model.layers.4.eh_proj.weight"] *= -1
    with Server(tiny.write(tmp_path, draft_heads.CONFIG, tensors), "--spec-method", "mtp") as server:
        assert complete(server) == expected[0]
        accepted, drafted = counts(server)
        assert accepted == 0 < drafted


HYBRID = {"model_type": "qwen3_5_text", "architectures": [], "full_attention_interval": 2, "head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
HYBRID |= {"linear_value_head_dim": 16}


@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_scheduling_changes_no_bit_of_a_draft(kind, tmp_path):
    folder = tiny.write(tmp_path / "model", tiny.CONFIG | (HYBRID if kind == "mtp" else {}), {})
    settings = {"method": kind}
    if kind == "eagle3":
        shape = tiny.CONFIG | {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": 40}
        config = draft_heads.eagle3_config(shape, "specforge")
        settings["model"] = str(draft_heads.write_head(tmp_path / "head", config, {}))
    flags = [folder, "--load-format", "dummy", "--max-model-len", 192, *always_draft(**settings)]
    # The last two part at the end of a block, whose last key in the head depends on the next token.
    prompts = [[*tiny.TOKENS, 5], [*tiny.TOKENS, 6], [*tiny.TOKENS[:64], 7, 8]]

    def drafts(*more, counter=None):
        with Server(*flags, *more, env=DEBUG) as server:
            choices = complete(server, prompt=prompts, max_tokens=110, allowed_token_ids=[3, 4])
            assert counter is None or server.metric(counter) > 0
            until(lambda: {id for id, _, _ in logged_drafts(server.log())} >= {0, 1, 2})
            return choices, logged_drafts(server.log())

    choices, alone = drafts("--max-num-seqs", 1, "--no-enable-prefix-caching")
    [rank] = plan(*flags)["ranks"]
    small_cache = ["--kv-cache-memory-bytes", 330 * rank["kv_bytes_per_token"] + 4 * rank["state_bytes"]]
    for more, counter in [
        (["-tp", 2, "--max-num-batched-tokens", 13], "prefix_cache_hits_total"),
        (small_cache, "num_preemptions_total"),
        (["--max-num-seqs", 1, "--kv-cache-dir", tmp_path / "kv"], "prefix_cache_hits_total"),
        (["--kv-cache-dir", tmp_path / "kv"], "external_prefix_cache_hits_total"),
    ]:
        other_choices, scheduled = drafts(*more, counter=counter)
        assert other_choices == choices
        both = alone.keys() & scheduled.keys()
        assert len(both) > 50 and all(alone[key] == scheduled[key] for key in both), more


def test_a_head_is_in_the_plan(predictable, tmp_path):
    head = draft_heads.write_eagle3(tmp_path / "head", "specforge")
    [plain] = plan(predictable)["ranks"]
    for flags in [["--speculative-config.method", "glm4_moe_mtp"], ["--spec-method", "eagle3", "--spec-model", head]]:
        [rank] = plan(predictable, *flags)["ranks"]
        assert rank["weights_bytes"] > plain["weights_bytes"]
        assert rank["kv_bytes_per_token"] > plain["kv_bytes_per_token"]


@pytest.mark.parametrize("method", [{}, {"method": "eagle3"}])
def test_numbers_may_be_in_quotes(predictable, tmp_path, method):
    head = draft_heads.write_eagle3(tmp_path / "head", "specforge")
    settings = method | {"model": str(head), "num_speculative_tokens": "9", "max_model_len": "65536"}
    notices = run("plan", predictable, "--speculative-config", json.dumps(settings)).stderr
    assert "num_speculative_tokens has no effect above 7" in notices
    assert '"max_model_len" in --speculative-config has no effect' in notices


def test_what_cannot_draft_gets_a_notice(predictable, model, tmp_path):
    tensors = load_file(predictable / "model.safetensors")
    without = {name: values for name, values in tensors.items() if "layers.4." not in name}
    broken = {name: values for name, values in tensors.items() if "hnorm" not in name}
    for folder, flags, cause in [
        (model, ["mtp"], "has no MTP head"),
        (tiny.write(tmp_path / "a", draft_heads.CONFIG, without), ["mtp"], "the checkpoint has no MTP head"),
        (tiny.write(tmp_path / "b", draft_heads.CONFIG, broken), ["mtp"], "hnorm"),
        (predictable, ["mtp", "-pp", 2], "pipeline stages"),
        (model, ["eagle3", "--spec-model", model], "is not an EAGLE-3 head"),
        (model, ["eagle3", "--spec-model", tmp_path / "missing"], "missing"),
        (model, ["eagle3"], "needs a head"),
        (predictable, ["mtp", "--runner", "pooling"], "models that generate"),
        (model, ["dflash"], "only the methods"),
    ]:
        notices = run("plan", folder, "--spec-method", *flags).stderr
        assert "has no effect" in notices and cause in notices


def test_a_head_that_does_not_fit_is_left_out(predictable):
    flags = [predictable, "--max-model-len", 512]
    [rank] = plan(*flags)["ranks"]
    flags += ["--kv-cache-memory-bytes", 560 * rank["kv_bytes_per_token"]]
    with Server(*flags, "--spec-method", "mtp") as server:
        assert "the draft head does not fit" in server.log()
        assert complete(server)
    assert plan(*flags, "--spec-method", "mtp")["ranks"] == plan(*flags)["ranks"]


def test_a_head_for_another_model_is_left_out(predictable, tmp_path):
    [plain] = plan(predictable)["ranks"]
    head = draft_heads.write_eagle3(tmp_path / "head", "specforge")
    config = json.loads((head / "config.json").read_text())
    for change, cause in [
        ({"target_hidden_size": 64}, "reads hidden states of 64"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "before layers [1, 2, 9]"),
        ({"draft_vocab_size": 100}, "lm_head"),
    ]:
        (head / "config.json").write_text(json.dumps(config | change))
        result = run("plan", predictable, "--spec-model", head, "--json")
        assert "has no effect" in result.stderr and cause in result.stderr
        assert json.loads(result.stdout)["ranks"][0]["weights_bytes"] == plain["weights_bytes"]


def test_a_damaged_vocabulary_map_is_refused(predictable, tmp_path):
    head = draft_heads.write_eagle3(tmp_path / "head", "specforge")
    tensors = load_file(head / "model.safetensors")
    tiny.save(tensors | {"d2t": tensors["d2t"] + 9}, head / "model.safetensors")
    assert "its d2t names the token" in refusal("serve", predictable, "--spec-model", head)
