"""The engine's arguments as a dataclass. Its fields are derived from the flags, whose parser checks them."""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _native

_Args = TypeVar("_Args", bound="EngineArgs")


def _flags_by_field() -> "dict[str, _native.Flag]":
    """`--no-X` has no field if `--X` has one, which is then set to False."""
    flags = {flag["name"].replace("-", "_"): flag for flag in _native.engine_flags()}
    return {name: flag for name, flag in flags.items() if not (name.startswith("no_") and name[3:] in flags)}


_FLAGS = _flags_by_field()

if TYPE_CHECKING:

    @dataclasses.dataclass
    class _Fields:
        def __init__(self, model: Any = None, **settings: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

else:
    _Fields = dataclasses.make_dataclass(
        "EngineArgs",
        [(name, Any, dataclasses.field(default=None, kw_only=name != "model")) for name in _FLAGS],
        repr=False,
    )


class EngineArgs(_Fields):
    """Has a field for each keyword of `LLM`. One that is None takes the engine's default."""

    def __repr__(self) -> str:
        given = [
            f"{name}={'…' if name in ('hf_token', 'api_key') else repr(value)}"
            for name, value in vars(self).items()
            if value is not None
        ]
        return f"{type(self).__name__}({', '.join(given)})"

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each field, unless the parser has it. The engine parses their values."""
        for flag in _FLAGS.values():
            options: dict[str, Any] = {"help": (flag["help"] or argparse.SUPPRESS).replace("%", "%%")}
            if flag["max_values"] > 1:
                options["nargs"] = "+"
            elif flag["max_values"] == 0 and flag["name"].startswith("no-"):
                options |= {"action": "store_true", "default": None}
            elif flag["max_values"] == 0:
                options["action"] = argparse.BooleanOptionalAction
            try:
                parser.add_argument(f"--{flag['name']}", **options)
            except argparse.ArgumentError:
                continue
        return parser

    @classmethod
    def from_cli_args(cls: type[_Args], args: argparse.Namespace) -> _Args:
        return cls(**{name: value for name, value in vars(args).items() if name in _FLAGS})


class AsyncEngineArgs(EngineArgs):
    """The same fields, for `AsyncLLM.from_engine_args`."""
