import itertools
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from . import _native
from ._engine import Engine
from ._requests import Fields, parse_messages, parse_prompts, pooling_fields, sampling_fields, tokenization_fields
from ._results import Generation, encoded, pooling_result, warn_of_ignored_fields
from ._tokenizer import Tokenizer
from .engine.arg_utils import EngineArgs
from .inputs import PromptType
from .lora.request import LoRARequest
from .outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from .pooling_params import PoolingParams
from .sampling_params import SamplingParams

T = TypeVar("T")
Message = Mapping[str, Any]
# These bound the slots that a model gets when a call's adapters make it reload.
MAX_IMPLIED_LORAS = 8
MIN_IMPLIED_LORA_RANK = 16


@dataclass
class _Result:
    """One request's prompt, and the outputs of its sequences."""

    info: "_native.PromptInfo"
    outputs: "list[_native.SequenceOutput]" = field(default_factory=list)


class LLM:
    """A model in this process.

    Each keyword is a flag of `tokenmill serve`, with underscores: `max_model_len=4096`, `quantization="int8"`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._settings = {key: value for key, value in settings.items() if value is not None} | {"model": model}
        self._engine: Engine | None = Engine(self._settings)
        self._lock = threading.Lock()
        self._request_counter = itertools.count()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLM":
        return cls(**vars(engine_args))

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
        requests = [shared | fields for fields in parse_prompts(prompts)]
        return self._generate(requests, sampling_params, lora_request, priority, use_tqdm)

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
        content_format = None if chat_template_content_format == "auto" else chat_template_content_format
        shared = {
            "chat_template_content_format": content_format,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
            **(tokenization_kwargs or {}),
        }
        is_single = bool(messages) and isinstance(messages[0], Mapping)
        conversations = cast(Sequence[Sequence[Message]], [messages] if is_single else messages)
        requests = [shared | {"messages": parse_messages(conversation)} for conversation in conversations]
        return self._generate(requests, sampling_params, lora_request, priority, use_tqdm)

    def encode(
        self,
        prompts: PromptType | Sequence[PromptType],
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Gives a pooling model's output for each prompt. The default task is the model's own."""
        requests = parse_prompts(prompts)
        all_params = _broadcast("pooling_params", pooling_params or PoolingParams(), len(requests))
        task = self._engine_for([]).pooling_task(pooling_task or next((params.task for params in all_params), None))
        shared = tokenization_fields(truncate_prompt_tokens, tokenization_kwargs)
        pooled = self._pool(task, requests, shared, all_params, lora_request, use_tqdm)
        return [encoded(result, task) for result in pooled]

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
        shared = tokenization_fields(truncate_prompt_tokens, tokenization_kwargs)
        pooled = self._pool("embed", parse_prompts(prompts), shared, pooling_params, lora_request, use_tqdm)
        return [_with_outputs(result, EmbeddingOutput(result.outputs)) for result in pooled]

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
        shared = tokenization_fields(truncate_prompt_tokens, tokenization_kwargs)
        pooled = self._pool("classify", parse_prompts(prompts), shared, pooling_params, lora_request, use_tqdm)
        return [_with_outputs(result, ClassificationOutput(result.outputs)) for result in pooled]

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
        queries = [data_1] if isinstance(data_1, str) else list(data_1)
        documents = [data_2] if isinstance(data_2, str) else list(data_2)
        if len(queries) not in (1, len(documents)):
            raise ValueError(
                f"there are {len(queries)} queries for {len(documents)} documents; give one, or one for each"
            )
        num_labels = self._engine_for([]).info["num_labels"]
        if num_labels not in (None, 1):
            raise ValueError(f"this model has {num_labels} labels, and scoring needs one; use classify()")
        shared = tokenization_fields(truncate_prompt_tokens, tokenization_kwargs)
        if num_labels:
            pairs = [{"prompt": query, "text_pair": text} for query, text in zip(itertools.cycle(queries), documents)]
            pooled = self._pool("classify", pairs, shared, pooling_params, lora_request, use_tqdm)
            return [_with_outputs(result, ScoringOutput(result.outputs[0])) for result in pooled]
        shared["use_activation"] = True
        pooled = self._pool("embed", parse_prompts(queries + documents), shared, pooling_params, lora_request, use_tqdm)
        return list(map(_cosine_score, itertools.cycle(pooled[: len(queries)]), pooled[len(queries) :]))

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json."""
        defaults = self._engine_for([]).info["sampling_defaults"]
        return SamplingParams(**{key: value for key, value in defaults.items() if value is not None})

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._engine_for([]).native)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Forgets the prefixes in memory, and with `reset_connector` those on disk. Returns whether it has."""
        return self._engine_for([]).native.reset_prefix_cache(reset_running_requests, reset_connector)

    def _engine_for(self, loras: list[LoRARequest | None]) -> Engine:
        """Slots are part of the memory plan, so it reloads the model if it has none that these adapters fit."""
        with self._lock:
            if self._engine is None:
                self._engine = Engine(self._settings)
            rank = self._engine.new_lora_rank(loras)
            max_rank = self._engine.info["max_lora_rank"] or 0
            if rank > max_rank and not (max_rank and "max_lora_rank" in self._settings):
                num_slots = min(len(set(loras) - {None}), MAX_IMPLIED_LORAS)
                slots = {"max_loras": num_slots, "max_lora_rank": max(rank, MIN_IMPLIED_LORA_RANK)}
                # The old engine frees its memory first.
                self._engine = None
                self._engine = Engine(slots | self._settings | {"enable_lora": True})
            return self._engine

    def _generate(
        self,
        requests: list[Fields],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
        priority: int | Sequence[int] | None,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        count = len(requests)
        all_params = _broadcast("sampling_params", sampling_params or self.get_default_sampling_params(), count)
        loras: list[LoRARequest | None] = _broadcast("lora_request", lora_request, count)
        priorities: list[int | None] = _broadcast("priority", priority, count)
        requests = [
            sampling_fields(params) | fields | {"priority": request_priority}
            for fields, params, request_priority in zip(requests, all_params, priorities)
        ]
        results = self._run_engine(requests, None, loras, use_tqdm)
        return [
            _request_output(str(next(self._request_counter)), result, params, lora)
            for result, params, lora in zip(results, all_params, loras)
        ]

    def _pool(
        self,
        task: str,
        requests: list[Fields],
        shared: Fields,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
        use_tqdm: bool,
    ) -> list[PoolingRequestOutput[list[float]]]:
        all_params = _broadcast("pooling_params", pooling_params or PoolingParams(), len(requests))
        loras: list[LoRARequest | None] = _broadcast("lora_request", lora_request, len(requests))
        requests = [pooling_fields(params, task) | shared | fields for fields, params in zip(requests, all_params)]
        return [
            pooling_result(str(next(self._request_counter)), result.info, result.outputs[0])
            for result in self._run_engine(requests, task, loras, use_tqdm)
        ]

    def _run_engine(
        self, requests: list[Fields], task: str | None, loras: list[LoRARequest | None], use_tqdm: bool
    ) -> list[_Result]:
        engine = self._engine_for(loras)
        with engine.loaded(loras) as names:
            requests = [fields | {"model": name} for fields, name in zip(requests, names)]
            prompts, running = engine.native.submit(requests, task)
        try:
            warn_of_ignored_fields(prompts, stacklevel=4)
            results = [_Result(prompt) for prompt in prompts]
            num_sequences = sum(prompt["num_sequences"] for prompt in prompts)
            for num_finished in range(1, num_sequences + 1):
                index, output = running.next()
                results[index].outputs.append(output)
                if use_tqdm:
                    _show_progress(num_finished, num_sequences)
        finally:
            running.close()
        return results


def _show_progress(num_finished: int, total: int) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        end = "\n" if num_finished == total else ""
        print(f"\rFinished {num_finished} of {total}", end=end, file=sys.stderr)


def _broadcast(name: str, given: T | Sequence[T], count: int) -> list[T]:
    """Takes one value for all prompts, or one for each."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} prompts; give one, or one for each")
    return list(given)


def _with_outputs(result: PoolingRequestOutput[Any], outputs: T) -> PoolingRequestOutput[T]:
    return PoolingRequestOutput(result.request_id, outputs, result.prompt_token_ids, result.num_cached_tokens)


def _cosine_score(
    query: PoolingRequestOutput[list[float]], document: PoolingRequestOutput[list[float]]
) -> PoolingRequestOutput[ScoringOutput]:
    """The embeddings are normalized."""
    score = sum(a * b for a, b in zip(query.outputs, document.outputs))
    token_ids = query.prompt_token_ids + document.prompt_token_ids
    return PoolingRequestOutput(document.request_id, ScoringOutput(score), token_ids, document.num_cached_tokens)


def _request_output(
    request_id: str, result: _Result, params: SamplingParams, lora: LoRARequest | None
) -> RequestOutput:
    generation = Generation(request_id, result.info, params, lora)
    for output in sorted(result.outputs, key=lambda output: output["index"]):
        generation.add(output)
    return generation.cumulative()
