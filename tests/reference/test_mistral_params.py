"""params.json and consolidated.safetensors, against the transformers model that they were made from."""

import pytest
import transformers
from safetensors.numpy import load_file

from helpers import tiny, vocabularies
from helpers.harness import served_scores
from helpers.hf_models import SHAPE, hf_scores, randomized

PARAMS = {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 24}
PARAMS |= {"vocab_size": 259, "norm_eps": 1e-5, "rope_theta": 500.0, "max_position_embeddings": 256}
CONFIG = SHAPE | {"rms_norm_eps": 1e-5, "sliding_window": None}

ORIGINAL = {"original_max_position_embeddings": 16}
YARN = ORIGINAL | {"factor": 16, "beta": 4, "alpha": 0.5}
SCALING = {"llama_4_scaling": ORIGINAL | {"beta": 0.5}}
HF_YARN = ORIGINAL | {"rope_type": "yarn", "factor": 16.0, "beta_fast": 4.0, "beta_slow": 0.5}
HF_SCALING = {"llama_4_scaling_beta": 0.5}
MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}

MLA = {"q_lora_rank": 40, "kv_lora_rank": 36, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 20}
MOE = {"num_experts": 4, "num_experts_per_tok": 2}
SHARED = MOE | {"expert_hidden_dim": 40, "num_shared_experts": 1, "first_k_dense_replace": 1, "routed_scale": 1.5}
HF_MLA = MLA | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
HF_MLA |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5}

# The keys of params.json, and then the model type, keys and RoPE that they amount to.
VARIANTS = {
    "yarn": ({"yarn": YARN, "tied_embeddings": True}, "mistral", {"tie_word_embeddings": True}, HF_YARN),
    "experts": ({"moe": MOE}, "mixtral", {"num_local_experts": 4}, {}),
    "windows": (
        {"sliding_window": [None, 9]},
        "ministral",
        {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
        {},
    ),
    "scaled queries": (
        SCALING | {"yarn": YARN | {"apply_scale": False}},
        "ministral3",
        {},
        HF_YARN | HF_SCALING | MSCALES,
    ),
    "latent": (
        MLA | SCALING | {"n_kv_heads": 4, "moe": SHARED, "yarn": YARN | {"apply_scale": False}},
        "mistral4",
        HF_MLA,
        HF_YARN | HF_SCALING | {"attention_factor": 1.0},
    ),
    "latent and dense": (
        MLA | {"n_kv_heads": 4, "yarn": YARN},
        "mistral4",
        HF_MLA | {"first_k_dense_replace": 2},
        HF_YARN | MSCALES | {"llama_4_scaling_beta": 0.0},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_gives_transformers_logprobs(name, tmp_path):
    params, model_type, keys, rope = VARIANTS[name]
    rope = {"rope_type": "default", "rope_theta": 500.0} | rope
    config = transformers.AutoConfig.for_model(model_type, **CONFIG | keys, rope_parameters=rope)
    model = randomized(getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"))(config))
    model.save_pretrained(tmp_path / "hf")
    tensors = load_file(tmp_path / "hf/model.safetensors")
    if model_type == "mistral4":
        tensors = unstacked(tensors)
    head_dim = None if model_type == "mistral4" else 24
    folder = vocabularies.write_mistral(
        tmp_path / "mistral", PARAMS | params, vocabularies.consolidated(tensors, head_dim)
    )
    assert tiny.error(served_scores(folder), hf_scores(model)) < 0.01


def unstacked(tensors):
    """transformers may save all experts in two tensors, and Mistral has three for each."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        experts = name.removesuffix(".gate_up_proj")
        for index, (gate_up, down) in enumerate(zip(tensors.pop(name), tensors.pop(f"{experts}.down_proj"))):
            gate, up = gate_up.reshape(2, -1, gate_up.shape[1])
            parts = {"gate_proj": gate, "up_proj": up, "down_proj": down}
            tensors |= {f"{experts}.{index}.{part}.weight": values for part, values in parts.items()}
    return tensors
