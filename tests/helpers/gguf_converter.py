"""Writes a transformers model as llama.cpp's converter does. Tensors take their names from the gguf package."""

import re

import gguf
import numpy as np

from helpers import tiny

ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
# GGUF's keys, and the attributes that may have their values.
KEYS = {
    "block_count": ["num_hidden_layers"],
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim"],
    "attention.sliding_window": ["sliding_window"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps", "norm_eps"],
    "attention.layer_norm_epsilon": ["layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"],
    "expert_count": ["num_local_experts", "num_experts", "n_routed_experts"],
    "expert_used_count": ["num_experts_per_tok", "top_k_experts"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "final_logit_softcapping": ["final_logit_softcapping"],
}
BIASES = r"(e_score_correction_bias|expert_bias)$"


def usual_keys(config):
    settings = config.to_dict()
    settings |= {alias: settings.get(name) for alias, name in config.attribute_map.items()}
    keys = {key: next(filter(None, map(settings.get, names)), None) for key, names in KEYS.items()}
    ropes = settings.get("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    keys["rope.freq_base"] = rope.get("rope_theta")
    keys["rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")
    if share := rope.get("partial_rotary_factor"):
        head_dim = keys["attention.key_length"] or keys["embedding_length"] // keys["attention.head_count"]
        keys["rope.dimension_count"] = int(share * head_dim)
    if rope.get("rope_type") == "yarn":
        keys["rope.scaling.type"] = "yarn"
        keys["rope.scaling.factor"] = float(rope["factor"])
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "sliding_attention" in (layer_types := settings.get("layer_types") or []):
        keys["attention.sliding_window_pattern"] = [name == "sliding_attention" for name in layer_types]
    return keys


def usual_tensors(name, values):
    """What the converter does in every architecture. `name` is transformers'."""
    name = re.sub(r"(\.\d+)(\.\w+)?\.experts\.", r"\1.mlp.experts.", name)
    if name.endswith("experts.gate_up_proj"):
        gate, up = np.split(values, 2, axis=1)
        return {
            name.replace("gate_up_proj", "gate_proj.weight"): gate,
            name.replace("gate_up_proj", "up_proj.weight"): up,
        }
    if name.endswith("A_log"):
        return {name: -np.exp(values)}
    if re.search(BIASES, name):
        return {f"blk.{name.split('.')[2]}.exp_probs_b.bias": values}
    if name.endswith("dt_bias"):
        return {f"blk.{name.split('.')[2]}.ssm_dt.bias": values}
    if "conv" in name and values.ndim == 3:
        return {name: values.squeeze(1)}
    return {f"{name}.weight" if name.endswith(("_proj", "sinks", "layer_scalar")) else name: values}


def gguf_tensors(model, names_of, renames, prefix=""):
    """`renames` has GGUF's names for those in a layer that the map of the architecture `names_of` lacks."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[names_of], 8)
    tensors = {}
    for hf_name, hf_values in model.state_dict().items():
        if hf_name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        layer = re.match(r"\w+\.layers\.(\d+)\.(.*)", hf_name)
        if layer and layer[2] in renames:
            tensors[f"blk.{layer[1]}.{renames[layer[2]]}"] = hf_values.numpy()
            continue
        for name, values in usual_tensors(hf_name, hf_values.numpy()).items():
            # Nemotron-H's checkpoints have another prefix than its modules.
            spellings = [name.removeprefix(prefix), name.replace("model.", "backbone.")]
            found = [names.get_name(spelling, [".weight", ".bias"]) for spelling in spellings]
            stored_name = name if name.startswith("blk.") else found[0] or found[1]
            assert stored_name, name
            tensors[stored_name] = values
    return tensors


def each(pattern, change):
    """Changes the tensors whose names match. `change` gives new values, or those of several modules."""

    def apply(tensors):
        for name in [name for name in tensors if re.search(pattern, name)]:
            changed = change(tensors.pop(name))
            if not isinstance(changed, dict):
                tensors[name] = changed
                continue
            tensors |= {re.sub(pattern, module, name): values for module, values in changed.items()}

    return apply


def fuse(fused, *modules, axis=0):
    def apply(tensors):
        for name in [name for name in tensors if f".{modules[0]}." in name]:
            parts = [tensors.pop(name.replace(modules[0], module)) for module in modules]
            tensors[name.replace(modules[0], fused)] = np.concatenate(parts, axis)

    return apply


def swap(values, outer, inner):
    """Takes the rows as `outer` runs of `inner` heads, and makes them `inner` runs of `outer`."""
    return values.reshape(outer, inner, -1).swapaxes(0, 1).reshape(values.shape)


def write(path, architecture, keys, tensors):
    """A tensor may be a pair of quantized blocks and their type."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if isinstance(value, np.ndarray):
            types = gguf.GGUFValueType
            writer.add_key_value(f"{architecture}.{key}", value.tolist(), types.ARRAY, types.UINT64)
        elif value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([tiny.tokenizer().id_to_token(token) for token in range(259)])
    writer.add_token_types([3] * 3 + [1] * 256)
    writer.add_bos_token_id(tiny.BOS)
    return finish(writer, path, tensors)


def write_adapter(path, architecture, alpha, pairs, **keys):
    """`pairs` has `lora_A` and `lora_B` by the name of their weight."""
    writer = gguf.GGUFWriter(path, architecture)
    keys |= {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(alpha)}
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {f"{name}.lora_{x}": matrix for name, pair in pairs.items() for x, matrix in zip("ab", pair)}
    return finish(writer, path, tensors)


def finish(writer, path, tensors):
    for name, values in tensors.items():
        values, kind = values if isinstance(values, tuple) else (values, None)
        writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
