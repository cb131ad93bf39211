"""The engine for asyncio programs."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from ... import _native
from ..._engine import Engine
from ..._requests import Fields, pooling_fields, prompt_fields, sampling_fields
from ..._results import Generation, encoded, pooling_result, warn_of_ignored_fields
from ..._streams import Interruption, Stream, Streams
from ..._tokenizer import Tokenizer
from ...engine.arg_utils import EngineArgs
from ...inputs import PromptType
from ...lora.request import LoRARequest
from ...outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from ...pooling_params import PoolingParams
from ...sampling_params import RequestOutputKind, SamplingParams
from .exceptions import EngineDeadError, EngineGenerateError

_SHUT_DOWN = "the engine has been shut down"


class AsyncLLM:
    """A model in this process, whose requests are asynchronous generators. Those that overlap share batches.

    A request starts when its generator is first awaited. Closing the generator or cancelling its task aborts it.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        engine = Engine(vars(engine_args))
        self._parts: tuple[Engine, Streams] | None = (engine, Streams(engine.native))

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> "AsyncLLM":
        """The engine has threads of its own and reports no usage, so it needs neither of the last two."""
        return cls(engine_args)

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Continues a prompt, with the results that `output_kind` asks for. A slow reader gets fewer, longer ones."""
        params = sampling_params.clone()
        kind = RequestOutputKind(params.output_kind)
        is_streamed = kind != RequestOutputKind.FINAL_ONLY
        fields = sampling_fields(params) | dict(tokenization_kwargs or {})
        fields |= {"stream": is_streamed, "priority": priority, "data_parallel_rank": data_parallel_rank}
        generation = None
        async with aclosing(self._run(request_id, prompt, fields, None, lora_request)) as batches:
            async for info, outputs, is_aborted in batches:
                generation = generation or Generation(request_id, info, params, lora_request)
                for output in outputs:
                    generation.add(output)
                if is_aborted:
                    generation.abort()
                if is_streamed or generation.finished:
                    yield generation.delta() if kind == RequestOutputKind.DELTA else generation.cumulative()

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Gives a pooling model's one result for a prompt, or none if it is aborted first."""
        task = self._engine.pooling_task(pooling_params.task)
        fields = pooling_fields(pooling_params, task) | dict(tokenization_kwargs or {}) | {"priority": priority}
        async with aclosing(self._run(request_id, prompt, fields, task, lora_request)) as batches:
            async for info, outputs, _ in batches:
                for output in outputs:
                    yield encoded(pooling_result(request_id, info, output), task)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Their generators end with the finish_reason "abort". An unknown id is no error."""
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        if self._parts:
            for stream in self._streams.all():
                if stream.request_id in ids:
                    self._streams.interrupt(stream, Interruption.ABORT)

    def shutdown(self, timeout: float | None = None) -> None:
        """Frees the model. Unfinished and later requests raise `EngineDeadError`."""
        if parts := self._parts:
            self._parts = None
            parts[1].shutdown(timeout)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Loads an adapter now, so that its first request need not."""
        return await asyncio.to_thread(_load, self._engine, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return self._engine.remove_lora(lora_id)

    async def list_loras(self) -> set[int]:
        return self._engine.lora_ids()

    async def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """As `LLM`'s. It fails while requests run, unless `reset_running_requests` has them preempted."""
        return await asyncio.to_thread(self._engine.native.reset_prefix_cache, reset_running_requests, reset_connector)

    async def check_health(self) -> None:
        if not self._engine.native.is_running():
            raise EngineDeadError("the engine has stopped")

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._engine.native)

    def get_num_unfinished_requests(self) -> int:
        return len(self._streams.all()) if self._parts else 0

    @property
    def tokenizer(self) -> Tokenizer:
        return self.get_tokenizer()

    @property
    def is_running(self) -> bool:
        return self._parts is not None and self._engine.native.is_running()

    @property
    def is_stopped(self) -> bool:
        return not self.is_running

    @property
    def errored(self) -> bool:
        return not self.is_running

    def _live_parts(self) -> tuple[Engine, Streams]:
        if self._parts is None:
            raise EngineDeadError(_SHUT_DOWN)
        return self._parts

    @property
    def _engine(self) -> Engine:
        return self._live_parts()[0]

    @property
    def _streams(self) -> Streams:
        return self._live_parts()[1]

    async def _run(
        self, request_id: str, prompt: PromptType, fields: Fields, task: str | None, lora: LoRARequest | None
    ) -> "AsyncGenerator[tuple[_native.PromptInfo, list[_native.SequenceOutput], bool], None]":
        """Gives the outputs that have come since the last time, and whether the request has been aborted.

        It holds no reference to the engine while it waits, so that `shutdown` frees the model.
        """
        stream = self._streams.open(request_id)
        try:
            info = await asyncio.to_thread(self._submit, stream, prompt, fields, task, lora)
            warn_of_ignored_fields([info], stacklevel=3)
            num_unfinished = info["num_sequences"]
            is_aborted = False
            while num_unfinished and not is_aborted:
                outputs: list[_native.SequenceOutput] = []
                while num_unfinished and not is_aborted and (not outputs or not stream.items.empty()):
                    item = await stream.items.get()
                    if item is Interruption.ABORT:
                        is_aborted = True
                    elif isinstance(item, str | Interruption):
                        raise self._failure(item)
                    else:
                        outputs.append(item)
                        num_unfinished -= item["finish_reason"] is not None
                if is_aborted or not num_unfinished:
                    self._close(stream)
                yield info, outputs, is_aborted
        finally:
            self._close(stream)

    def _submit(
        self, stream: Stream, prompt: PromptType, fields: Fields, task: str | None, lora: LoRARequest | None
    ) -> "_native.PromptInfo":
        """Reads images and adapters, and tokenizes, so it must not run on the event loop."""
        engine, streams = self._live_parts()
        with engine.loaded([lora]) as [name]:
            info, ticket = streams.queue.submit(stream.key, fields | prompt_fields(prompt) | {"model": name}, task)
        streams.attach(stream, ticket)
        return info

    def _close(self, stream: Stream) -> None:
        if self._parts:
            self._streams.close(stream)

    def _failure(self, cause: str | Interruption) -> RuntimeError:
        if isinstance(cause, Interruption):
            return EngineDeadError(_SHUT_DOWN)
        return EngineGenerateError(cause) if self.is_running else EngineDeadError(cause)


def _load(engine: Engine, lora: LoRARequest) -> bool:
    with engine.loaded([lora]):
        return True
