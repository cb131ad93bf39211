"""A file past a limit is refused by name, within an address space far smaller than it would need."""

import json
import resource
import shutil
import struct
import subprocess
import zipfile

import pytest

from helpers import tiny
from helpers.harness import BINARY

CAP = 1 << 30
DEEP = "[" * 100_000 + "]" * 100_000


def huge(path, start=b"", size=4 * CAP):
    """Sparse, so it takes no disk."""
    with open(path, "wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def text(path, content):
    path.write_text(content)
    return path


def config(folder, **changes):
    text(folder / "config.json", json.dumps(tiny.CONFIG | changes))


def pickled(folder, pickle):
    (folder / "model.safetensors").unlink()
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02" + pickle + b".")


def gguf(folder, tensors, values, rest=b""):
    shutil.rmtree(folder)
    folder.mkdir()
    huge(folder / "model.gguf", b"GGUF" + struct.pack("<IQQ", 3, tensors, values) + rest)


KEY = struct.pack("<Q", 1) + b"k"
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
FOLDERS = {
    "config size": (lambda f: huge(f / "config.json"), "limit"),
    "config nesting": (lambda f: text(f / "config.json", DEEP), "limit"),
    "config values": (lambda f: text(f / "config.json", '{"a": [' + "0," * 30_000_000 + "0]}"), "limit"),
    "layers": (lambda f: config(f, num_hidden_layers=1 << 24), "num_hidden_layers"),
    "experts": (lambda f: config(f, model_type="mixtral", architectures=[], num_local_experts=1 << 24), "experts"),
    "tokenizer size": (lambda f: huge(f / "tokenizer.json"), "limit"),
    "tokenizer nesting": (lambda f: text(f / "tokenizer.json", '{"normalizer": ' + DEEP + "}"), "tokenizer.json"),
    "safetensors header": (lambda f: huge(f / "model.safetensors", struct.pack("<Q", 2 * CAP) + b"{"), "safetensors"),
    "pickle size": (lambda f: pickled(f, bytes(65 << 20)), "pytorch_model.bin"),
    "pickle objects": (lambda f: pickled(f, b"]" * 60_000_000), "objects"),
    "pickle marks": (lambda f: pickled(f, b"(" * 60_000_000), "pytorch_model.bin"),
    "gguf tensors": (lambda f: gguf(f, 1 << 40, 0), "model.gguf"),
    "gguf text": (lambda f: gguf(f, 0, 1, struct.pack("<Q", 2 * CAP)), "model.gguf"),
    "gguf list": (lambda f: gguf(f, 0, 1, KEY + struct.pack("<IIQ", 9, 0, 2 * CAP)), "model.gguf"),
    "gguf nesting": (lambda f: gguf(f, 0, 1, KEY + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 100_000), "model.gguf"),
}
COMMANDS = {
    "yaml size": (lambda f: ["plan", f, "--config", huge(f / "a")], "limit"),
    "yaml nesting": (lambda f: ["plan", f, "--config", text(f / "a", f"seed: {DEEP}")], "128 levels"),
    "yaml aliases": (lambda f: ["plan", f, "--config", text(f / "a", LAUGHS)], "--config"),
    "template size": (lambda f: ["plan", f, "--chat-template", huge(f / "a")], "limit"),
    "template nesting": (lambda f: ["chat", f, "--chat-template", text(f / "a", "{{" + DEEP + "}}")], "template"),
    "data size": (lambda f: ["eval", f, "--data", f"wikitext={huge(f / 'a.txt')}"], "limit"),
    "data nesting": (lambda f: ["eval", f, "--data", f"wikitext={text(f / 'a.json', DEEP)}"], "limit"),
}


def capped(*args, status=1):
    argv = [BINARY, *map(str, args)]
    result = subprocess.run(
        argv,
        input="Hi\n",
        capture_output=True,
        text=True,
        timeout=120,
        env={"TOKENMILL_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP)),
    )
    assert result.returncode in ((0,) if status == 0 else (1, 2)) and "panicked" not in result.stderr, result.stderr[
        -999:
    ]
    return result.stdout + result.stderr


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def test_a_sound_model_runs_under_the_cap(folder):
    capped("complete", folder, "a", "--memory-limit", "128MiB", status=0)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_checkpoint_past_a_limit(folder, name):
    damage, cause = FOLDERS[name]
    damage(folder)
    assert cause in capped("complete", folder, "a", "--memory-limit", "128MiB").replace(str(folder), "")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_past_a_limit(folder, name):
    args = COMMANDS[name][0](folder)
    cause = COMMANDS[name][1]
    assert cause in capped(*args, *["--memory-limit", "128MiB"] * (args[0] == "chat")).replace(str(folder), "")


def test_a_batch_line_past_a_limit_fails_alone(folder):
    good = json.dumps({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}})
    with huge(folder / "in", size=CAP + 1).open("a") as file:
        file.write(f"\n{DEEP}\n[{'0,' * 15_000_000}0]\n{good}\n")
    capped("run-batch", folder, "-i", folder / "in", "-o", folder / "out", "--memory-limit", "128MiB", status=0)
    results = [json.loads(line) for line in (folder / "out").read_text().splitlines()]
    assert [result["response"]["status_code"] for result in results] == [400, 400, 400, 200]
