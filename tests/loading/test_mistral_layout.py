"""Mistral's own layout: params.json, consolidated.safetensors and tekken.json."""

import json

import numpy as np
import pytest

from helpers import formats, stand_in_hub, tiny, vocabularies
from helpers.harness import Server, refusal, run, served_scores
from helpers.vocabularies import CONFIG, PARAMS, consolidated, write_json, write_mistral

MISTRAL = ["--config-format", "mistral", "--load-format", "mistral", "--tokenizer-mode", "mistral"]
COMPLETE = ["complete", "org/tiny", "Once", "--temperature", 0, "--max-tokens", 8]
HI = [{"role": "user", "content": "mill"}]


def write_both(folder):
    return write_mistral(tiny.write(folder, CONFIG))


def test_it_serves_what_the_other_layout_does(tmp_path):
    expected = served_scores(tiny.write(tmp_path / "hf", CONFIG | {"sliding_window": 9}))
    params = PARAMS | {"sliding_window": 9, "vision_encoder": {"hidden_size": 8}}
    folder = write_json(tmp_path / "mistral", params=params, tekken=vocabularies.tekken())
    tensors = consolidated(tiny.weights(CONFIG)) | {"vision_encoder.ln_pre.weight": np.ones(8, "f4")}
    tiny.write_shards(folder, tensors, name="consolidated-{:05}.safetensors", index="consolidated.safetensors")
    findings = json.loads(run("check", folder, "--deep", "--json").stdout)["findings"]
    assert [finding["code"] for finding in findings] == ["text-only"]
    with Server(folder, "-tp", 2) as server:
        assert server.scores(tiny.TOKENS) == expected
        assert server.post("/tokenize", messages=HI)["tokens"] == [1, 3, 287, 4]
        reply = server.post("/v1/chat/completions", messages=HI, structured_outputs={"choice": ["millstone é"]})
        assert reply["choices"][0]["message"]["content"] == "millstone é"


@pytest.mark.parametrize("block", [None, (1, 0), (32, 32), (8, 32)])
def test_fp8_scales_follow_their_rows(tmp_path, block):
    tensors = tiny.weights(CONFIG)
    for module in [name.removesuffix(".weight") for name in tensors if "_proj" in name]:
        parts, _ = formats.fp8(tensors[f"{module}.weight"].shape, block)
        tensors |= {f"{module}.{name}": np.atleast_1d(part) for name, part in parts.items()}
    quantization = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    config = CONFIG
    if block and all(block):
        quantization |= {"qscheme_act": "BLOCK", "qscheme_weight": "BLOCK"}
        quantization |= {"block_size_out": block[0], "block_size_in": block[1]}
        config = CONFIG | {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    folder = write_mistral(tmp_path / "mistral", PARAMS | {"quantization": quantization}, consolidated(tensors))
    if block == (8, 32):
        assert "cannot be put in transformers' order" in refusal("plan", folder)
    else:
        assert served_scores(folder) == served_scores(tiny.write(tmp_path / "hf", config, tensors))


def test_each_flag_chooses_between_the_layouts(tmp_path):
    write_both(tmp_path)
    for file, flag in [
        ("params.json", "--config-format"),
        ("consolidated.safetensors", "--load-format"),
        ("tekken.json", "--tokenizer-mode"),
    ]:
        path = tmp_path / file
        content = path.read_bytes()
        assert "notice" not in run("check", tmp_path, flag, "mistral").stderr
        path.write_text("junk" * 9)
        run("check", tmp_path)
        assert file in run("check", tmp_path, flag, "mistral", status=1).stdout
        path.unlink()
        assert f"{flag} mistral needs" in run("check", tmp_path, flag, "mistral", status=1).stdout
        path.write_bytes(content)
    with Server(tmp_path, "--tokenizer-mode", "mistral", "--load-format", "mistral", "--config-format", "hf") as server:
        assert server.post("/tokenize", messages=HI)["tokens"] == [1, 3, 287, 4]
        assert tiny.error(server.scores(tiny.TOKENS), tiny.scores(tiny.weights(CONFIG), CONFIG)) < 0.02


@pytest.mark.parametrize(
    ("flags", "unused"),
    [([], {"consolidated.safetensors", "params.json", "tekken.json"}), (MISTRAL, {"model.safetensors"})],
)
def test_only_one_layout_is_downloaded(tmp_path, flags, unused):
    with stand_in_hub.serving(write_both(tmp_path / "model"), tmp_path) as hub:
        expected = run(*COMPLETE, *flags, env=hub.env).stdout
        assert run(*COMPLETE, *flags, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == expected
        # Without the flags, the weights in the cache will do.
        run(*COMPLETE, env=hub.env)
        assert not unused & {request.path.rpartition("/")[2] for request in hub.requests}


def test_quantize_writes_the_other_layout(tmp_path):
    for source in [write_mistral(tmp_path / "mistral"), tiny.write(tmp_path / "hf", CONFIG)]:
        run("quantize", source, "--recipe", "int8_rowwise", "--output", f"{source}-int8")
    with Server(tmp_path / "mistral-int8") as server:
        assert server.post("/tokenize", messages=HI)["tokens"] == [1, 3, 287, 4]
        assert server.scores(tiny.TOKENS) == served_scores(tmp_path / "hf-int8")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"dim": None}, "params.json: dim"),
        ({"n_heads": 0}, "n_heads is 0"),
        ({"head_dim": 0}, "head_dim"),
        ({"dsa": {"topk": 8}}, "dsa"),
        ({"model_type": "mamba"}, "mamba"),
        ({"sliding_window": [4, 8]}, "one size"),
        ({"yarn": {"factor": 2, "gamma": 1}}, "yarn.gamma"),
        ({"moe": {"num_experts": 4, "num_experts_per_tok": 2, "route_every_n": 2}}, "moe.route_every_n"),
        ({"quantization": {"qformat_weight": "fp4"}}, "qformat_weight"),
    ],
)
def test_bad_params(tmp_path, keys, words):
    assert words in refusal("plan", write_mistral(tmp_path, PARAMS | keys))
