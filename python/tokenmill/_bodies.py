"""From Python's arguments to the fields of a request, and to flags."""

import base64
import dataclasses
import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from .inputs import PromptType
from .sampling_params import SamplingParams

Body = dict[str, Any]


def flags(settings: Mapping[str, Any]) -> list[str]:
    words = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, Mapping):
            words.append(f"--{name}={json.dumps(value)}")
        elif isinstance(value, list | tuple):
            words += [f"--{name}={item}" for item in value]
        elif value is not None:
            words.append(f"--{name}={str(value).removeprefix('torch.') if key == 'dtype' else value}")
    return words


def sampling(params: SamplingParams) -> Body:
    body = dataclasses.asdict(params)
    older = body.pop("guided_decoding")
    if older and body["structured_outputs"]:
        raise ValueError("guided_decoding is the older name of structured_outputs; give one")
    del body["detokenize"]
    bias = {str(token): value for token, value in (params.logit_bias or {}).items()}
    return body | {"structured_outputs": body["structured_outputs"] or older, "logit_bias": bias}


def prompt(given: PromptType) -> Body:
    if not isinstance(given, Mapping):
        return {"prompt": given}
    body: Body = dict(given)
    if "prompt_token_ids" in body:
        body["prompt"] = body.pop("prompt_token_ids")
    media = dict(body.pop("multi_modal_data", None) or {})
    images = media.pop("image", [])
    if media:
        raise ValueError(f"multi_modal_data may hold only images, got {', '.join(media)}")
    urls = [image_url(image) for image in (images if isinstance(images, list | tuple) else [images])]
    if urls and not isinstance(body.get("prompt"), str):
        raise ValueError("images need a prompt that is text, with a placeholder for each")
    return body | ({"images": urls} if urls else {})


def messages(conversation: Sequence[Mapping[str, Any]]) -> list[Body]:
    def part(given: Any) -> Any:
        if isinstance(given, Mapping) and "image_pil" in given:
            return {"type": "image_url", "image_url": image_url(given["image_pil"])}
        return given

    def message(given: Mapping[str, Any]) -> Body:
        content = given.get("content")
        return {**given, "content": [part(each) for each in content] if isinstance(content, list) else content}

    return [message(each) for each in conversation]


def image_url(image: Any) -> str:
    """Takes a URL, a path, a file's bytes or an image of Pillow's."""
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


def dumps(body: Body) -> str:
    def plain(value: Any) -> Any:
        # NumPy's and torch's arrays and numbers.
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"a request cannot hold a {type(value).__name__}")

    return json.dumps(body, default=plain, allow_nan=False, ensure_ascii=False)
