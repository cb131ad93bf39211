"""Against transformers and lm-evaluation-harness themselves. These need the packages in requirements.txt."""

import json

import lm_eval
import numpy as np
import pytest
import torch
import transformers
from lm_eval.tasks.wikitext import preprocess_wikitext as wikitext
from lm_eval.tasks.winogrande import preprocess_winogrande as winogrande

from helpers import texts, tiny
from helpers.harness import RECIPES, Server, evaluate, run
from helpers.hf_models import gather_logprobs, hf_logprobs, hf_scores, load_quantized

SHAPE = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": 0}


@pytest.mark.parametrize("recipe", RECIPES)
def test_transformers_loads_each_recipe_and_finds_the_same_damage(quantized, outlier_model, recipe, tmp_path):
    pages = [page.translate(str.maketrans("", "", "=,.@()'\n")).strip()[:450] for page in texts.articles(64)]
    file = texts.write_lines(tmp_path / "pages.jsonl", [{"page": page} for page in pages])
    ours = evaluate(quantized / recipe, "--baseline", outlier_model, "--data", f"wikitext={file}")
    models = [load_quantized(quantized / recipe), load_quantized(outlier_model)]
    divergences = []
    errors = []
    for page, sample in zip(pages, ours["samples"]["wikitext"], strict=True):
        tokens = [tiny.BOS, *tiny.tokenizer().encode(page).ids]
        theirs, plain = (hf_logprobs(model, tokens) for model in models)
        divergences += (plain.exp() * (plain - theirs)).sum(-1).tolist()
        errors.append(abs(sample["logprob"] / gather_logprobs(theirs, tokens).sum() - 1))
    assert ours["results"]["wikitext"]["kl_divergence"] == pytest.approx(np.mean(divergences), rel=0.15)
    # Among outliers, a last bit decides which way an activation rounds. One page's score then moves by about 1e-3, as
    # transformers' own does with bf16 keys and values, so only the mean distance tells of the engine.
    is_chaotic = recipe in ["int8_rowwise", "float8_rowwise"]
    assert (np.mean(errors) if is_chaotic else max(errors)) < 2e-3


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_server_gives_transformers_logprobs(recipe, tmp_path):
    source = tiny.write(tmp_path / "source", tiny.EVEN)
    run("quantize", source, "--recipe", recipe, "--output", tmp_path / "out", "--calibration-samples", 2)
    with Server(tmp_path / "out") as server:
        ours = server.scores(tiny.TOKENS)
    # The server rounds activations in its own finer way. The test above covers the declared one.
    theirs = hf_scores(load_quantized(tmp_path / "out", rounds_activations=False))
    assert tiny.error(ours, theirs) < 0.04


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen2", {}), ("qwen3", {}), ("phi3", {}), ("gemma2", {"tie_word_embeddings": True})]
)
def test_smoothing_keeps_the_function_of_other_families(family, settings, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SHAPE, **settings)
    )
    for name, values in model.named_parameters():
        values.data = torch.randn_like(values) * (0.12 if values.dim() == 2 else 0.3)
        values.data += "norm" in name and family != "gemma2"
    model.bfloat16().save_pretrained(tiny.write(tmp_path / "source", tensors={}))
    flags = ["--recipe", "smoothquant_int8", "--alpha", 0.8, "--calibration-samples", 2, "--output", tmp_path / "out"]
    run("quantize", tmp_path / "source", *flags)
    before, after = (hf_scores(load_quantized(tmp_path / name)) for name in ["source", "out"])
    assert tiny.error(after, before) < 0.04


def run_lm_eval(folder, **model):
    def task(name, records, **rest):
        files = {"test": str(texts.write_lines(folder / f"{name}.jsonl", records))}
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(folder)}}
        return {"task": name, "test_split": "test", **source, **rest}

    tasks = [
        task(
            "pages",
            [{"page": page} for page in texts.articles()],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target=wikitext.wikitext_detokenizer,
            process_results=wikitext.process_results,
            metric_list=[{"metric": name} for name in ["word_perplexity", "byte_perplexity", "bits_per_byte"]],
        ),
        task(
            "blanks",
            texts.choices(),
            output_type="multiple_choice",
            metric_list=[{"metric": "acc"}],
            **{name: getattr(winogrande, name) for name in ["doc_to_text", "doc_to_target", "doc_to_choice"]},
        ),
    ]
    return lm_eval.simple_evaluate(tasks=tasks, **model)


def assert_same_scores(theirs, ours, rel):
    choices = [[answer[0] for answer in sample["filtered_resps"]] for sample in theirs["samples"]["blanks"]]
    assert np.array(choices) == pytest.approx(
        np.array([s["logprobs"] for s in ours["samples"]["winogrande"]]), abs=0.15
    )
    for metric in ["word_perplexity", "byte_perplexity", "bits_per_byte"]:
        expected = np.log(theirs["results"]["pages"][f"{metric},none"])
        assert np.log(ours["results"]["wikitext"][metric]) == pytest.approx(expected, rel=rel)


@pytest.fixture
def eval_model(tmp_path):
    folder = tiny.write(tmp_path / "model", tiny.CONFIG | {"max_position_embeddings": 2048})
    # With a remote tokenizer the harness takes a BOS whose id is 0 for none.
    settings = {"bos_token": "<|end|>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_eval_scores_as_the_harness_does(eval_model, data, tmp_path):
    arguments = {"pretrained": str(eval_model), "dtype": "float32", "max_length": 200}
    theirs = run_lm_eval(tmp_path, model="hf", model_args=arguments, device="cpu")
    assert_same_scores(theirs, evaluate(eval_model, *data, "--max-model-len", 200), rel=1e-4)


def test_the_harness_scores_the_server(eval_model, data, tmp_path):
    with Server(eval_model) as server:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        arguments = {"model": str(eval_model), "base_url": url, "tokenizer_backend": "remote"}
        theirs = run_lm_eval(tmp_path, model="local-completions", model_args=arguments | {"max_length": 2048})
    # With a remote tokenizer the harness adds no special tokens.
    tokenizer_json = json.loads((eval_model / "tokenizer.json").read_text()) | {"post_processor": None}
    (eval_model / "tokenizer.json").write_text(json.dumps(tokenizer_json))
    assert_same_scores(theirs, evaluate(eval_model, *data), rel=1e-6)
