"""A tiny random Qwen2.5-VL: its checkpoint, and a NumPy reference for its logprobs."""

import base64
import io
import json
import math

import numpy as np
from ml_dtypes import bfloat16
from PIL import Image

from helpers import tiny

PLACEHOLDER = "<|image_pad|>"
TOKEN = 259
PATCH = 4
TOKEN_PIXELS = 8
WINDOW = 3
WIDTH = 48
HEADS = 2
INTERMEDIATE = 56
SECTIONS = [2, 3, 3]
CONFIG = tiny.CONFIG | {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "vocab_size": 260,
    "image_token_id": TOKEN,
    "max_position_embeddings": 2048,
    "rope_scaling": {"type": "mrope", "mrope_section": SECTIONS},
    "vision_config": {
        "depth": 3,
        "hidden_size": WIDTH,
        "intermediate_size": INTERMEDIATE,
        "num_heads": HEADS,
        "patch_size": PATCH,
        "window_size": WINDOW * TOKEN_PIXELS,
        "fullatt_block_indexes": [1],
    },
}
PROCESSOR = {"min_pixels": 256, "max_pixels": 700 * TOKEN_PIXELS**2, "image_mean": [0.4, 0.5, 0.6], "image_std": 0.25}
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '(<|image_pad|>)' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def weights():
    rng = np.random.default_rng(2)
    tensors = tiny.weights(CONFIG)
    shapes = {"merger.mlp.0": (4 * WIDTH, 4 * WIDTH), "merger.mlp.2": (CONFIG["hidden_size"], 4 * WIDTH)}
    norms = ["merger.ln_q"]
    for block in (f"blocks.{index}" for index in range(3)):
        shapes |= {f"{block}.attn.qkv": (3 * WIDTH, WIDTH), f"{block}.attn.proj": (WIDTH, WIDTH)}
        shapes |= {f"{block}.mlp.{name}_proj": (INTERMEDIATE, WIDTH) for name in ["gate", "up"]}
        shapes[f"{block}.mlp.down_proj"] = (WIDTH, INTERMEDIATE)
        norms += [f"{block}.norm1", f"{block}.norm2"]
    for name, shape in shapes.items():
        tensors[f"visual.{name}.weight"] = rng.normal(0, 1.5 / shape[1] ** 0.5, shape)
        tensors[f"visual.{name}.bias"] = rng.normal(0, 0.1, shape[0])
    tensors |= {f"visual.{name}.weight": rng.uniform(0.7, 1.3, WIDTH) for name in norms}
    tensors["visual.patch_embed.proj.weight"] = rng.normal(0, 0.1, (WIDTH, 3, 2, PATCH, PATCH))
    for name in [name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]:
        tensors[name.replace("weight", "bias")] = rng.normal(0, 0.1, len(tensors[name]))
    return {name: tensor.astype(bfloat16) for name, tensor in tensors.items()}


def write(folder, config=CONFIG, tensors=None):
    tiny.write(folder, config, weights() if tensors is None else tensors)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens([PLACEHOLDER])
    tokenizer.save(str(folder / "tokenizer.json"))
    # The tokenizer's own template, which knows only text, must lose to this one.
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def random_image(width, height, seed=0):
    """Coloured blots, smooth enough to survive lossy formats."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BILINEAR)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else encoded(image)).decode()


def messages(*images, text="What is this, and why?"):
    urls = [image if isinstance(image, str) else data_url(image) for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def features(w, image):
    """The vision encoder's output in row-major order, for an image whose sides are multiples of TOKEN_PIXELS."""
    rows = image.height // PATCH
    columns = image.width // PATCH
    dim = WIDTH // HEADS
    pixels = (np.asarray(image) / 255 - PROCESSOR["image_mean"]) / PROCESSOR["image_std"]
    patches = pixels.reshape(rows, PATCH, columns, PATCH, 3)
    x = np.einsum("rycxk,okfyx->rco", patches, w["visual.patch_embed.proj.weight"]).reshape(-1, WIDTH)
    positions = np.indices((rows, columns)).reshape(2, -1).T
    rotary = np.exp(1j * positions[:, :, None] * 1e4 ** (-np.arange(dim // 4) / (dim // 4))).reshape(-1, 1, dim // 2)
    windows = positions // (2 * WINDOW)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[f"visual.{name}.weight"]

    def linear(x, name):
        return x @ w[f"visual.{name}.weight"].T + w[f"visual.{name}.bias"]

    def rotate(x):
        rotated = (x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * rotary
        return np.concatenate([rotated.real, rotated.imag], -1).swapaxes(0, 1)

    for index, block in enumerate(f"blocks.{index}" for index in range(3)):
        q, k, v = linear(norm(x, f"{block}.norm1"), f"{block}.attn.qkv").reshape(-1, 3, HEADS, dim).swapaxes(0, 1)
        mask = index == 1 or (windows[:, None] == windows[None]).all(-1)
        probs = np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / dim**0.5) * mask
        attended = (probs / probs.sum(-1, keepdims=True)) @ v.swapaxes(0, 1)
        x = x + linear(attended.swapaxes(0, 1).reshape(-1, WIDTH), f"{block}.attn.proj")
        gate, up = (linear(norm(x, f"{block}.norm2"), f"{block}.mlp.{name}_proj") for name in ["gate", "up"])
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{block}.mlp.down_proj")
    merged = norm(x, "merger.ln_q").reshape(rows // 2, 2, columns // 2, 2, -1).swapaxes(1, 2).reshape(-1, 4 * WIDTH)
    inner = linear(merged, "merger.mlp.0")
    return linear(inner * (1 + np.vectorize(math.erf)(inner / 2**0.5)) / 2, "merger.mlp.2")


def scores(tokens, images, tensors=None):
    tensors = tensors or weights()
    images = list(images)
    w = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    rows = {}
    positions = []
    time = 0
    while len(positions) < len(tokens):
        if tokens[len(positions)] == TOKEN:
            image = images.pop(0)
            grid_height = image.height // TOKEN_PIXELS
            grid_width = image.width // TOKEN_PIXELS
            rows |= dict(enumerate(features(w, image), len(positions)))
            positions += [(time, time + y, time + x) for y in range(grid_height) for x in range(grid_width)]
            time += max(grid_height, grid_width)
        else:
            positions.append((time, time, time))
            time += 1
    return tiny.scores(tensors, CONFIG, tokens, rows, np.repeat(positions, SECTIONS, 1))


def served_scores(server, *images):
    """The prompt's tokens, and the logprob of each but the first."""
    fields = {"max_tokens": 1, "prompt_logprobs": 0, "return_token_ids": True}
    reply = server.post("/v1/chat/completions", messages=messages(*images), **fields)
    tokens = reply["prompt_token_ids"]
    entries = reply["prompt_logprobs"]
    return tokens, [entry[str(token)]["logprob"] for token, entry in zip(tokens[1:], entries[1:], strict=True)]
