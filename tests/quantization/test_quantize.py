"""The quantize command and its recipes."""

import json
import os
import subprocess
import time

import numpy as np
import pytest

from helpers import texts, tiny
from helpers.harness import BINARY, RECIPES, Server, evaluate, refusal, run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def divergence(folder, baseline, data, *flags):
    return evaluate(folder, "--baseline", baseline, *data[:2], *flags)["results"]["wikitext"]["kl_divergence"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_output_is_a_clean_checkpoint_that_chats(quantized, recipe):
    report = json.loads(run("check", quantized / recipe, "--deep", "--json").stdout)
    assert report["findings"] == []
    bits = [group["bits_per_weight"] for group in report["groups"] if "proj" in group["modules"]]
    assert len(bits) == 7 and max(bits) < (8.2 if "8" in recipe else 4.8)
    assert len({path.stat().st_mode for path in (quantized / recipe).iterdir()}) == 1
    with Server(quantized / recipe) as server:
        assert server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)


def test_calibration_lowers_the_damage(quantized, outlier_model, data):
    kl = {recipe: divergence(quantized / recipe, outlier_model, data) for recipe in RECIPES}
    assert kl["smoothquant_int8"] < kl["int8_rowwise"] / 3
    assert kl["awq_int4_weight_only"] < kl["int4_weight_only"] / 2
    assert kl["gptq_int4"] < kl["int4_weight_only"] / 2
    assert kl["int8_rowwise_weight_only"] < kl["int8_rowwise"] < kl["int4_weight_only"]


def test_the_model_writes_its_own_calibration_text_the_same_way_each_time(outlier_model, quantized, data, tmp_path):
    for name, threads in [("a", "1"), ("b", "3")]:
        flags = ["--recipe", "gptq_int4", "--output", tmp_path / name, "--calibration-samples", 8, "--json"]
        report = json.loads(run("quantize", outlier_model, *flags, env={"TOKENMILL_THREADS": threads}).stdout)
        assert report["calibration_tokens"] == 8 * 512
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert divergence(tmp_path / "a", outlier_model, data) < 0.75 * divergence(
        quantized / "int4_weight_only", outlier_model, data
    )


def test_calibration_files_read_alike_however_they_are_saved(outlier_model, tmp_path):
    pages = [page.strip() for page in texts.articles(8)]
    (tmp_path / "plain.txt").write_text("\n\n".join(pages))
    (tmp_path / "windows.txt").write_text("\n\n".join(pages), encoding="utf-16", newline="\r\n")
    texts.write_lines(tmp_path / "text.jsonl", [{"text": page} for page in pages])
    chats = [{"prompt": "First turn", "messages": [{"content": [{"text": page}]}]} for page in pages]
    (tmp_path / "chat.json").write_text(json.dumps(chats))
    (tmp_path / "other.txt").write_text("0123456789" * 99)
    outputs = []
    for name in ["plain.txt", "windows.txt", "text.jsonl", "chat.json", "other.txt"]:
        flags = ["--calibration", tmp_path / name, "--output", tmp_path / "out", "--force"]
        run("quantize", outlier_model, "--recipe", "smoothquant_int8", *flags)
        outputs.append(contents(tmp_path / "out"))
    assert outputs[0] == outputs[1] == outputs[2] == outputs[3] != outputs[4]


def test_nothing_is_overwritten_unasked(outlier_model, tmp_path):
    out = tmp_path / "out"
    args = ["quantize", outlier_model, "--recipe", "int8_rowwise", "--output"]
    run(*args, out)
    before = contents(out)
    assert "--force" in refusal(*args, out)
    assert "that is being quantized" in refusal(*args, outlier_model, "--force")
    assert "more than a model" in refusal(*args, tmp_path, "--force")
    broken = tiny.with_outliers()
    broken["model.layers.1.mlp.up_proj.weight"][5, 5] = np.nan
    args[1] = tiny.write(tmp_path / "broken", tiny.EVEN, broken)
    assert "layers.1.mlp.up_proj" in refusal(*args, out, "--force")
    assert contents(out) == before and sorted(os.listdir(tmp_path)) == ["broken", "out"]


def test_a_killed_run_leaves_no_output_and_the_next_one_works(outlier_model, tmp_path):
    args = ["quantize", str(outlier_model), "--recipe", "gptq_int4", "--output", str(tmp_path / "out")]
    with subprocess.Popen([BINARY, *args, "--calibration-samples", "4096"]) as slow:
        while not (tmp_path / ".out.partial/model").exists():
            assert slow.poll() is None
            time.sleep(0.01)
        assert "another process" in refusal(*args)
        slow.kill()
    assert not (tmp_path / "out").exists()
    run(*args, "--calibration-samples", 1)
    assert os.listdir(tmp_path) == ["out"]


def test_what_cannot_be_quantized_is_refused(model, outlier_model, quantized, tmp_path):
    def refused(folder, recipe, *flags):
        return refusal("quantize", folder, "--recipe", recipe, "--output", tmp_path / "out", *flags)

    assert "already quantized" in refused(quantized / "nvfp4", "gptq_int4")
    assert "--group-size 32" in refused(outlier_model, "int4_weight_only", "--group-size", 64)
    assert "200 inputs" in refused(model, "nvfp4")
    (tmp_path / "blank.txt").write_text("\n \n")
    assert "no text" in refused(outlier_model, "gptq_int4", "--calibration", tmp_path / "blank.txt")
    texts.write_lines(tmp_path / "odd.jsonl", [{"text": "a"}, {"body": "b"}])
    assert "record 2" in refused(outlier_model, "gptq_int4", "--calibration", tmp_path / "odd.jsonl")
    result = run("quantize", outlier_model, "--recipe", "nvfp4", "--output", tmp_path / "out", "--alpha", 0.8)
    assert "--alpha has no effect" in result.stderr


@pytest.mark.serial
def test_memory_does_not_grow_with_depth(quantized, tmp_path):
    # Otherwise glibc keeps up to 35 MB of freed memory, by the luck of the threads.
    exact = os.environ | {"MALLOC_MMAP_THRESHOLD_": "262144"}

    def peak(layers):
        config = tiny.EVEN | {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": layers}
        folder = tiny.write(tmp_path / str(layers), config)
        flags = ["--calibration", quantized / "text.txt", "--calibration-samples", "2", "--output", f"{folder}-out"]
        # A child's peak would count the memory of this process, from which it is forked.
        with subprocess.Popen([BINARY, "quantize", folder, "--recipe", "gptq_int4", *flags], env=exact) as process:
            peak_rss = 0
            while process.poll() is None:
                with open(f"/proc/{process.pid}/status") as status:
                    peak_rss = max(
                        [peak_rss, *(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))]
                    )
                time.sleep(0.01)
        assert process.returncode == 0 and peak_rss > 0
        return peak_rss, (folder / "model.safetensors").stat().st_size

    shallow, small = peak(4)
    deep, large = peak(36)
    assert deep - shallow < (large - small) / 5
