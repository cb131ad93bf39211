"""vLLM's offline API, on tokenmill's engine."""

from ._llm import LLM
from ._native import __version__
from .inputs import TextPrompt, TokensPrompt
from .outputs import CompletionOutput, RequestOutput
from .sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams", "TextPrompt", "TokensPrompt", "__version__"]
