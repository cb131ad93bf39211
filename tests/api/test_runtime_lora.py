"""Adapters that are loaded and unloaded while the server runs, against the same ones given at its start."""

import http.client
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

from helpers import adapters, tiny
from helpers.adapters import LOAD, UNLOAD, UPDATING, load
from helpers.harness import Server, refusal, run, until

FLAGS = ["--served-model-name", "base", "--enable-lora"]
GREEDY = {"prompt": tiny.TOKENS, "max_tokens": 8, "ignore_eos": True, "temperature": 0, "logprobs": 1}
NAMES = ["wide", "narrow", "last"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each adapter differs from the others in its rank and its modules, which none may leave behind in a slot."""
    folder = tmp_path_factory.mktemp("adapters")
    adapters.write(folder / "wide", 1, 16)
    adapters.write(folder / "narrow", 2, 3, ("v_proj", "up_proj"), use_rslora=True)
    adapters.write(folder / "last", 3, 5, ("1.self_attn.o_proj", "1.mlp.down_proj"))
    return folder


@pytest.fixture(scope="module")
def expected(model, folder):
    with Server(model, *FLAGS, "--lora-modules", *(f"{name}={folder / name}" for name in NAMES)) as server:
        answers = {name: answer(server, name) for name in ["base", *NAMES]}
    assert len(set(map(str, answers.values()))) == len(answers)
    return answers


def answer(server, name, **fields):
    return server.post("/v1/completions", model=name, **GREEDY, **fields)["choices"][0]["logprobs"]


def cached_tokens(server, name):
    return server.post("/v1/completions", model=name, **GREEDY)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("flags", ["", "--max-loras 2 -tp 2 -pp 2", "-dp 2"])
def test_more_adapters_than_slots_give_the_bits_of_those_given_at_the_start(model, folder, expected, flags):
    with Server(model, *FLAGS, *flags.split(), env=UPDATING) as server:
        for name in NAMES:
            load(server, name, folder / name)

        def ask(index, name):
            return answer(server, name, cache_salt=str(index), data_parallel_rank=index // 4 % 2 * ("-dp" in flags))

        names = list(expected) * 6
        with ThreadPoolExecutor(12) as pool:
            assert list(pool.map(ask, range(len(names)), names)) == [expected[name] for name in names]


def test_names_come_and_go_as_in_vllm(model, folder, expected):
    with Server(model, *FLAGS, "--lora-modules", f"first={folder / 'last'}", env=UPDATING) as server:
        client = server.openai()

        def post(route, **body):
            return client.post(route, cast_to=str, body=body)

        name = 'a/"b\\'
        added = post("load_lora_adapter", lora_name=name, lora_path=str(folder / "wide"))
        assert added == f"Success: LoRA adapter '{name}' added successfully."
        cards = [(card.id, card.root, card.parent) for card in client.models.list()]
        assert cards[1:] == [("first", str(folder / "last"), "base"), (name, str(folder / "wide"), "base")]
        assert server.metric("lora_requests_info", running_lora_adapters=f"first,{name}", max_lora="2")
        assert answer(server, name) == expected["wide"] and answer(server, "first") == expected["last"]

        again = {"lora_name": "first", "lora_path": str(folder / "narrow")}
        assert "load_inplace" in server.refused(LOAD, again)["message"]
        load(server, "first", folder / "narrow", load_inplace=True)
        assert answer(server, "first") == expected["narrow"]
        assert "base model" in server.refused(LOAD, again | {"lora_name": "base", "load_inplace": True})["message"]

        assert post("unload_lora_adapter", lora_name=name) == f"Success: LoRA adapter '{name}' removed successfully."
        assert [card.id for card in client.models.list()] == ["base", "first"]
        server.refused(UNLOAD, {"lora_name": name}, 404)
        server.refused(UNLOAD, {"lora_name": "base"}, 404)
        server.refused("/v1/completions", {"model": name, **GREEDY}, 404)


def test_prefixes_and_weights_follow_the_content_and_not_the_name_or_the_files(model, folder, expected, tmp_path):
    with Server(model, *FLAGS, env=UPDATING) as server:
        shutil.copytree(folder / "wide", tmp_path / "a")
        load(server, "a", tmp_path / "a")
        shutil.copytree(folder / "narrow", tmp_path / "a", dirs_exist_ok=True)
        assert cached_tokens(server, "a") == 0 and answer(server, "a") == expected["wide"]
        load(server, "a", tmp_path / "a", load_inplace=True)
        assert cached_tokens(server, "a") == 0 and answer(server, "a") == expected["narrow"]
        load(server, "b", folder / "wide")
        assert cached_tokens(server, "b") == 64
        config = tmp_path / "a/adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 9}))
        load(server, "c", tmp_path / "a")
        assert cached_tokens(server, "c") == 0


def test_a_request_keeps_its_adapter_and_its_slot_to_the_end(model, folder, expected):
    with Server(model, *FLAGS, "--max-num-seqs", 2, env=UPDATING) as server, ThreadPoolExecutor() as pool:
        load(server, "a", folder / "wide")
        count = 3000
        stream = server.send("/v1/completions", GREEDY | {"model": "a", "n": count, "stream": True, "max_tokens": 400})
        assert stream.status == 200
        load(server, "a", folder / "narrow", load_inplace=True)
        load(server, "b", folder / "last")

        def num_others_waiting():
            """Each of the stream's sequences waits, runs or has ended."""
            samples = server.samples()
            names = ["num_requests_waiting", "num_requests_running", "request_success_total"]
            return sum(sample.value for sample in samples if sample.name.removeprefix("vllm:") in names) - count

        abandoned = http.client.HTTPConnection("127.0.0.1", server.port)
        abandoned.request("POST", "/v1/completions", json.dumps(GREEDY | {"model": "b", "n": 100}))
        until(lambda: num_others_waiting() == 100)
        waiting = pool.submit(answer, server, "a", n=10)
        until(lambda: num_others_waiting() == 110)
        abandoned.close()
        until(lambda: num_others_waiting() == 10)
        assert server.send(UNLOAD, {"lora_name": "a"}).status == 200

        unstarted = server.metric("request_success_total") + 3
        logprobs = []
        while len(logprobs) < 8:
            if (line := stream.readline()).startswith(b"data: "):
                [choice] = json.loads(line[6:])["choices"]
                logprobs += choice["logprobs"]["token_logprobs"] if choice["index"] == unstarted else []
        assert logprobs[:8] == expected["wide"]["token_logprobs"]
        assert answer(server, "base") == expected["base"] and not waiting.done()
        stream.close()
        assert waiting.result() == expected["narrow"]


def test_a_bad_adapter_is_refused_and_changes_nothing(model, folder, expected, tmp_path):
    settings = {
        "--max-lora-rank 17": {"rank": 17},
        "use_dora": {"use_dora": True},
        "it adapts base_model.model.lm_head": {"targets": ("lm_head",)},
        "the model that it was trained on": {"config": tiny.EVEN},
        "lora_alpha": {"lora_alpha": 1e300},
        "holds NaN": {},
        "is cut short": {},
        "adapter_config.json": {},
    }
    paths = {words: tmp_path / str(index) for index, words in enumerate(settings)}
    for words, path in paths.items():
        adapters.write(path, 1, **settings[words])
    weights = "adapter_model.safetensors"
    tensors = load_file(paths["holds NaN"] / weights)
    tensors[max(tensors)][-1, -1] = np.nan
    tiny.save(tensors, paths["holds NaN"] / weights)
    (paths["is cut short"] / weights).write_bytes((paths["is cut short"] / weights).read_bytes()[:-9])
    (paths["adapter_config.json"] / "adapter_config.json").write_text("this is not json")

    with Server(model, *FLAGS, env=UPDATING) as server:
        load(server, "a", folder / "wide")
        for words, path in paths.items():
            error = server.refused(LOAD, {"lora_name": "a", "lora_path": str(path), "load_inplace": True})
            assert words in error["message"] and error["param"] == "lora_path"
        server.refused(LOAD, {"lora_name": "b", "lora_path": str(tmp_path / "nowhere")}, 404)
        for name in ["", "a\nb", None, 1]:
            assert (
                "lora_name" in server.refused(LOAD, {"lora_name": name, "lora_path": str(folder / "last")})["message"]
            )
        assert [card.id for card in server.openai().models.list()] == ["base", "a"]
        assert answer(server, "a") == expected["wide"]


def test_what_is_missing_to_load_an_adapter_is_named(model, server, folder, tmp_path):
    body = {"lora_name": "a", "lora_path": str(folder / "wide")}
    for route in [LOAD, UNLOAD]:
        assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in server.refused(route, body, 404)["message"]
    with Server(model, env=UPDATING) as without_slots:
        assert "--enable-lora" in without_slots.refused(LOAD, body)["message"]
    with Server(model, *FLAGS, env=UPDATING | {"TMPDIR": str(tmp_path / "nowhere")}) as without_room:
        assert "TMPDIR" in without_room.refused(LOAD, body, 500)["message"]


def test_a_slot_is_planned_at_the_size_of_the_largest_adapter(model, folder):
    def planned(*flags, env=UPDATING):
        return json.loads(run("plan", "--json", model, *flags, env=env).stdout)["ranks"][0]

    plain = planned()
    adapter_bytes = planned("--lora-modules", f"a={folder / 'wide'}", env={})["weights_bytes"] - plain["weights_bytes"]
    one, three = (planned("--enable-lora", "--max-loras", count)["scratch_bytes"] for count in [1, 3])
    assert three - one == 2 * adapter_bytes > 0
    assert planned("--enable-lora", env={})["scratch_bytes"] == plain["scratch_bytes"]
    too_many = ["--enable-lora", "--max-loras", 1000, "--max-lora-rank", 512, "--memory-limit", "1GiB"]
    assert "--max-loras 1000 --max-lora-rank 512" in refusal("serve", model, *too_many, env=UPDATING)
