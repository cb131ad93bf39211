"""Small tokenizers in files other than tokenizer.json, and models in Mistral's layout."""

import base64
import json
import re

import numpy as np

from helpers import tiny

BYTES = [bytes([byte]) for byte in range(256)]
CONTROL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
PARAMS = {
    "dim": 96,
    "n_layers": 2,
    "head_dim": 16,
    "hidden_dim": 160,
    "n_heads": 6,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "rope_theta": 500.0,
    "vocab_size": 288,
    "max_position_embeddings": 512,
}
# What those amount to.
CONFIG = tiny.EVEN | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "vocab_size": 288}
CONFIG |= {"eos_token_id": 2, "sliding_window": None}
MISTRAL_NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.(q|kv)_a_layernorm": r"attention.\1_a_norm",
    r"self_attn\.(\w+)_proj": r"attention.w\1",
    r"mlp\.(gate\.|experts|shared_experts)": r"\1",
    "mlp|block_sparse_moe": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "weight_scale": "qscale_weight",
}


def write_json(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def tiktoken_file(tokens):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))


def tekken(tokens=(*BYTES, b"mi", b"ll", b"mill"), special=CONTROL, count=29, version="v3", pattern=r" ?\S+|\s+"):
    config = {"pattern": pattern, "default_vocab_size": count + len(tokens), "default_num_special_tokens": count}
    encoded = [base64.b64encode(token).decode() for token in tokens]
    return {
        "config": config | {"version": version},
        "vocab": [{"rank": rank, "token_bytes": token, "token_str": None} for rank, token in enumerate(encoded)],
        "special_tokens": special
        and [{"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(special)],
    }


def sentencepiece_file(model_type=2):
    """A `ModelProto` with the pieces of "▁a"."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("▁a", 1), ("▁", 1), ("a", 1)]
    fields = [field(1, field(1, text.encode()) + bytes([3 << 3, piece_type])) for text, piece_type in pieces]
    return b"".join(fields) + field(2, bytes([3 << 3, model_type]))


def consolidated(tensors, head_dim=16):
    """Gives transformers' tensors Mistral's names, and puts the two rows of each rotary pair side by side."""
    result = {}
    for name, tensor in tensors.items():
        if head_dim and re.search(r"\.[qk]_proj", name) and len(tensor) >= head_dim:
            halves = tensor.reshape(-1, 2, head_dim // 2, *tensor.shape[1:])
            tensor = np.stack([halves[:, 0], halves[:, 1]], 2).reshape(tensor.shape)
        for pattern, replacement in MISTRAL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def write_mistral(folder, params=PARAMS, tensors=None):
    write_json(folder, params=params, tekken=tekken())
    tiny.save(tensors or consolidated(tiny.weights(CONFIG)), folder / "consolidated.safetensors")
    return folder
