"""Turns `LLM`'s keywords into the flags of `tokenmill serve`, whose parser is their one definition."""

import json
from collections.abc import Mapping
from typing import Any


def to_flags(keywords: Mapping[str, Any]) -> list[str]:
    flags = []
    for key, value in keywords.items():
        name = key.replace("_", "-")
        if value is None:
            continue
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, Mapping):
            flags.append(f"--{name}={json.dumps(value)}")
        elif isinstance(value, list | tuple):
            flags += [f"--{name}={item}" for item in value]
        elif key == "dtype":
            flags.append(f"--dtype={str(value).removeprefix('torch.')}")
        else:
            flags.append(f"--{name}={value}")
    return flags
