"""LoRA adapters, against the weights that merging them gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

from helpers import adapters, tiny
from helpers.harness import Server, plan, refusal, run


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """The flags, and each name's merged weights."""
    folder = tmp_path_factory.mktemp("adapters")
    merged = {
        "base": tiny.weights(),
        "all": adapters.write(folder / "all", 1),
        "some": adapters.write(folder / "some", 2, 19, ("v_proj", "up_proj"), use_rslora=True),
    }
    modules = [f"{name}={folder / name}" for name in ["all", "some"]]
    return ["--served-model-name", "base", "--enable-lora", "--lora-modules", *modules], merged


@pytest.mark.parametrize(("more", "tolerance"), [([], 0.02), (["-tp", 2], 0.02), (["--quantization", "int8"], 0.08)])
def test_an_adapter_gives_what_its_merged_weights_do(model, adapted, more, tolerance):
    flags, merged = adapted
    with Server(model, *flags, *more) as server:
        assert [entry.id for entry in server.openai().models.list()] == list(merged)
        for name in merged:
            errors = {
                other: tiny.error(server.scores(tiny.TOKENS, model=name), tiny.scores(merged[other]))
                for other in merged
            }
            assert errors.pop(name) < tolerance and min(errors.values()) > 0.2


def test_adapters_share_a_batch_and_no_prefix(model, adapted):
    flags, merged = adapted
    with Server(model, *flags) as server:

        def ask(name):
            fields = {"prompt": tiny.TOKENS, "max_tokens": 300, "ignore_eos": True, "temperature": 0, "logprobs": 1}
            reply = server.post("/v1/completions", model=name, **fields)
            assert reply["model"] == name
            return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        alone = [ask(name) for name in merged]
        with ThreadPoolExecutor(12) as pool:
            together = list(pool.map(ask, list(merged) * 4))
    assert [choices for choices, _ in together] == [choices for choices, _ in alone] * 4
    assert not any(cached for _, cached in alone) and all(cached for _, cached in together)


def test_adapters_are_in_the_plan(model, adapted):
    assert plan(model, *adapted[0])["ranks"][0]["weights_bytes"] > plan(model)["ranks"][0]["weights_bytes"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"init_lora_weights": "OLoRA"}, "init_lora_weights"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"use_tomorrows_variant": True}, "use_tomorrows_variant"),
        ({"r": 8}, "has the rank 4"),
        ({"rank_pattern": {"v_proj": 8}}, "has the rank 4"),
        ({"alpha_pattern": {"(?!q).*_proj": 2}}, "alpha_pattern"),
        ({"target_modules": ["q_proj"]}, "its target_modules leaves out"),
        ({"exclude_modules": ".*up_proj"}, "its exclude_modules leaves out"),
        ({"layers_to_transform": 0}, "its layers_to_transform leaves out"),
        ({"targets": ("lm_head",)}, "it adapts base_model.model.lm_head"),
        ({"config": tiny.EVEN}, "the model that it was trained on"),
    ],
)
def test_an_adapter_that_cannot_run_is_refused(model, tmp_path, settings, words):
    adapters.write(tmp_path / "a", 1, **settings)
    message = refusal("serve", model, "--port", 0, "--lora-modules", f"mine={tmp_path / 'a'}")
    assert words in message and '"mine"' in message


def test_settings_that_only_training_reads_change_nothing_and_patterns_match_as_in_peft(model, tmp_path):
    settings = {
        "init_lora_weights": "eva",
        "eva_config": {"rho": 2},
        "lora_dropout": 0.1,
        "use_tomorrows_variant": False,
    }
    settings |= {"target_modules": r"model\.layers\.\d+\..*_proj", "r": 16, "rank_pattern": {".*_proj": 4}}
    # The first pattern names no module, since a path begins with "model".
    settings |= {"lora_alpha": 99, "alpha_pattern": {"^layers.*": 40, "^model.layers.*": 8}}
    merged = adapters.write(tmp_path / "a", 1, **settings)
    with Server(model, "--lora-modules", f"a={tmp_path / 'a'}") as server:
        assert tiny.error(server.scores(tiny.TOKENS, model="a"), tiny.scores(merged)) < 0.02


@pytest.mark.parametrize(
    ("ends", "status"),
    [(["lora_magnitude_vector"], 1), (["lora_A.other.weight", "lora_B.other.weight"], 1), (["lora_velora_embed"], 0)],
)
def test_an_adapters_other_tensors_are_refused_unless_only_training_reads_them(model, tmp_path, ends, status):
    adapters.write(tmp_path / "a", 1)
    path = tmp_path / "a/adapter_model.safetensors"
    more = {f"base_model.model.model.layers.0.mlp.up_proj.{end}": np.ones(4, "f4") for end in ends}
    tiny.save(load_file(path) | more, path)
    result = run("plan", model, "--lora-modules", f"a={tmp_path / 'a'}", status=status)
    assert (ends[0] in result.stderr) == bool(status)


def test_an_adapter_given_as_the_model_gets_the_right_command(tmp_path):
    adapters.write(tmp_path / "a", 1)
    assert "--lora-modules" in refusal("serve", tmp_path / "a", "--port", 0)
