"""The architectures that llama.cpp converts and the gguf package has no names for, against transformers."""

import re
from collections import defaultdict

import gguf
import numpy as np
import torch
from safetensors.numpy import load_file

from helpers import hybrids, tiny
from helpers.gguf_converter import each, fuse, swap, write
from helpers.harness import Server
from helpers.hf_models import hf_scores

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def table(text):
    """GGUF's names, by the ends of those in a checkpoint."""
    return dict(pair.split("=") for pair in text.split())


USUAL = table("""
    embed_tokens=token_embd word_embeddings=token_embd head=output lm_head=output norm=output_norm
    input_layernorm=attn_norm post_attention_layernorm=ffn_norm q_proj=attn_q k_proj=attn_k v_proj=attn_v
    o_proj=attn_output gate_proj=ffn_gate up_proj=ffn_up down_proj=ffn_down gate=ffn_gate_inp
    experts.gate_proj=ffn_gate_exps experts.up_proj=ffn_up_exps experts.down_proj=ffn_down_exps
    shared_experts.gate_proj=ffn_gate_shexp shared_experts.up_proj=ffn_up_shexp shared_experts.down_proj=ffn_down_shexp
    A_log=ssm_a dt_bias=ssm_dt.bias q_a_proj=attn_q_a q_a_layernorm=attn_q_a_norm q_b_proj=attn_q_b
    kv_a_proj_with_mqa=attn_kv_a_mqa kv_a_layernorm=attn_kv_a_norm kv_b_proj=attn_kv_b b_proj=ssm_beta o_norm=ssm_norm
    q_conv1d=ssm_conv1d_q k_conv1d=ssm_conv1d_k v_conv1d=ssm_conv1d_v
    indexer.wq_b=indexer.attn_q_b indexer.weights_proj=indexer.proj
""")
USUAL |= {name: name for name in (f"hc_{x}_{y}" for x in ["attn", "ffn"] for y in ["fn", "base", "scale"])}
KEYS = {"block_count": 2, "context_length": 256, "embedding_length": 64, "feed_forward_length": 96}
KEYS |= {"attention.head_count": 4, "expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
HYBRID_KEYS = {"attention.head_count_kv": [0, 1], "ssm.conv_kernel": 4, "kda.gate_lower_bound": -3.0}
HYBRID_KEYS |= {"attention.kv_lora_rank": 36, "attention.q_lora_rank": 40, "attention.value_length": 36}
HYBRID_KEYS |= {"attention.value_length_mla": 20, "expert_weights_scale": 2.5, "expert_weights_norm": True}
STREAM_KEYS = {"hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 20}
STREAM_KEYS |= {"attention.indexer.head_count": 16, "attention.indexer.key_length": 16, "swiglu_clamp_exp": [0.5, 0.5]}


def gguf_tensors(folder, own_names):
    names = USUAL | table(own_names)
    parts = defaultdict(dict)
    for name, values in load_file(folder / "model.safetensors").items():
        if "visual." in name:
            continue
        layer, *index = re.findall(r"(?:\.|shard_)(\d+)\.", name) or [None]
        name = re.sub(r"\.(shard_)?\d+\.", ".", name).removesuffix(".weight")
        stored = names[max((end for end in names if f".{name}".endswith(f".{end}")), key=len)]
        stored += "" if stored.endswith(("ssm_a", ".bias")) else ".weight"
        parts[f"blk.{layer}.{stored}" if layer else stored][int(*index)] = values
    tensors = {
        name: np.stack([by_index[i] for i in sorted(by_index)]) if len(by_index) > 1 else by_index[0]
        for name, by_index in parts.items()
    }
    each("conv1d", np.squeeze)(tensors)
    each("attn_kv_b", split_kv_b)(tensors)
    return tensors


def split_kv_b(values):
    keys, values = np.split(values.reshape(4, -1, 36), [24], axis=1)
    return {"attn_k_b": keys.swapaxes(1, 2), "attn_v_b": values}


def assert_serves(folder, model, architecture, keys, tensors):
    keys = KEYS | {"attention.layer_norm_rms_epsilon": model.config.get_text_config().rms_norm_eps} | keys
    with Server(write(folder / "a.gguf", architecture, keys, tensors)) as server:
        assert tiny.error(server.scores(tiny.TOKENS), hf_scores(model)) < 0.01
        assert "warning" not in server.log()


def test_deepseek_v4(tmp_path):
    model = hybrids.save(tmp_path, "deepseek_v4", swiglu_limit=0.5, compress_rope_theta=900.0)
    names = """
        hc_fn=output_hc_fn hc_base=output_hc_base hc_scale=output_hc_scale attn_norm=attn_norm ffn_norm=ffn_norm
        attn_sink=attn_sinks wq_a=attn_q_a q_norm=attn_q_a_norm wq_b=attn_q_b wkv=attn_kv attn.norm=attn_kv_a_norm
        wo_a=attn_output_a wo_b=attn_output_b tid2eid=ffn_gate_tid2eid gate.bias=exp_probs_b.bias
    """
    for ours, theirs in {"wkv": "kv", "wgate": "gate", "ape": "ape", "norm": "norm"}.items():
        names += f" compressor.{ours}=attn_compressor_{theirs} indexer.compressor.{ours}=indexer_compressor_{theirs}"
    for ours, theirs in {"w1": "gate", "w2": "down", "w3": "up"}.items():
        names += f" experts.{ours}=ffn_{theirs}_exps shared_experts.{ours}=ffn_{theirs}_shexp"
    tensors = gguf_tensors(tmp_path, names)
    each("tid2eid", np.int32)(tensors)
    # llama.cpp's quantizer takes the position biases for a matrix.
    each("attn_compressor_ape|token_embd", lambda values: (gguf.quantize(values, Q8_0), Q8_0))(tensors)
    model.get_input_embeddings().weight.data = torch.tensor(gguf.dequantize(*tensors["token_embd.weight"]))
    keys = STREAM_KEYS | {"attention.head_count_kv": 1, "attention.key_length": 32, "rope.dimension_count": 8}
    keys |= {"attention.q_lora_rank": 40, "attention.output_group_count": 2, "attention.output_lora_rank": 16}
    keys |= {"attention.compress_ratios": [4, 128, 0], "attention.compress_rope_freq_base": 900.0}
    keys |= {"attention.sliding_window": 8, "attention.indexer.top_k": 6, "embedding_length_out": 256}
    keys |= {"hash_layer_count": 1, "expert_gating_func": 4, "expert_weights_scale": 1.5, "expert_weights_norm": True}
    assert_serves(tmp_path, model, "deepseek4", keys, tensors)


def test_glm5_next(tmp_path):
    model = hybrids.save(tmp_path, "glm5_next", swiglu_limit=0.5, linear_num_heads=4, linear_lower_bound=-3.0)
    names = """
        f_a_proj=ssm_f_a f_b_proj=ssm_f_b g_a_proj=ssm_g_a g_b_proj=ssm_g_b e_score_correction_bias=exp_probs_b.bias
        indexer.wk=indexer.attn_k k_norm=indexer.k_norm k_norm.bias=indexer.k_norm.bias
        index_kpool_compress_ape=indexer_compressor_ape index_kpool_compress_gate=indexer_compressor_gate
    """
    tensors = gguf_tensors(tmp_path, names)
    each("ssm_a$", lambda values: -np.exp(values))(tensors)
    keys = HYBRID_KEYS | STREAM_KEYS | {"kda.head_dim": 16, "rope.dimension_count": 0, "attention.key_length": 36}
    keys |= {"attention.key_length_mla": 24, "attention.indexer.top_k": 24, "attention.indexer.kpool": 3}
    assert_serves(tmp_path, model, "glm5-next", keys, tensors)


def test_ling_3(tmp_path):
    model = hybrids.save(tmp_path, "bailing_hybrid", kda_lower_bound=-3.0, expert_swiglu_limit_list=[0, 0.5])
    tensors = gguf_tensors(tmp_path, "dense=attn_output f_proj=ssm_f_a g_proj=ssm_g_a expert_bias=exp_probs_b.bias")
    tensors["blk.1.attn_gate.weight"] = tensors.pop("blk.1.ssm_g_a.weight")
    each("ssm_a$", np.exp)(tensors)
    keys = HYBRID_KEYS | {"kda.head_dim": 24, "rope.dimension_count": 8, "rope.freq_base": 6e6}
    keys |= {"attention.key_length": 44, "attention.key_length_mla": 32, "swiglu_clamp_exp": [0.0, 0.5]}
    # With a layer for multi-token prediction.
    keys |= {"block_count": 3, "nextn_predict_layers": 1, "attention.head_count_kv": [0, 1, 1]}
    assert_serves(tmp_path, model, "bailingmoe3", keys, tensors)


def test_qwen4(tmp_path):
    settings = {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 200}
    settings |= {"split_ngram_parts": 2, "eos_token_id": 2, "output_gate_type": "sigmoid", "linear_value_head_dim": 16}
    settings |= {"indexer_n_heads": 16, "indexer_head_dim": 24, "indexer_budget": 24}
    model = hybrids.save(tmp_path, "qwen4_moe_text", **settings)
    names = """
        in_proj_qkv=attn_qkv in_proj_z=attn_gate in_proj_a=ssm_alpha in_proj_b=ssm_beta conv1d=ssm_conv1d
        linear_attn.norm=ssm_norm out_proj=ssm_out q_norm=attn_q_norm k_norm=attn_k_norm index_qk_proj=index_qk
        q_layernorm=indexer.q_norm k_layernorm=indexer.k_norm shared_expert_gate=ffn_gate_inp_shexp
        shared_expert.gate_proj=ffn_gate_shexp shared_expert.up_proj=ffn_up_shexp shared_expert.down_proj=ffn_down_shexp
        key_proj=ple_key value_proj=ple_value norm_key=ple_norm_key norm_query=ple_norm_query norm_conv=ple_norm_conv
        ple.conv1d=ple_conv1d ngram_embedding=table
        layer_multipliers=layer_multipliers ngram_heads_offsets=head_offsets ngram_heads_vocab_sizes=head_vocab_sizes
    """
    mixers = table("attn_hyper_connection=hc_attn mlp_hyper_connection=hc_ffn hyper_connection_mixer=output_hc")
    parts = table("hc_norm=norm input_mix_weight_down=down input_mix_weight_up=up block_inject_weight=inject")
    names += " ".join(f"{mixer}.{part}={mixers[mixer]}_{parts[part]}" for mixer in mixers for part in parts)
    tensors = gguf_tensors(tmp_path, names)
    tensors["per_layer_token_embd.weight"] = tensors.pop("blk.0.table.weight").reshape(-1, 8)
    for change in [
        each(r"(?<!ssm_)norm", lambda values: values + 1),
        each("ssm_a$", lambda values: -np.exp(values)),
        each(r"attn_qkv|ssm_conv1d", lambda values: np.concatenate([values[:64], swap(values[64:], 2, 2)])),
        each(r"attn_gate|ssm_(beta|alpha|dt|a$)", lambda values: swap(values, 2, 2)),
        each("ssm_out", lambda values: swap(values.T, 2, 2).T),
        each("index_qk", lambda values: {"indexer.q_proj": values[:-24], "indexer.k_proj": values[-24:]}),
        fuse("hc_attn_down_inject", "hc_attn_down", "hc_attn_inject"),
    ]:
        change(tensors)
    keys = {"attention.head_count_kv": 2, "attention.key_length": 24, "full_attention_interval": 2}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 4}
    keys |= {"ssm.inner_size": 64, "hyper_connection.count": 4, "hyper_connection.low_rank": 12}
    keys |= {"attention.indexer.head_count": 16, "attention.indexer.key_length": 24, "attention.indexer.top_k": 24}
    keys |= {"attention.compress_ratios": [0, 4], "embedding_length_per_layer_input": 8, "ple.layers": [0]}
    keys |= {"ple.ngram_size": 3, "ple.heads_per_ngram": 2, "ple.conv_kernel": 4, "ple.eos_token_id": 2}
    for name in ["layer_multipliers", "head_offsets", "head_vocab_sizes"]:
        keys[f"ple.{name}"] = tensors.pop(f"blk.0.{name}.weight")
    assert_serves(tmp_path, model, "qwen4exp", keys, tensors)
