"""Data and pipeline parallelism within one process."""

import json

import pytest

from helpers import adapters, tiny, tiny_vision
from helpers.completions import complete_batch
from helpers.harness import Server, plan, refusal

WINDOWED = tiny.CONFIG | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "num_hidden_layers": 6}
WINDOWED |= {"use_sliding_window": True, "sliding_window": 20, "tie_word_embeddings": True}
WINDOWED |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2}


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    tensors = tiny.weights(WINDOWED)
    tensors |= {
        name.replace("weight", "bias"): tensor[:, 0]
        for name, tensor in tensors.items()
        if name[-13:-12] in "qkv" and "proj" in name
    }
    return tiny.write(tmp_path_factory.mktemp("deep"), WINDOWED, tensors)


@pytest.mark.parametrize("flags", ["-pp 2", "-pp 4", "-pp 2 -tp 3", "-dp 2", "-dp 2 -pp 2 -tp 2"])
def test_the_bits_are_those_of_one_rank(deep_model, flags):
    tight = ["--max-num-batched-tokens", 24, "--max-model-len", 128, "--kv-cache-memory-bytes", "128KiB"]
    with Server(deep_model) as single, Server(deep_model, *flags.split(), *tight) as parallel:
        assert complete_batch(parallel) == complete_batch(single)
        assert complete_batch(parallel, echo=False, guided_regex="[a-f]{9}") == complete_batch(
            single, echo=False, guided_regex="[a-f]{9}"
        )
        assert parallel.metric("kv_cache_usage_perc") == 0


def test_stages_with_images_adapters_and_speculative_decoding(vision_model, vision_server, model, tmp_path):
    image = tiny_vision.random_image(90, 60)
    with Server(vision_model, "-pp", 2, "-tp", 2) as parallel:
        assert tiny_vision.served_scores(parallel, image) == tiny_vision.served_scores(vision_server, image)
    merged = adapters.write(tmp_path / "a", 1)
    flags = ["--lora-modules", f"a={tmp_path / 'a'}", "--speculative-config", '{"method": "ngram"}']
    with Server(model, "-pp", 2, *flags) as parallel, Server(model) as single:
        assert tiny.error(parallel.scores(tiny.TOKENS, model="a"), tiny.scores(merged)) < 0.02
        fields = {"prompt": "abab" * 9, "allowed_token_ids": [67, 68], "max_tokens": 60, "temperature": 0}
        assert (
            parallel.post("/v1/completions", **fields)["choices"] == single.post("/v1/completions", **fields)["choices"]
        )


def test_a_stage_holds_only_its_layers(deep_model):
    whole = plan(deep_model)["ranks"][0]
    halves = plan(deep_model, "-pp", 2)["ranks"]
    assert len(halves) == 2
    assert all(half["weights_bytes"] < 0.6 * whole["weights_bytes"] for half in halves)
    assert all(half["kv_bytes_per_token"] == whole["kv_bytes_per_token"] / 2 for half in halves)
    assert "6 layers" in refusal("plan", deep_model, "-pp", 7)


@pytest.mark.serial
def test_replicas_share_their_weights(tmp_path):
    config = tiny.CONFIG | {"hidden_size": 768, "intermediate_size": 8192, "num_hidden_layers": 4}
    flags = [tiny.write(tmp_path, config, {}), "--load-format", "dummy", "--max-num-batched-tokens", 32, "-dp", 3]
    with Server(*flags, "--kv-cache-memory-bytes", "4MiB") as server:
        server.post("/v1/completions", prompt=["a", "b", "c"])
        report = plan(*flags, "--kv-cache-memory-bytes", "4MiB")
        assert server.peak_bytes() <= report["peak_bytes"] < 1.5 * report["ranks"][0]["weights_bytes"]


def test_a_prefix_finds_its_replica_and_a_router_may_name_one(model):
    def cached(prompt, replica=None):
        reply = server.send("/v1/completions", {"prompt": prompt}, {"X-data-parallel-rank": replica} if replica else {})
        return json.load(reply)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Server(model, "-dp", 4) as server:
        assert [cached(tiny.TOKENS) for _ in range(4)] == [0, 64, 64, 64]
        assert [cached(tiny.TOKENS[::-1], replica) for replica in "0110"] == [0, 0, 64, 64]
        assert server.send("/v1/completions", {"prompt": "a"}, {"X-data-parallel-rank": "4"}).status == 400
