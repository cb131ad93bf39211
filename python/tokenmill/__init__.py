"""vLLM's offline API, on tokenmill's engine."""

from ._llm import LLM
from ._native import __version__
from .inputs import TextPrompt, TokensPrompt
from .outputs import CompletionOutput, PoolingRequestOutput, RequestOutput
from .pooling_params import PoolingParams
from .sampling_params import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
