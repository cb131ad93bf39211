"""Formats that look like others, and settings and tensors that are not understood: each runs rightly or is refused."""

import json
from functools import partial

import numpy as np
import pytest

from helpers import formats, tiny, tiny_vision
from helpers.formats import awq, fp8, gptq, modelopt_fp8, modelopt_nvfp4, mx, nvfp4, packed, w8a8, with_pre_quant_scale
from helpers.harness import evaluate, plan, refusal, run, served_scores

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "sym": False, "data_type": "int", "iters": 50}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"group_size": 64}}}}
UP = "model.layers.1.mlp.up_proj"


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]} | more


def compressed(**weights):
    return COMPRESSED | {"config_groups": {"a": {"targets": ["Linear"], "weights": weights}}}


def quark(dtype, **more):
    weight = {"dtype": dtype, "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, "exclude": ["lm_head"]} | more


def weights_bytes(folder, *flags):
    return plan(folder, *flags)["ranks"][0]["weights_bytes"]


CASES = {
    "modelopt fp8": ([modelopt_fp8], modelopt("FP8")),
    "modelopt fp8 blocks": ([partial(modelopt_fp8, block=(64, 64))], modelopt("fp8_pb_wo", group_size=64)),
    "modelopt nvfp4": ([modelopt_nvfp4], modelopt("NVFP4", group_size=16, kv_cache_scheme="FP8")),
    "modelopt nvfp4 awq": ([partial(with_pre_quant_scale, modelopt_nvfp4)], modelopt("NVFP4_AWQ")),
    "modelopt smoothquant": ([partial(with_pre_quant_scale, w8a8)], modelopt("W8A8_SQ_PER_CHANNEL")),
    "modelopt int4 awq": ([partial(with_pre_quant_scale, formats.modelopt_int4)], modelopt("W4A8_AWQ", group_size=8)),
    "modelopt mxfp4 and mxfp8": (
        [partial(mx, bits=8)] * 4 + [partial(mx, bits=4)] * 3,
        modelopt(
            "MIXED_PRECISION",
            quantized_layers={
                f"model.layers.{layer}.{block}": {"quant_algo": algorithm, "group_size": 32}
                for layer in range(2)
                for block, algorithm in [("self_attn", "MXFP8"), ("mlp", "W4A8_MXFP4_FP8")]
            },
        ),
    ),
    "w4a8": ([formats.w4a8], compressed(num_bits=4, group_size=64) | {"format": "int-quantized"}),
    "compressed-tensors mxfp4": (
        [partial(mx, bits=4, name="weight_packed")],
        compressed(num_bits=4, type="float", group_size=32) | {"format": "mxfp4-pack-quantized"},
    ),
    "quark mxfp4": ([partial(mx, bits=4)], quark("fp4", algo_config=[{"name": "autosmoothquant"}])),
    "auto-round 5-bit": ([partial(gptq, bits=5)], AUTO_ROUND | {"bits": 5}),
    "auto-round as gptq": ([gptq], AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
    "auto-round's own": ([partial(gptq, version=2)], AUTO_ROUND | {"packing_format": "auto_round"}),
    "auto-round as gptqmodel": ([partial(gptq, version=2)], AUTO_ROUND | {"packing_format": "auto_round:gptqmodel"}),
    "auto-round as awq": ([awq], AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
    "auto-round with bits for each module": (
        [partial(gptq, bits=8, group=48), *[gptq] * 6],
        AUTO_ROUND
        | {
            "extra_config": {
                name: {"bits": 8, "group_size": 48}
                for name in [r".*0\.self_attn\.q_proj.*", "model.layers.1.self_attn.q_proj"]
            }
        },
    ),
    "gptqmodel 5": ([gptq], GPTQ | {"sym": False, "pack_impl": "cpu"}),
    "gptq planar": ([partial(gptq, version=2)], GPTQ | {"format": "gptq_p", "sym": False}),
    "gptq with groups for each module": (
        [partial(gptq, group=48), *[gptq] * 6],
        GPTQ | {"sym": False, "dynamic": {"+:.*q_proj": {"group_size": 48}, "-:.*lm_head": {}}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_dequantized_model_and_its_config_alone_plans_the_same(tmp_path, case):
    writers, settings = CASES[case]
    expected = formats.write(tmp_path, writers, settings)
    flags = ["--quantization", settings["quant_method"]]
    assert tiny.error(served_scores(tmp_path, *flags), expected) < 0.05
    assert not json.loads(run("check", tmp_path, "--json").stdout)["findings"]
    with_weights = weights_bytes(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert weights_bytes(tmp_path, *flags) == pytest.approx(with_weights, rel=0.1)


def test_an_override_of_one_quantization_setting_keeps_the_others(tmp_path):
    settings = GPTQ | {"format": "gptq_v2", "sym": False, "novel": 1}
    expected = formats.write(tmp_path, [partial(gptq, version=2)], settings)
    scores = served_scores(tmp_path, "--hf-overrides", '{"quantization_config": {"novel": null}}')
    assert tiny.error(scores, expected) < 0.05


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("setting", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_decoder_that_attends_both_ways_is_refused(tmp_path, family, setting):
    config = tiny.CONFIG | {"model_type": family, "architectures": None} | setting
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "both directions" in refusal("plan", tmp_path)


def test_an_embedder_with_custom_code_is_refused(tmp_path):
    folder = tiny.write(tmp_path, tiny.CONFIG | {"auto_map": {"AutoModel": "modeling.Both"}})
    assert "modeling.Both" in refusal("plan", folder, "--runner", "pooling")
    assert plan(folder)["fits"] and plan(folder, "--runner", "pooling", "--hf-overrides", '{"auto_map": null}')["fits"]


def test_modelopt_experts_declared_only_in_its_own_file(tmp_path):
    config = tiny.CONFIG | {"model_type": "mixtral", "architectures": None, "num_local_experts": 3}
    plain = {name: tensor for name, tensor in tiny.weights().items() if ".mlp." not in name}
    stored = dict(plain)
    layers = {}
    writers = {"W4A16_NVFP4": modelopt_nvfp4, "NVFP4_AWQ": partial(with_pre_quant_scale, modelopt_nvfp4)}
    for layer, (algorithm, writer) in enumerate(writers.items()):
        moe = f"model.layers.{layer}.block_sparse_moe"
        router = formats.random.normal(0, 0.05, (3, 96)).astype("f4")
        plain[f"{moe}.gate.weight"] = stored[f"{moe}.gate.weight"] = router
        layers[f"{moe}.experts"] = {"quant_algo": algorithm, "group_size": 16}
        for expert in range(3):
            for name, shape in [("w1", (200, 96)), ("w3", (200, 96)), ("w2", (96, 200))]:
                tensors, weight = writer(shape)
                plain[f"{moe}.experts.{expert}.{name}.weight"] = weight.astype("f4")
                stored |= {f"{moe}.experts.{expert}.{name}.{end}": tensor for end, tensor in tensors.items()}
    config["num_experts_per_tok"] = 3
    folder = tiny.write(tmp_path / "quantized", config, stored)
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None, "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    expected = served_scores(tiny.write(tmp_path / "plain", config, plain))
    assert tiny.error(served_scores(folder, "--quantization", "modelopt_fp4", "-tp", 2), expected) < 0.05
    with_weights = weights_bytes(folder)
    (folder / "model.safetensors").unlink()
    assert weights_bytes(folder) == pytest.approx(with_weights, rel=0.1)


def test_a_plan_without_weights_leaves_out_what_modelopt_excludes(tmp_path):
    def planned(*excluded):
        settings = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": excluded}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
        return weights_bytes(tmp_path)

    plain = weights_bytes(tiny.write(tmp_path, tensors={}))
    assert planned() < planned("*.self_attn*") < planned("model.layers.0*") < planned("model.layers.*") == plain


def test_a_plan_without_weights_quantizes_a_head_that_the_config_names(tmp_path):
    def planned(settings):
        return weights_bytes(tiny.write(tmp_path, tiny.CONFIG | {"quantization_config": settings}, {}))

    mixed = modelopt("MIXED_PRECISION", ignore=[], quantized_layers={"lm_head": {"quant_algo": "NVFP4"}})
    assert planned(mixed) < planned(None)
    assert planned(GPTQ | {"lm_head": True}) < planned(GPTQ)


def test_eval_rounds_activations_as_modelopt_declares(tmp_path, monkeypatch, data):
    def perplexity(name, settings):
        monkeypatch.setattr(formats, "random", np.random.default_rng(5))
        formats.write(tmp_path / name, [modelopt_fp8], settings)
        report = evaluate(tmp_path / name, *data[:2], "--limit", 1)
        return report["results"]["wikitext"]

    static = perplexity("static", {"quant_method": "fp8", "activation_scheme": "static"})
    assert perplexity("modelopt", modelopt("FP8")) == static != perplexity("weights", modelopt("W8A16_FP8"))


@pytest.mark.parametrize(
    ("writer", "settings", "words"),
    [
        (fp8, {"quant_method": "hqq"}, "hqq"),
        (fp8, quark("fp6_e2m3"), "fp6_e2m3"),
        (fp8, quark("fp4", algo_config=[{"name": "rotation"}]), "rotation"),
        (formats.mlx, {"mode": "ternary", "bits": 2}, "ternary"),
        (gptq, {"bits": 4, "group_size": 64}, "quant_method is missing"),
        (gptq, GPTQ | {"rotation": "hadamard"}, "rotation"),
        (gptq, GPTQ | {"tomorrows_setting": 1}, "tomorrows_setting"),
        (gptq, GPTQ | {"checkpoint_format": "gptq_v3"}, "gptq_v3"),
        (gptq, GPTQ | {"dynamic": {".*q_proj": {"format": "gptq_v2"}}}, "q_proj.format"),
        (gptq, AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format"),
        (gptq, AUTO_ROUND | {"extra_config": {UP: {"data_type": "mx_int"}}}, "mx_int"),
        (gptq, AUTO_ROUND | {"spinquant_config": {"r1": True}}, "spinquant_config"),
        (awq, {"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        (fp8, {"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (packed, compressed(num_bits=7), "num_bits"),
        (packed, compressed(type="codebook"), "codebook"),
        (w8a8, COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (modelopt_nvfp4, modelopt("NVFP4_SVD"), "NVFP4_SVD"),
        (modelopt_nvfp4, modelopt("NVFP4", weight_scale_encoding="csf"), "weight_scale_encoding"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name_with_or_without_weights(tmp_path, writer, settings, words):
    formats.write(tmp_path, [writer], settings)
    assert words in refusal("serve", tmp_path, "--port", 0)
    (tmp_path / "model.safetensors").unlink()
    assert words in refusal("plan", tmp_path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}, "the same as checkpoint_format"),
        (AUTO_ROUND | {"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2"}, "no packing_format"),
    ],
)
def test_zeros_that_could_be_read_in_two_ways_are_refused(tmp_path, settings, words):
    formats.write(tmp_path, [gptq], settings)
    assert words in refusal("plan", tmp_path)


def test_a_librarys_own_file_is_checked_unless_it_is_another_methods(tmp_path):
    formats.write(tmp_path, [gptq], GPTQ | {"tomorrows_setting": None, "use_exllama": True, "meta": {"anything": 1}})
    (tmp_path / "quant_config.json").write_text(json.dumps({"version": "gemv"}))
    run("plan", tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"rotation": "random"}))
    assert "quantize_config.json: rotation" in refusal("plan", tmp_path)


def test_auto_rounds_own_file_says_how_zeros_are_stored_where_the_config_does_not(tmp_path):
    expected = formats.write(tmp_path, [partial(gptq, version=2)])
    (tmp_path / "quantization_config.json").write_text(json.dumps(AUTO_ROUND | {"packing_format": "auto_round"}))
    assert tiny.error(served_scores(tmp_path), expected) < 0.05


@pytest.mark.parametrize(
    ("writer", "settings", "name"),
    [
        (w8a8, COMPRESSED, f"{UP}.pre_quant_scale"),
        (gptq, GPTQ, f"{UP}.weight"),
        (modelopt_nvfp4, modelopt("NVFP4"), f"{UP}.svdquant_lora_a"),
        (fp8, None, f"{UP}.weight_scale_inv"),
        (fp8, None, "model.layers.0.self_attn.q_norm.weight"),
        (fp8, None, "model.norm.bias"),
        (fp8, None, "lm_head.rotation"),
    ],
)
def test_an_unread_tensor_in_a_module_that_runs_is_refused(tmp_path, writer, settings, name):
    formats.write(tmp_path, [writer], settings, lambda _: {name: np.ones(96, "f4")})
    assert name in refusal("plan", tmp_path)


def test_harmless_leftovers_run_and_tensors_of_other_modules_get_a_warning(tmp_path):
    attention = "model.layers.0.self_attn"
    names = [f"{attention}.rotary_emb.inv_freq", f"{attention}.attn.k_scale", f"{UP}.input_scale", "v_head.weight"]
    tiny.write(tmp_path, tensors=tiny.weights() | dict.fromkeys(names, np.ones(1, "f4")))
    [finding] = json.loads(run("check", tmp_path, "--json").stdout)["findings"]
    assert finding["severity"] == "warning" and "1 of the tensors, such as v_head.weight" in finding["message"]


@pytest.mark.parametrize("writer", [fp8, nvfp4])
def test_zero_points_of_a_float_format_must_be_zero(tmp_path, writer):
    for zero, status in [(0, 0), (3, 1)]:
        formats.write(tmp_path, [writer], edit=lambda _, zero=zero: {f"{UP}.weight_zero_point": np.int8([zero])})
        assert ("weight_zero_point" in run("check", tmp_path, "--deep", status=status).stdout) == bool(status)


def test_a_vision_encoder_with_its_channels_last_is_refused(tmp_path):
    tensors = tiny_vision.weights()
    name = "visual.patch_embed.proj.weight"
    tiny_vision.write(tmp_path, tensors=tensors | {name: np.moveaxis(tensors[name], 1, -1)})
    assert name in refusal("plan", tmp_path)


def test_an_unread_tensor_of_a_vision_encoder_is_refused_only_if_the_encoder_runs(tmp_path):
    name = "visual.blocks.0.layer_scale"
    tiny_vision.write(tmp_path, tensors=tiny_vision.weights() | {name: np.ones(4, "f4")})
    assert name in refusal("plan", tmp_path)
    run("plan", tmp_path, "--limit-mm-per-prompt", '{"image": 0}')
