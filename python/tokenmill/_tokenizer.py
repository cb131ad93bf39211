from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _native
from ._requests import parse_messages


class Tokenizer:
    """The part of transformers' tokenizer that scripts for vLLM use."""

    def __init__(self, engine: _native.LLMEngine) -> None:
        self._engine = engine
        special = engine.model_info()["special_tokens"]
        if special is None:
            raise ValueError("this model runs without a tokenizer")
        self.bos_token = special.get("bos_token")
        self.eos_token = special.get("eos_token")
        self.pad_token = special.get("pad_token")
        self.bos_token_id = self._token_id(self.bos_token)
        self.eos_token_id = self._token_id(self.eos_token)
        self.pad_token_id = self._token_id(self.pad_token)

    def _token_id(self, token: str | None) -> int | None:
        return None if token is None else self.encode(token, add_special_tokens=False)[-1]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._engine.encode(text, add_special_tokens)

    def decode(self, token_ids: Iterable[int] | int, skip_special_tokens: bool = False) -> str:
        return self._engine.decode([token_ids] if isinstance(token_ids, int) else list(token_ids), skip_special_tokens)

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> str | list[int]:
        request = {
            "messages": parse_messages(conversation),
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": variables,
        }
        text = self._engine.apply_chat_template(request)
        return self.encode(text, add_special_tokens=False) if tokenize else text
