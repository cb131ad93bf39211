"""The forms of a prompt."""

from typing import Any, TypedDict


class _Extras(TypedDict, total=False):
    multi_modal_data: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]
    cache_salt: str


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: list[int]


PromptType = str | list[int] | TextPrompt | TokensPrompt
