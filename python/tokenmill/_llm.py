import itertools
import json
import os
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from . import _bodies, _native
from ._bodies import Body
from ._tokenizer import Tokenizer
from .inputs import PromptType
from .lora.request import LoRARequest
from .outputs import CompletionOutput, Logprob, RequestOutput
from .sampling_params import SamplingParams

T = TypeVar("T")
Message = Mapping[str, Any]
# Of those that earlier calls used, when the model is loaded again.
KEPT_ADAPTERS = 7


class LLM:
    """A model in this process.

    Each keyword is a flag of `tokenmill serve`, with underscores: `max_model_len=4096`, `quantization="int8"`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        # Adapters arrive with requests, so there is nothing to enable.
        settings.pop("enable_lora", None)
        self._flags = _bodies.flags({"model": os.fspath(model), "scheduling_policy": "priority"} | settings)
        self._adapters: list[str] = []
        self._engine: _native.Engine | None = _native.Engine(self._flags)
        self._lock, self._ids, self._process = threading.Lock(), itertools.count(), os.getpid()

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, and returns the results in the prompts' order."""
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        listed = [listed] if listed and isinstance(listed[0], int) else listed
        shared = {"mm_processor_kwargs": mm_processor_kwargs, **(tokenization_kwargs or {})}
        bodies = [shared | _bodies.prompt(prompt) for prompt in listed]
        return self._run(bodies, sampling_params, lora_request, priority, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation or several. Reasoning and tool calls stay in the text."""
        if chat_template is not None:
            raise ValueError("the template belongs to the model; pass chat_template to LLM()")
        shared = {
            "chat_template_content_format": None
            if chat_template_content_format == "auto"
            else chat_template_content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
            **(tokenization_kwargs or {}),
        }
        several = cast(
            Sequence[Sequence[Message]], [messages] if messages and isinstance(messages[0], Mapping) else messages
        )
        bodies = [shared | {"messages": _bodies.messages(conversation)} for conversation in several]
        return self._run(bodies, sampling_params, lora_request, priority, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json."""
        own = json.loads(self._engine_with([])[0].describe())["sampling"]
        return SamplingParams(**{key: value for key, value in own.items() if value is not None})

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._engine_with([])[0])

    def _engine_with(self, adapters: list[str]) -> tuple[_native.Engine, list[str]]:
        """Also returns the engine's adapters. They are part of the memory plan, so a new one loads the model again."""
        if os.getpid() != self._process:
            raise RuntimeError("an LLM's threads do not survive a fork; make the LLM in the process that uses it")
        with self._lock:
            if self._engine is None or not set(adapters) <= set(self._adapters):
                self._engine, self._adapters = None, list(dict.fromkeys(adapters + self._adapters[:KEPT_ADAPTERS]))
                try:
                    modules = [f"--lora-modules={_name(self._adapters, path)}={path}" for path in self._adapters]
                    self._engine = _native.Engine(self._flags + modules)
                except BaseException:
                    self._adapters = []
                    raise
            return self._engine, self._adapters

    def _run(
        self,
        bodies: list[Body],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
        priority: int | Sequence[int] | None,
        shows_progress: bool,
    ) -> list[RequestOutput]:
        count = len(bodies)
        params = _each("sampling_params", sampling_params or self.get_default_sampling_params(), count)
        loras: list[LoRARequest | None] = _each("lora_request", lora_request, count)
        priorities: list[int | None] = _each("priority", priority, count)
        engine, adapters = self._engine_with([os.fspath(lora.lora_path) for lora in loras if lora])
        names = [lora and _name(adapters, os.fspath(lora.lora_path)) for lora in loras]
        whole = zip(bodies, params, names, priorities)
        batch = engine.submit(
            [
                _bodies.dumps(_bodies.sampling(own) | body | {"model": name, "priority": rank})
                for body, own, name, rank in whole
            ]
        )
        try:
            prompts = [json.loads(prompt) for prompt in batch.prompts]
            if ignored := sorted({field for prompt in prompts for field in prompt["ignored"]}):
                warnings.warn(f"these have no effect: {', '.join(ignored)}", stacklevel=3)
            results = [
                RequestOutput(str(next(self._ids)), prompt["text"], prompt["tokens"], None, [], lora_request=lora)
                for prompt, lora in zip(prompts, loras)
            ]
            sequences = sum(prompt["sequences"] for prompt in prompts)
            for done in range(1, sequences + 1):
                index, output = batch.next()
                _add(results[index], json.loads(output), params[index])
                if shows_progress and sys.stderr is not None and sys.stderr.isatty():
                    print(f"\rGenerated {done} of {sequences}", end="\n" * (done == sequences), file=sys.stderr)
        finally:
            batch.close()
        for result in results:
            result.outputs.sort(key=lambda output: output.index)
        return results


def _name(adapters: list[str], path: str) -> str:
    return f"adapter {adapters.index(path) + 1}"


def _each(name: str, given: T | Sequence[T], count: int) -> list[T]:
    """One value for all prompts, or one for each."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} prompts; give one, or one for each")
    return list(given)


def _add(result: RequestOutput, output: Body, params: SamplingParams) -> None:
    def by_token(key: str) -> list[dict[int, Logprob]]:
        return [{token: Logprob(*rest) for token, *rest in entries} for entries in output[key]]

    has_logprobs = params.logprobs is not None
    result.outputs.append(
        CompletionOutput(
            index=output["index"],
            text=output["text"] if params.detokenize else "",
            token_ids=output["tokens"],
            cumulative_logprob=sum(entries[0][1] for entries in output["logprobs"]) if has_logprobs else None,
            logprobs=by_token("logprobs") if has_logprobs else None,
            finish_reason=output["finish_reason"],
            stop_reason=output["stop_reason"],
            lora_request=result.lora_request,
        )
    )
    if output["index"] == 0:
        result.num_cached_tokens = output["cached_tokens"]
        result.prompt_logprobs = None if params.prompt_logprobs is None else [None, *by_token("prompt_logprobs")]
