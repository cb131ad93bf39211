import itertools
import os
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeVar, cast

from . import _native
from ._flags import to_flags
from ._requests import Fields, parse_messages, parse_prompts, sampling_fields, tokenization_fields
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
PoolingTask = Literal["embed", "classify"]
# How many LoRA adapters of earlier calls stay loaded when a new one reloads the model.
MAX_RETAINED_LORAS = 7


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
        # Adapters arrive with requests, so there is nothing to enable.
        settings.pop("enable_lora", None)
        self._flags = to_flags({"model": os.fspath(model), "scheduling_policy": "priority"} | settings)
        self._lora_paths: list[str] = []
        self._engine: _native.LLMEngine | None = _native.LLMEngine(self._flags)
        self._lock = threading.Lock()
        self._request_counter = itertools.count()
        self._pid = os.getpid()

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
        num_labels = self._model_info()["num_labels"]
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
        defaults = self._model_info()["sampling_defaults"]
        return SamplingParams(**{key: value for key, value in defaults.items() if value is not None})

    def get_tokenizer(self) -> Tokenizer:
        engine, _ = self._engine_with_loras([])
        return Tokenizer(engine)

    def _model_info(self) -> "_native.ModelInfo":
        engine, _ = self._engine_with_loras([])
        return engine.model_info()

    def _engine_with_loras(self, paths: list[str]) -> tuple[_native.LLMEngine, dict[str, str]]:
        """Also returns the adapters' names by path. A new adapter changes the memory plan, so it reloads the model."""
        if os.getpid() != self._pid:
            raise RuntimeError("an LLM's threads do not survive a fork; make the LLM in the process that uses it")
        with self._lock:
            if self._engine is None or not set(paths) <= set(self._lora_paths):
                paths = list(dict.fromkeys(paths + self._lora_paths[:MAX_RETAINED_LORAS]))
                # The old engine frees its memory first.
                self._engine = None
                self._lora_paths = []
                modules = [f"--lora-modules={name}={path}" for path, name in _lora_names(paths).items()]
                self._engine = _native.LLMEngine(self._flags + modules)
                self._lora_paths = paths
            return self._engine, _lora_names(self._lora_paths)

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
        task: PoolingTask,
        requests: list[Fields],
        shared: Fields,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None,
        lora_request: LoRARequest | None,
        use_tqdm: bool,
    ) -> list[PoolingRequestOutput[list[float]]]:
        all_params = _broadcast("pooling_params", pooling_params or PoolingParams(), len(requests))
        requests = [asdict(params) | shared | fields for fields, params in zip(requests, all_params)]
        return [
            PoolingRequestOutput(
                request_id=str(next(self._request_counter)),
                outputs=result.outputs[0]["pooled"],
                prompt_token_ids=result.info["prompt_token_ids"],
                num_cached_tokens=result.outputs[0]["num_cached_tokens"],
            )
            for result in self._run_engine(requests, task, [lora_request] * len(requests), use_tqdm)
        ]

    def _run_engine(
        self, requests: list[Fields], task: PoolingTask | None, loras: list[LoRARequest | None], use_tqdm: bool
    ) -> list[_Result]:
        engine, lora_names = self._engine_with_loras([os.fspath(lora.lora_path) for lora in loras if lora])
        names = [lora_names[os.fspath(lora.lora_path)] if lora else None for lora in loras]
        prompts, running = engine.submit([fields | {"model": name} for fields, name in zip(requests, names)], task)
        try:
            if ignored := sorted({name for prompt in prompts for name in prompt["ignored_fields"]}):
                warnings.warn(f"these have no effect: {', '.join(ignored)}", stacklevel=4)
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


def _lora_names(paths: list[str]) -> dict[str, str]:
    return {path: f"adapter {number}" for number, path in enumerate(paths, start=1)}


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
    outputs = sorted(result.outputs, key=lambda output: output["index"])
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    if params.prompt_logprobs is not None:
        prompt_logprobs = [None, *map(_logprobs_by_token, outputs[0]["prompt_logprobs"])]
    return RequestOutput(
        request_id=request_id,
        prompt=result.info["prompt"],
        prompt_token_ids=result.info["prompt_token_ids"],
        prompt_logprobs=prompt_logprobs,
        outputs=[_completion_output(output, params, lora) for output in outputs],
        lora_request=lora,
        num_cached_tokens=outputs[0]["num_cached_tokens"],
    )


def _completion_output(
    output: "_native.SequenceOutput", params: SamplingParams, lora: LoRARequest | None
) -> CompletionOutput:
    cumulative_logprob = None
    logprobs = None
    if params.logprobs is not None:
        cumulative_logprob = sum(sampled["logprob"] for sampled, *_ in output["logprobs"])
        logprobs = [_logprobs_by_token(position) for position in output["logprobs"]]
    return CompletionOutput(
        index=output["index"],
        text=output["text"] if params.detokenize else "",
        token_ids=output["token_ids"],
        cumulative_logprob=cumulative_logprob,
        logprobs=logprobs,
        finish_reason=output["finish_reason"],
        stop_reason=output["stop_reason"],
        lora_request=lora,
    )


def _logprobs_by_token(entries: "list[_native.TokenLogprob]") -> dict[int, Logprob]:
    return {entry["token_id"]: Logprob(entry["logprob"], entry["rank"], entry["decoded_token"]) for entry in entries}
