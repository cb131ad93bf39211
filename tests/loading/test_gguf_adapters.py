"""LoRA adapters as llama.cpp's converter writes them, against the PEFT folders that they come from."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from helpers import adapters, tiny
from helpers.gguf_converter import write_adapter
from helpers.harness import Server, refusal

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def converted(folder):
    matrices = load_file(folder / "adapter_model.safetensors")
    pairs = {}
    for module in {name.split(".lora_")[0] for name in matrices}:
        down, up = (matrices[f"{module}.lora_{x}.weight"] for x in "AB")
        if module.endswith(("q_proj", "k_proj")):
            up = up.reshape(-1, 2, 8, up.shape[1]).swapaxes(1, 2).reshape(up.shape)
        pairs[NAMES.get_name(module.removeprefix("base_model.model.")) + ".weight"] = [down, up]
    return pairs


def quantized(matrix):
    return matrix if matrix.shape[1] % 32 else (gguf.quantize(matrix, Q8_0), Q8_0)


def test_it_gives_the_logprobs_of_its_folder(model, tmp_path):
    adapters.write(tmp_path / "peft", 1, rank=32)
    pairs = converted(tmp_path / "peft")
    # The converter writes into the folder by default, which must stay PEFT's.
    write_adapter(tmp_path / "peft/a-F32.gguf", "llama", 8, pairs)
    write_adapter(tmp_path / "peft/a-Q8_0.gguf", "llama", 8, {name: map(quantized, pairs[name]) for name in pairs})
    write_adapter(tmp_path / "no-alpha.gguf", "llama", 0, {name: [a, b / 4] for name, (a, b) in pairs.items()})
    paths = {"peft": "peft", "plain": "peft/a-F32.gguf", "quantized": "peft:Q8_0", "unscaled": "no-alpha.gguf"}
    modules = [f"{name}={tmp_path / path}" for name, path in paths.items()]
    with Server(model, "--max-lora-rank", 32, "-tp", 2, "--lora-modules", *modules, env=adapters.UPDATING) as server:
        adapters.load(server, "later", tmp_path / paths["plain"])
        scores = {name: server.scores(tiny.TOKENS, model=name) for name in [*paths, "later"]}
        assert tiny.error(scores["peft"], server.scores(tiny.TOKENS)) > 0.2
    for name in ["plain", "unscaled", "later"]:
        assert np.array_equal(scores[name], scores["peft"]), name
    assert tiny.error(scores["quantized"], scores["peft"]) < 0.02


PAIR = [np.ones((4, 96), np.float32), np.ones((96, 4), np.float32)]


@pytest.mark.parametrize(
    ("architecture", "pairs", "keys", "cause"),
    [
        ("llama", {"blk.0.attn_q.weight": PAIR[:1]}, {}, "no lora_b"),
        ("llama", {"blk.0.attn_k.weight": PAIR}, {}, "do not fit a projection"),
        ("llama", {"output.weight": PAIR}, {}, "lm_head"),
        ("llama", {"blk.0.attn_q.weight": PAIR}, {"adapter.alora.invocation_tokens": [5]}, "alora_invocation_tokens"),
        ("falcon-h1", {"blk.0.attn_q.weight": PAIR}, {}, "both be in GGUF"),
    ],
)
def test_refusals(model, tmp_path, architecture, pairs, keys, cause):
    path = write_adapter(tmp_path / "a.gguf", architecture, 8, pairs, **keys)
    assert cause in refusal("plan", model, "--lora-modules", f"a={path}")


def test_it_is_no_model(tmp_path):
    path = write_adapter(tmp_path / "a.gguf", "llama", 8, {"blk.0.attn_q.weight": PAIR})
    assert "is a LoRA adapter, not a model" in refusal("plan", path)
