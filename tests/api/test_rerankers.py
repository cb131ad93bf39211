"""Score templates, rerankers made from language models, and sentence-transformers' settings."""

import json

import numpy as np
import pytest

from helpers import tiny
from helpers.harness import Server, refusal
from helpers.pooling import vectors

NO, YES = (tiny.tokenizer().token_to_id(letter) for letter in "ny")
TEMPLATE = (
    "{{ instruction | default('Judge', true) }}:"
    '{{ messages | selectattr("role", "eq", "query") | map(attribute="content") | first }}/'
    '{{ (messages | selectattr("role", "eq", "document") | first).content }}?!'
)
RERANKER = {"architectures": ["LlamaForSequenceClassification"], "classifier_from_token": ["n", "y"]}
MEAN = ("Pooling", {"pooling_mode": "mean"})


def probability_of_yes(text, add_special_tokens=True):
    tokens = tiny.tokenizer().encode(text, add_special_tokens=add_special_tokens).ids
    no, yes = (tiny.scores(tiny.weights(), tokens=[*tokens, answer])[-1] for answer in (NO, YES))
    return pytest.approx(1 / (1 + np.exp(no - yes)), abs=0.01)


def score(server, document="tea", **fields):
    return server.post("/score", text_1="cup", text_2=document, **fields)["data"][0]["score"]


def saved(folder, *modules, model=None, transformer=None):
    """The tiny Llama as sentence-transformers saves it, with these modules after it."""
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    files = {"config_sentence_transformers.json": model or {}, "sentence_bert_config.json": transformer or {}}
    for kind, settings in modules:
        listed.append({"type": kind if "." in kind else f"sentence_transformers.models.{kind}", "path": kind})
        files[f"{kind}/config.json"] = settings
    tiny.write(folder)
    for name, content in (files | {"modules.json": listed}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def test_a_language_model_ranks_by_two_tokens_through_a_template(model):
    overrides = json.dumps(RERANKER | {"is_original_qwen3_reranker": True})
    with Server(model, "--runner", "pooling", "--hf-overrides", overrides, "--chat-template", TEMPLATE) as server:
        assert "no effect" not in server.log() and "warning" not in server.log()
        assert score(server) == probability_of_yes("Judge:cup/tea?!")
        assert score(server, instruction="Rate") == probability_of_yes("Rate:cup/tea?!")
        assert score(server, instruction="Rate", chat_template_kwargs={"instruction": "Judge"}) == score(server)
        assert score(server, "teapots", truncate_prompt_tokens=16) == score(server)
        limits = {"max_tokens_per_query": 3, "max_tokens_per_doc": 3, "instruction": "Rate"}
        (result,) = server.post("/v2/rerank", query="cupboard", documents=["teapots"], **limits)["results"]
        assert result["relevance_score"] == score(server, instruction="Rate")


def test_without_a_template_the_pair_is_one_text(model):
    overrides = json.dumps(RERANKER | {"method": "from_2_way_softmax"})
    with Server(model, "--hf-overrides", overrides) as server:
        assert score(server) == probability_of_yes("cuptea")


def test_each_token_may_be_a_label_and_logits_may_be_calibrated(model):
    overrides = json.dumps(RERANKER | {"method": "no_post_processing"})
    with Server(model, "--hf-overrides", overrides) as server:
        assert server.post("/classify", input="a")["data"][0]["probs"][1] == probability_of_yes("a")
        logits = server.post("/classify", input="a", use_activation=False)["data"][0]["probs"]
    calibration = '{"logit_mean": 1, "logit_sigma": 2, "use_activation": false}'
    with Server(model, "--hf-overrides", overrides, "--pooler-config", calibration) as server:
        assert server.post("/classify", input="a")["data"][0]["probs"] == pytest.approx((np.array(logits) - 1) / 2)


@pytest.mark.parametrize(
    ("overrides", "template", "words"),
    [
        ({}, TEMPLATE, "method is missing"),
        ({"method": "from_2_way_softmax", "classifier_from_token": ["no", "y"]}, TEMPLATE, '"no", which is not one'),
        ({"method": "from_2_way_softmax"}, "{{ messages[0].content }}", "leaves out the document"),
    ],
)
def test_rerankers_that_cannot_work(model, overrides, template, words):
    assert words in refusal(
        "serve", model, "--hf-overrides", json.dumps(RERANKER | overrides), "--chat-template", template
    )


def test_a_cross_encoder_with_a_logit_score_and_its_own_template(tmp_path):
    call = {"method": "forward", "method_output_name": "logits"}
    transformer = {"transformer_task": "text-generation", "modality_config": {"text": call, "message": call}}
    transformer["processing_kwargs"] = {"chat_template": {"add_generation_prompt": True, "opener": "?"}}
    model = {"model_type": "CrossEncoder", "prompts": {"web": "Judge"}, "default_prompt_name": "web"}
    head = ("LogitScore", {"true_token_id": YES, "false_token_id": NO})
    with Server(saved(tmp_path, head, model=model, transformer=transformer)) as server:
        text = "<s>[system]Judge<|end|>[query]cup<|end|>[document]tea<|end|>[assistant]?"
        assert score(server) == probability_of_yes(text, add_special_tokens=False)


def test_the_default_prompt_is_read_and_may_be_left_out_of_the_mean(tmp_path):
    model = {"prompts": {"query": "Find:"}, "default_prompt_name": "query"}
    with Server(saved(tmp_path / "plain", MEAN)) as server:
        whole, prompt = vectors(server, ["Find:tea", "Find:"])
    with Server(saved(tmp_path / "included", MEAN, model=model)) as server:
        assert (vectors(server, "tea")[0] == whole).all()
    with Server(saved(tmp_path / "left out", ("Pooling", MEAN[1] | {"include_prompt": False}), model=model)) as server:
        assert vectors(server, "tea")[0] == pytest.approx((9 * whole - 6 * prompt) / 3, abs=1e-4)
        assert "must be text" in server.refused("/v1/embeddings", {"input": [5]})["message"]


def test_dimensions_need_a_matryoshka_model(tmp_path):
    folder = saved(tmp_path, MEAN, ("Normalize", {}))
    assert "Matryoshka" in refusal("plan", folder, "--pooler-config", '{"dimensions": 8}')
    with Server(folder) as server:
        assert "is_matryoshka" in server.refused("/v1/embeddings", {"input": "a", "dimensions": 8})["message"]
        whole = vectors(server, "a")[0]
    flags = ["--hf-overrides", '{"matryoshka_dimensions": [8, 16]}', "--pooler-config", '{"dimensions": 16}']
    with Server(folder, *flags) as server:
        assert vectors(server, "a")[0] == pytest.approx(whole[:16] / np.linalg.norm(whole[:16]), abs=1e-6)
        assert vectors(server, "a", dimensions=8).shape == (1, 8)
        assert "[8, 16]" in server.refused("/v1/embeddings", {"input": "a", "dimensions": 9})["message"]
    with Server(saved(tmp_path, MEAN, ("Normalize", {}), model={"truncate_dim": 8})) as server:
        assert (vectors(server, "a")[0] == whole[:8]).all() and score(server, "cup") == pytest.approx(1)


@pytest.mark.parametrize(
    ("modules", "files", "words"),
    [
        ([], {}, "lists no Pooling"),
        ([("Dense", {})], {}, "Dense"),
        ([MEAN, ("pylate.models.Dense.Dense", {})], {}, "pylate"),
        ([MEAN, ("Normalize", {"module_input_name": "token_embeddings"})], {}, "module_input_name"),
        ([MEAN], {"model": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ([MEAN], {"model": {"default_prompt_name": "web"}}, "default_prompt_name"),
        ([MEAN], {"transformer": {"transformer_task": "fill-mask"}}, "fill-mask"),
        ([MEAN], {"transformer": {"config_args": {"is_causal": False}}}, "config_args.is_causal"),
    ],
)
def test_saved_models_that_would_be_wrong(tmp_path, modules, files, words):
    assert words in refusal("plan", saved(tmp_path, *modules, **files))
