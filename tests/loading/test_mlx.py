"""Checkpoints as mlx-lm and mlx-vlm convert them give the logprobs of the models that they came from."""

import json
import re

import numpy as np
import pytest

from helpers import formats, tiny, tiny_vision
from helpers.harness import Server, plan, run, served_scores

CONFIG = tiny.CONFIG | {"architectures": None, "intermediate_size": 64}
LAYERS = ["model.layers.0", "model.layers.1"]
MARK = {"format": "mlx"}


def random_tensors(prefixes, shapes):
    return {
        f"{prefix}.{name}": formats.random.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype("f4")
        for prefix in prefixes
        for name, shape in shapes.items()
    }


def without(part):
    return {name: tensor for name, tensor in tiny.weights(CONFIG, "f4").items() if part not in name}


def write(folder, config, tensors):
    tiny.write(folder, config, {})
    tiny.save(tensors, folder / "model.safetensors", MARK)
    return folder


def findings(folder):
    return json.loads(run("check", folder, "--json").stdout)["findings"]


def qwen3_5():
    config = CONFIG | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention"] * 2}
    config |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    config |= {f"linear_{kind}_head_dim": 16 for kind in ("key", "value")}
    shapes = {"in_proj_qkv.weight": (96, 96), "in_proj_z.weight": (32, 96), "out_proj.weight": (96, 32)}
    shapes |= {"in_proj_a.weight": (2, 96), "in_proj_b.weight": (2, 96), "conv1d.weight": (96, 1, 4)}
    shapes |= {"A_log": (2,), "dt_bias": (2,), "norm.weight": (16,)}
    original = without("self_attn") | random_tensors([f"{layer}.linear_attn" for layer in LAYERS], shapes)
    original["mtp.layers.0.input_layernorm.weight"] = np.ones(96, "f4")
    converted = {}
    for name, tensor in original.items():
        if name.endswith(("layernorm.weight", "model.norm.weight")):
            tensor = tensor + 1
        if "mtp" not in name:
            converted[f"language_model.{name}"] = tensor.swapaxes(1, 2) if "conv1d" in name else tensor
    return config, original, converted


def deepseek_v3():
    config = CONFIG | {"model_type": "deepseek_v3", "first_k_dense_replace": 2, "num_key_value_heads": 6}
    config |= {"q_lora_rank": None, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 8}
    shapes = {"q_proj.weight": (144, 96), "kv_a_proj_with_mqa.weight": (40, 96), "kv_a_layernorm.weight": (32,)}
    shapes |= {"kv_b_proj.weight": (144, 32), "o_proj.weight": (96, 48)}
    original = without("self_attn") | random_tensors([f"{layer}.self_attn" for layer in LAYERS], shapes)
    converted = dict(original)
    for layer in LAYERS:
        heads = converted.pop(f"{layer}.self_attn.kv_b_proj.weight").reshape(6, 24, 32)
        converted[f"{layer}.self_attn.embed_q.weight"] = heads[:, :16].swapaxes(1, 2)
        converted[f"{layer}.self_attn.unembed_out.weight"] = heads[:, 16:]
    return config, original, converted


def gpt2():
    config = {"model_type": "gpt2", "vocab_size": 259, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 128}
    shapes = {"wte.weight": (259, 32), "wpe.weight": (128, 32)}
    sizes = {"h.0.ln_1": (32,), "h.0.ln_2": (32,), "ln_f": (32,), "h.0.attn.c_attn": (32, 96)}
    sizes |= {"h.0.attn.c_proj": (32, 32), "h.0.mlp.c_fc": (32, 128), "h.0.mlp.c_proj": (128, 32)}
    for module, shape in sizes.items():
        shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[-1:]}
    original = random_tensors(["transformer"], shapes)
    converted = {name.replace("transformer", "model"): t.T if ".c_" in name else t for name, t in original.items()}
    return config, original, converted


def granite():
    config = CONFIG | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}
    config |= {"num_local_experts": 0, "shared_intermediate_size": 64}
    converted = tiny.weights(CONFIG, "f4")
    original = without(".mlp.")
    for layer in LAYERS:
        gate, up, down = (converted[f"{layer}.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        original[f"{layer}.shared_mlp.input_linear.weight"] = np.concatenate([gate, up])
        original[f"{layer}.shared_mlp.output_linear.weight"] = down
    return config, original, converted


@pytest.mark.parametrize("family", [qwen3_5, deepseek_v3, gpt2, granite])
def test_rearranged_tensors_are_put_back(tmp_path, family):
    config, original, converted = family()
    folders = tiny.write(tmp_path / "original", config, original), write(tmp_path / "converted", config, converted)
    assert tiny.error(*map(served_scores, folders)) < 0.002
    assert not any(map(findings, folders))


def test_stacked_experts_and_tables_with_settings_of_their_own(tmp_path):
    config = CONFIG | {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 3}
    settings = {"bits": 4, "group_size": 32, "mode": "affine"}
    plain = without(".mlp.")
    stored = dict(plain)

    def quantize(module, shape, **own):
        tensors, weight = formats.mlx(shape, own.get("bits", 4), 32)
        stored.update({f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()})
        plain[f"{module}.weight"] = weight.astype("f4")
        if own:
            settings[module] = own | {"group_size": 32}

    quantize("model.embed_tokens", (259, 96))
    quantize("lm_head", (259, 96), bits=8)
    for layer in LAYERS:
        moe = f"{layer}.block_sparse_moe"
        quantize(f"{moe}.gate", (3, 96), bits=8)
        settings |= {f"{layer}.self_attn.{name}_proj": False for name in "qkvo"}
        for old, new, shape in [("w1", "gate", (64, 96)), ("w3", "up", (64, 96)), ("w2", "down", (96, 64))]:
            stack = f"{moe}.switch_mlp.{new}_proj"
            if layer == LAYERS[0]:
                settings[stack] = {"bits": 4, "group_size": 16, "mode": "nvfp4", "global_scale": True}
                experts = [formats.mlx_float(shape, "nvfp4") for _ in range(3)]
            else:
                settings[stack] = {"bits": 8, "group_size": 32}
                experts = [formats.mlx(shape, 8, 32) for _ in range(3)]
            for suffix in experts[0][0]:
                stored[f"{stack}.{suffix}"] = np.stack([tensors[suffix] for tensors, _ in experts])
            for index, (_, weight) in enumerate(experts):
                plain[f"{moe}.experts.{index}.{old}.weight"] = weight.astype("f4")
    # The settings of the model that it came from stay behind.
    declared = config | {"quantization": settings, "quantization_config": {"quant_method": "fp8"}, "dtype": "float32"}
    folder = write(tmp_path / "quantized", declared, stored)
    expected = served_scores(tiny.write(tmp_path / "plain", config, plain))
    assert tiny.error(served_scores(folder, "-tp", 2), expected) < 0.05
    assert not findings(folder)
    with_weights = plan(folder)["ranks"][0]["weights_bytes"]
    (folder / "model.safetensors").unlink()
    assert plan(folder)["ranks"][0]["weights_bytes"] == pytest.approx(with_weights, rel=0.1)


def test_a_vision_encoder_runs_unless_it_was_dropped(tmp_path):
    converted = {}
    for name, tensor in tiny_vision.weights().items():
        name = re.sub("^(model|lm_head)", r"language_model.\1", name).replace("visual", "vision_tower")
        converted[name] = np.moveaxis(tensor, 1, -1) if "patch_embed" in name else tensor
    tiny_vision.write(tmp_path)
    tiny.save(converted, tmp_path / "model.safetensors", MARK)
    image = tiny_vision.random_image(48, 32)
    with Server(tmp_path) as server:
        tokens, scores = tiny_vision.served_scores(server, image)
    assert tiny.error(scores, tiny_vision.scores(tokens, [image])) < 0.05

    text = {name: tensor for name, tensor in converted.items() if "vision_tower" not in name}
    tiny.save(text, tmp_path / "model.safetensors", MARK)
    assert [finding["code"] for finding in findings(tmp_path)] == ["text-only"]


def test_an_index_from_before_the_conversion_is_ignored(tmp_path):
    tiny.write_shards(tiny.write(tmp_path, tensors={}), tiny.weights())
    for shard in tmp_path.glob("model-*"):
        shard.rename(shard.with_stem(f"{shard.stem}-of-3"))
    assert [finding["code"] for finding in findings(tmp_path)] == ["stale-index"]
