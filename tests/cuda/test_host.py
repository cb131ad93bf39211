"""The real host code, on the stand-in libraries."""

import json
import time

import pytest

from helpers import adapters, tiny, tiny_vision
from helpers.harness import Server, refusal, run, served_scores
from helpers.stand_in_gpus import environment

SMALL = ["--kv-cache-memory-bytes", "1MiB", "--max-num-batched-tokens", 48]
EXPECTED = tiny.scores(tiny.weights())


def traced(path, word):
    return [list(map(int, line.split()[1:])) for line in path.read_text().splitlines() if line.split()[0] == word]


@pytest.mark.parametrize(
    "flags", [[], ["-tp", 3], ["--cpu-offload-gb", 0.0002], ["--kv-cache-dtype", "fp8", "-tp", 2], ["-pp", 2]]
)
def test_scores_are_right_and_allocations_equal_the_plan(model, tmp_path, flags):
    env = environment(trace=tmp_path / "trace")
    plan = json.loads(run("plan", "--json", model, *SMALL, *flags, env=env).stdout)
    with Server(model, *SMALL, *flags, env=env) as server:
        assert tiny.error(server.scores(tiny.TOKENS), EXPECTED) < (0.08 if "fp8" in flags else 0.02)
    assert "Stand-in, sm_89), since there is a GPU" in server.log() and "warning" not in server.log()
    assert plan["ranks"]
    for gpu, rank in enumerate(plan["ranks"]):
        allocations = [sizes for ordinal, *sizes in traced(tmp_path / "trace", "allocate") if ordinal == gpu]
        assert allocations[0][0] == rank["weights_bytes"] + rank["scratch_bytes"] + rank["kv_cache_bytes"]
        assert max(used for _, used in allocations) <= plan["peak_bytes"]
        assert (rank["offloaded_bytes"] > 0) == ("--cpu-offload-gb" in flags)


@pytest.mark.parametrize("ranks", [1, 2])
def test_async_scheduling_and_cuda_graphs_change_no_token(model, tmp_path, ranks):
    prompts = [tiny.TOKENS[:length] for length in (5, 29, 31, 70)]
    fields = {"prompt": prompts, "max_tokens": 40, "seed": 1, "top_p": 0.9, "min_tokens": 3, "logprobs": 2}
    fields |= {"stop_token_ids": list(range(10, 14)), "return_token_ids": True}
    # A penalty this small changes no logit, and makes each step wait for the last.
    runs = [("ahead", [], {}), ("waiting", ["--enforce-eager"], {"presence_penalty": 1e-30})]
    replies = []
    for name, flags, more in runs:
        with Server(model, *SMALL, "-tp", ranks, *flags, env=environment(trace=tmp_path / name)) as server:
            # A GPU's sums depend on the batch, so each prompt runs alone.
            replies.append(
                [server.post("/v1/completions", **fields | more | {"prompt": p})["choices"] for p in prompts]
            )
            assert server.metric("kv_cache_usage_perc") == 0
    assert replies[0] == replies[1] and {choice["finish_reason"] for [choice] in replies[0]} == {"stop", "length"}
    assert sum(nodes > 10 for [nodes] in traced(tmp_path / "ahead", "replay")) > 50
    assert not traced(tmp_path / "waiting", "replay")


@pytest.mark.parametrize(("without", "notice"), [((), "as -tp 2 -dp 1"), (["nccl"], "without NCCL")])
def test_expert_parallelism_serves_each_data_parallel_rank(tmp_path, without, notice):
    flags = [tiny.write(tmp_path, tiny.MOE, {}), "--load-format", "dummy", *SMALL, "-dp", 2, "-ep"]
    with Server(*flags, env=environment(without=without)) as server:
        assert server.scores(tiny.TOKENS[:8], data_parallel_rank=1) == server.scores(tiny.TOKENS[:8])
        server.refused("/v1/completions", {"prompt": "a", "data_parallel_rank": 2})
    assert notice in server.log()


def test_a_batch_with_preemption_gets_the_reference_logprobs(model):
    prompts = [tiny.TOKENS[: 20 + 3 * index] for index in range(8)]
    with Server(model, "--kv-cache-memory-bytes", "96KiB", env=environment()) as server:
        fields = {"max_tokens": 50, "ignore_eos": True, "logprobs": 0, "return_token_ids": True, "seed": 1}
        choices = server.post("/v1/completions", prompt=prompts, **fields)["choices"]
        assert server.metric("num_preemptions_total") > 0
    for prompt, choice in zip(prompts, choices, strict=True):
        expected = tiny.scores(tiny.weights(), tokens=prompt + choice["token_ids"])[-50:]
        assert tiny.error(choice["logprobs"]["token_logprobs"], expected) < 0.02


def test_adapters_grammars_and_a_draft(model, tmp_path):
    merged = adapters.write(tmp_path / "a", 1)
    flags = ["--lora-modules", f"a={tmp_path / 'a'}", "--speculative-config", json.dumps({"model": str(model)})]
    with Server(model, *SMALL, *flags, env=environment()) as server:
        assert tiny.error(server.scores(tiny.TOKENS, model="a"), tiny.scores(merged)) < 0.03
        assert server.post("/v1/completions", prompt="a", guided_choice=["yes"])["choices"][0]["text"] == "yes"
        server.post("/v1/completions", prompt="a", temperature=0, ignore_eos=True, max_tokens=30)
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0 and "warning" not in server.log()


@pytest.mark.parametrize("flags", [["-tp", 2], ["-pp", 2, "--cpu-offload-gb", 0.0001]])
def test_adapters_take_turns_in_a_planned_slot_and_keep_their_bits(model, tmp_path, flags):
    adapters.write(tmp_path / "a", 1, 16)
    adapters.write(tmp_path / "b", 2, 3, ("k_proj", "up_proj"))
    fields = {"prompt": tiny.TOKENS[:9], "max_tokens": 6, "ignore_eos": True, "temperature": 0, "logprobs": 1}

    def answers(server):
        return [server.post("/v1/completions", model=name, **fields)["choices"] for name in "aba"]

    modules = [f"{name}={tmp_path / name}" for name in "ab"]
    with Server(model, *SMALL, *flags, "--lora-modules", *modules, env=environment()) as server:
        expected = answers(server)
    env = environment(trace=tmp_path / "trace") | adapters.UPDATING
    with Server(model, *SMALL, *flags, "--enable-lora", env=env) as server:
        allocations = traced(tmp_path / "trace", "allocate")
        for name in "ab":
            adapters.load(server, name, tmp_path / name)
        assert answers(server) == expected and expected[0] != expected[1]
    assert traced(tmp_path / "trace", "allocate") == allocations and "warning" not in server.log()


@pytest.mark.parametrize("flags", [["-tp", 2], ["-pp", 2]])
def test_prefixes_come_back_from_disk_with_the_same_bits(model, tmp_path, flags):
    # The second block fills during the decode.
    fields = {"max_tokens": 30, "temperature": 0, "ignore_eos": True, "logprobs": 2, "return_token_ids": True}
    env = environment() | {"VLLM_SERVER_DEV_MODE": "1"}
    with Server(model, *SMALL, *flags, "--kv-cache-dir", tmp_path, env=env) as server:
        [choice] = server.post("/v1/completions", prompt=tiny.TOKENS[:40], **fields)["choices"]
        fields |= {"prompt": tiny.TOKENS[:40] + choice["token_ids"], "max_tokens": 3}
        from_memory = server.post("/v1/completions", **fields)["choices"]
        assert server.post("/reset_prefix_cache")["success"]
        # Other keys overwrite the blocks.
        server.scores(tiny.TOKENS[::-1] * 2)
        assert server.post("/v1/completions", **fields)["choices"] == from_memory
        assert server.metric("external_prefix_cache_hits_total") == 64


def test_each_replica_has_its_gpu(model, tmp_path):
    with Server(model, *SMALL, "-dp", 3, env=environment(trace=tmp_path / "trace")) as server:
        assert all(
            tiny.error(server.scores(tiny.TOKENS, data_parallel_rank=index), EXPECTED) < 0.02 for index in range(3)
        )
    assert {gpu for gpu, *_ in traced(tmp_path / "trace", "allocate")} == {0, 1, 2}


def test_images(vision_model, vision_server):
    image = tiny_vision.random_image(90, 60)
    with Server(vision_model, *SMALL, "-tp", 2, "--cpu-offload-gb", 1, env=environment()) as server:
        ours, theirs = (tiny_vision.served_scores(target, image)[1] for target in (server, vision_server))
    assert tiny.error(ours, theirs) < 0.03


@pytest.mark.parametrize(
    ("recipe", "generation", "is_w8a8"),
    [
        ("float8_rowwise", 89, True),
        ("float8_rowwise", 86, False),
        ("int8_rowwise", 80, True),
        ("int8_rowwise_weight_only", 89, False),
    ],
)
def test_w8a8_gemms_are_for_checkpoints_and_gpus_that_have_them(model, tmp_path, recipe, generation, is_w8a8):
    run("quantize", model, "--recipe", recipe, "--output", tmp_path / "q")
    scores = served_scores(tmp_path / "q", *SMALL, env=environment(generation=generation, trace=tmp_path / "trace"))
    assert ([1, 48] in traced(tmp_path / "trace", "gemm")) == is_w8a8
    assert tiny.error(scores, served_scores(tmp_path / "q")) < (0.12 if is_w8a8 else 0.05)


@pytest.mark.parametrize(
    "plant",
    [
        "blas",
        "graph",
        "total += totals[w]=>total -= totals[w]",
        "float rescale = fast_exp2(running_max[row] - row_max)=>float rescale = 1",
    ],
)
def test_a_wrong_kernel_falls_back_to_a_simple_one(model, plant):
    with Server(model, *SMALL, env=environment(plant=plant)) as server:
        reply = server.post(
            "/v1/completions",
            prompt=tiny.TOKENS,
            max_tokens=9,
            ignore_eos=True,
            echo=True,
            logprobs=0,
            return_token_ids=True,
        )
    choice = reply["choices"][0]
    expected = tiny.scores(tiny.weights(), tokens=tiny.TOKENS + choice["token_ids"])
    assert tiny.error(choice["logprobs"]["token_logprobs"][1:], expected) < 0.02
    assert server.log().count("failed a check") == 1


@pytest.mark.parametrize(
    ("machine", "flags", "words"),
    [
        ({"plant": "x * cos - y * sin=>x * cos + y * sin"}, [], "GPU 0: it computes wrong numbers (attention"),
        ({"plant": "nccl"}, ["-tp", 2], "wrong numbers (the all-gather between GPUs"),
        ({"plant": "wait"}, ["--cpu-offload-gb", 1], "wrong numbers (CPU offload"),
        ({"version": 11080}, [], "runs CUDA 11.8, and 12.0 is needed"),
        ({"version": 12040}, [], "libnvrtc.so.12 was not found; run `pip install nvidia-cuda-nvrtc-cu12`"),
        ({"generation": 75}, [], "is sm_75"),
        ({"gpus": 0}, [], "sees no GPU"),
        ({"gpus": 1}, ["-tp", 2], "need as many GPUs, and there are 1"),
        ({"without": ["nccl"]}, ["-tp", 2], "libnccl.so.2 was not found"),
        ({"memory": f"{2 << 30},{1 << 30}"}, ["-tp", 2], "Rank 1: of 921.6 MiB"),
        ({"taken": f"1:{2030 << 20}"}, ["-tp", 2], "GPU 1: cannot allocate"),
    ],
)
def test_a_start_that_fails_says_why_once(model, machine, flags, words):
    message = refusal("serve", model, "--port", 0, "--device", "cuda", *SMALL, *flags, env=environment(**machine))
    assert words in message and message.count("error:") == 1


@pytest.mark.parametrize(
    ("config", "missing"),
    [
        ({"model_type": "bloom"}, "ALiBi"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv"),
        (
            {"model_type": "gemma4_text", "vocab_size_per_layer_input": 100},
            "embeddings for only part of the vocabulary",
        ),
    ],
)
def test_the_plan_names_what_has_no_kernel(tmp_path, config, missing):
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16", "vocab_size": 512}))
    message = refusal("plan", tmp_path, "--load-format", "dummy", "--device", "cuda", "--device-memory", "80GiB")
    assert f"has {missing}, for which there is no GPU kernel; use --device cpu" in message


def test_what_is_missing_costs_only_speed(model):
    with Server(model, *SMALL, env=environment(without=["nvrtc"])) as server:
        assert "libnvrtc.so.13" in server.log() and "on cpu" in server.log()
    with Server(model, *SMALL, env=environment(without=["blas"])) as server:
        assert tiny.error(server.scores(tiny.TOKENS), EXPECTED) < 0.02 and "libcublasLt.so.13" in server.log()


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.serial
def test_a_fault_on_one_gpu_ends_them_all(model, gpu):
    with Server(model, *SMALL, "-tp", 2, env=environment(fault=f"{gpu}:9")) as server:
        began = time.monotonic()
        server.refused("/v1/completions", {"prompt": "a", "max_tokens": 50, "ignore_eos": True}, 500)
        assert server.process.wait(10) == 1 and time.monotonic() - began < 10
    assert server.log().count("an illegal memory access") == 1 and f"error: GPU {gpu}: " in server.log()


def test_kernels_are_cached_and_a_damaged_entry_costs_a_compile(model, tmp_path):
    def compiles(name):
        env = environment(trace=tmp_path / name) | {"TOKENMILL_CACHE_DIR": str(tmp_path / "cache")}
        served_scores(model, *SMALL, env=env)
        return len(traced(tmp_path / name, "compile"))

    assert (compiles("first"), compiles("second")) == (3, 0)
    entry = next((tmp_path / "cache").iterdir())
    entry.write_bytes(entry.read_bytes()[:-2] + b"x\0")
    assert (compiles("third"), compiles("fourth")) == (1, 0)
