"""Turns the native module's outputs into vLLM's."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from . import _native
from .lora.request import LoRARequest
from .outputs import CompletionOutput, Logprob, PoolingOutput, PoolingRequestOutput, RequestOutput
from .sampling_params import SamplingParams


class Generation:
    """One prompt's samples, as their outputs arrive."""

    def __init__(
        self, request_id: str, prompt: "_native.PromptInfo", params: SamplingParams, lora: LoRARequest | None
    ) -> None:
        self._request_id = request_id
        self._prompt = prompt
        self._params = params
        self._lora = lora
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._num_cached_tokens: int | None = None
        self._num_unfinished = prompt["num_sequences"]
        wants_logprobs = params.logprobs is not None
        self._samples = [
            CompletionOutput(
                index=index,
                text="",
                token_ids=[],
                cumulative_logprob=0.0 if wants_logprobs else None,
                logprobs=[] if wants_logprobs else None,
                lora_request=lora,
            )
            for index in range(prompt["num_sequences"])
        ]
        # The indices of the samples that have grown since the last delta.
        self._changed: set[int] = set()

    @property
    def finished(self) -> bool:
        return self._num_unfinished == 0

    def add(self, output: "_native.SequenceOutput") -> None:
        if self._num_cached_tokens is None:
            self._num_cached_tokens = output["num_cached_tokens"]
            if self._params.prompt_logprobs is not None:
                self._prompt_logprobs = [None, *map(_logprobs_by_token, output["prompt_logprobs"])]
        sample = self._samples[output["index"]]
        if self._params.detokenize:
            sample.text += output["text"]
        sample.token_ids += output["token_ids"]
        if sample.logprobs is not None and sample.cumulative_logprob is not None:
            sample.logprobs += map(_logprobs_by_token, output["logprobs"])
            chosen = (sampled["logprob"] for sampled, *_ in output["logprobs"])
            sample.cumulative_logprob = sum(chosen, sample.cumulative_logprob)
        sample.finish_reason = output["finish_reason"]
        sample.stop_reason = output["stop_reason"]
        self._num_unfinished -= sample.finished()
        self._changed.add(sample.index)

    def abort(self) -> None:
        for sample in self._samples:
            if not sample.finished():
                sample.finish_reason = "abort"
                self._changed.add(sample.index)
        self._num_unfinished = 0

    def cumulative(self) -> RequestOutput:
        """All samples, as far as they have come."""
        return self._result(self._samples)

    def delta(self) -> RequestOutput:
        """What has come since the last delta."""
        changed = [self._samples[index] for index in sorted(self._changed)]
        result = self._result(changed)
        for sample in changed:
            sample.text = ""
            sample.token_ids.clear()
            if sample.logprobs:
                sample.logprobs.clear()
        self._changed.clear()
        self._prompt_logprobs = None
        return result

    def _result(self, samples: list[CompletionOutput]) -> RequestOutput:
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._prompt["prompt"],
            prompt_token_ids=self._prompt["prompt_token_ids"],
            prompt_logprobs=self._prompt_logprobs,
            outputs=[_copy(sample) for sample in samples],
            finished=self.finished,
            lora_request=self._lora,
            num_cached_tokens=self._num_cached_tokens,
        )


def _copy(sample: CompletionOutput) -> CompletionOutput:
    logprobs = None if sample.logprobs is None else list(sample.logprobs)
    return replace(sample, token_ids=list(sample.token_ids), logprobs=logprobs)


def _logprobs_by_token(entries: "list[_native.TokenLogprob]") -> dict[int, Logprob]:
    return {entry["token_id"]: Logprob(entry["logprob"], entry["rank"], entry["decoded_token"]) for entry in entries}


def pooling_result(
    request_id: str, prompt: "_native.PromptInfo", output: "_native.SequenceOutput"
) -> PoolingRequestOutput[list[float]]:
    return PoolingRequestOutput(request_id, output["pooled"], prompt["prompt_token_ids"], output["num_cached_tokens"])


def encoded(result: PoolingRequestOutput[list[float]], task: str) -> PoolingRequestOutput[PoolingOutput]:
    values: list[Any] = result.outputs
    if task.startswith("token_"):
        width = len(values) // len(result.prompt_token_ids)
        values = [values[start : start + width] for start in range(0, len(values), width)]
    output = PoolingOutput(_array(values))
    return PoolingRequestOutput(result.request_id, output, result.prompt_token_ids, result.num_cached_tokens)


def _array(values: list[Any]) -> Any:
    """vLLM gives a tensor. This package depends on nothing, so it gives the nearest thing at hand."""
    if torch := sys.modules.get("torch"):
        return torch.tensor(values, dtype=torch.float32)
    if importlib.util.find_spec("numpy"):
        return importlib.import_module("numpy").array(values, "float32")
    return values


def warn_of_ignored_fields(prompts: "Iterable[_native.PromptInfo]", stacklevel: int) -> None:
    if ignored := sorted({name for prompt in prompts for name in prompt["ignored_fields"]}):
        warnings.warn(f"these have no effect: {', '.join(ignored)}", stacklevel=stacklevel + 1)
