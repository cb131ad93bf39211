"""A tiny random Llama: its checkpoint, and a NumPy reference for its logprobs."""

import json

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<s>", "</s>", "<|end|>"]
BOS, EOS, END = range(3)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opener }}{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "eos_token_id": EOS,
}
#: For dummy weights.
MOE = CONFIG | {"model_type": "qwen3_moe", "architectures": [], "num_experts": 4, "num_experts_per_tok": 2}
MOE |= {"moe_intermediate_size": 64}
TOKENS = np.random.default_rng(0).integers(0, 259, 70).tolist()


def tokenizer():
    """One token for each byte, so that every non-ASCII character spans several."""
    vocabulary = {name: i for i, name in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    result = Tokenizer(models.BPE(vocabulary, []))
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = decoders.ByteLevel()
    result.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    result.add_special_tokens(SPECIAL)
    return result


def weights(config=CONFIG, dtype=bfloat16):
    rng = np.random.default_rng(1)
    hidden = config["hidden_size"]
    intermediate = config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q_size = head_dim * config["num_attention_heads"]
    kv_size = head_dim * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], hidden), "model.norm": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        layer_shapes = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        layer_shapes |= {f"self_attn.{x}_proj": (kv_size if x in "kv" else q_size, hidden) for x in "qkv"}
        layer_shapes |= {
            "self_attn.o_proj": (hidden, q_size),
            "mlp.gate_proj": (intermediate, hidden),
            "mlp.up_proj": (intermediate, hidden),
            "mlp.down_proj": (hidden, intermediate),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = shapes["model.embed_tokens"]

    def values(shape):
        return rng.uniform(0.7, 1.3, shape) if len(shape) == 1 else rng.normal(0, 1.3 / shape[1] ** 0.5, shape)

    return {f"{name}.weight": values(shape).astype(dtype) for name, shape in shapes.items()}


def save(tensors, path, metadata=None):
    save_file({name: np.array(tensor, order="C") for name, tensor in tensors.items()}, path, metadata)


def write(folder, config=CONFIG, tensors=None, generation=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation or {"eos_token_id": [EOS, END]}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": TEMPLATE}))
    tokenizer().save(str(folder / "tokenizer.json"))
    tensors = weights(config) if tensors is None else tensors
    if tensors:
        save(tensors, folder / "model.safetensors")
    return folder


def write_shards(folder, tensors, count=3, name="model-{:05}.safetensors", index="model.safetensors", save=save):
    weight_map = {tensor: name.format(i % count) for i, tensor in enumerate(tensors)}
    for file in set(weight_map.values()):
        save({tensor: tensors[tensor] for tensor in tensors if weight_map[tensor] == file}, folder / file)
    (folder / f"{index}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def scores(tensors, config=CONFIG, tokens=TOKENS, features=None, positions=None):
    """Prompt logprobs in float64.

    `features` maps a token's index to the embedding that replaces its own. `positions` holds M-RoPE positions, one
    for each token and rotary pair.
    """
    w = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    n = len(tokens)
    heads = config["num_attention_heads"]
    dim = config["hidden_size"] // heads
    positions = np.arange(n)[:, None] if positions is None else positions
    angles = positions[:, None] * config["rope_theta"] ** (-np.arange(0, dim, 2) / dim)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def rotate(x):
        rotated = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * np.exp(1j * angles)
        return np.concatenate([rotated.real, rotated.imag], -1)

    def log_softmax(x):
        return x - np.logaddexp.reduce(x, -1, keepdims=True)

    x = w["model.embed_tokens.weight"][tokens]
    for index, row in (features or {}).items():
        x[index] = row
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{name}_proj").reshape(n, -1, dim) for name in "qkv")
        k, v = (np.repeat(t, heads // t.shape[1], 1) for t in (rotate(k), v))
        attention_scores = np.einsum("ihd,jhd->hij", rotate(q), k) / dim**0.5 + np.triu(np.full((n, n), -np.inf), 1)
        attended = np.einsum("hij,jhd->ihd", np.exp(log_softmax(attention_scores)), v).reshape(n, -1)
        x = x + linear(attended, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        up = linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    logits = linear(norm(x, "model.norm"), "lm_head" if "lm_head.weight" in w else "model.embed_tokens")
    return log_softmax(logits)[np.arange(n - 1), tokens[1:]]


def error(got, expected):
    """The mean distance between two lists of logprobs. Unrelated models are about 1.5 apart."""
    return np.abs(np.array(got) - expected).mean()


# Every width is a multiple of 32, which 4-bit groups must divide.
EVEN = CONFIG | {"intermediate_size": 160, "dtype": "bfloat16"}


def with_outliers(config=EVEN):
    """As in trained models, a few activations are far larger than the rest. The logprobs are those of `weights`."""
    tensors = weights(config)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for producer, consumers in [
            ("input_layernorm", [f"self_attn.{x}_proj" for x in "qkv"]),
            ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
            ("mlp.up_proj", ["mlp.down_proj"]),
        ]:
            tensors[f"{layer}.{producer}.weight"][3::29] *= 16
            for consumer in consumers:
                tensors[f"{layer}.{consumer}.weight"][:, 3::29] /= 16
    return tensors
