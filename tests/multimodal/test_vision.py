"""Answers about images: their numbers, and that nothing about scheduling changes them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from helpers import formats, tiny
from helpers import tiny_vision as vision
from helpers.harness import Server, plan, refusal, run
from helpers.tiny_vision import messages, random_image


def ask(server, *images, **fields):
    fields = {"max_tokens": 6, "temperature": 0, "logprobs": True, "ignore_eos": True} | fields
    return server.post("/v1/chat/completions", messages=messages(*images), **fields)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    "sizes",
    [
        [((40, 24), (40, 24))],
        [((90, 61), (88, 64)), ((5, 9), (16, 24))],
        [((500, 300), (272, 160))],
    ],
    ids=["whole tokens", "rounded and enlarged", "shrunk to three chunks"],
)
def test_scores_match_the_reference(vision_server, sizes):
    images = [random_image(*size) for size, _ in sizes]
    tokens, scores = vision.served_scores(vision_server, *images)
    resized = [image.resize(size, Image.BICUBIC) for image, (_, size) in zip(images, sizes, strict=True)]
    assert tokens.count(vision.TOKEN) == sum(image.width * image.height for image in resized) // vision.TOKEN_PIXELS**2
    assert tiny.error(scores, vision.scores(tokens, resized)) < 0.02
    assert tiny.error(scores, vision.scores(tokens, [image.rotate(180) for image in resized])) > 0.2


@pytest.mark.parametrize(
    "flags",
    [
        ["--max-num-batched-tokens", 13],
        ["-tp", 3],
        ["--max-model-len", 768, "--kv-cache-memory-bytes", "200KiB"],
        ["--no-enable-prefix-caching", "--speculative-config.method", "ngram"],
    ],
    ids=["chunks", "more ranks than the encoder has heads", "preemption", "speculative decoding"],
)
def test_scheduling_changes_no_bit(vision_model, vision_server, flags):
    # Together they have more tokens than the encoder cache holds.
    large = [[random_image(272, 160, seed)] for seed in range(4)]
    small = [[random_image(104, 64, seed), random_image(40, 24)] for seed in range(4)]
    jobs = [*small, [], *large, large[0], small[1]]

    def answer(server, images):
        return ask(server, *images, max_tokens=24 if images in large else 150, n=2)["choices"]

    expected = [answer(vision_server, images) for images in jobs]
    with Server(vision_model, *flags) as server, ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(lambda images: answer(server, images), jobs)) == expected


def test_prefixes_are_found_by_the_content_of_images(vision_server):
    image = random_image(104, 64, 77)
    other = image.copy()
    other.putpixel((103, 63), (0, 0, 0))
    first = ask(vision_server, image)
    again = ask(vision_server, vision.encoded(image, "WEBP", lossless=True))
    assert (cached(first), cached(again)) == (0, 128) and first["choices"] == again["choices"]
    assert cached(ask(vision_server, other)) == 0 and cached(ask(vision_server, image, cache_salt="mine")) == 0
    assert cached(ask(vision_server, image, other)) == 96


def test_a_request_may_lower_the_size_but_not_pass_the_plan(vision_server):
    def count(**settings):
        chat = messages(random_image(640, 320))
        return vision_server.post("/tokenize", messages=chat, mm_processor_kwargs=settings)["count"]

    assert count() - count(max_pixels=3200) == 37 * 18 - 50
    assert count(max_pixels=None, image_std=None) == count()
    assert count(size={"longest_edge": 3200}) == count(max_pixels=3200)
    assert count(max_pixels=128) == count(max_pixels=3200) - 48, "a limit alone may pass the model's other one"
    body = {"messages": messages(random_image(640, 320)), "mm_processor_kwargs": {"max_pixels": 64000}}
    assert "memory is planned for 700" in json.load(vision_server.send("/tokenize", body))["error"]["message"]


def test_fields_with_no_effect_are_named(vision_server):
    body = {"messages": messages(random_image(16, 16)), "mm_processor_kwargs": {"fps": 2}, "max_tokens": 1}
    body["messages"][0]["content"][0]["image_url"]["detail"] = "low"
    named = vision_server.send("/v1/chat/completions", body).getheader("x-tokenmill-ignored-fields")
    assert named == "messages[0].content[0].image_url.detail, mm_processor_kwargs.fps"


def test_the_plan_counts_the_encoder_at_its_largest_image(vision_model):
    def rank(*flags):
        return plan(vision_model, *flags)["ranks"][0]

    usual = rank()
    smaller = rank("--mm-processor-kwargs.max_pixels", 4096)
    none = rank("--language-model-only")
    assert usual["scratch_bytes"] > smaller["scratch_bytes"] > none["scratch_bytes"]
    assert usual["weights_bytes"] == smaller["weights_bytes"] > none["weights_bytes"]
    flags = ["--kv-cache-memory-bytes", "1MiB", "--max-model-len", 2048]
    limit = plan(vision_model, *flags)["peak_bytes"] - 100_000
    assert "--language-model-only" in plan(vision_model, *flags, "--memory-limit", limit)["remedies"]
    assert plan(vision_model)["largest_image_tokens"] == 700
    assert "does not use" not in run("check", vision_model, "--limit-mm-per-prompt", "image=0").stdout


def test_a_vision_encoder_quantizes_on_load(vision_model, vision_server):
    exact = vision.served_scores(vision_server, random_image(88, 64))[1]
    for method, min_error, max_error in [("int8", 0.001, 0.08), ("bitsandbytes", 0.08, 0.6)]:
        with Server(vision_model, "--quantization", method) as server:
            assert min_error < tiny.error(vision.served_scores(server, random_image(88, 64))[1], exact) < max_error


@pytest.mark.parametrize("writer", [formats.bnb4, formats.awq, formats.fp8])
def test_a_vision_encoder_may_be_stored_quantized(tmp_path, writer):
    stored = vision.weights()
    dequantized = vision.weights()
    for name in [name for name in dequantized if name.startswith("visual.") and dequantized[name].ndim == 2]:
        tensors, dequantized[name] = writer(stored.pop(name).shape)
        stored |= {f"{name.removesuffix('.weight')}.{suffix}": tensor for suffix, tensor in tensors.items()}
    with Server(vision.write(tmp_path, tensors=stored), "-tp", 2) as server:
        tokens, scores = vision.served_scores(server, random_image(88, 64))
    assert tiny.error(scores, vision.scores(tokens, [random_image(88, 64)], dequantized)) < 0.05


def test_images_on_the_command_line(vision_model, vision_server, tmp_path):
    image = random_image(40, 24)
    question = messages()[0]["content"][0]["text"]
    image.save(file := tmp_path / "an image.png")
    expected = ask(vision_server, image, image, ignore_eos=False)["choices"][0]["message"]["content"] + "\n"
    flags = ["--image", file, "--image", file, "--temperature", 0, "--max-tokens", 6]
    assert run("chat", vision_model, *flags, stdin=question).stdout.splitlines() == expected.splitlines()
    assert run("complete", vision_model, question, *flags).stdout.splitlines() == expected.splitlines()
    assert "does not exist" in refusal("chat", vision_model, "--image", tmp_path / "absent.png")


def test_mistakes_in_flags_and_configs_are_explained(vision_model, model, tmp_path):
    crossed = '{"min_pixels": 900, "max_pixels": 800}'
    assert "at least min_pixels" in refusal("serve", vision_model, "--mm-processor-kwargs", crossed)
    assert "not a folder" in refusal("serve", vision_model, "--allowed-local-media-path", tmp_path / "absent")
    assert "whole host names" in refusal("serve", vision_model, "--allowed-media-domains", "https://example.org")
    assert "takes no images" in run("plan", model, "--limit-mm-per-prompt", '{"image": 2}').stderr
    scaling = {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 1]}}
    assert "add up to 8" in refusal("serve", vision.write(tmp_path / "odd", vision.CONFIG | scaling))
