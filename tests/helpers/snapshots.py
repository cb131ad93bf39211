"""Snapshots of the public API, in tests/promised. A line there is never removed or changed."""

import os

from helpers.harness import ROOT

KINDS = {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}


def promised(name):
    return set((ROOT / "tests/promised" / f"{name}.txt").read_text().splitlines())


def assert_promised(name, lines):
    """Compares the lines with the snapshot tests/promised/NAME.txt."""
    path = ROOT / "tests/promised" / f"{name}.txt"
    lines = set(lines)
    assert not promised(name) - lines, f"this breaks a promise in {path}"
    if os.environ.get("ADD_PROMISES"):
        path.write_text("".join(f"{line}\n" for line in sorted(lines)))
    else:
        assert not lines - promised(name), "these are new: if they are to last, run this again with ADD_PROMISES=1"


def shape(path, value):
    """A line for each leaf of some JSON, with its type."""
    if isinstance(value, dict):
        # Logprobs are keyed by their tokens.
        is_table = path.endswith("_logprobs[]")
        return {line for key, inner in value.items() for line in shape(f"{path}.{'*' if is_table else key}", inner)}
    if isinstance(value, list):
        return {line for inner in value for line in shape(f"{path}[]", inner)}
    return {f"{path} {KINDS[type(value)]}"}
