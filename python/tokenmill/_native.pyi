from typing import Any, TypedDict, type_check_only

__version__: str

@type_check_only
class PromptInfo(TypedDict):
    prompt: str | None
    prompt_token_ids: list[int]
    num_sequences: int
    ignored_fields: list[str]

@type_check_only
class TokenLogprob(TypedDict):
    token_id: int
    logprob: float
    rank: int
    decoded_token: str | None

@type_check_only
class SequenceOutput(TypedDict):
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[list[TokenLogprob]]
    prompt_logprobs: list[list[TokenLogprob]]
    pooled: list[float]
    num_cached_tokens: int
    finish_reason: str | None
    stop_reason: int | str | None

@type_check_only
class ModelInfo(TypedDict):
    sampling_defaults: dict[str, Any]
    num_labels: int | None
    pooling_task: str | None
    max_lora_rank: int | None
    special_tokens: dict[str, str] | None

@type_check_only
class Flag(TypedDict):
    name: str
    max_values: int
    help: str | None

class RunningRequests:
    def next(self) -> tuple[int, SequenceOutput]: ...
    def close(self) -> None: ...

class LLMEngine:
    def __new__(cls, flags: list[str]) -> LLMEngine: ...
    def submit(
        self, requests: list[dict[str, Any]], pooling_task: str | None
    ) -> tuple[list[PromptInfo], RunningRequests]: ...
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...
    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str: ...
    def apply_chat_template(self, request: dict[str, Any]) -> str: ...
    def model_info(self) -> ModelInfo: ...
    def is_running(self) -> bool: ...
    def reset_prefix_cache(self, running_requests: bool, external: bool) -> bool: ...
    def lora_rank(self, name: str, path: str) -> int: ...
    def load_lora(self, name: str, path: str) -> None: ...
    def unload_lora(self, name: str) -> None: ...

class Ticket:
    def close(self) -> None: ...

class OutputQueue:
    def __new__(cls, engine: LLMEngine) -> OutputQueue: ...
    def submit(self, key: int, request: dict[str, Any], pooling_task: str | None) -> tuple[PromptInfo, Ticket]: ...
    def get(self) -> list[tuple[int, SequenceOutput | str]]: ...

def engine_flags() -> list[Flag]: ...
def run(argv: list[str]) -> int: ...
