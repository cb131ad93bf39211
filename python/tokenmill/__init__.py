"""vLLM's Python API, on tokenmill's engine."""

from ._llm import LLM
from ._native import __version__
from .engine.arg_utils import AsyncEngineArgs, EngineArgs
from .engine.async_llm_engine import AsyncLLMEngine
from .inputs import PromptType, TextPrompt, TokensPrompt
from .outputs import CompletionOutput, PoolingOutput, PoolingRequestOutput, RequestOutput
from .pooling_params import PoolingParams
from .sampling_params import SamplingParams

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
