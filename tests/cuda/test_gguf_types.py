"""A GGUF file of several types on stand-in GPUs, against what the gguf package says that it holds."""

import gguf
import numpy as np
import pytest

from helpers import gguf_converter, tiny
from helpers.harness import Server, plan, run
from helpers.stand_in_gpus import environment

CONFIG = tiny.CONFIG | {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 1}
KEYS = {"block_count": 1, "context_length": 512, "embedding_length": 256, "feed_forward_length": 512}
KEYS |= {"attention.head_count": 4, "attention.head_count_kv": 2}
KEYS |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500.0}
# Blocks are random, but for these f16 factors at these bytes.
FACTORS = {"Q4_K": {0: 2e-4, 2: 15e-4}, "Q5_K": {0: 1e-4, 2: 15e-4}, "IQ2_XS": {0: 1e-3}, "TQ2_0": {64: 0.04}}
# Other matrices are Q4_K, so the parts of fused projections differ in type.
TYPES = {"embed_tokens": "Q5_K", "v_proj": "Q5_K", "up_proj": "IQ2_XS", "o_proj": "TQ2_0"}
GPU = ["--device", "cuda", "--device-memory", "2GiB"]


def random_blocks(shape, kind, rng):
    inputs, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0] * shape[1] // inputs, size), np.uint8)
    for index, factor in FACTORS[kind.name].items():
        blocks[:, index : index + 2] = np.float16([factor]).view(np.uint8)
    return blocks.reshape(shape[0], -1)


@pytest.fixture
def mixed(tmp_path):
    """The file, and the weights that it stands for."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    rng = np.random.default_rng(2)
    weights = tiny.weights(CONFIG, np.float32)
    tensors = {}
    for name, values in weights.items():
        stored = values
        if values.ndim == 2:
            kind = gguf.GGMLQuantizationType[TYPES.get(name.split(".")[-2], "Q4_K")]
            blocks = random_blocks(values.shape, kind, rng)
            weights[name] = gguf.dequantize(blocks, kind)
            if "q_proj" in name or "k_proj" in name:
                blocks = blocks.reshape(-1, 2, 32, blocks.shape[1]).swapaxes(1, 2).reshape(blocks.shape)
            stored = (blocks, kind)
        tensors[names.get_name(name, [".weight"])] = stored
    return gguf_converter.write(tmp_path / "mixed.gguf", "llama", KEYS, tensors), weights


def test_scores_are_right_with_shards_and_offload(mixed):
    path, weights = mixed
    flags = ["--kv-cache-memory-bytes", "1MiB", "--max-num-batched-tokens", 48, "-tp", 2, "--cpu-offload-gb", 0.0001]
    with Server(path, "--device", "cuda", *flags, env=environment()) as server:
        assert tiny.error(server.scores(tiny.TOKENS), tiny.scores(weights, CONFIG)) < 0.05
    assert "warning" not in server.log()


def test_the_plan_names_the_widened_types(mixed):
    path, _ = mixed
    report = plan(path, *GPU)
    [widened] = report["widened"]
    assert (widened["format"], widened["stored_bytes"]) == ("gguf IQ2_XS", 512 * 74)
    assert widened["loaded_bytes"] == pytest.approx(512 * 146, rel=0.01)
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    added = widened["loaded_bytes"] - widened["stored_bytes"]
    assert report["ranks"][0]["weights_bytes"] - added == pytest.approx(stored, rel=0.05)
    assert "widened  gguf IQ2_XS takes 73.2 KiB on a GPU, 1.98 times" in run("plan", path, *GPU).stdout
    assert plan(path, "--device", "cpu")["widened"] == []
