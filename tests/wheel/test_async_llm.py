"""`AsyncLLM` in the installed wheel, against `LLM`."""

import asyncio
import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from helpers import adapters, tiny
from helpers.harness import until
from tokenmill import LLM, AsyncLLMEngine, PoolingParams, SamplingParams
from tokenmill.engine.arg_utils import AsyncEngineArgs
from tokenmill.lora.request import LoRARequest
from tokenmill.sampling_params import RequestOutputKind
from tokenmill.utils import random_uuid
from tokenmill.v1.engine.async_llm import AsyncLLM
from tokenmill.v1.engine.exceptions import EngineDeadError

PROMPT = {"prompt_token_ids": tiny.TOKENS}
SHORT = SamplingParams(max_tokens=9, temperature=0, ignore_eos=True, logprobs=0)
ENDLESS = SamplingParams(n=10_000, max_tokens=500, ignore_eos=True, output_kind=RequestOutputKind.DELTA)


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model)


@pytest.fixture(scope="module")
def engine(model):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, enable_lora=True, max_num_seqs=4))
    yield engine
    engine.shutdown()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def collect(results):
    return [result async for result in results]


async def answer(engine, prompt=PROMPT, **options):
    return (await collect(engine.generate(prompt, SHORT, random_uuid(), **options)))[-1].outputs


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_the_offline_result(engine, llm, kind):
    params = SamplingParams(n=2, seed=1, max_tokens=200, ignore_eos=True, logprobs=1, prompt_logprobs=0)
    [expected] = llm.generate("Hello", params)
    results = run(collect(engine.generate("Hello", dataclasses.replace(params, output_kind=kind), "mine")))
    assert [result.finished for result in results] == [False] * (len(results) - 1) + [True]
    assert {(result.request_id, result.prompt) for result in results} == {("mine", "Hello")}
    assert results[0].prompt_logprobs == expected.prompt_logprobs
    assert kind != RequestOutputKind.FINAL_ONLY or len(results) == 1
    for whole in expected.outputs:
        parts = [part for result in results for part in result.outputs if part.index == whole.index]
        if kind != RequestOutputKind.DELTA:
            assert all(whole.text.startswith(part.text) for part in parts)
            parts = parts[-1:]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [entry for part in parts for entry in part.logprobs] == whole.logprobs
        assert parts[-1].finish_reason == "length"
        assert parts[-1].cumulative_logprob == pytest.approx(whole.cumulative_logprob)


def test_requests_run_together(engine, llm):
    prompts = [tiny.TOKENS[:length] for length in range(1, 40)]

    async def main():
        endless = engine.generate("a", ENDLESS, "endless")
        assert not (await anext(endless)).finished
        answers = await asyncio.gather(*(answer(engine, prompt) for prompt in prompts))
        assert engine.get_num_unfinished_requests() == 1
        await endless.aclose()
        return answers

    assert run(main()) == [result.outputs for result in llm.generate(prompts, SHORT)]


@pytest.mark.parametrize("way", ["abort", "cancel", "cancel at once", "close", "drop"])
def test_a_request_that_is_ended_leaves_the_engine(engine, way):
    async def main():
        # So that requests are submitted in order.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        # As long as it lasts, it keeps every request of a lower priority waiting.
        endless = engine.generate("a", ENDLESS, "endless", priority=-1)
        if way != "cancel at once":
            await anext(endless)
        if way == "abort":
            await engine.abort(["endless", "unknown"])
            last = (await collect(endless))[-1]
            assert last.finished and last.outputs[-1].finish_reason == "abort"
        elif way == "close":
            await endless.aclose()
        elif way == "drop":
            del endless
        else:
            reader = asyncio.create_task(collect(endless))
            await asyncio.sleep(0)
            reader.cancel()
            await asyncio.wait([reader])
        assert (await answer(engine))[0].finish_reason == "length" and engine.get_num_unfinished_requests() == 0

    run(main())


def test_a_mistake_fails_only_its_request(engine):
    with pytest.raises(ValueError, match="temperature"):
        run(collect(engine.generate("a", SamplingParams(temperature=-1), "bad")))
    with pytest.raises(ValueError, match="--runner pooling"):
        run(collect(engine.encode("a", PoolingParams(), "bad")))
    run(engine.check_health())
    assert engine.get_num_unfinished_requests() == 0 and run(answer(engine))


def test_reset_prefix_cache(engine):
    async def main():
        await answer(engine)
        assert await engine.reset_prefix_cache(reset_running_requests=True)
        return await collect(engine.generate(PROMPT, SHORT, "again"))

    assert run(main())[-1].num_cached_tokens == 0


def test_adapters(engine, llm, tmp_path):
    loras = [LoRARequest(str(seed), seed, str(tmp_path / str(seed))) for seed in [1, 2]]
    for lora in loras:
        adapters.write(Path(lora.lora_path), lora.lora_int_id)

    async def main():
        assert await engine.add_lora(loras[0]) and await engine.list_loras() == {1}
        answers = await asyncio.gather(*(answer(engine, lora_request=lora) for lora in loras * 4))
        assert [await engine.remove_lora(1), await engine.remove_lora(1), await engine.list_loras()] == [
            True,
            False,
            {2},
        ]
        with pytest.raises(ValueError, match="adapter_config.json"):
            await answer(engine, lora_request=LoRARequest("bad", 3, str(tmp_path)))
        return answers

    assert run(main()) == [result.outputs for result in llm.generate([PROMPT] * 2, SHORT, lora_request=loras)] * 4


def test_encode(model):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=model, runner="pooling"))
    [result] = run(collect(engine.encode("one", PoolingParams(task="embed"), "mine")))
    assert result.outputs.data.tolist() == LLM(model, runner="pooling").embed("one")[0].outputs.embedding
    assert result.request_id == "mine" and result.finished


def test_shutdown_fails_open_requests_and_frees_the_engine(model):
    def threads():
        return {path.name for path in Path("/proc/self/task").iterdir()}

    # A listing can skip a thread while another exits, as those of an earlier test's engine may.
    before = threads()
    while (again := threads()) != before:
        before = again
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model))
    started = threads() - before

    async def main():
        endless = engine.generate("a", ENDLESS, "endless")
        await anext(endless)
        engine.shutdown()
        until(lambda: not started & threads())
        for request in [collect(endless), answer(engine), engine.check_health()]:
            with pytest.raises(EngineDeadError):
                await request

    run(main())
    engine.shutdown()
    assert started and engine.is_stopped


def test_a_program_may_exit_while_a_request_runs(model):
    script = """if True:
        import asyncio, sys
        from tokenmill import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(sys.argv[1]))
        endless = engine.generate("a", SamplingParams(n=1000, max_tokens=500, ignore_eos=True), "0")
        asyncio.new_event_loop().run_until_complete(anext(endless))
    """
    assert subprocess.run([sys.executable, "-c", script, model], timeout=60).returncode == 0
