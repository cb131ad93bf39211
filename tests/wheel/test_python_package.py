"""The wheel, installed. `scripts/test-wheel` builds it and runs this."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import shutil
import signal
import subprocess
import sys
import threading
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from helpers import adapters, harness, scripted, tiny, tiny_vision
from helpers.snapshots import assert_promised
from tokenmill import LLM, EngineArgs, PoolingParams, SamplingParams, TokensPrompt
from tokenmill.lora.request import LoRARequest
from tokenmill.sampling_params import StructuredOutputsParams

GREEDY = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
FIELDS = {"temperature": 0, "max_tokens": 9, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model=model, tensor_parallel_size=1, max_model_len=512, enforce_eager=True, trust_remote_code=True)


def test_the_wheel_is_typed_and_stands_alone():
    assert not metadata.requires("tokenmill") and "abi3" in metadata.distribution("tokenmill").read_text("WHEEL")
    assert "py.typed" in [file.name for file in metadata.files("tokenmill")]


def test_it_carries_the_command(model, monkeypatch):
    monkeypatch.setattr(harness, "BINARY", str(Path(sys.executable).with_name("tokenmill")))
    with harness.Server(model) as server:
        assert tiny.error(server.scores(tiny.TOKENS), tiny.scores(tiny.weights())) < 0.02
    assert server.process.returncode == 0 and "config.json" in harness.refusal("plan", model.parent)


def test_generate_answers_as_the_server_does(llm, server):
    prompts = ["Hello", "é" * 100, TokensPrompt(prompt_token_ids=np.array([5, 6]))]
    results = llm.generate(prompts, GREEDY)
    expected = server.post("/v1/completions", prompt=[*prompts[:2], [5, 6]], **FIELDS)["choices"]
    assert [result.outputs[0].text for result in results] == [choice["text"] for choice in expected]
    assert [result.prompt for result in results] == [*prompts[:2], None] and llm.generate([]) == []
    assert results[0].prompt_token_ids == llm.get_tokenizer().encode("Hello")


def test_samples_and_logprobs(llm):
    params = SamplingParams(n=3, seed=1, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    [result] = llm.generate({"prompt_token_ids": tiny.TOKENS}, params)
    scores = [entry[token].logprob for token, entry in zip(tiny.TOKENS[1:], result.prompt_logprobs[1:], strict=True)]
    assert tiny.error(scores, tiny.scores(tiny.weights())) < 0.02
    assert [output.index for output in result.outputs] == [0, 1, 2]
    for output in result.outputs:
        chosen = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
        assert output.cumulative_logprob == sum(chosen) and (len(chosen), output.finish_reason) == (16, "length")


def test_chat(llm, server, tmp_path):
    expected = server.post("/v1/chat/completions", messages=scripted.asking("a"), **FIELDS)["choices"][0]["message"]
    assert llm.chat(scripted.asking("a"), GREEDY)[0].outputs[0].text == expected["content"]
    # The markers of the template's format stay in the text, even where they are special tokens.
    results = LLM(scripted.write(tmp_path, "[TOOL_CALLS]")).chat(
        [scripted.asking(cue) for cue in "htm"], SamplingParams(max_tokens=None), tools=scripted.TOOLS
    )
    assert [result.outputs[0].text for result in results] == [scripted.SCRIPTS[cue] for cue in "htm"]


def test_structured_output(llm):
    params = SamplingParams(max_tokens=400, structured_outputs=StructuredOutputsParams(json=scripted.PARAMETERS))
    assert "city" in json.loads(llm.generate("a", params)[0].outputs[0].text)


def test_bad_words(llm):
    params = dataclasses.replace(GREEDY, logit_bias=dict.fromkeys(llm.get_tokenizer().encode("x", False), 100))
    assert "x" in llm.generate("a", params)[0].outputs[0].text
    assert "x" not in llm.generate("a", dataclasses.replace(params, bad_words=["x"]))[0].outputs[0].text


def test_reset_prefix_cache(model, tmp_path):
    llm = LLM(model, kv_cache_dir=tmp_path)

    def cached_tokens():
        return llm.generate(tiny.TOKENS, GREEDY)[0].num_cached_tokens

    assert cached_tokens() == 0
    assert llm.reset_prefix_cache() and cached_tokens() == 64
    assert llm.reset_prefix_cache(reset_connector=True) and cached_tokens() == 0


def test_images(vision_model):
    llm = LLM(vision_model)
    image = tiny_vision.encoded(tiny_vision.random_image(60, 40))
    [chat] = llm.chat([{"role": "user", "content": [{"type": "image_pil", "image_pil": image}]}], GREEDY)
    prompt = {"prompt": chat.prompt, "multi_modal_data": {"image": image}}
    [same] = llm.generate(prompt, GREEDY, tokenization_kwargs={"add_special_tokens": False})
    assert same.prompt_token_ids == chat.prompt_token_ids and same.outputs == chat.outputs


def test_adapters(model, tmp_path):
    merged = adapters.write(tmp_path / "a", 1)
    llm = LLM(model, enable_lora=True)
    prompt = {"prompt_token_ids": tiny.TOKENS}
    params = SamplingParams(prompt_logprobs=0)
    with pytest.raises(ValueError, match="adapter_config.json"):
        llm.generate(prompt, lora_request=LoRARequest("bad", 2, str(tmp_path)))
    results = llm.generate([prompt] * 2, params, lora_request=[LoRARequest("a", 1, str(tmp_path / "a")), None])
    for result, weights in zip(results, [merged, tiny.weights()], strict=True):
        scores = [
            entry[token].logprob for token, entry in zip(tiny.TOKENS[1:], result.prompt_logprobs[1:], strict=True)
        ]
        assert tiny.error(scores, tiny.scores(weights)) < 0.02


def adapted_logprobs(llm, loras):
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": tiny.TOKENS}] * len(loras), params, lora_request=loras)
    return [result.outputs[0].cumulative_logprob for result in results]


def test_adapters_load_without_the_model_and_again_when_asked(model, tmp_path):
    for seed in [1, 2, 3]:
        adapters.write(tmp_path / str(seed), seed)
    loras = [LoRARequest("same name", seed, str(tmp_path / str(seed))) for seed in [1, 2, 3]]
    copy = shutil.copytree(model, tmp_path / "model")
    llm = LLM(copy, enable_lora=True, max_cpu_loras=2)
    shutil.rmtree(copy)
    one, two, three, again = adapted_logprobs(llm, [*loras, loras[0]])
    assert len({one, two, three}) == 3 and again == one

    for folder in ["1", "3"]:
        shutil.copytree(tmp_path / "2", tmp_path / folder, dirs_exist_ok=True)
    # The least recently used has left, and is read again.
    assert adapted_logprobs(llm, [loras[2], loras[0]]) == [three, two]
    assert adapted_logprobs(llm, [dataclasses.replace(loras[2], lora_int_id=4), loras[2]]) == [two, three]
    assert adapted_logprobs(llm, [dataclasses.replace(loras[2], load_inplace=True)]) == [two]


def test_the_model_reloads_for_an_adapter_that_fits_no_slot_unless_the_rank_is_set(model, tmp_path):
    loras = [LoRARequest(str(rank), rank, str(tmp_path / str(rank))) for rank in [4, 20]]
    for lora in loras:
        adapters.write(Path(lora.lora_path), 1, lora.lora_int_id)
    llm = LLM(model)
    [low] = adapted_logprobs(llm, loras[:1])
    assert adapted_logprobs(llm, loras)[0] == low != adapted_logprobs(llm, [None])[0]
    with pytest.raises(ValueError, match="greater than max_lora_rank 8"):
        adapted_logprobs(LLM(model, enable_lora=True, max_lora_rank=8), loras)


def test_engine_args_are_the_keywords_of_llm(model):
    args = EngineArgs(str(model), max_model_len=20, enable_prefix_caching=False, hf_token="secret", swap_space=4)
    args.seed = 1
    assert "secret" not in repr(args) and "seed=1" in repr(args)
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.add_argument("--mine")
    parsed = parser.parse_args(["--model", str(model), "--max-model-len", "20", "--no-enable-prefix-caching"])
    assert "--max-model-len" in parser.format_help() and parsed.enable_prefix_caching is False
    for llm in [LLM(**dataclasses.asdict(args)), LLM.from_engine_args(EngineArgs.from_cli_args(parsed))]:
        [result] = llm.generate([5, 6], SamplingParams(max_tokens=None, ignore_eos=True), priority=1)
        assert len(result.outputs[0].token_ids) == 18
    with pytest.raises(TypeError, match="max_model_length"):
        EngineArgs(model=model, max_model_length=1)


def test_mistakes_are_value_errors(llm, model):
    with pytest.raises(ValueError, match="prompt 1.*temperature"):
        llm.generate(["a", "b"], [GREEDY, SamplingParams(temperature=-1)])
    with pytest.raises(ValueError, match="max.model.length"):
        LLM(model, max_model_length=1)
    with pytest.warns(UserWarning, match="colour"):
        llm.generate({"prompt": "a", "colour": 1})


def test_other_threads_run_meanwhile(llm):
    worker = threading.Thread(target=llm.generate, args=("a", SamplingParams(n=200, max_tokens=400, ignore_eos=True)))
    worker.start()
    turns = 0
    while worker.is_alive():
        time.sleep(0.001)
        turns += 1
    assert turns > 50


def test_ctrl_c_ends_the_call_and_not_the_engine(model):
    script = """if True:
        import signal, sys
        from tokenmill import LLM, SamplingParams
        # A shell's background job inherits an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        llm = LLM(sys.argv[1])
        try:
            print(flush=True)
            llm.generate(["a"] * 20, SamplingParams(n=10000, max_tokens=500, ignore_eos=True))
        except KeyboardInterrupt:
            print(llm.generate("a")[0].finished, "torch" in sys.modules)
    """
    with subprocess.Popen([sys.executable, "-c", script, model], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        try:
            assert process.communicate(timeout=60)[0] == b"True False\n"
        finally:
            process.kill()


def test_embed_and_score(model):
    llm = LLM(model, runner="pooling", hf_overrides={"is_matryoshka": True})
    texts = ["one", "two"]
    one, two = (output.outputs.embedding for output in llm.embed(texts))
    assert len(one) == 96 and sum(value * value for value in one) == pytest.approx(1)
    scores = [output.outputs.score for output in llm.score("one", texts)]
    assert scores == pytest.approx([1, sum(a * b for a, b in zip(one, two))])
    assert llm.embed("one", pooling_params=PoolingParams(dimensions=5))[0].outputs.hidden_size == 5
    with pytest.raises(ValueError, match="does not generate"):
        llm.generate("one")


def test_encode(llm, model):
    pooling = LLM(model, runner="pooling")
    embedding = pooling.embed("one")[0].outputs.embedding
    for task in ["embed", None]:
        assert pooling.encode("one", pooling_task=task)[0].outputs.data.tolist() == embedding
    [tokens] = pooling.encode("one", PoolingParams(task="token_embed"))
    assert tokens.outputs.data.shape == (len(tokens.prompt_token_ids), 96)
    assert tokens.outputs.data[-1] == pytest.approx(embedding) and tokens.outputs.data[0] != pytest.approx(embedding)
    with pytest.raises(ValueError, match="pooling task must be"):
        pooling.encode("one", pooling_task="plugin")
    with pytest.raises(ValueError, match="this call is for embed"):
        pooling.embed("one", pooling_params=PoolingParams(task="classify"))
    with pytest.raises(ValueError, match="--runner pooling"):
        llm.encode("one")


def signatures(name, thing):
    members = [(key, member) for key, member in inspect.getmembers(thing) if not key.startswith("_")]
    if inspect.isclass(thing) and issubclass(thing, dict):
        yield from (f"{name}[{key!r}]" for key in thing.__annotations__)
    elif inspect.isclass(thing) and issubclass(thing, enum.Enum):
        yield from (f"{name}.{key}" for key in thing.__members__)
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield name
    elif inspect.isclass(thing) and issubclass(thing, EngineArgs):
        # Its fields are the flags, which are promised already.
        yield from (f"{name}.{key}" for key, member in members if member is not None)
    elif inspect.isclass(thing) or inspect.isfunction(thing):
        for index, parameter in enumerate(inspect.signature(thing).parameters.values()):
            place = "*" if parameter.kind >= parameter.KEYWORD_ONLY else index
            yield f"{name}({place}: {parameter.replace(annotation=parameter.empty)})"
        for key, member in members if inspect.isclass(thing) else []:
            yield from signatures(f"{name}.{key}", member) if inspect.isfunction(member) else [f"{name}.{key}"]


def test_signatures_stay_as_they_were_released(llm):
    package = importlib.import_module("tokenmill")
    names = [module.name for module in pkgutil.walk_packages(package.__path__, "tokenmill.") if "._" not in module.name]
    lines = {*names, *(f"tokenmill.{name}" for name in package.__all__), *signatures("LLM", LLM)}
    for module in map(importlib.import_module, names):
        for key, thing in inspect.getmembers(module, inspect.isclass):
            if thing.__module__ == module.__name__ and not key.startswith("_"):
                lines |= set(signatures(f"{module.__name__.removeprefix('tokenmill.')}.{key}", thing))
    assert_promised("python", lines | set(signatures("get_tokenizer()", type(llm.get_tokenizer()))))


def test_vllms_older_entry_point_serves(model):
    server = harness.Server("--model", model)
    server.argv[:2] = [sys.executable, "-m", "tokenmill.entrypoints.openai.api_server"]
    with server:
        assert server.send("/health").status == 200


def test_prefixes_outlast_an_interpreter_that_never_drops_its_llm(model, tmp_path):
    script = f"""if True:
        import ctypes, tokenmill
        llm = tokenmill.LLM({str(model)!r}, kv_cache_dir={str(tmp_path)!r})
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(llm))
        [result] = llm.generate("a" * 490, tokenmill.SamplingParams(max_tokens=1), use_tqdm=False)
        print(result.num_cached_tokens)"""
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert outputs == ["0\n", "480\n"]
