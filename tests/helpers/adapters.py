"""LoRA adapters for the tiny Llama, as PEFT saves them."""

import json

import numpy as np

from helpers import tiny

UPDATING = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"


def write(folder, seed, rank=4, targets=("_proj",), config=tiny.CONFIG, **settings):
    """Returns the weights that the model has once the adapter is merged in."""
    rng = np.random.default_rng(seed)
    merged = tiny.weights(config)
    tensors = {}
    scale = 8 / (rank**0.5 if settings.get("use_rslora") else rank)
    for name, weight in merged.items():
        if (module := name.removesuffix(".weight")).endswith(targets):
            shapes = [(rank, weight.shape[1]), (weight.shape[0], rank)]
            lora_a, lora_b = (rng.normal(0, 0.08, shape).astype(np.float32) for shape in shapes)
            tensors |= {
                f"base_model.model.{module}.lora_{x}.weight": matrix for x, matrix in [("A", lora_a), ("B", lora_b)]
            }
            merged[name] = weight.astype(np.float32) + scale * lora_b @ lora_a
    folder.mkdir()
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 8} | settings)
    )
    tiny.save(tensors, folder / "adapter_model.safetensors")
    return merged


def load(server, name, folder, **fields):
    reply = server.send(LOAD, {"lora_name": name, "lora_path": str(folder), **fields})
    assert reply.status == 200, reply.read()
