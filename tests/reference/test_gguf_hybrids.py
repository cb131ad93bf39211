"""Hybrid models in GGUF, stored as llama.cpp's converter stores them, against transformers."""

import gguf
import pytest
import transformers

from helpers import tiny
from helpers.harness import Server, refusal
from helpers.hf_models import SHAPE, hf_scores, randomized

COMMON = {key: value for key, value in SHAPE.items() if key != "head_dim"} | {"tie_word_embeddings": True}


def random_model(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def start_file(path, architecture, kv_heads=(0, 2)):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(256)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(96)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_head_count_kv(list(kv_heads))
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500.0)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("lfm2" if architecture == "lfm2" else "dbrx")
    writer.add_token_list([tiny.tokenizer().id_to_token(token) for token in range(259)])
    writer.add_token_types([3] * 3 + [1] * 256)
    writer.add_bos_token_id(tiny.BOS)
    return writer


def finish_file(writer, architecture, tensors):
    names = gguf.get_tensor_name_map(architecture, 2)
    for name, values in tensors.items():
        if name != "lm_head.weight":
            stored_name = name if name.startswith("blk.") else names.get_name(name, [".weight", ".bias"])
            writer.add_tensor(stored_name, values.squeeze().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_serves(path, model):
    with Server(path, "-tp", 2) as server:
        assert tiny.error(server.scores(tiny.TOKENS), hf_scores(model)) < 0.01
        assert "warning" not in server.log()


def test_lfm2(tmp_path):
    model = random_model("lfm2", full_attn_idxs=[1], conv_L_cache=4, block_auto_adjust_ff_dim=False, rope_theta=500.0)
    for name, kv_heads in [("right", [0, 2]), ("uneven", [1, 2])]:
        writer = start_file(tmp_path / f"{name}.gguf", "lfm2", kv_heads)
        writer.add_shortconv_l_cache(4)
        finish_file(writer, gguf.MODEL_ARCH.LFM2, model.state_dict())
    assert_serves(tmp_path / "right.gguf", model)
    assert "the same for all that attend" in refusal("plan", tmp_path / "uneven.gguf")


@pytest.mark.parametrize("positions", ["rope", "nope"])
def test_granite_hybrid(positions, tmp_path):
    mamba = {"mamba_n_heads": 8, "mamba_d_state": 24, "mamba_n_groups": 2, "layer_types": ["mamba", "attention"]}
    multipliers = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
    model = random_model(
        "granitemoehybrid",
        **mamba | multipliers,
        attention_multiplier=0.4,
        num_local_experts=0,
        shared_intermediate_size=96,
        position_embedding_type=positions,
        rope_theta=500.0,
        rms_norm_eps=1e-5,
    )
    writer = start_file(tmp_path / "a.gguf", "granitehybrid")
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_state_size(24)
    writer.add_ssm_group_count(2)
    writer.add_ssm_inner_size(128)
    writer.add_ssm_time_step_rank(8)
    writer.add_embedding_scale(3.0)
    writer.add_residual_scale(0.5)
    writer.add_logit_scale(2.0)
    writer.add_attention_scale(0.4)
    writer.add_rope_scaling_finetuned(positions == "rope")

    tensors = {}
    for name, values in model.state_dict().items():
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if "input_linear" in name:
            tensors[f"{block}.ffn_gate.weight"], tensors[f"{block}.ffn_up.weight"] = values.chunk(2)
        elif "output_linear" in name:
            tensors[f"{block}.ffn_down.weight"] = values
        elif "q_proj" in name or "k_proj" in name:
            tensors[name] = values.reshape(-1, 2, 8, 64).transpose(1, 2).reshape(values.shape)
        else:
            tensors[name.replace("dt_bias", "dt_proj.bias")] = -values.exp() if "A_log" in name else values
    finish_file(writer, gguf.MODEL_ARCH.GRANITE_HYBRID, tensors)
    assert_serves(tmp_path / "a.gguf", model)
