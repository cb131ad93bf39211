"""Writes projections in each stored format, from the formats' definitions.

A writer takes a shape and returns the module's tensors, by suffix, and the weight that they stand for.
"""

import json

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

from helpers import tiny

random = np.random.default_rng(2)


def reseed():
    global random
    random = np.random.default_rng(2)


def pack(codes, bits, layout="stream"):
    """Into words along the last axis, lowest bits first."""
    digits = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8)

    def in_runs(size):
        return np.pad(digits, [(0, 0), (0, -codes.shape[1] % size), (0, 0)]).reshape(len(codes), -1, size, bits)

    if layout == "padded":
        words = in_runs(32 // bits).reshape(len(codes), -1, 32 // bits * bits)
        digits = np.pad(words, [(0, 0), (0, 0), (0, 32 % bits)])
    elif layout == "planar":
        planes = np.split(in_runs(32), np.cumsum([width for width in (4, 2, 1) if bits & width])[:-1], -1)
        digits = np.concatenate([plane.reshape(*plane.shape[:2], -1) for plane in planes], -1)
    digits = digits.reshape(len(codes), -1)
    digits = np.pad(digits, [(0, 0), (0, -digits.shape[1] % 32)])
    return np.ascontiguousarray(np.packbits(digits, -1, "little")).view(np.int32)


def scales(shape, inputs, absmax, dtype):
    return (random.uniform(1.5, 2.5, shape) / absmax / inputs**0.5).astype(dtype)


def expand_blocks(cells, shape, block):
    return np.kron(cells.astype(np.float64), np.ones(block))[: shape[0], : shape[1]]


def affine(shape, bits, group, dtype, symmetric=False, shuffled=False):
    midpoint = 2 ** (bits - 1)
    cells = (shape[0], -(-shape[1] // group))
    codes = random.integers(0, 2 * midpoint, shape)
    scale = scales(cells, shape[1], midpoint, dtype)
    zeros = np.full(cells, midpoint) if symmetric else random.integers(midpoint - 2, midpoint + 2, cells)
    index = (random.permutation(shape[1]) if shuffled else np.arange(shape[1])) // group
    return codes, zeros, scale, index.astype(np.int32), (codes - zeros[:, index]) * scale[:, index].astype(np.float64)


def awq(shape, group=64):
    def pack_columns(codes):
        return pack(
            codes.T.reshape(codes.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(codes.shape[1], -1), 4
        )

    codes, zeros, scale, _, weight = affine(shape, 4, group, np.float16)
    return {"qweight": pack_columns(codes), "qzeros": pack_columns(zeros), "scales": scale.T}, weight


def gptq(shape, bits=4, group=64, version=1, shuffled=False, layout="stream"):
    codes, zeros, scale, index, weight = affine(shape, bits, group, np.float16, shuffled=shuffled)
    stored_zeros = pack(zeros.T - (version == 1), bits, layout)
    return {"qweight": pack(codes, bits, layout).T, "qzeros": stored_zeros, "scales": scale.T, "g_idx": index}, weight


def gptq_in_whole_words(shape, bits, offsets):
    """GPTQModel's first version, which subtracts `offsets` from the packed zero points."""
    tensors, weight = gptq(shape, bits, version=2)
    words = tensors["qzeros"].view(np.uint32)
    return tensors | {"qzeros": (words - np.resize(np.uint32(offsets), words.shape[1])).view(np.int32)}, weight


def packed(shape, bits=4, group=64, symmetric=False, layout="stream"):
    codes, zeros, scale, index, weight = affine(shape, bits, group, bfloat16, symmetric, not symmetric)
    tensors = {"weight_packed": pack(codes, bits, layout), "weight_scale": scale, "weight_shape": np.array(shape)}
    if not symmetric:
        tensors |= {"weight_zero_point": pack(zeros.T, bits, layout).T, "weight_g_idx": index}
    return tensors, weight


def w4a8(shape):
    codes, _, scale, _, weight = affine(shape, 4, 64, bfloat16, symmetric=True)
    return {"weight": (codes - 8).astype(np.int8), "weight_scale": scale}, weight


def signed_pairs(low, high):
    return ((low ^ 8) | (high ^ 8) << 4).astype(np.uint8)


def w4afp8(shape):
    codes, _, scale, _, weight = affine(shape, 4, 64, bfloat16, symmetric=True)
    return {"weight": signed_pairs(codes[:, ::2], codes[:, 1::2]).view(np.int8), "weight_scale_inv": scale}, weight


def modelopt_int4(shape):
    codes, _, scale, _, weight = affine(shape, 4, 8, np.float32, symmetric=True)
    pairs = signed_pairs(codes[::2], codes[1::2])
    return {"weight": pairs, "weight_scale": scale, "weight_scale_2": np.float32(0.3)}, weight


def w8a8(shape):
    codes, _, scale, _, weight = affine(shape, 8, shape[1], np.float32, symmetric=True)
    return {"weight": (codes - 128).astype(np.int8), "weight_scale": scale, "input_scale": np.ones(1, "f4")}, weight


def fp8(shape, block=None, name="weight_scale"):
    block = [size or whole for size, whole in zip(block or (0, 0), shape)]
    codes = random.uniform(-448, 448, shape).astype(float8_e4m3fn)
    scale = scales([-(-whole // size) for whole, size in zip(shape, block)], shape[1], 448, np.float32)
    weight = codes.astype("f8") * expand_blocks(scale, shape, block)
    return {"weight": codes, name: scale.squeeze() if scale.size == 1 else scale}, weight


def nvfp4(shape):
    codes = random.integers(0, 16, shape)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    scale = random.uniform(200, 400, (shape[0], -(-shape[1] // 16))).astype(float8_e4m3fn)
    divisor = np.array([700 * shape[1] ** 0.5], np.float32)
    weight = np.concatenate([levels, -levels])[codes] * expand_blocks(scale, shape, (1, 16)) / divisor
    codes = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)
    return {"weight_packed": codes, "weight_scale": scale, "weight_global_scale": divisor}, weight


def mx(shape, bits, name="weight"):
    if bits == 4:
        codes = random.integers(0, 16, shape)
        values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
        codes = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)
    else:
        codes = random.uniform(-6, 6, shape).astype(float8_e4m3fn)
        values = codes.astype("f8")
    exponents = random.integers(-6, -3, (shape[0], -(-shape[1] // 32)))
    weight = values * expand_blocks(2.0**exponents, shape, (1, 32))
    return {name: codes, "weight_scale": (exponents + 127).astype(np.uint8)}, weight


def mlx(shape, bits=4, group=8):
    """As in MLX's own, scales have either sign."""
    codes = random.integers(0, 2**bits, shape)
    cells = (shape[0], shape[1] // group)
    scale = scales(cells, shape[1], 2 ** (bits - 1), "f8") * random.choice([-1, 1], cells)
    bias = scale * (0.5 - 2 ** (bits - 1)) * random.uniform(0.9, 1.1, cells)
    scale, bias = scale.astype(bfloat16), bias.astype(bfloat16)
    weight = codes * expand_blocks(scale, shape, (1, group)) + expand_blocks(bias, shape, (1, group))
    return {"weight": pack(codes, bits).view(np.uint32), "scales": scale, "biases": bias}, weight


def mlx_float(shape, mode):
    tensors, weight = nvfp4(shape) if mode == "nvfp4" else mx(shape, int(mode[-1]), "weight_packed")
    stored = {"weight": tensors["weight_packed"].view(np.uint32), "scales": tensors["weight_scale"].view(np.uint8)}
    if mode == "nvfp4":
        stored["global_scale"] = 6 * 448 / tensors["weight_global_scale"][0]
    return stored, weight


def modelopt_nvfp4(shape):
    tensors, weight = nvfp4(shape)
    scales = {"weight_scale": tensors["weight_scale"], "weight_scale_2": 1 / tensors["weight_global_scale"][0]}
    return {"weight": tensors["weight_packed"], "input_scale": np.float32(0.004)} | scales, weight


def modelopt_fp8(shape, block=None):
    tensors, weight = fp8(shape, block)
    if block:
        tensors["weight_scale"] = np.atleast_2d(tensors["weight_scale"])[:, None, :, None]
    return tensors | {"input_scale": np.float32(0.02)}, weight


def with_pre_quant_scale(writer, shape):
    """ModelOpt's SmoothQuant and AWQ multiply each input first."""
    tensors, weight = writer(shape)
    factor = random.uniform(0.3, 1.7, shape[1]).astype(bfloat16)
    return tensors | {"pre_quant_scale": factor}, weight * factor.astype("f8")


def bnb4(shape, nested=False, block=64):
    codes = random.integers(0, 16, shape).ravel()
    levels = (np.linspace(-1, 1, 16) ** 3).astype(np.float32)
    absmax = scales(-(-codes.size // block), shape[1], 0.7, np.float32)
    state = {"blocksize": block, "shape": shape}
    tensors = {"weight": (codes[::2] << 4 | codes[1::2]).astype(np.uint8)[:, None], "weight.quant_map": levels}
    tensors["weight.absmax"] = absmax
    if nested:
        inner = random.integers(0, 256, len(absmax)).astype(np.uint8)
        table = np.linspace(-1, 1, 256, dtype=np.float32)
        outer = scales(-(-len(inner) // 256), shape[1], 3, np.float32)
        offset = float(absmax.mean())
        tensors |= {"weight.absmax": inner, "weight.nested_absmax": outer, "weight.nested_quant_map": table}
        state |= {"nested_blocksize": 256, "nested_offset": offset}
        absmax = table[inner] * np.repeat(outer, 256)[: len(inner)] + offset
    tensors["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return tensors, (levels[codes] * np.repeat(absmax, block)[: codes.size]).reshape(shape)


def bnb8(shape):
    tensors, weight = w8a8(shape)
    return {"weight": tensors["weight"], "SCB": tensors["weight_scale"][:, 0] * 127}, weight


def torchao(kind, block, weight, data=None, **tensors):
    """With AWQ's or SmoothQuant's scale on each input."""
    factor = random.uniform(0.5, 1.5, weight.shape[1]).astype(bfloat16)
    tensors = {f"_weight_{name}": tensor for name, tensor in (tensors | {"act_pre_scale": factor}).items()}
    tensors["weight"] = {"_type": kind, "_data": {"block_size": block} | (data or {})}
    return tensors, weight * factor.astype("f8")


def torchao_intx(shape, bits=4):
    codes, zeros, scale, _, weight = affine(shape, bits, 8, bfloat16)
    midpoint = 2 ** (bits - 1)
    signed = {"qdata": (codes - midpoint).astype(np.int8), "zero_point": (zeros - midpoint).astype(np.int8)}
    data = {"target_dtype": {"_data": f"int{bits}"}}
    return torchao("IntxUnpackedToInt8Tensor", [1, 8], weight, data, scale=scale, **signed)


def torchao_float(shape, dtype, swizzled=False):
    is_mx = dtype != "nvfp4"
    tensors, weight = mx(shape, int(dtype[5]), "weight_packed") if is_mx else nvfp4(shape)
    scale = tensors["weight_scale"]
    if swizzled:
        padded = np.pad(scale, [(0, -len(scale) % 128), (0, -scale.shape[1] % 4)])
        # Axes: tile, quarter, row, tile of groups, group.
        scale = padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4).reshape(-1, 16)
    data = {"is_swizzled_scales": swizzled, "elem_dtype": {"_data": dtype}}
    stored = {"qdata": tensors["weight_packed"], "scale": scale}
    if is_mx:
        return torchao("MXTensor", 32, weight, data, **stored)
    return torchao("NVFP4Tensor", 16, weight, data, per_tensor_scale=1 / tensors["weight_global_scale"][0], **stored)


def torchao_int4(shape, tiled=False):
    codes, _, scale, index, weight = affine(shape, 4, 32, bfloat16, symmetric=True)
    offset = (scale.astype("f4") * random.uniform(-2, 2, scale.shape)).astype(bfloat16)
    weight += offset[:, index].astype("f8")
    if not tiled:
        pairs = ((codes[:, ::2] - 8) & 15 | (codes[:, 1::2] - 8) << 4).astype(np.int8)
        return torchao("Int4Tensor", [1, 32], weight, qdata=pairs, scale=scale.T, zero_point=offset.T)
    # Axes: tile, row, span, word, eighth, thread, parity.
    codes = np.pad(codes, [(0, 0), (0, -shape[1] % 128)]).reshape(shape[0] // 8, 8, -1, 4, 4, 4, 2)
    words = pack(codes.transpose(0, 2, 1, 5, 3, 6, 4).reshape(-1, 8), 4).reshape(shape[0] // 8, -1, 32, 4)
    pairs = np.stack([scale.T, offset.T], -1)
    return torchao("Int4TilePackedTo4dTensor", [1, 32], weight, qdata=words, scale_and_zero=pairs)


def torchao_cpu_int4(shape, block=64, halves=True):
    """Really quantized, because the order of the codes is told from their values."""
    groups = random.normal(0, 1.3 / shape[1] ** 0.5, (shape[0], -(-shape[1] // 32), 32))
    scale = (np.ptp(groups, axis=-1) / 15).astype(bfloat16)
    offset = (groups.min(-1) + 8 * scale.astype("f8")).astype(bfloat16)
    step, midpoint = (cells.astype("f8")[..., None] for cells in (scale, offset))
    codes = np.clip(np.round((groups - midpoint) / step) + 8, 0, 15)
    weight, codes = (
        t.reshape(shape[0], -1)[:, : shape[1]] for t in ((codes - 8) * step + midpoint, codes.astype(np.uint8))
    )
    blocks = [rows.T for rows in np.split(codes, range(block, shape[0], block))]
    nibbles = [np.split(b, 2, 1) if halves and b.shape[1] == block else (b[:, ::2], b[:, 1::2]) for b in blocks]
    stored = np.concatenate([(low | high << 4).ravel() for low, high in nibbles]).reshape(shape[0], -1)
    return torchao("Int4OpaqueTensor", [1, 32], weight, qdata=stored, scale_and_zero=np.stack([scale.T, offset.T], -1))


def write(folder, writers, quantization=None, edit=None):
    """Gives the projections to `writers` in turn, each with a bias. Returns the logprobs to expect."""
    plain = tiny.weights()
    stored = {}
    metadata = {}
    projections = [name.removesuffix(".weight") for name in plain if "_proj" in name]
    for index, module in enumerate(projections):
        tensors, weight = writers[index % len(writers)](plain[f"{module}.weight"].shape)
        plain |= {f"{module}.weight": weight, f"{module}.bias": random.normal(0, 0.2, len(weight)).astype(np.float16)}
        if isinstance(tensors.get("weight"), dict):
            metadata[f"{module}.weight"] = json.dumps(tensors.pop("weight"))
        stored |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
    stored |= {name: tensor for name, tensor in plain.items() if name.removesuffix(".weight") not in projections}
    tiny.write(folder, tiny.CONFIG | {"quantization_config": quantization}, {})
    tiny.save(stored | (edit(stored) if edit else {}), folder / "model.safetensors", metadata)
    return tiny.scores(plain)
