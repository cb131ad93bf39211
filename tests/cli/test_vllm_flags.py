"""vLLM's flags and config files."""

import json

import pytest

from helpers import tiny
from helpers.harness import ROOT, Server, plan, refusal, run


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
    message = refusal("serve", model, "--nnodes", 2, "--grpc", env={"VLLM_USE_MODELSCOPE": "true"})
    assert "--tensor-parallel-size" in message and "reverse proxy" in message and "VLLM_USE_MODELSCOPE" in message


def kv_transfer(connector, role="kv_both", *inner):
    return {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": {"connectors": inner}}


def test_kv_offload_gets_a_notice_and_disaggregated_prefill_is_refused(model):
    lmcache = kv_transfer("LMCacheConnectorV1")
    nixl = kv_transfer("NixlConnector")
    for config in [lmcache, kv_transfer("MultiConnector", "kv_both", lmcache)]:
        assert "--kv-cache-dir" in run("plan", model, "--kv-transfer-config", json.dumps(config)).stderr
    assert "--kv-cache-dir" in run("plan", model, "--kv-offloading-size", 4).stderr
    producer = kv_transfer("LMCacheConnectorV1", "kv_producer")
    for config in [nixl, producer, kv_transfer("MultiConnector", "kv_both", lmcache, nixl), "no object"]:
        assert "disaggregated" in refusal("plan", model, "--kv-transfer-config", json.dumps(config))


def test_other_flags_whose_value_decides(model):
    assert plan(model, "-dp", 2, "-dpl", 2, "-dpa", "10.0.0.1", "-dcp", 2, "--worker-use-ray")["fits"]
    assert "mpirun" in refusal("plan", model, "-dp", 4, "-dpl", 2)
    run("plan", model, "--reasoning-config.reasoning_end_str", "</think>")
    assert "--reasoning-config" in refusal("plan", model, "--reasoning-config.reasoning_end_str", "Enough.</think>")


@pytest.mark.parametrize(
    ("flag", "given", "runs_as"),
    [
        ("--kv-cache-dtype", "fp8_e5m2", "fp8"),
        ("--quantization", "int8_per_channel_weight_only", "int8"),
        ("--quantization", "moe_wna16", "none"),
        ("--tokenizer-mode", "deepseek_v32", "auto"),
        ("--load-format", "runai_streamer", "auto"),
    ],
)
def test_a_value_that_runs_as_another(model, flag, given, runs_as):
    flags = [model, "--device-memory", "8GiB", flag]
    assert run("plan", *flags, given).stderr.startswith(f"notice: {flag} {given} runs as {runs_as}: ")
    assert plan(*flags, given)["ranks"] == plan(*flags, runs_as)["ranks"]


def test_a_gpu_caps_its_step(model):
    assert "above 65535" in run("plan", model, "--device-memory", "80GiB", "--max-num-batched-tokens", "128K").stderr


@pytest.fixture
def moe(tmp_path):
    return [tiny.write(tmp_path, tiny.MOE, {}), "--load-format", "dummy"]


@pytest.mark.parametrize(
    ("given", "runs_as"),
    [
        ("-dp 2 --enable-expert-parallel", "-tp 2"),
        ("-dp 2 -tp 3 -ep", "-tp 6"),
        ("-dp 2 -pp 2 -ep", "-tp 2 -pp 2"),
        # The model has six heads.
        ("-dp 4 -ep", "-tp 4"),
        ("-dp 8 -ep", "-tp 4 -dp 2"),
        ("-dp 7 -ep", "-dp 7"),
        ("-dp 2 -ep --no-enable-expert-parallel", "-dp 2"),
    ],
)
def test_expert_parallelism_merges_replicas_on_gpus(moe, given, runs_as):
    flags = [*moe, "--device-memory", "8GiB"]
    assert run("plan", *flags, *given.split()).stdout == run("plan", *flags, *runs_as.split()).stdout


def test_expert_parallelism_leaves_dense_models_and_cpus_their_replicas(model, moe):
    for flags, reason in [([model, "--device-memory", "8GiB"], "no experts"), (moe, "on a CPU")]:
        assert reason in run("plan", *flags, "-dp", 2, "-ep").stderr
        assert len(plan(*flags, "-dp", 2, "-ep")["ranks"]) == 1


def test_remedies_fit_when_added_to_a_line_with_expert_parallelism(tmp_path):
    config = tiny.MOE | {
        "num_attention_heads": 48,
        "hidden_size": 6144,
        "moe_intermediate_size": 4096,
        "num_experts": 64,
    }
    flags = [tiny.write(tmp_path, config, {}), "--load-format", "dummy", "--device-memory", "8GiB", "-dp", 2, "-ep"]
    [remedy] = [remedy for remedy in plan(*flags)["remedies"] if "--tensor-parallel-size" in remedy]
    report = plan(*flags, *remedy.split())
    assert report["fits"] and f"--tensor-parallel-size {len(report['ranks'])} " in remedy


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


def test_tools_are_left_out_of_the_prompt_if_none_may_be_called(model):
    template = "{{ tools | length if tools else 'No' }} tools <tool_call>"
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "return_token_ids": True}
    body["tools"] = [{"type": "function", "function": {"name": "f"}}]
    with Server(model, "--chat-template", template, "--exclude-tools-when-tool-choice-none") as server:
        for choice, start in [("auto", "1 tools"), ("none", "No tools")]:
            tokens = server.post("/v1/chat/completions", tool_choice=choice, **body)["prompt_token_ids"]
            assert start in tiny.tokenizer().decode(tokens)
