"""Folders as they really are."""

import json

import numpy as np
import pytest

from helpers import pickles, tiny
from helpers.harness import Server, refusal, run, served_scores

UP = "model.layers.1.mlp.up_proj.weight"


def edit_config(folder, **keys):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | keys))


def strays(folder):
    tiny.write_shards(folder, tiny.weights())
    tiny.save({UP: np.zeros(3)}, folder / "model.safetensors")
    (folder / "consolidated.safetensors").write_text("junk")


def both_containers(folder):
    (folder / "pytorch_model.bin").write_text("junk")


def leftovers(folder):
    tiny.write(folder, tensors=tiny.weights() | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")})


def links(folder):
    (folder / "blobs").mkdir()
    for path in [path for path in folder.iterdir() if path.is_file()]:
        path.rename(folder / "blobs" / path.stem)
        path.symlink_to(f"blobs/{path.stem}")


def windows_json(folder):
    edit_config(folder, time_step_limit=[0, float("inf")])
    for path in folder.glob("*.json"):
        path.write_text(path.read_text() + "\n\n", "utf-8-sig", newline="\r\n")


def one_pickle(folder):
    (folder / "model.safetensors").unlink()
    (folder / "training_args.bin").write_text("junk")
    tiny.save({"v_head.weight": np.zeros(3)}, folder / "value_head.safetensors")
    pickles.save({name: np.asfortranarray(t) for name, t in tiny.weights().items()}, folder / "pytorch_model.bin")


def sharded_pickles(folder):
    (folder / "model.safetensors").unlink()
    tiny.write_shards(folder, tiny.weights(), name="part-{}.bin", index="pytorch_model.bin", save=pickles.save)


@pytest.mark.parametrize(
    "change", [strays, both_containers, leftovers, links, windows_json, one_pickle, sharded_pickles]
)
def test_these_give_the_same_answers_without_a_warning(tmp_path, server, change):
    change(tiny.write(tmp_path))
    with Server(tmp_path) as changed:
        assert changed.scores(tiny.TOKENS) == server.scores(tiny.TOKENS) and "warning" not in changed.log()


def test_a_tied_head_stored_or_not(tmp_path):
    config = tiny.CONFIG | {"tie_word_embeddings": True}
    tensors = tiny.weights(config)
    got = served_scores(tiny.write(tmp_path, config, tensors))
    assert tiny.error(got, tiny.scores(tensors)) < 0.02
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    assert served_scores(tiny.write(tmp_path, config, tensors)) == got
    untied = tensors | {"lm_head.weight": tiny.weights()["lm_head.weight"]}
    assert tiny.error(served_scores(tiny.write(tmp_path, config, untied)), tiny.scores(untied)) < 0.02
    del tensors["model.embed_tokens.weight"]
    assert served_scores(tiny.write(tmp_path, config, tensors)) == got


def test_a_vocabulary_padded_past_the_tokenizer(tmp_path):
    config = tiny.CONFIG | {"vocab_size": 320}
    with Server(tiny.write(tmp_path, config)) as server:
        assert tiny.error(server.scores(tiny.TOKENS), tiny.scores(tiny.weights(config))) < 0.02
        choice = server.post("/v1/completions", prompt="a", logit_bias={300: 100}, logprobs=1)["choices"][0]
        assert (choice["text"], choice["finish_reason"]) == ("", "length")


def test_torchaos_first_version_with_awq_scales(tmp_path):
    plain = tiny.weights()
    stored = tiny.weights()
    for name in [name for name in plain if "_proj" in name]:
        divisor = np.linspace(0.5, 2, plain[name].shape[1], dtype=np.float32)
        scaled = plain[name].astype(np.float32) * divisor
        scale = np.abs(scaled).max(1) / 127
        codes = np.round(scaled / scale[:, None]).astype(np.int8)
        storage = pickles.subclass("PlainAQTTensorImpl", int_data=codes, scale=scale, zero_point=None)
        inner = pickles.subclass("AffineQuantizedTensor", tensor_impl=storage, block_size=[1, codes.shape[1]])
        inner = pickles.subclass("LinearActivationQuantizedTensor", original_weight_tensor=inner)
        wrapper = "WeightTensorWithLinearActivationScaleMetadata"
        stored[name] = pickles.subclass(wrapper, original_weight_tensor=inner, scale=divisor)
        plain[name] = codes * scale[:, None] / divisor
    pickles.save(stored, tiny.write(tmp_path, tensors={}) / "pytorch_model.bin")
    assert tiny.error(served_scores(tmp_path), tiny.scores(plain)) < 0.05


def test_a_pickle_runs_nothing(tmp_path):
    mark = tmp_path / "ran"
    pickles.save({"x": pickles.Call("os.mkdir", [str(mark)])}, tiny.write(tmp_path, tensors={}) / "pytorch_model.bin")
    assert '"os.mkdir"' in refusal("complete", tmp_path, "a") and not mark.exists()


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def shard(folder):
    return tiny.write_shards(folder, tiny.weights()) / "model-00001.safetensors"


def adapter(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")


def truncated_pickle(folder):
    one_pickle(folder)
    cut(folder / "pytorch_model.bin")


BROKEN = {
    "truncated-file": (lambda folder: cut(shard(folder)), "model-00001.safetensors"),
    "missing-shard": (lambda folder: shard(folder).unlink(), "model-00001.safetensors"),
    "lfs-pointer": (
        lambda folder: shard(folder).write_text("version https://git-lfs.github.com/spec/v1"),
        "git lfs pull",
    ),
    "missing-tensor": (
        lambda folder: tiny.write(folder, tensors={k: t for k, t in tiny.weights().items() if k != UP}),
        UP,
    ),
    "misshapen-tensor": (lambda folder: tiny.write(folder, tensors=tiny.weights() | {UP: tiny.weights()[UP].T}), UP),
    "unknown-architecture": (lambda folder: edit_config(folder, architectures=["Novel"], model_type="novel"), "Novel"),
    "adapter-as-model": (adapter, "adapter_config.json"),
    "no-tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), "--tokenizer"),
    "no-weights": (lambda folder: (folder / "model.safetensors").unlink(), "--load-format dummy"),
    "bad-config": (lambda folder: edit_config(folder, num_key_value_heads=0), "num_key_value_heads is 0"),
    "bad-json": (lambda folder: cut(folder / "config.json"), "config.json"),
    "bad-file": (truncated_pickle, "pytorch_model.bin"),
}


@pytest.mark.parametrize("code", BROKEN)
def test_these_are_refused_with_the_cause(tmp_path, code):
    change, words = BROKEN[code]
    change(tiny.write(tmp_path))
    assert words in refusal("serve", tmp_path, "--port", 0)
    report = json.loads(run("check", tmp_path, "--json", status=1).stdout)
    assert not report["ok"] and [(f["severity"], f["code"]) for f in report["findings"]] == [("error", code)]


def test_check_lists_every_finding_at_once(tmp_path):
    tensors = tiny.weights() | {UP: np.zeros((2, 2), "f4")}
    del tensors["model.norm.weight"]
    (tiny.write(tmp_path, tensors=tensors) / "tokenizer.json").unlink()
    findings = json.loads(run("check", tmp_path, "--json", "--max-model-len", 999, status=1).stdout)["findings"]
    assert {finding["code"] for finding in findings} == {
        "no-tokenizer",
        "misshapen-tensor",
        "missing-tensor",
        "too-long",
    }


@pytest.mark.parametrize(
    ("model_type", "architecture", "nearest"),
    [
        ("granitemoeshared", "GraniteMoeSharedForCausalLM", "granitemoe"),
        ("chatglm", "ChatGLMModel", "glm"),
        ("seed_oss2", "SeedOss2ForCausalLM", "seed_oss"),
    ],
)
def test_an_unknown_family_is_told_the_nearest(tmp_path, model_type, architecture, nearest):
    edit_config(tiny.write(tmp_path), architectures=[architecture], model_type=model_type)
    assert f"The nearest name that runs is {nearest}" in refusal("plan", tmp_path)
