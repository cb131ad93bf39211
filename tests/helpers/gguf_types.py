"""Tensors of each of GGUF's types, and the values that the gguf package says that they hold."""

from enum import IntEnum

import gguf
import numpy as np
from ml_dtypes import float8_e4m3fn


class Unlisted(IntEnum):
    """The types that the package does not know. llama.cpp has dropped the first."""

    Q4_0_4_4 = 31
    Q2_0 = 42
    F8_E4M3 = 43


gguf.GGML_QUANT_SIZES.update({Unlisted.Q4_0_4_4: (32, 18), Unlisted.Q2_0: (64, 18), Unlisted.F8_E4M3: (1, 1)})
KINDS = {kind.name: kind for kind in [*gguf.GGMLQuantizationType, *Unlisted]}
# The package cannot quantize to these, so their blocks are random but for the f16 factors at these bytes.
FACTORS = {"Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ1_M": [], "NVFP4": []}
FACTORS |= {name: [0] for name in "Q1_0 Q2_0 IQ1_S IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS".split()}
# The mean code, where the second factor is for an offset that has to cancel it.
MEAN_CODES = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def quantize(values, kind, rng):
    """Random blocks keep only the size of the values."""
    if kind.name == "F8_E4M3":
        return values.astype(float8_e4m3fn).view(np.uint8)
    if kind.name not in FACTORS:
        return gguf.quantize(values, KINDS["Q4_0"] if kind.name == "Q4_0_4_4" else kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (values.size // weights, size), np.uint8)
    if kind.name == "NVFP4":
        # E4M3 scales up to 1/32, and NaN, which counts as 0.
        blocks[:, :4] = rng.choice([*range(17), 0x7F], (len(blocks), 4))
    else:
        set_factors(blocks, kind, np.ones(len(blocks)))
        factor = values.std() / dequantize(blocks[:64], kind).std()
        set_factors(blocks, kind, factor * rng.uniform(0.5, 1, len(blocks)) * rng.choice([-1, 1], len(blocks)))
    return blocks.reshape(*values.shape[:-1], -1)


def set_factors(blocks, kind, factors):
    for index, multiple in zip(FACTORS[kind.name], [1, MEAN_CODES.get(kind.name)], strict=False):
        blocks[:, index : index + 2] = np.float16(factors * multiple)[:, None].view(np.uint8)
    if kind.name == "IQ1_M":
        # Its factor is in the top nibbles of the last four words.
        nibbles = np.float16(factors).view(np.uint16)[:, None] >> np.uint16([0, 4, 8, 12]) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4


def dequantize(stored, kind):
    if kind.name == "F8_E4M3":
        return stored.view(float8_e4m3fn).astype(np.float32)
    if kind.name not in ["Q1_0", "Q2_0"]:
        return gguf.dequantize(stored, KINDS["Q4_0"] if kind.name == "Q4_0_4_4" else kind)
    # The package cannot read these either: an f16 scale, and codes from the lowest bit on.
    blocks = stored.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    steps = 2 * bits - 1 if kind.name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (steps * blocks[:, :2].copy().view(np.float16)).reshape(*stored.shape[:-1], -1)
