"""Small models with draft heads that are built to agree with them, and the drafts in a server's log."""

import json
import re

import numpy as np

from helpers import tiny

#: An MTP head follows the layers of a GLM-4.5, which without experts has Llama's tensors.
CONFIG = tiny.CONFIG | {"model_type": "glm4_moe", "architectures": ["Glm4MoeForCausalLM"], "num_hidden_layers": 4}
CONFIG |= {"first_k_dense_replace": 5, "num_nextn_predict_layers": 1}
WIDTH = CONFIG["hidden_size"]
VOCAB_SIZE = CONFIG["vocab_size"]
DEBUG = {"VLLM_LOGGING_LEVEL": "DEBUG"}


def predictable_weights():
    """Five layers that change little, so that each token's logits follow mostly from its embedding."""
    tensors = tiny.weights(CONFIG | {"num_hidden_layers": 5}, np.float32)
    for name, values in tensors.items():
        if values.ndim == 1:
            values[:] = 1
        elif "o_proj" in name or "down_proj" in name:
            values *= 0.005
    tensors["model.embed_tokens.weight"] = np.sign(tensors["model.embed_tokens.weight"])
    return tensors


def write_model(folder):
    """Its MTP head passes the next token's embedding on."""
    tensors = predictable_weights()
    for norm in ["enorm", "hnorm", "shared_head.norm"]:
        tensors[f"model.layers.4.{norm}.weight"] = np.ones(WIDTH, np.float32)
    tensors["model.layers.4.eh_proj.weight"] = np.eye(WIDTH, 2 * WIDTH, dtype=np.float32)
    return tiny.write(folder, CONFIG, tensors)


def eagle3_config(layer, layout, **settings):
    if layout == "speculators":
        named = {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        return named | settings | {"transformer_layer_config": layer}
    return layer | settings | {"architectures": ["LlamaForCausalLMEagle3"]}


def write_head(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tiny.save(tensors, folder / "model.safetensors")
    return folder


def write_eagle3(folder, layout):
    """Each token attends to itself, which swaps the hidden states for its embedding. The vocabulary is shuffled."""
    model = predictable_weights()
    layer = "layers.0" if layout == "speculators" else "midlayer"
    identity = np.eye(WIDTH)
    embedding = np.hstack([identity, 0 * identity])
    weights = {"fc": np.eye(WIDTH, 3 * WIDTH), "norm": np.ones(WIDTH), f"{layer}.self_attn.o_proj": identity}
    weights |= {f"{layer}.self_attn.{x}_proj": 8 * embedding for x in "qk"}
    weights[f"{layer}.self_attn.v_proj"] = np.hstack([identity, -identity])
    for norm in ["input_layernorm", "hidden_norm", "post_attention_layernorm"]:
        weights[f"{layer}.{norm}"] = np.ones(WIDTH)
    for x in ["gate", "up", "down"]:
        weights[f"{layer}.mlp.{x}_proj"] = model[f"model.layers.4.mlp.{x}_proj.weight"]
    tokens = np.random.default_rng(0).permutation(VOCAB_SIZE)[:256]
    weights["lm_head"] = model["lm_head.weight"][tokens]
    tensors = {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    tensors |= {"d2t": tokens - np.arange(len(tokens)), "t2d": np.isin(np.arange(VOCAB_SIZE), tokens)}
    shape = tiny.CONFIG | {"num_hidden_layers": 1, "num_key_value_heads": 6}
    return write_head(folder, eagle3_config(shape, layout, draft_vocab_size=len(tokens)), tensors)


def always_draft(**settings):
    """Flags with which no timing decides what is drafted."""
    return ["--speculative-config", json.dumps({"num_speculative_tokens": 3, "back_off": False} | settings)]


def logged_drafts(log):
    """The logprob of each draft's last token, by the request, its length and the draft."""
    found = re.findall(r"request (\d+) has (\d+) tokens and the draft (\[.*\]), whose last has the logprob (\S+)", log)
    return {(int(id), int(length), tuple(json.loads(draft))): float(logprob) for id, length, draft, logprob in found}
