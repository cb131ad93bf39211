"""Families in GGUF, stored as llama.cpp's converter stores them, against transformers."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import gguf
import numpy as np
import pytest
import torch
import transformers

from helpers import gguf_types, tiny
from helpers.gguf_converter import each, fuse, gguf_tensors, swap, usual_keys, write, write_adapter
from helpers.harness import Server, refusal, served_scores
from helpers.hf_models import SHAPE, hf_scores, randomized
from helpers.pooling import vectors

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def tile(values):
    return swap(values, 2, 3)


def split_kv_b(values):
    keys, values = np.split(values.reshape(4, -1, 32), [24], axis=1)
    return {"attn_k_b": keys.swapaxes(1, 2), "attn_v_b": values}


def split_qkvz(values):
    *qkv, z = (part.reshape(-1, 64) for part in np.split(values.reshape(2, -1, 64), [16, 32, 80], axis=1))
    return {"attn_qkv": np.concatenate(qkv), "attn_gate": z}


def split_interleaved(values):
    values = values.swapaxes(1, -1)
    return {"ffn_gate_exps": values[:, ::2], "ffn_up_exps": values[:, 1::2]}


def group_heads(values):
    """From two KV heads' queries, key and value in turn."""
    parts = np.split(values.reshape(2, 4, -1), [2, 3], axis=1)
    return np.concatenate(parts, axis=None).reshape(values.shape)


def add_mtp_layer(tensors):
    tensors |= {name.replace("blk.1.", "blk.2."): values for name, values in tensors.items() if "blk.1." in name}
    tensors["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32)


def add_proportional_rope(tensors):
    tensors["rope_freqs.weight"] = np.array([1] * 6 + [1e30] * 18, np.float32)


PERMUTE = each(r"attn_[qk]\.", lambda values: values.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(values.shape))
PLUS_ONE = each(r"(?<!ssm_)norm\.weight", lambda values: values + 1)
SPLIT_KV_B = each("attn_kv_b", split_kv_b)
TILE_VALUE_HEADS = [
    each(r"attn_qkv\.|ssm_conv1d", lambda values: np.concatenate([values[:64], tile(values[64:])])),
    each(r"attn_gate|ssm_(beta|alpha|dt|a$)", tile),
    each("ssm_out", lambda values: tile(values.T).T),
]


@dataclass
class Case:
    architecture: str
    model_type: str
    settings: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)
    changes: list[Callable] = field(default_factory=list)
    renames: dict = field(default_factory=dict)
    # For an architecture that the gguf package does not know.
    names_of: str = ""
    # Of transformers' names, if the converter drops it.
    prefix: str = ""


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "n_shared_experts": 2}
GROUPED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5, "first_k_dense_replace": 1}
SCALED_KEYS = {"expert_weights_scale": 1.5, "expert_weights_norm": True}
GROUPED_KEYS = SCALED_KEYS | {"expert_group_count": 4, "expert_group_used_count": 2}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 40, "qk_nope_head_dim": 24}
MLA |= {"qk_rope_head_dim": 8, "head_dim": 8, "v_head_dim": 20}
OLD_MLA_KEYS = {"attention.kv_lora_rank": 32, "attention.q_lora_rank": 40, "rope.dimension_count": 8}
OLD_MLA_KEYS |= {"attention.key_length": 32, "attention.value_length": 20}
MLA_KEYS = OLD_MLA_KEYS | {"attention.key_length": 40, "attention.value_length": 32, "attention.head_count_kv": 1}
MLA_KEYS |= {"attention.key_length_mla": 32, "attention.value_length_mla": 20}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 32}
DELTA_KEYS = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 6}
DELTA_KEYS |= {"ssm.inner_size": 96, "full_attention_interval": 2}
GEMMA4_KEYS = {"attention.key_length": 48, "attention.key_length_swa": 24, "rope.dimension_count": 48}
MAMBA = {"state_size": 16, "num_attention_heads": 0, "num_key_value_heads": 0, "intermediate_size": 128}
MAMBA_KEYS = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.inner_size": 128, "ssm.time_step_rank": 4}
NO_HEADS = {"attention.head_count": 0, "attention.key_length": None, "attention.layer_norm_rms_epsilon": 1e-5}
FUSE_QKV = fuse("attn_qkv", "attn_q", "attn_k", "attn_v")
FUSE_DELTA = [fuse("attn_qkv_gate", "attn_qkv", "attn_gate"), fuse("ssm_beta_alpha", "ssm_beta", "ssm_alpha")]
EVEN = {"head_dim": 16}

CASES = {
    "qwen35": Case(
        "qwen35",
        "qwen3_5_text",
        DELTA,
        DELTA_KEYS | {"rope.dimension_sections": [2, 1, 1, 0]},
        [PLUS_ONE, *TILE_VALUE_HEADS, *FUSE_DELTA, FUSE_QKV],
    ),
    "qwen35moe": Case(
        "qwen35moe",
        "qwen3_5_moe_text",
        DELTA | MOE | {"shared_expert_intermediate_size": 24},
        DELTA_KEYS | {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]},
        [PLUS_ONE, *TILE_VALUE_HEADS, fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1), add_mtp_layer],
    ),
    "qwen3next": Case(
        "qwen3next",
        "qwen3_next",
        DELTA | MOE | {"shared_expert_intermediate_size": 24},
        DELTA_KEYS,
        [PLUS_ONE, each("ssm_in", split_qkvz)],
    ),
    "qwen3next, as first stored": Case(
        "qwen3next",
        "qwen3_next",
        DELTA | MOE | {"shared_expert_intermediate_size": 24},
        DELTA_KEYS,
        [PLUS_ONE, FUSE_QKV],
    ),
    "qwen2moe": Case(
        "qwen2moe",
        "qwen2_moe",
        MOE | {"shared_expert_intermediate_size": 24},
        {"expert_feed_forward_length": None},
        [FUSE_QKV],
    ),
    "gpt-oss": Case(
        "gpt-oss",
        "gpt_oss",
        WINDOW | MIXTRAL,
        {"expert_feed_forward_length": 96},
        [each("gate_up", split_interleaved), each(r"ffn_down_exps\.weight", lambda values: values.swapaxes(1, 2))],
        {"mlp.experts.gate_up_proj": "gate_up.weight", "mlp.experts.gate_up_proj_bias": "gate_up.bias"}
        | {"mlp.experts.down_proj_bias": "ffn_down_exps.bias"},
    ),
    "deepseek2": Case(
        "deepseek2",
        "deepseek_v3",
        MLA | GROUPED | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
        MLA_KEYS | GROUPED_KEYS | {"rope.scaling.yarn_log_multiplier": 0.07},
        [SPLIT_KV_B],
    ),
    "deepseek2, as first stored": Case(
        "deepseek2",
        "deepseek_v2",
        MLA | GROUPED | {"topk_method": "group_limited_greedy"},
        OLD_MLA_KEYS | GROUPED_KEYS | {"expert_weights_norm": None},
    ),
    "gemma4": Case(
        "gemma4",
        "gemma4_text",
        WINDOW
        | {"num_hidden_layers": 4, "layer_types": 2 * WINDOW["layer_types"], "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": 259, "use_double_wide_mlp": True}
        | {"global_head_dim": 48},
        GEMMA4_KEYS
        | {"feed_forward_length": [96, 96, 192, 192], "attention.shared_kv_layers": 2}
        | {"embedding_length_per_layer_input": 20},
        [add_proportional_rope],
    ),
    "gemma4, with experts": Case(
        "gemma4",
        "gemma4_text",
        WINDOW
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 40}
        | {"global_head_dim": 48},
        GEMMA4_KEYS | {"attention.head_count_kv": [2, 1]},
        [add_proportional_rope],
        {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
        | {"experts.gate_up_proj": "ffn_gate_up_exps.weight"},
    ),
    "gemma": Case("gemma", "gemma", changes=[PLUS_ONE]),
    "chatglm": Case("chatglm", "glm", changes=[FUSE_QKV]),
    "glm4": Case("glm4", "glm4"),
    "glm4moe": Case("glm4moe", "glm4_moe", GROUPED | {"use_qk_norm": True}, GROUPED_KEYS),
    "glm-dsa": Case(
        "glm-dsa",
        "glm_moe_dsa",
        MLA
        | GROUPED
        | {"index_n_heads": 8, "index_head_dim": 16, "index_topk": 80, "indexer_types": ["full", "shared"]},
        MLA_KEYS
        | GROUPED_KEYS
        | {"attention.indexer.head_count": 8, "attention.indexer.key_length": 16, "attention.indexer.top_k": 80}
        | {"attention.indexer.types": [True, False]},
        [SPLIT_KV_B],
    ),
    "nemotron_h_moe": Case(
        "nemotron_h_moe",
        "nemotron_h",
        {"hybrid_override_pattern": "M-*E", "mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 2}
        | {"ssm_state_size": 16, "time_step_min": 1e-9, "moe_latent_size": 36, "num_hidden_layers": 4}
        | {"moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 24, "routed_scaling_factor": 1.5},
        DELTA_KEYS
        | SCALED_KEYS
        | {
            "block_count": 4,
            "full_attention_interval": None,
            "moe_latent_size": 36,
            "attention.head_count_kv": [0, 0, 2, 0],
        },
    ),
    "minimax-m2": Case(
        "minimax-m2", "minimax_m2", MIXTRAL, {"expert_feed_forward_length": 96, "expert_gating_func": 2}
    ),
    "lfm2moe": Case(
        "lfm2moe",
        "lfm2_moe",
        MOE | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
    ),
    "granite": Case(
        "granite",
        "granite",
        EVEN
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.4},
        {"embedding_scale": 3.0, "residual_scale": 0.5, "logit_scale": 2.0, "attention.scale": 0.4},
        [PERMUTE],
    ),
    "olmo2": Case(
        "olmo2",
        "olmo3",
        WINDOW
        | {
            "rope_parameters": {
                "full_attention": YARN,
                "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
            }
        },
    ),
    "olmoe": Case("olmoe", "olmoe", EVEN | MIXTRAL),
    "smollm3": Case(
        "smollm3", "smollm3", EVEN | {"no_rope_layers": [0, 1]}, {"attention.rope_pattern": [False, True]}, [PERMUTE]
    ),
    "mistral3": Case(
        "mistral3",
        "ministral3",
        EVEN | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}},
        {"rope.scaling.yarn_log_multiplier": 0.5, "attention.temperature_scale": 0.3},
        [PERMUTE, FUSE_QKV],
    ),
    "cohere2": Case("cohere2", "cohere2", EVEN | WINDOW | {"logit_scale": 0.5}, {"logit_scale": 0.5}),
    "mellum": Case("mellum", "mellum", WINDOW | MOE, names_of="qwen3moe"),
    "seed_oss": Case("seed_oss", "seed_oss"),
    "ernie4_5-moe": Case(
        "ernie4_5-moe", "ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 40}
    ),
    "hunyuan-dense": Case("hunyuan-dense", "hunyuan_v1_dense"),
    "exaone4": Case("exaone4", "exaone4", WINDOW),
    "phi2": Case("phi2", "phi", EVEN),
    "starcoder2": Case("starcoder2", "starcoder2"),
    "gpt2": Case(
        "gpt2",
        "gpt2",
        {"head_dim": 16, "num_key_value_heads": 4},
        changes=[each(r"(attn_qkv|attn_output|ffn_up|ffn_down)\.weight", np.transpose)],
    ),
    "gptneox": Case(
        "gptneox",
        "gpt_neox",
        {"head_dim": 16, "num_key_value_heads": 4, "use_parallel_residual": False},
        {"use_parallel_residual": False},
        [each("attn_qkv", lambda values: swap(values, 4, 3))],
    ),
    "bloom": Case(
        "bloom",
        "bloom",
        {"head_dim": 16, "num_key_value_heads": 4},
        changes=[each("attn_qkv", lambda values: swap(values, 4, 3))],
        prefix="transformer.",
    ),
    "falcon": Case(
        "falcon",
        "falcon",
        {"head_dim": None, "new_decoder_architecture": True, "num_kv_heads": 2},
        changes=[each("attn_qkv", group_heads)],
    ),
    "falcon, with one norm": Case("falcon", "falcon", {"head_dim": None, "num_key_value_heads": 1}),
    "mamba": Case("mamba", "falcon_mamba", MAMBA, MAMBA_KEYS | NO_HEADS | {"ssm.dt_b_c_rms": True}),
    "mamba2": Case(
        "mamba2",
        "mamba2",
        MAMBA | {"num_heads": 4, "head_dim": 32, "n_groups": 1},
        MAMBA_KEYS | NO_HEADS | {"ssm.group_count": 1},
    ),
    "jamba": Case(
        "jamba",
        "jamba",
        EVEN | {"num_hidden_layers": 4, "attn_layer_period": 4, "attn_layer_offset": 3, "num_experts": 4},
        MAMBA_KEYS | {"attention.head_count_kv": [0, 0, 0, 2]},
    ),
}


def random_model(case, model_class=transformers.AutoModelForCausalLM):
    settings = {key: value for key, value in (SHAPE | case.settings).items() if value is not None}
    return randomized(model_class.from_config(transformers.AutoConfig.for_model(case.model_type, **settings)))


def converted(case, model):
    """The architecture, keys and tensors of its file."""
    tensors = gguf_tensors(model, case.names_of or case.architecture, case.renames, case.prefix)
    for change in case.changes:
        change(tensors)
    return case.architecture, usual_keys(model.config) | case.keys, tensors


def convert(case, model, folder):
    return write(folder / "a.gguf", *converted(case, model))


def assert_serves(path, model, *flags, tolerance=0.01):
    with Server(path, *flags) as server:
        assert tiny.error(server.scores(tiny.TOKENS), hf_scores(model)) < tolerance
        assert "warning" not in server.log()


@pytest.mark.parametrize("name", CASES)
def test_each_family_gives_transformers_logprobs(name, tmp_path):
    model = random_model(CASES[name])
    assert_serves(convert(CASES[name], model, tmp_path), model)


@pytest.mark.parametrize("head_dim", [16, 32], ids=["heads share blocks", "heads fill blocks"])
def test_value_heads_are_put_back_in_order_in_quantized_weights(head_dim, tmp_path):
    case = CASES["qwen35"]
    quantize = each(r"(attn_qkv_gate|ssm_out)\.weight", lambda values: (gguf.quantize(values, Q8_0), Q8_0))
    case = replace(
        case,
        settings=case.settings | {"linear_value_head_dim": head_dim},
        keys=case.keys | {"ssm.inner_size": 6 * head_dim},
        changes=[*case.changes, quantize],
    )
    model = random_model(case)
    for name, values in model.state_dict().items():
        if re.search("in_proj_qkv|in_proj_z|out_proj", name):
            # Q8_0 holds these exactly, in blocks of any 16 neighbours.
            values.copy_(torch.randint_like(values, -127, 128) / 1024)
            values[:, ::16] = 127 / 1024
    # Integer weights get int8 activations.
    assert_serves(convert(case, model, tmp_path), model, "-tp", 2, tolerance=0.05)


def widened(name, settings=None, keys=None, changes=()):
    """A case whose rows are whole superblocks. Its file has the converter's shapes, but not its order."""
    case = CASES[name]
    settings = case.settings | {"hidden_size": 256} | (settings or {})
    return replace(case, settings=settings, keys=case.keys | (keys or {}), changes=list(changes))


def split_wide_kv_b(values):
    keys, values = np.split(values.reshape(2, -1, 256), [256], axis=1)
    return {"attn_k_b": keys.swapaxes(1, 2), "attn_v_b": values}


# Every token goes to every expert, so that rounding cannot change the routing.
WIDE = {
    "qwen35": widened(
        "qwen35",
        {"linear_num_value_heads": 8, "linear_value_head_dim": 32},
        {"ssm.time_step_rank": 8, "ssm.inner_size": 256},
        [*FUSE_DELTA, FUSE_QKV],
    ),
    "deepseek2": widened(
        "deepseek2",
        {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 256, "qk_nope_head_dim": 256}
        | {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 256}
        | {"n_shared_experts": 1},
        {"attention.kv_lora_rank": 256, "attention.key_length_mla": 264, "expert_group_count": 1},
        [each("attn_kv_b", split_wide_kv_b), fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)],
    ),
    "falcon": widened("falcon", {"ffn_hidden_size": 256}),
}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("qwen35", "Q4_K"), ("deepseek2", "Q2_K IQ3_XXS Q6_K"), ("falcon", "IQ2_S Q5_K"), ("deepseek2", "NVFP4 F8_E4M3")],
)
def test_quantized_rows_survive_each_view(name, kinds, tmp_path):
    architecture, keys, plain = converted(WIDE[name], random_model(WIDE[name]))
    kinds = itertools.cycle(kinds.split())
    rng = np.random.default_rng(0)
    quantized = dict(plain)
    for tensor, values in plain.items():
        if values.ndim > 1 and values.shape[-1] % 256 == 0 and "gate_inp" not in tensor:
            kind = gguf_types.KINDS[next(kinds)]
            blocks = gguf_types.quantize(values / 3, kind, rng)
            quantized[tensor] = blocks, kind
            plain[tensor] = gguf_types.dequantize(blocks, kind)
            if kind.name in ["NVFP4", "F8_E4M3"]:
                scales = np.float32([0.6, 1.5] if "exps" in tensor else [0.8])
                quantized[tensor.replace(".weight", ".scale")] = scales
                plain[tensor] = plain[tensor] * (scales[:, None, None] if "exps" in tensor else scales)
    actual = served_scores(write(tmp_path / "quantized.gguf", architecture, keys, quantized), "-tp", 2)
    # Integer weights get int8 activations.
    assert tiny.error(actual, served_scores(write(tmp_path / "plain.gguf", architecture, keys, plain))) < 0.05


@pytest.mark.parametrize("name", ["qwen35", "falcon"])
def test_an_adapter_is_reordered_as_its_weights_are(name, tmp_path):
    case = replace(CASES[name], changes=[])
    architecture, keys, tensors = converted(case, random_model(case))
    base = write(tmp_path / "base.gguf", architecture, keys, tensors)
    rng = np.random.default_rng(0)
    pairs = {}
    for tensor in [tensor for tensor in tensors if re.search(r"(attn_qkv|attn_gate|ssm_out)\.weight", tensor)]:
        outputs, inputs = tensors[tensor].shape
        down, up = pairs[tensor] = [np.float32(rng.normal(0, 0.15, shape)) for shape in [(4, inputs), (outputs, 4)]]
        tensors[tensor] = tensors[tensor] + up @ down
    adapter = write_adapter(tmp_path / "adapter.gguf", architecture, 4, pairs)
    merged = served_scores(write(tmp_path / "merged.gguf", architecture, keys, tensors))
    with Server(base, "--lora-modules", f"tuned={adapter}") as server:
        assert tiny.error(server.scores(tiny.TOKENS, model="tuned"), merged) < 0.01


def test_a_key_or_a_tensor_that_is_not_understood_is_refused(tmp_path):
    case = CASES["seed_oss"]
    model = random_model(case)
    for key, value in {"attention.clamp_kqv": 8.0, "expert_weights_scale": 2.0, "rope.freq_base_swa": 7.0}.items():
        assert key in refusal("plan", convert(replace(case, keys={key: value}), model, tmp_path))
    extra = each("attn_norm", lambda values: {"attn_norm": values, "post_ffw_norm": values})
    assert "post_feedforward_layernorm" in refusal("plan", convert(replace(case, changes=[extra]), model, tmp_path))


def test_bert_embeds_and_roberta_ranks(tmp_path):
    settings = {"head_dim": 16, "num_key_value_heads": 4, "num_labels": 1, "type_vocab_size": 1}
    case = Case("bert", "xlm-roberta", settings, {"attention.causal": False, "context_length": 255})
    model = random_model(case, transformers.AutoModelForSequenceClassification)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    tensors = {
        names.get_name(name.removeprefix("roberta."), [".weight", ".bias"]): values.numpy()
        for name, values in model.state_dict().items()
    }
    each("position_embd", lambda values: values[1:])(tensors)
    keys = usual_keys(model.config) | case.keys
    tokens = [token for token in tiny.TOKENS if token != model.config.pad_token_id]
    with torch.no_grad():
        output = model(torch.tensor([tokens]), output_hidden_states=True)

    with Server(write(tmp_path / "ranks.gguf", "bert", keys, tensors)) as server:
        [result] = server.post("/classify", input=tokens, use_activation=False)["data"]
    assert result["probs"] == pytest.approx(output.logits[0].tolist(), abs=0.02)

    del tensors["cls.weight"], tensors["cls.bias"]
    assert "pooler" in refusal("plan", write(tmp_path / "broken.gguf", "bert", keys, tensors))

    del tensors["cls.output.weight"], tensors["cls.output.bias"]
    with Server(write(tmp_path / "embeds.gguf", "bert", keys | {"pooling_type": 1}, tensors)) as server:
        mean = vectors(server, [tokens], use_activation=False)[0]
    assert mean == pytest.approx(output.hidden_states[-1][0].mean(0).numpy(), abs=0.02)
