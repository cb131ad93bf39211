"""No command loses a result, an input or a file of the user's."""

import json
import os
import shutil
import subprocess

import pytest

from helpers import texts, tiny
from helpers.harness import BINARY, killed_while_writing, refusal, run, until

MANIFEST = ".tokenmill-manifest.json"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def batch(path, count, **body):
    line = {"url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1} | body}
    return texts.write_lines(path, [{"custom_id": str(index)} | line for index in range(count)])


def lines(path):
    return path.read_text().splitlines(keepends=True)


def answered(path):
    return [int(result["custom_id"]) for result in map(json.loads, lines(path)) if result["error"] is None]


@pytest.fixture
def scoring(model, data):
    return ["eval", model, *data[2:], "--limit", 1, "--output-json"]


@pytest.fixture
def quantizing(model):
    return ["quantize", model, "--recipe", "int8_rowwise", "--output"]


@pytest.fixture
def mounting(tmp_path):
    """Runs a script in a mount namespace of its own, from the test's folder."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount")

    def script(text, args):
        argv = ["unshare", "-rm", "sh", "-ec", text, "sh", BINARY, *map(str, args)]
        result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result

    return script


def test_a_users_file_is_never_replaced(model, server, scoring, tmp_path):
    mine = texts.write_lines(tmp_path / "mine.json", [{"id": "batch_req_1", "model_id": "a"}])
    before = mine.read_text()
    for args in [
        scoring,
        ["bench", "throughput", model, "--output-json"],
        ["bench", "latency", model, "--output-json"],
        ["bench", "race", "a=false {port}", "--output-json"],
        ["bench", "serve", "--port", server.port, "--result-filename"],
        ["run-batch", model, "-i", batch(tmp_path / "in", 1), "-o"],
    ]:
        assert "holds something other than" in refusal(*args, mine)
    assert mine.read_text() == before and sorted(os.listdir(tmp_path)) == ["in", "mine.json"]


def test_results_with_additions_or_from_openai_are_not_replaced(model, scoring, tmp_path):
    args = ["run-batch", model, "-i", batch(tmp_path / "in", 1), "-o", out := tmp_path / "out"]
    run(*args)
    written = json.loads(out.read_text())
    for result in [written | {"grade": 1}, written | {"id": "batch_req_" + "0" * 32}]:
        out.write_text(json.dumps(result, separators=(",", ":")) + "\n")
        assert "holds something other than" in refusal(*args)
    run(*scoring, report := tmp_path / "report")
    report.write_text(json.dumps(json.loads(report.read_text()) | {"notes": "mine"}, indent=2))
    assert "holds something other than" in refusal(*scoring, report)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_not_replaced_through_a_link(model, scoring, tmp_path, link):
    run("run-batch", model, "-i", batch(tmp_path / "in", 1), "-o", tmp_path / "results")
    link(tmp_path / "results", tmp_path / "alias")
    assert "is the input" in refusal("run-batch", model, "-i", tmp_path / "results", "-o", tmp_path / "alias")
    link(model / "config.json", tmp_path / "config")
    assert "is the input" in refusal(*scoring, tmp_path / "config")


def test_a_report_keeps_its_link_and_its_permissions(model, scoring, tmp_path):
    (link := tmp_path / "link").symlink_to("report")
    run(*scoring, link)
    link.chmod(0o640)
    run("bench", "latency", model, "--num-iters", 1, "--num-iters-warmup", 0, "--output-len", 1, "--output-json", link)
    assert "avg_latency" in json.loads(link.read_text())
    killed_while_writing(300, *scoring, link, cwd=model.parent)
    assert "avg_latency" in json.loads(link.read_text())
    run(*scoring, link)
    assert link.is_symlink() and link.stat().st_mode & 0o777 == 0o640 and "results" in json.loads(link.read_text())
    assert sorted(os.listdir(tmp_path)) == ["link", "report"]


def test_results_go_to_standard_output_wherever_that_leads(model, tmp_path):
    args = ["run-batch", model, "-i", batch(tmp_path / "in", 2), "-o", "/dev/stdout"]
    assert len(run(*args).stdout.splitlines()) == 2
    (tmp_path / "log").write_text("earlier\n")
    with open(tmp_path / "log", "a") as log:
        subprocess.run([BINARY, *args], stdout=log, check=True)
    assert len(lines(tmp_path / "log")) == 3


def test_a_report_on_a_mounted_file_and_a_full_disk(mounting, scoring, tmp_path):
    texts.write_lines(tmp_path / "many.jsonl", [{"text": "a"}] * 60)
    result = mounting(
        """mkdir disk; mount -t tmpfs -o size=16k none disk; touch disk/report mounted; mount --bind disk/report mounted
        "$@" mounted; cp disk/report first; cat /dev/zero > disk/rest || true
        if "$@" disk/report; then exit 1; fi
        if "$@" mounted --log-samples --limit 60 --data wikitext=many.jsonl; then exit 1; fi
        cmp first disk/report; ls -A disk > left""",
        scoring,
    )
    assert result.stderr.count("free some space") == 2 and "results" in json.loads((tmp_path / "first").read_text())
    assert (tmp_path / "left").read_text().split() == ["report", "rest"]


def test_prefixes_on_a_full_disk_cost_one_warning(mounting, model, tmp_path):
    batch(tmp_path / "in", 2, prompt="a" * 300)
    result = mounting(
        'mkdir disk; mount -t tmpfs -o size=16k none disk; cat /dev/zero > disk/rest || true; "$@"',
        ["run-batch", model, "-i", "in", "-o", "out", "--kv-cache-dir", "disk"],
    )
    assert result.stderr.count("prefixes cannot be saved") == 1 and answered(tmp_path / "out") == [0, 1]


def test_a_batch_keeps_others_out_of_its_output(model, tmp_path):
    args = ["run-batch", model, "-o", tmp_path / "out", "-i"]
    with subprocess.Popen([BINARY, *args, "/dev/stdin"], stdin=subprocess.PIPE, text=True) as first:
        first.stdin.write(batch(tmp_path / "in", 3).read_text())
        first.stdin.flush()
        until((tmp_path / "out").exists)
        assert "another process" in refusal(*args, tmp_path / "in")
        (tmp_path / "out").unlink()
    assert first.returncode == 0 and answered(tmp_path / "out") == [0, 1, 2]


def test_a_batch_resumes(model, tmp_path):
    out = tmp_path / "out"
    args = ["run-batch", model, "-o", out, "-i", batch(tmp_path / "in", 8)]
    killed_while_writing(2000, *args, cwd=model.parent)
    *whole, cut = lines(out)
    assert whole and not cut.endswith("\n")
    run(*args[:-1], "/dev/stdin", "--max-num-seqs", 2, stdin=args[-1].read_text())
    first = lines(out)
    assert first[: len(whole)] == whole and answered(out) == list(range(8))

    # A finished batch is run anew, and its results last until the new ones are whole.
    killed_while_writing(2000, *args, cwd=model.parent)
    assert lines(out) == first
    assert "resuming" in run(*args).stderr
    assert not set(lines(out)) & set(first) and answered(out) == list(range(8))
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


@pytest.mark.parametrize(("change", "kept"), [("request", 1), ("flag", 0), ("weights", 0), ("part", 0), ("release", 0)])
def test_a_batch_keeps_only_results_that_still_hold(model, tmp_path, change, kept):
    model = shutil.copytree(model, tmp_path / "model")
    out = tmp_path / "model/out.json"
    args = ["run-batch", model, "-o", out, "-i", requests := batch(tmp_path / "in", 4)]
    run(*args)
    results = [json.loads(line) for line in lines(out)[:3]]
    if change == "request":
        requests.write_text(requests.read_text().replace('"1", "url": "/v1', '"1", "url": "/a/v1'))
    elif change == "flag":
        args += ["--override-generation-config", '{"temperature": 0}']
    elif change == "weights":
        tiny.write(model)
    elif change == "part":
        (model / "additional_chat_templates").mkdir()
        (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    else:
        results = [result | {"id": result["id"].rsplit("_", 1)[0]} for result in results]
    out.write_text("".join(json.dumps(result, separators=(",", ":")) + "\n" for result in results))
    run(*args)
    assert answered(out) == [0, 1, 2, 3] and sum(json.loads(line) in results for line in lines(out)) == kept


def test_a_batch_fails_when_every_line_does(model, tmp_path):
    args = ["run-batch", model, "-o", out := tmp_path / "out", "-i"]
    assert "every line failed" in refusal(*args, bad := batch(tmp_path / "bad", 2, n=0))
    assert len(lines(out)) == 2 and answered(out) == []
    run(*args, batch(tmp_path / "good", 3))
    assert "keeps its earlier results" in refusal(*args, bad)
    assert answered(out) == [0, 1, 2] and sorted(os.listdir(tmp_path)) == ["bad", "good", "out"]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_force_replaces_only_what_quantize_wrote(model, quantizing, tmp_path, has_manifest):
    other = shutil.copytree(model, tmp_path / "other")
    out = tmp_path / "out"
    (other / "chat_template.jinja").write_text("of the old model")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text() + "\n")
    run("quantize", other, "--recipe", "float8_rowwise", "--output", out)
    if not has_manifest:
        (out / "model.safetensors").rename(out / "model-00001-of-00001.safetensors")
        (out / MANIFEST).unlink()
    mine = dict.fromkeys(["notes.docx", "LICENSE", "mine.jinja", "backup.safetensors"], b"mine")
    for name, text in mine.items():
        (out / name).write_bytes(text)
    (out / "runs").mkdir()
    out.chmod(0o750)
    (out / "tokenizer.json").chmod(0o600)
    run(*quantizing, out, "--force")
    run(*quantizing, tmp_path / "new")
    aside = {} if has_manifest else {"chat_template.jinja.old": b"of the old model"}
    assert contents(out) == contents(tmp_path / "new") | mine | aside and (out / "runs").is_dir()
    assert [path.stat().st_mode & 0o777 for path in [out, out / "tokenizer.json"]] == [0o750, 0o600]


def test_force_replaces_no_input_edit_or_other_model(model, quantizing, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    out = tmp_path / "out"
    run(*quantizing, out)
    shutil.copy(out / MANIFEST, other)
    assert "not even --force" in refusal(*quantizing, other, "--force")
    (other / "tokenizer.json").unlink()
    (other / "tokenizer.json").symlink_to(out / "tokenizer.json")
    assert "is the input" in refusal("quantize", other, *quantizing[2:], out, "--force")
    (shard := out / "model-00001-of-00002.safetensors").write_text("mine")
    assert shard.name in refusal(*quantizing, out, "--force")
    shard.unlink()
    for name in ["tokenizer_config.json", "model.safetensors", "config.json"]:
        (out / name).write_bytes((out / name).read_bytes() + b" ")
        before = contents(out)
        assert f"{name} is not as quantize wrote it" in refusal(*quantizing, out, "--force")
        assert contents(out) == before


def test_quantize_copies_the_subfolders_that_shape_answers(model, tmp_path):
    source = shutil.copytree(model, tmp_path / "source")
    out = tmp_path / "out"
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    parts = {
        "modules.json": json.dumps(modules),
        "1_Pooling/config.json": '{"pooling_mode_mean_tokens": true}',
        "additional_chat_templates/tool_use.jinja": "{{ tools }}",
    }
    for name, text in parts.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    args = ["quantize", source, "--recipe", "int8_rowwise", "--force", "--output", out]
    for _ in range(2):
        run(*args)
        assert {name: (out / name).read_text() for name in parts} == parts
    (out / "1_Pooling/notes").write_text("mine")
    assert "1_Pooling is not as quantize wrote it" in refusal(*args)


@pytest.mark.parametrize("stage", ["old", "ready"])
def test_a_replacement_that_was_cut_short_is_settled(quantizing, tmp_path, stage):
    run(*quantizing, out := tmp_path / "out")
    before = contents(out)
    (work := tmp_path / ".out.partial" / stage).mkdir(parents=True)
    for name in ["config.json", "model.safetensors"]:
        (out / name).rename(work / name)
    assert "already holds a model" in refusal(*quantizing, out)
    assert contents(out) == before and os.listdir(tmp_path) == ["out"]


def test_quantize_into_mount_points(mounting, quantizing, tmp_path):
    result = mounting(
        """mkdir -p host/lost+found bound small; mount --bind host bound; "$@" bound; "$@" bound --force
        mount -t tmpfs -o size=16k none small; if "$@" small; then exit 1; fi; ls -A small > left""",
        quantizing,
    )
    run("check", tmp_path / "host")
    assert "takes at least" in result.stderr and (tmp_path / "left").read_text() == ""
    assert not (tmp_path / "host/.tokenmill-partial").exists()


def test_compare_replaces_only_its_own_files(model, data, tmp_path):
    args = ["compare", model, "--recipes", "none", *data[2:], "--limit", 1, "-o", tmp_path]
    args += ["--prefill", "1x4:1", "--decode", "1x1:2"]
    run(*args)
    assert "kept from the last run" in run(*args).stderr
    outputs = contents(tmp_path)
    assert {"journal.json", "report.md"} <= set(outputs)
    for name, written in outputs.items():
        (tmp_path / name).write_bytes(b"[1]" if name == "journal.json" else written + b"\n- Verdict: mine\n")
        before = contents(tmp_path)
        assert f"{name} holds something other" in refusal(*args) and contents(tmp_path) == before
        (tmp_path / name).write_bytes(written)
