from concurrent.futures import ThreadPoolExecutor

import adapters
import pytest
import tiny
from harness import Server, plan, refusal


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """The flags, and each name's merged weights."""
    folder = tmp_path_factory.mktemp("adapters")
    merged = {
        "base": tiny.weights(),
        "all": adapters.write(folder / "all", 1),
        "some": adapters.write(folder / "some", 2, 19, ("v_proj", "up_proj"), use_rslora=True),
    }
    modules = [f"{name}={folder / name}" for name in ["all", "some"]]
    return ["--served-model-name", "base", "--enable-lora", "--lora-modules", *modules], merged


@pytest.mark.parametrize(("more", "tolerance"), [([], 0.02), (["-tp", 2], 0.02), (["--quantization", "int8"], 0.08)])
def test_an_adapter_gives_what_its_merged_weights_do(model, adapted, more, tolerance):
    flags, merged = adapted
    with Server(model, *flags, *more) as server:
        assert [card.id for card in server.openai().models.list()] == list(merged)
        for name in merged:
            errors = {
                other: tiny.error(server.scores(tiny.TOKENS, model=name), tiny.scores(merged[other]))
                for other in merged
            }
            assert errors.pop(name) < tolerance and min(errors.values()) > 0.2


def test_adapters_share_a_batch_and_no_prefix(model, adapted):
    flags, merged = adapted
    with Server(model, *flags) as server:

        def ask(name):
            fields = {"prompt": tiny.TOKENS, "max_tokens": 300, "ignore_eos": True, "temperature": 0, "logprobs": 1}
            reply = server.post("/v1/completions", model=name, **fields)
            assert reply["model"] == name
            return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        alone = [ask(name) for name in merged]
        with ThreadPoolExecutor(12) as pool:
            together = list(pool.map(ask, list(merged) * 4))
    assert [choices for choices, _ in together] == [choices for choices, _ in alone] * 4
    assert not any(cached for _, cached in alone) and all(cached for _, cached in together)


def test_adapters_are_in_the_plan(model, adapted):
    assert plan(model, *adapted[0])["ranks"][0]["weights_bytes"] > plan(model)["ranks"][0]["weights_bytes"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"targets": ("lm_head",)}, "it adapts base_model.model.lm_head"),
        ({"config": tiny.EVEN}, "the model that it was trained on"),
    ],
)
def test_an_adapter_that_cannot_run_is_refused(model, tmp_path, settings, words):
    adapters.write(tmp_path / "a", 1, **settings)
    said = refusal("serve", model, "--port", 0, "--lora-modules", f"mine={tmp_path / 'a'}")
    assert words in said and '"mine"' in said


def test_an_adapter_given_as_the_model_gets_the_right_command(tmp_path):
    adapters.write(tmp_path / "a", 1)
    assert "--lora-modules" in refusal("serve", tmp_path / "a", "--port", 0)
