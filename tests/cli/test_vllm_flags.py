"""vLLM's flags and config files."""

import pytest

from helpers.harness import ROOT, plan, refusal, run


def test_the_docs_have_the_table_that_the_code_gives():
    assert (ROOT / "docs/vllm-flags.md").read_text() == run("flags").stdout, "run: tokenmill flags > docs/vllm-flags.md"


def test_spellings(model):
    for flags in ["--max_model_len=64", "--max-model 64", "--max-model-len 9 --max_model_l 64"]:
        assert plan(model, *flags.split())["max_model_len"] == 64
    assert plan(model, "--hf-overrides.max_position_embeddings", 96)["max_model_len"] == 96
    assert len(plan(model, "-tp=3")["ranks"]) == len(plan(model, "--tensor", 3)["ranks"]) == 3
    assert "ambiguous" in refusal("plan", model, "--max-num", 3)
    assert "--max-model-len" in run("plan", model, "--max-modle-len", 3, status=2).stderr


def test_a_flag_without_effect_gets_one_line(model):
    flags = (
        "--trust-remote-code --swap-space 4 -O3 -cc.mode=0 --nnodes 1 --no-enable-lora --cudagraph-capture-sizes 1 2"
    )
    lines = run("plan", model, *flags.split(), env={"VLLM_USE_V1": "1"}).stderr.splitlines()
    assert len(lines) == 8 and all(line.startswith("notice: ") and "has no effect" in line for line in lines)


def test_all_refused_flags_are_named_with_alternatives(model):
    message = refusal("serve", model, "--nnodes", 2, "--uds", "socket", env={"VLLM_USE_MODELSCOPE": "true"})
    assert "--tensor-parallel-size" in message and "reverse proxy" in message and "VLLM_USE_MODELSCOPE" in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_people_save_it(model, tmp_path, encoding):
    text = f"""# Production
model: {model}

max_model_len: 64
tensor-parallel-size: 2
enable-prefix-caching: false
trust-remote-code: yes
served-model-name: [a, b]
hf-overrides:
  max_position_embeddings: 128
"""
    path = tmp_path / "serve.yaml"
    path.write_text(text, encoding, newline="\r\n")
    report = plan("--config", path)
    assert (report["max_model_len"], len(report["ranks"])) == (64, 2)
    assert plan("--max-model-len", "auto", "--config", path)["max_model_len"] == 128
    assert "./other" in refusal("plan", "./other", "--config", path)


def test_a_bad_config_file(model, tmp_path):
    path = tmp_path / "serve.yaml"
    for text, words in [("- a", "maps flags to values"), ("prot: 1", '"prot"'), ("a: " + "[" * 9999, "YAML")]:
        path.write_text(text)
        assert words in refusal("plan", model, "--config", path)
