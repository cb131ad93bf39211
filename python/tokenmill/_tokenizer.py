import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import _bodies, _native


class Tokenizer:
    """The part of transformers' tokenizer that scripts for vLLM use."""

    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine
        special = json.loads(engine.describe())["special_tokens"]
        if special is None:
            raise ValueError("this model runs without a tokenizer")
        self.bos_token, self.eos_token, self.pad_token = (
            special.get(f"{role}_token") for role in ["bos", "eos", "pad"]
        )
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            None if token is None else self.encode(token, add_special_tokens=False)[-1]
            for token in [self.bos_token, self.eos_token, self.pad_token]
        )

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
        body = {
            "messages": _bodies.messages(conversation),
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": variables,
        }
        text = self._engine.render(_bodies.dumps(body))
        return self.encode(text, add_special_tokens=False) if tokenize else text
