"""Checkpoints load, and give the NumPy reference's logprobs."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from helpers import tiny
from helpers.harness import cpu_levels, refusal, served_scores


@pytest.mark.parametrize("level", ["", "reference"])
@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_every_float_type(tmp_path, dtype, level):
    tensors = tiny.weights(dtype=dtype)
    got = served_scores(tiny.write(tmp_path, tensors=tensors), env={"TOKENMILL_CPU_LEVEL": level})
    assert tiny.error(got, tiny.scores(tensors)) < 0.02


def test_shards(tmp_path, server):
    folder = tiny.write_shards(tiny.write(tmp_path, tensors={}), tiny.weights())
    assert served_scores(folder) == server.scores(tiny.TOKENS)


def test_int8_on_load(model):
    assert 0.002 < tiny.error(served_scores(model, "--quantization", "int8"), tiny.scores(tiny.weights())) < 0.08


def test_dtype_converts(tmp_path, server):
    # Rounding undoes this change, which shows even where the CPU multiplies bf16 weights in float32.
    changed = {name: t.astype(np.float32) * (1.001 if t.ndim == 2 else 1) for name, t in tiny.weights().items()}
    folder = tiny.write(tmp_path, tensors=changed)
    assert served_scores(folder, "--dtype", "bfloat16") == server.scores(tiny.TOKENS) != served_scores(folder)


def test_both_spellings_of_rope(tmp_path, server):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    older = tiny.CONFIG | {"rope_scaling": scaling | {"type": "llama3"}}
    newer = tiny.CONFIG | {"rope_theta": None, "rope_parameters": scaling | {"rope_type": "llama3", "rope_theta": 500}}
    first, second = (served_scores(tiny.write(tmp_path, config)) for config in (older, newer))
    assert first == second != server.scores(tiny.TOKENS)
    assert (
        served_scores(tmp_path, "--rope-theta", 9)
        == served_scores(tiny.write(tmp_path, older), "--rope-theta", 9)
        != first
    )


@pytest.mark.parametrize("name", ["k_proj", "v_proj"])
@pytest.mark.parametrize("layer", [0, 1])
def test_damaged_keys_and_values_give_no_answer(tmp_path, layer, name):
    tensors = tiny.weights()
    tensors[f"model.layers.{layer}.self_attn.{name}.weight"][3] = np.nan
    for level in cpu_levels():
        assert "not numbers" in refusal(
            "complete", tiny.write(tmp_path, tensors=tensors), "Hi", env={"TOKENMILL_CPU_LEVEL": level}
        )
