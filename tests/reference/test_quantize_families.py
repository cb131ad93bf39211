"""`quantize` and `eval` on each kind of layer, against transformers. These need the packages in requirements.txt."""

import json

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file

from helpers import texts, tiny
from helpers.harness import RECIPES, Server, evaluate, run, served_scores
from helpers.hf_layouts import save_layout
from helpers.hf_models import SHAPE, hf_scores, load_quantized, randomized

GATED_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
GEMMA = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 48}
# Every token goes to every expert, so that rounding cannot change the routing.
MOE = {"num_experts": 3, "moe_intermediate_size": 32}
GROUPED_MOE = {
    "n_routed_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", GATED_DELTA_NET),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        GATED_DELTA_NET | MOE | {"num_experts_per_tok": 3, "shared_expert_intermediate_size": 32},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA
        | {"num_hidden_layers": 4, "layer_types": 2 * GEMMA["layer_types"], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 259},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA
        | MOE
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "top_k_experts": 3},
    ),
    # With more than ten experts, the order of their names is not that of their numbers.
    "gpt_oss": ("gpt_oss", {"sliding_window": 20, "num_local_experts": 11, "num_experts_per_tok": 11}),
    "deepseek_v3": (
        "deepseek_v3",
        GROUPED_MOE
        | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 1}
        | {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "head_dim": 8, "v_head_dim": 16},
    ),
    "cohere2": ("cohere2", {"sliding_window": 20, "head_dim": 16, "logit_scale": 1.0}),
    "olmo2": ("olmo2", {}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "head_dim": 16}),
    "nemotron_h": (
        "nemotron_h",
        GROUPED_MOE
        | {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*-", "time_step_min": 1e-9}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}
        | {"moe_latent_size": 32, "moe_shared_expert_intermediate_size": 32},
    ),
}
# The formats in which transformers reads experts differ from recipe to recipe.
CASES = [(family, recipe) for family in ["deepseek_v3", "qwen3_5_moe"] for recipe in RECIPES]
CASES += [
    (family, recipe)
    for family in FAMILIES
    for recipe in ["awq_int4_weight_only", "gptq_int4"]
    if (family, recipe) not in CASES
]


def save_model(family, folder, dtype="float32", **options):
    model_type, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | settings | {"max_position_embeddings": 2048})
    model = randomized(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype))
    model.save_pretrained(tiny.write(folder, tensors={}), **options)
    return model


def quantize(folder, recipe, *flags):
    """From `source` in the folder to `out`."""
    (folder / "text.txt").write_text("".join(texts.articles(4)))
    calibration = ["--calibration", folder / "text.txt", "--calibration-samples", 2]
    return run("quantize", folder / "source", "--recipe", recipe, "--output", folder / "out", *calibration, *flags)


@pytest.mark.parametrize(("family", "recipe"), CASES)
def test_transformers_loads_the_output_and_gives_the_served_logprobs(family, recipe, tmp_path):
    # compressed-tensors unpacks NVFP4 to bfloat16, whatever the model's dtype.
    save_model(family, tmp_path / "source", dtype="bfloat16" if recipe == "nvfp4" else "float32")
    quantize(tmp_path, recipe)
    theirs = hf_scores(load_quantized(tmp_path / "out", rounds_activations=False))
    assert tiny.error(served_scores(tmp_path / "out"), theirs) < 0.04


@pytest.mark.parametrize("family", FAMILIES)
def test_smoothing_keeps_the_function(family, tmp_path):
    before = hf_scores(save_model(family, tmp_path / "source"))
    quantize(tmp_path, "smoothquant_int8", "--alpha", 0.8)
    assert json.loads(run("check", tmp_path / "out", "--json").stdout)["findings"] == []
    assert tiny.error(hf_scores(load_quantized(tmp_path / "out", rounds_activations=False)), before) < 0.04


@pytest.mark.parametrize(
    ("family", "recipe"),
    [(family, "smoothquant_int8") for family in ["gpt_neox", "falcon_h1", "jamba", "granitemoe", "llama4_text"]]
    + [(family, "int8_rowwise_weight_only") for family in ["deepseek_v4", "kimi_k25", "qwen3_vl_moe"]]
    + [("minimax_m3_vl", "int8_rowwise")],
)
def test_transformers_loads_modules_that_it_renames_or_stacks(family, recipe, tmp_path):
    model = save_layout(family, tmp_path / "source")
    quantize(tmp_path, recipe)
    loaded = load_quantized(tmp_path / "out", rounds_activations=False, model_class=type(model))
    assert tiny.error(hf_scores(loaded), hf_scores(model)) < 0.04
    assert tiny.error(served_scores(tmp_path / "out"), hf_scores(loaded)) < 0.04


def test_transformers_joins_a_split_convolution_beside_fp8(tmp_path):
    model = save_layout("glm5_next", tmp_path / "source")
    quantize(tmp_path, "float8_rowwise")
    loaded = load_quantized(tmp_path / "out", rounds_activations=False, model_class=type(model))
    assert tiny.error(served_scores(tmp_path / "out"), hf_scores(loaded)) < 0.04


def test_an_indexer_is_smoothed_and_not_quantized(tmp_path):
    before = hf_scores(save_layout("glm5_next", tmp_path / "source"))
    quantize(tmp_path, "smoothquant_int8")
    source, out = (load_file(tmp_path / name / "model.safetensors") for name in ["source", "out"])
    indexer = {name: source[name].dtype for name in source if ".indexer." in name}
    assert indexer == {name: out[name].dtype for name in out if ".indexer." in name}
    [gate] = [name for name in indexer if name.endswith("compress_gate")]
    assert not source[gate].equal(out[gate])
    assert tiny.error(served_scores(tmp_path / "out"), before) < 0.04


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_moe"])
def test_experts_that_transformers_reads_only_dense_are_copied_with_a_warning(family, tmp_path):
    save_model(family, tmp_path / "source")
    assert "experts stay unquantized" in quantize(tmp_path, "awq_int4_weight_only").stderr
    source, out = (load_file(tmp_path / name / "model.safetensors") for name in ["source", "out"])
    stacks = [name for name in source if ".experts." in name]
    assert stacks and all(source[name].equal(out[name]) for name in stacks)


def test_stacked_experts_are_written_one_by_one_and_force_replaces_them(tmp_path):
    save_model("qwen3_5_moe", tmp_path / "source", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "source/model.safetensors")
    quantize(tmp_path, "nvfp4")
    quantize(tmp_path, "awq_int4_weight_only", "--force")
    assert "model.layers.0.mlp.experts.gate_up_proj" not in load_file(tmp_path / "out/model.safetensors")
    assert tiny.error(served_scores(tmp_path / "out"), hf_scores(load_quantized(tmp_path / "out"))) < 0.04


@pytest.mark.parametrize("family", FAMILIES)
def test_eval_gives_the_served_logprobs(family, tmp_path):
    save_model(family, tmp_path)
    random = np.random.default_rng(0)
    # The short pages share a step, and the long ones take several.
    pages = ["".join(random.choice(list("abcdef"), length)) for length in [30, 50, 1100, 600, 20]]
    file = texts.write_lines(tmp_path / "pages.jsonl", [{"page": page} for page in pages])
    ours = [sample["logprob"] for sample in evaluate(tmp_path, "--data", f"wikitext={file}")["samples"]["wikitext"]]
    with Server(tmp_path) as server:
        served = [sum(server.scores([tiny.BOS, *tiny.tokenizer().encode(page).ids])) for page in pages]
    assert ours == pytest.approx(served, rel=1e-6)
