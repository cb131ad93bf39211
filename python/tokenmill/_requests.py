"""Turns a call's arguments into the fields of a request. The server's request types define and check them."""

import base64
import dataclasses
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .inputs import PromptType
from .pooling_params import PoolingParams
from .sampling_params import SamplingParams

Fields = dict[str, Any]


def sampling_fields(params: SamplingParams) -> Fields:
    fields = dataclasses.asdict(params)
    del fields["detokenize"], fields["output_kind"]
    if guided_decoding := fields.pop("guided_decoding"):
        if fields["structured_outputs"]:
            raise ValueError("guided_decoding is the older name of structured_outputs; give one")
        fields["structured_outputs"] = guided_decoding
    return fields


def pooling_fields(params: PoolingParams, task: str) -> Fields:
    fields = dataclasses.asdict(params)
    if fields.pop("task") not in (None, task):
        raise ValueError(f"pooling_params has the task {params.task}, and this call is for {task}; leave it out")
    return fields


def tokenization_fields(truncate_prompt_tokens: int | None, tokenization_kwargs: Mapping[str, Any] | None) -> Fields:
    fields = dict(tokenization_kwargs or {})
    if truncate_prompt_tokens is not None:
        fields.setdefault("truncate_prompt_tokens", truncate_prompt_tokens)
    return fields


def parse_prompts(prompts: PromptType | Sequence[PromptType]) -> list[Fields]:
    """The fields of each prompt. A list of ints is one prompt."""
    batch: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if batch and isinstance(batch[0], int):
        batch = [batch]
    return [prompt_fields(prompt) for prompt in batch]


def prompt_fields(prompt: PromptType) -> Fields:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt}
    fields: Fields = dict(prompt)
    if "prompt_token_ids" in fields:
        fields["prompt"] = fields.pop("prompt_token_ids")
    mm_data = dict(fields.pop("multi_modal_data", None) or {})
    images = mm_data.pop("image", [])
    if mm_data:
        raise ValueError(f"multi_modal_data may hold only images, got {', '.join(mm_data)}")
    if not isinstance(images, list | tuple):
        images = [images]
    if images:
        fields["images"] = [_image_url(image) for image in images]
        if not isinstance(fields.get("prompt"), str):
            raise ValueError("images need a prompt that is text, with a placeholder for each")
    return fields


def parse_messages(conversation: Sequence[Mapping[str, Any]]) -> list[Fields]:
    messages = [dict(message) for message in conversation]
    for message in messages:
        if isinstance(message.get("content"), list):
            message["content"] = [_content_part(part) for part in message["content"]]
    return messages


def _content_part(part: Any) -> Any:
    if isinstance(part, Mapping) and "image_pil" in part:
        return {"type": "image_url", "image_url": _image_url(part["image_pil"])}
    return part


def _image_url(image: Any) -> str:
    """Takes a URL, a path, a file's bytes or a PIL image."""
    if isinstance(image, str):
        return image
    if isinstance(image, os.PathLike):
        with open(image, "rb") as file:
            image = file.read()
    if not isinstance(image, bytes):
        if not hasattr(image, "save"):
            raise TypeError(f"an image must be a URL, a Path, bytes or a PIL image, got {type(image).__name__}")
        buffer = io.BytesIO()
        image.convert("RGBA").save(buffer, "PNG", compress_level=1)
        image = buffer.getvalue()
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"
