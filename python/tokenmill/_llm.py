import itertools
import json
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeVar, cast

from . import _bodies, _native
from ._bodies import Body
from ._tokenizer import Tokenizer
from .inputs import PromptType
from .lora.request import LoRARequest
from .outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from .pooling_params import PoolingParams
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
        shared = {"mm_processor_kwargs": mm_processor_kwargs, **(tokenization_kwargs or {})}
        bodies = [shared | body for body in _prompts(prompts)]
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

    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Gives each prompt's embedding."""
        shared = _pooling("embed", truncate_prompt_tokens, tokenization_kwargs)
        pooled = self._pool(_prompts(prompts), shared, pooling_params, lora_request, use_tqdm)
        return [PoolingRequestOutput(id, EmbeddingOutput(vector), *rest) for id, vector, rest in pooled]

    def classify(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Gives the probabilities of a classifier's labels for each prompt."""
        shared = _pooling("classify", truncate_prompt_tokens, tokenization_kwargs)
        pooled = self._pool(_prompts(prompts), shared, pooling_params, lora_request, use_tqdm)
        return [PoolingRequestOutput(id, ClassificationOutput(vector), *rest) for id, vector, rest in pooled]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores one query with every document, or several with one each. An embedder gives their cosine."""
        queries, documents = ([texts] if isinstance(texts, str) else list(texts) for texts in (data_1, data_2))
        if len(queries) not in (1, len(documents)):
            raise ValueError(
                f"there are {len(queries)} queries for {len(documents)} documents; give one, or one for each"
            )
        labels = json.loads(self._engine_with([])[0].describe())["labels"]
        if labels not in (None, 1):
            raise ValueError(f"this model has {labels} labels, and scoring needs one; use classify()")
        shared = _pooling("classify" if labels else "embed", truncate_prompt_tokens, tokenization_kwargs)
        if labels:
            pairs = [{"prompt": query, "second": text} for query, text in zip(itertools.cycle(queries), documents)]
            pooled = self._pool(pairs, shared, pooling_params, lora_request, use_tqdm)
            return [PoolingRequestOutput(id, ScoringOutput(vector[0]), *rest) for id, vector, rest in pooled]
        pooled = self._pool(
            _prompts(queries + documents), shared | {"use_activation": True}, pooling_params, lora_request, use_tqdm
        )
        return [
            PoolingRequestOutput(id, ScoringOutput(sum(a * b for a, b in zip(query, vector))), first + tokens, cached)
            for (_, query, (first, _)), (id, vector, (tokens, cached)) in zip(
                itertools.cycle(pooled[: len(queries)]), pooled[len(queries) :]
            )
        ]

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
        bodies = [
            _bodies.sampling(own) | body | {"priority": rank} for body, own, rank in zip(bodies, params, priorities)
        ]
        results = []
        for (prompt, outputs), own, lora in zip(self._answer(bodies, loras, shows_progress), params, loras):
            results.append(
                RequestOutput(str(next(self._ids)), prompt["text"], prompt["tokens"], None, [], lora_request=lora)
            )
            for output in sorted(outputs, key=lambda output: output["index"]):
                _add(results[-1], output, own)
        return results

    def _pool(
        self,
        bodies: list[Body],
        shared: Body,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None,
        lora_request: LoRARequest | None,
        shows_progress: bool,
    ) -> list[tuple[str, list[float], tuple[list[int], int]]]:
        """For each prompt: an id, its vector, and its tokens with how many of them were cached."""
        params = _each("pooling_params", pooling_params or PoolingParams(), len(bodies))
        bodies = [asdict(own) | shared | body for body, own in zip(bodies, params)]
        return [
            (str(next(self._ids)), output["vector"], (prompt["tokens"], output["cached_tokens"]))
            for prompt, (output,) in self._answer(bodies, [lora_request] * len(bodies), shows_progress)
        ]

    def _answer(
        self, bodies: list[Body], loras: list[LoRARequest | None], shows_progress: bool
    ) -> Iterator[tuple[Body, list[Body]]]:
        """Each request's prompt, and its sequences' outputs."""
        engine, adapters = self._engine_with([os.fspath(lora.lora_path) for lora in loras if lora])
        names = [lora and _name(adapters, os.fspath(lora.lora_path)) for lora in loras]
        batch = engine.submit([_bodies.dumps(body | {"model": name}) for body, name in zip(bodies, names)])
        try:
            prompts = [json.loads(prompt) for prompt in batch.prompts]
            if ignored := sorted({field for prompt in prompts for field in prompt["ignored"]}):
                warnings.warn(f"these have no effect: {', '.join(ignored)}", stacklevel=4)
            outputs: list[list[Body]] = [[] for _ in prompts]
            sequences = sum(prompt["sequences"] for prompt in prompts)
            for done in range(1, sequences + 1):
                index, output = batch.next()
                outputs[index].append(json.loads(output))
                if shows_progress and sys.stderr is not None and sys.stderr.isatty():
                    print(f"\rFinished {done} of {sequences}", end="\n" * (done == sequences), file=sys.stderr)
        finally:
            batch.close()
        return zip(prompts, outputs)


def _prompts(prompts: PromptType | Sequence[PromptType]) -> list[Body]:
    listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return [_bodies.prompt(prompt) for prompt in ([listed] if listed and isinstance(listed[0], int) else listed)]


def _pooling(task: str, truncate_prompt_tokens: int | None, tokenization_kwargs: Mapping[str, Any] | None) -> Body:
    cut = {} if truncate_prompt_tokens is None else {"truncate_prompt_tokens": truncate_prompt_tokens}
    return {"task": task, **cut, **(tokenization_kwargs or {})}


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
