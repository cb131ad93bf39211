"""LoRA and quantized formats where a family rearranges its weights. These need the packages in requirements.txt."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from helpers import formats, tiny
from helpers.harness import Server, refusal, served_scores
from helpers.hf_layouts import save_layout
from helpers.hf_models import hf_scores

NOT_ADAPTABLE = ("kv_b_proj", "o_a_proj", "router")


def save_adapter(folder, modules):
    """Also merges it into the modules."""
    matrices = {}
    for name, module in modules.items():
        outputs, inputs = module.weight.shape
        down, up = torch.randn(4, inputs) * 0.15, torch.randn(outputs, 4) * 0.15
        matrices |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
        module.weight.data += up @ down
    (folder / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 4}')
    save_file(matrices, folder / "adapter_model.safetensors")
    return ["--lora-modules", f"tuned={folder}"]


@pytest.mark.parametrize("family", ["gpt_neox", "falcon_h1", "jamba", "deepseek_v4", "glm5_next", "minimax_m3_vl"])
def test_an_adapter_with_transformers_names_gives_its_merged_weights(family, tmp_path):
    model = save_layout(family, tmp_path / "base")
    linears = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name and "vis" not in name
    }
    flags = save_adapter(tmp_path, {name: linears[name] for name in linears if not name.endswith(NOT_ADAPTABLE)})
    with Server(tmp_path / "base", *flags, "-tp", 2) as server:
        assert tiny.error(server.scores(tiny.TOKENS, model="tuned"), hf_scores(model)) < 0.01
    for name in [name for name in linears if name.endswith(NOT_ADAPTABLE)][:1]:
        assert name in refusal("plan", tmp_path / "base", *save_adapter(tmp_path, {name: linears[name]}))


def assert_same_scores(folder, quantization, stored, dequantized):
    config = json.loads((folder / "config.json").read_text())
    expected = served_scores(tiny.write(folder, config, dequantized))
    tiny.write(folder, config | {"quantization_config": quantization}, stored)
    assert tiny.error(served_scores(folder, "-tp", 2), expected) < 0.05


@pytest.mark.parametrize("family", ["gpt_neox", "falcon_h1", "jamba", "deepseek_v4"])
def test_sliced_and_scaled_modules_may_be_in_any_format(family, tmp_path):
    save_layout(family, tmp_path)
    dequantized = load_file(tmp_path / "model.safetensors")
    stored = dict(dequantized)
    writers = [
        partial(formats.gptq, group=32, shuffled=True),
        partial(formats.awq, group=32),
        partial(formats.packed, group=32),
        partial(formats.fp8, block=(128, 32), name="weight_scale_inv"),
        partial(formats.bnb4, nested=True),
    ]
    names = [name for name, tensor in stored.items() if tensor.ndim == 2 and len(tensor) % 8 == 0]
    for index, name in enumerate(name for name in names if "layers." in name and name.endswith(".weight")):
        tensors, weight = writers[index % len(writers)](stored.pop(name).shape)
        stored |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}
        dequantized[name] = weight.astype(np.float32)
    assert_same_scores(tmp_path, {"quant_method": "gptq", "group_size": 32}, stored, dequantized)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_vl_moe"])
def test_stacks_of_experts_may_be_fp8_in_either_order(family, tmp_path):
    save_layout(family, tmp_path)
    dequantized = load_file(tmp_path / "model.safetensors")
    stored = dict(dequantized)
    stacks = [name for name, tensor in stored.items() if tensor.ndim == 3 and "layers." in name]
    assert len(stacks) == 4
    for name in stacks:
        experts = [formats.fp8(expert.shape, (32, 32)) for expert in stored[name]]
        stored[name] = np.stack([tensors["weight"] for tensors, _ in experts])
        stored[f"{name}_scale_inv"] = np.stack([tensors["weight_scale"] for tensors, _ in experts])
        dequantized[name] = np.stack([weight for _, weight in experts]).astype(np.float32)
    assert_same_scores(tmp_path, {"quant_method": "fp8", "weight_block_size": [32, 32]}, stored, dequantized)
