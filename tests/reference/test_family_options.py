"""Options and spellings that a family's usual checkpoints leave out, against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers import tiny
from helpers.harness import Server, refusal, run
from helpers.hf_models import SHAPE, hf_scores, randomized

MHA = {key: value for key, value in SHAPE.items() if key not in ("head_dim", "num_key_value_heads")}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
WINDOWS = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
LAGUNA = SHAPE | MOE | WINDOWS | {"shared_expert_intermediate_size": 24}
ROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}
LOCAL_ROPE = {"rope_type": "default", "rope_theta": 20.0}
GEMMA3N = {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 259, "hidden_size_per_layer_input": 12}
MLA = {"num_key_value_heads": 4, "q_lora_rank": 40, "kv_lora_rank": 36, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}

# A model type, and its config.json.
VARIANTS = {
    "odd rotary width": ("gpt_neox", MHA | {"hidden_size": 48, "rotary_pct": 0.25}),
    "tied head with a bias": ("phi", SHAPE | {"tie_word_embeddings": True}),
    "the usual keys for GPT-2's": ("gptj", MHA | {"rotary_dim": 8}),
    "the usual keys for experts": ("hunyuan_v1_moe", SHAPE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "empty shared expert": ("qwen2_moe", SHAPE | MOE | {"shared_expert_intermediate_size": 0}),
    "unscaled AltUp": ("gemma3n_text", SHAPE | WINDOWS | GEMMA3N | {"altup_correct_scale": False}),
    "null for false": ("falcon", MHA | {"multi_query": None, "parallel_attn": None}),
    "null for false, with MLA": (
        "mistral4",
        MHA | MLA | {"n_routed_experts": 4, "moe_intermediate_size": 40, "rope_interleave": None},
    ),
    "default context": ("olmo3", {key: SHAPE[key] for key in SHAPE if key != "max_position_embeddings"}),
}


def make(model_type, settings, **options):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model_class = getattr(
        transformers, type(config).__name__.removesuffix("Config").removesuffix("Text") + "ForCausalLM"
    )
    return randomized(model_class._from_config(config, **options))


def write_config(folder, model_type, settings):
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": model_type}))
    return folder


def save(model, folder, settings):
    """Its config.json has these settings, and not what transformers makes of them."""
    model.save_pretrained(tiny.write(folder, tensors={}))
    return write_config(folder, model.config.model_type, settings)


def assert_serves(folder, model):
    with Server(folder, "-tp", 2, "--max-model-len", 128) as server:
        assert tiny.error(server.scores(tiny.TOKENS), hf_scores(model)) < 0.01
        assert "warning" not in server.log()


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_gives_transformers_logprobs(name, tmp_path):
    model_type, settings = VARIANTS[name]
    model = make(model_type, settings)
    assert_serves(save(model, tmp_path, settings), model)


def test_qwen3_vl_moe_is_tied_only_if_its_wrapper_says_so(tmp_path):
    text = SHAPE | MOE | {"rope_parameters": LOCAL_ROPE | {"mrope_section": [4, 4, 4]}}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=tower | {"deepstack_visual_indexes": [0]})
    model = randomized(transformers.Qwen3VLMoeForConditionalGeneration(config))
    model.save_pretrained(tiny.write(tmp_path, tensors={}))
    assert_serves(tmp_path, model)


# Only vLLM reads the keys below, so transformers' model is changed to do what they say.


@pytest.mark.parametrize("local_rope", [None, LOCAL_ROPE])
def test_laguna_reads_rope_that_is_not_given_by_layer_type(local_rope, tmp_path):
    ropes = {"full_attention": ROPE, "sliding_attention": local_rope or ROPE}
    model = make("laguna", LAGUNA | {"rope_parameters": ropes})
    assert_serves(save(model, tmp_path, LAGUNA | {"rope_parameters": ROPE, "swa_rope_parameters": local_rope}), model)


def test_laguna_has_sinks_in_its_sliding_layers(tmp_path, monkeypatch):
    sinks = torch.tensor([3.0, -1.0, 1.0, 2.0])
    model = make("laguna", LAGUNA, attn_implementation="eager")
    modeling = transformers.models.laguna.modeling_laguna
    attend = modeling.eager_attention_forward

    def attend_with_sinks(module, query, key, value, mask, **options):
        if module.layer_idx == 0:
            # A sink is one more position, with a key and a value of 0.
            key, value = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (key, value))
            column = sinks.view(1, 4, 1, 1).expand(-1, -1, query.shape[2], -1)
            mask = torch.cat([mask.expand(-1, 4, -1, -1), column], -1)
        return attend(module, query, key, value, mask, **options)

    monkeypatch.setattr(modeling, "eager_attention_forward", attend_with_sinks)
    weights = save(model, tmp_path, LAGUNA | {"swa_attention_sink_enabled": True}) / "model.safetensors"
    save_file(load_file(weights) | {"model.layers.0.self_attn.sink": sinks}, weights)
    assert_serves(tmp_path, model)


def test_hy3_may_go_without_its_norms(tmp_path):
    model = make("hy_v3", SHAPE | MOE)
    for layer in model.model.layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()

    def unnormalized(_module, _inputs, outputs):
        logits, _, chosen = outputs
        return logits, logits.sigmoid().gather(1, chosen) * model.config.router_scaling_factor, chosen

    model.model.layers[1].mlp.gate.register_forward_hook(unnormalized)
    keys = {"num_experts": 4, "num_experts_per_tok": 2, "expert_hidden_dim": 40, "qk_norm": False, "route_norm": False}
    assert_serves(save(model, tmp_path, SHAPE | keys), model)


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("cohere2_moe", {"swiglu_limit": 0.5}),
        ("exaone_moe", {"swiglu_limits": [0.5, 0.5], "sliding_window": 99, "sliding_windows": [11, 0]}),
    ],
)
def test_swiglu_is_clamped(model_type, keys, tmp_path):
    settings = SHAPE | MOE | WINDOWS | {"first_k_dense_replace": 1, "num_shared_experts": 1, "logit_scale": 1.0}
    model = make(model_type, settings, experts_implementation="batched_mm")

    def clamped_swiglu(both):
        gate, up = both.chunk(2, -1)
        return torch.nn.functional.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)

    model.model.layers[1].mlp.experts._apply_gate = clamped_swiglu
    for name, module in model.named_modules():
        if name.endswith("gate_proj"):
            module.register_forward_hook(lambda _module, _inputs, gate: gate.clamp(max=0.5))
        elif name.endswith("up_proj"):
            module.register_forward_hook(lambda _module, _inputs, up: up.clamp(-0.5, 0.5))
    assert_serves(save(model, tmp_path, settings | keys), model)


def test_command_r_takes_its_context_from_model_max_length(tmp_path):
    assert "777" in run("plan", write_config(tmp_path, "cohere", SHAPE | {"model_max_length": 777})).stdout


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("ernie4_5_moe", "moe_norm_min", 0.5),
        ("exaone_moe", "sliding_windows", [11, 0]),
        ("falcon", "num_ln_in_parallel_attn", 3),
        ("hunyuan_v1_moe", "use_mixed_mlp_moe", False),
        ("hy_v3", "moe_router_use_sigmoid", False),
        ("laguna", "gating", "per-token"),
        ("laguna", "norm_topk_prob", False),
    ],
)
def test_what_is_not_implemented_is_refused(model_type, key, value, tmp_path):
    assert f"{key} is" in refusal("plan", write_config(tmp_path, model_type, SHAPE | {key: value}))
