"""Every format, on widths (96, 200 and 32) that its groups do not divide."""

import json
from functools import partial

import numpy as np
import pytest

from helpers import formats, tiny
from helpers.formats import awq, bnb4, bnb8, fp8, gptq, mlx, mx, nvfp4, packed, torchao_int4, torchao_intx, w8a8
from helpers.harness import plan, refusal, run, served_scores

GPTQ = {"quant_method": "gptq", "group_size": 64}
GROUPS = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"group_size": 64}}}}
W4AFP8 = {"quant_method": "w4afp8", "group_size": 64, "weight_block_size": [64, 64]}
CASES = {
    "awq": ([awq], {"quant_method": "awq", "group_size": 64}),
    "gptq act-order": ([partial(gptq, shuffled=True)], GPTQ | {"desc_act": True}),
    "gptq 8-bit v2": ([partial(gptq, bits=8, version=2)], GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}),
    "gptq whole rows": ([partial(gptq, group=999)], GPTQ | {"group_size": -1}),
    "gptq of other widths": ([partial(gptq, bits=bits, version=2) for bits in (2, 3)], GPTQ | {"format": "gptq_v2"}),
    "gptq planar 3-bit": ([partial(gptq, bits=3, version=2, layout="planar")], GPTQ | {"bits": 3, "format": "gptq_p"}),
    "gptqmodel's zeros": (
        [
            partial(gptq, bits=7, layout="planar"),
            partial(gptq, bits=3),
            partial(formats.gptq_in_whole_words, bits=3, offsets=[0x24924924, 0x92492492, 0x49249249]),
            partial(formats.gptq_in_whole_words, bits=2, offsets=[0x55555555]),
        ],
        GPTQ | {"bits": 7, "meta": {"quantizer": ["gptqmodel:4.0.0"]}},
    ),
    "compressed-tensors of other widths": (
        [*(partial(packed, bits=bits) for bits in (2, 3, 5, 6)), partial(packed, bits=3, layout="padded")],
        GROUPS,
    ),
    "w4afp8": ([formats.w4afp8, partial(fp8, block=(64, 64), name="weight_scale_inv")], W4AFP8),
    "mx": ([partial(mx, bits=4), partial(mx, bits=4, name="weight_packed"), partial(mx, bits=8)], GROUPS),
    "mlx": (
        [
            *(partial(mlx, bits=bits) for bits in (1, 2, 3, 4, 5, 6, 8)),
            *(partial(formats.mlx_float, mode=mode) for mode in ("mxfp4", "mxfp8", "nvfp4")),
        ],
        {"mode": "affine", "bits": 4, "group_size": 16, "model.layers.1.self_attn.q_proj": {"mode": "mxfp4"}},
    ),
    "torchao's narrow types": (
        [
            *(partial(torchao_intx, bits=bits) for bits in (2, 3, 5, 6, 7)),
            *(
                partial(formats.torchao_float, dtype=dtype, swizzled=swizzled)
                for dtype in ("float4_e2m1fn_x2", "float8_e4m3fn", "nvfp4")
                for swizzled in (False, True)
            ),
        ],
        {"quant_method": "torchao"},
    ),
    "w4a16": ([packed, partial(packed, symmetric=True)], GROUPS),
    "w8a16": ([partial(packed, bits=8)], GROUPS),
    "w8a8": ([w8a8], GROUPS),
    "nvfp4": ([nvfp4], {"quant_method": "compressed-tensors", "group_size": 16}),
    "fp8": ([fp8, partial(fp8, block=(1, 0))], {"quant_method": "fp8"}),
    "fp8 blocks": (
        [partial(fp8, block=(64, 64), name="weight_scale_inv")],
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
    ),
    "bitsandbytes": (
        [bnb4, partial(bnb4, nested=True), bnb8, partial(bnb4, block=128)],
        {"quant_method": "bitsandbytes"},
    ),
    "torchao": ([torchao_intx, torchao_int4, partial(torchao_int4, tiled=True)], {"quant_method": "torchao"}),
    "torchao for CPUs": (
        [partial(formats.torchao_cpu_int4, block=b, halves=h) for b, h in [(64, True), (32, True), (32, False)]],
        {"quant_method": "torchao"},
    ),
    "a size for each module": (
        [partial(packed, group=group, symmetric=True) for group in [48, 64, 64, 64, 64, 64, 64]],
        GROUPS
        | {
            "config_groups": {
                "a": {"targets": ["Linear"], "weights": {"group_size": 64}},
                "b": {"targets": [r"re:.*q_proj\Z"], "weights": {"group_size": 48}},
            }
        },
    ),
    "mixed within q, k and v": ([awq, fp8, partial(gptq, shuffled=True), bnb4, w8a8], GPTQ),
}


@pytest.mark.parametrize("case", CASES)
def test_formats_give_the_dequantized_model_on_any_number_of_ranks(tmp_path, case):
    expected = formats.write(tmp_path, *CASES[case])
    got = served_scores(tmp_path)
    assert tiny.error(got, expected) < 0.05
    assert served_scores(tmp_path, "-tp", 5) == got
    findings = json.loads(run("check", tmp_path, "--deep", "--json").stdout)["findings"]
    assert {finding["code"] for finding in findings} <= {"quantization-mismatch"}


def test_gptq_settings_in_their_own_file(tmp_path):
    expected = formats.write(tmp_path, [partial(gptq, version=2)])
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64, "format": "gptq_v2"}))
    assert tiny.error(served_scores(tmp_path, "--quantization", "gptq_marlin"), expected) < 0.05
    assert "awq contradicts the checkpoint, which is gptq" in refusal("serve", tmp_path, "-q", "awq", "--port", 0)


@pytest.mark.parametrize(("method", "max_error"), [("int4", 0.35), ("fp8", 0.15), ("bitsandbytes", 0.45)])
def test_quantizing_on_load(model, method, max_error):
    assert 0.02 < tiny.error(served_scores(model, "--quantization", method), tiny.scores(tiny.weights())) < max_error


@pytest.mark.parametrize(("hidden", "intermediate"), [(96, 200), (256, 256)], ids=["groups", "superblocks"])
def test_each_bit_on_load_brings_the_answers_closer(hidden, intermediate, tmp_path):
    config = tiny.CONFIG | {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": 4}
    folder = tiny.write(tmp_path, config)
    expected = tiny.scores(tiny.weights(config), config)
    errors = [tiny.error(served_scores(folder, "-q", f"int{bits}"), expected) for bits in (6, 5, 3, 2)]
    assert errors == sorted(errors) and errors[0] < 0.12 and errors[-1] < 16 * errors[0]


def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path):
    tensors = tiny.weights(dtype=np.float32)
    layers = [f"model.layers.{layer}.self_attn" for layer in range(2)]
    expected = tiny.scores(tensors)
    assert (
        0.01
        < tiny.error(served_scores(tiny.write(tmp_path, tensors=tensors), "--kv-cache-dtype", "fp8"), expected)
        < 0.15
    )
    # The same model, with values far outside FP8's range.
    for layer in layers:
        tensors[f"{layer}.v_proj.weight"] *= 4096
        tensors[f"{layer}.o_proj.weight"] /= 4096
    assert tiny.error(served_scores(tiny.write(tmp_path, tensors=tensors), "--kv-cache-dtype", "fp8"), expected) > 0.3
    tensors |= {
        f"{layer}.{name}_scale": np.float32(size) for layer in layers for name, size in [("k", 0.1), ("v", 100)]
    }
    assert tiny.error(served_scores(tiny.write(tmp_path, tensors=tensors), "--kv-cache-dtype", "fp8"), expected) < 0.15


def test_an_int8_cache_needs_no_scales_from_the_checkpoint(tmp_path):
    tensors = tiny.weights(dtype=np.float32)
    expected = tiny.scores(tensors)
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.v_proj.weight"] *= 4096
        tensors[f"model.layers.{layer}.self_attn.o_proj.weight"] /= 4096
    model = tiny.write(tmp_path, tensors=tensors)
    error = tiny.error(served_scores(model, "--kv-cache-dtype", "int8_per_token_head"), expected)
    assert tiny.error(served_scores(model), expected) < error < 0.04


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    name = "model.layers.1.mlp.up_proj.scales"
    formats.write(tmp_path, *CASES["awq"], edit=lambda tensors: {name: tensors[name] * np.inf})
    for ranks in (1, 2):
        assert refusal("complete", tmp_path, "a", "-tp", ranks).count(f"{name} in model.safetensors holds inf") == 1
    run("check", tmp_path)
    assert name in run("check", tmp_path, "--deep", status=1).stdout


@pytest.mark.parametrize(
    ("writer", "quantization", "words"),
    [
        (lambda shape: ({"trellis": np.zeros(3, np.int16)}, np.zeros(shape)), {"quant_method": "exl3"}, "exl3"),
        (gptq, GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (awq, {"quant_method": "awq", "version": "gemv"}, "gemv"),
        (w8a8, GROUPS | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, writer, quantization, words):
    formats.write(tmp_path, [writer], quantization)
    assert words in refusal("complete", tmp_path, "a")


@pytest.mark.parametrize("case", ["awq", "gptq act-order", "w4a16", "w8a8", "nvfp4", "fp8", "bitsandbytes", "torchao"])
def test_weights_stay_near_their_stored_size(tmp_path, monkeypatch, case):
    config = tiny.CONFIG | {
        "hidden_size": 504,
        "intermediate_size": 1000,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    }
    monkeypatch.setattr(tiny, "CONFIG", config)
    monkeypatch.setattr(tiny, "weights", partial(tiny.weights, config))
    monkeypatch.setattr(tiny, "scores", lambda _: None)
    formats.write(tmp_path, *CASES[case])
    assert plan(tmp_path)["ranks"][0]["weights_bytes"] <= 1.15 * (tmp_path / "model.safetensors").stat().st_size
