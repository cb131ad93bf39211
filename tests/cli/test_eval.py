"""eval and compare."""

import json
import math
import re
import shutil

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from helpers import texts, tiny
from helpers.harness import Server, evaluate, refusal, run

TEXT = "The wheel turns and the stones grind the grain into flour for the village." * 9


def logprobs(report, task="wikitext"):
    return [sample.get("logprob") or sample["logprobs"] for sample in report["samples"][task]]


@pytest.fixture
def page(tmp_path):
    (tmp_path / "page.txt").write_text(TEXT)
    return ["--data", f"wikitext={tmp_path / 'page.txt'}"]


def test_a_document_is_scored_in_rolling_windows(model, page):
    tokens = [tiny.BOS, *tiny.tokenizer().encode(TEXT).ids]
    weights = tiny.weights()
    ends = [*range(101, len(tokens), 100), len(tokens)]
    pairs = zip([1, *ends], ends, strict=False)
    expected = sum(tiny.scores(weights, tokens=tokens[end - 101 : end])[start - end :].sum() for start, end in pairs)
    report = evaluate(model, *page, "--max-model-len", 100)
    assert report["counts"] == {"wikitext": {"items": 1, "tokens": len(tokens) - 1}}
    results = report["results"]["wikitext"]
    assert math.log(results["word_perplexity"]) == pytest.approx(-expected / len(TEXT.split()), rel=2e-4)
    assert results["bits_per_byte"] == pytest.approx(-expected / len(TEXT) / math.log(2), rel=2e-4)


def test_served_activations_give_the_servers_own_numbers(quantized, tmp_path):
    (tmp_path / "page.txt").write_text(TEXT[:400])
    flags = [quantized / "int8_rowwise", "--data", f"wikitext={tmp_path / 'page.txt'}"]
    with Server(flags[0]) as server:
        served = sum(server.scores([tiny.BOS, *tiny.tokenizer().encode(TEXT[:400]).ids]))
    assert logprobs(evaluate(*flags, "--activations", "served")) == [pytest.approx(served, abs=1e-4)]
    assert logprobs(evaluate(*flags)) != [pytest.approx(served, abs=1e-2)]


def test_accuracy_comes_with_its_standard_error_in_both_layouts(model, data, tmp_path):
    report = evaluate(model, *data[2:])
    right = [sample["choice"] == sample["answer"] for sample in report["samples"]["winogrande"]]
    assert report["results"] == {
        "winogrande": pytest.approx({"acc": np.mean(right), "acc_stderr": np.std(right, ddof=1) / len(right) ** 0.5})
    }

    def split(item):
        before, after = item["sentence"].split("_")
        contexts = [before + item["option1"], before + item["option2"]]
        return {"context_options": contexts, "continuation": after.strip(), "gold": int(item["answer"]) - 1}

    lines = "".join(json.dumps(split(item)) + "\r\n\r\n" for item in texts.choices())
    (tmp_path / "split.jsonl").write_bytes(lines.encode("utf-8-sig"))
    again = evaluate(model, "--data", f"winogrande={tmp_path / 'split.jsonl'}", "--limit", 5)
    assert again["samples"]["winogrande"] == report["samples"]["winogrande"][:5]

    rows = [texts.choices()[0].keys(), *(item.values() for item in texts.choices())]
    (tmp_path / "sheet.csv").write_bytes("".join(";".join(row) + "\r\n" for row in rows).encode("utf-8-sig"))
    assert evaluate(model, "--data", f"winogrande={tmp_path / 'sheet.csv'}")["samples"] == report["samples"]


def test_a_model_does_not_diverge_from_itself_and_does_from_another(model, outlier_model, data, tmp_path):
    same = evaluate(model, "--baseline", model, *data)["results"]
    assert [(task["kl_divergence"], task["top1_agreement"]) for task in same.values()] == [(0, 1), (0, 1)]
    other = evaluate(model, "--baseline", outlier_model, *data[:2])["results"]["wikitext"]
    assert other["kl_divergence"] > 0.3 and other["top1_agreement"] < 0.5
    wider = tiny.write(tmp_path / "wider", tiny.CONFIG | {"vocab_size": 300})
    assert "different vocabularies" in refusal("eval", model, "--baseline", wider, *data)


def test_data_comes_from_the_hub_as_parquet_and_then_from_its_cache(model, data, hub):
    def packed(records, compression):
        parquet.write_table(pa.Table.from_pylist(records), sink := pa.BufferOutputStream(), compression=compression)
        return sink.getvalue().to_pybytes()

    assert "--data wikitext=FILE" in refusal("eval", model, env=hub.env)
    pages = [{"page": page} for page in texts.articles()]
    hub.datasets = ["EleutherAI/wikitext_document_level", "allenai/winogrande"]
    hub.files = {
        "wikitext-2-raw-v1/wikitext-2-raw-v1-test.parquet": packed(pages, "snappy"),
        "wikitext-2-raw-v1/wikitext-2-raw-v1-train.parquet": b"",
        "winogrande_xl/validation-00000-of-00002.parquet": packed(texts.choices()[:7], "zstd"),
        "winogrande_xl/validation-00001-of-00002.parquet": packed(texts.choices()[7:], "gzip"),
    }
    expected = evaluate(model, *data)["samples"]
    assert evaluate(model, env=hub.env)["samples"] == expected
    assert evaluate(model, env=hub.env | {"HF_HUB_OFFLINE": "1"})["samples"] == expected


@pytest.mark.parametrize(
    ("task", "name", "content", "says"),
    [
        ("wikitext", "empty.txt", " \n", "nothing to score"),
        ("wikitext", "cut.parquet", "PAR1 and no more", "Parquet"),
        ("wikitext", "cut.jsonl", '{"page": "a"}\n{"page": ', "line 2"),
        ("winogrande", "prose.txt", "Some prose.", "JSON Lines"),
        (
            "winogrande",
            "test.jsonl",
            '\n\n{"sentence": "a _", "option1": "b", "option2": "c", "answer": ""}',
            "record 3",
        ),
    ],
)
def test_bad_data_is_named(model, tmp_path, task, name, content, says):
    (tmp_path / name).write_text(content)
    message = refusal("eval", model, "--data", f"{task}={tmp_path / name}")
    assert says in message and name in message


def test_a_quantization_that_was_only_declared_is_never_reported_as_one(outlier_model, quantized, data, tmp_path):
    fake = shutil.copytree(outlier_model, tmp_path / "fake")
    shutil.copy(quantized / "int8_rowwise/config.json", fake)
    assert "NOT quantized" in run("eval", fake, *data).stdout
    flags = ["--output", tmp_path / "out", "--prefill", "1x8:2", "--decode", "1x2:8", *data]
    assert "fake (NOT quantized)" in run("compare", outlier_model, "--recipes", fake, *flags).stdout


def test_compare_goes_on_past_a_failure_and_resumes(model, data, tmp_path):
    other = tiny.write(tmp_path / "<b>|other")
    out = tmp_path / "out"
    recipes = f"int8_rowwise,nvfp4,smoothquant_int8,{other}"
    args = ["compare", model, "--recipes", recipes, "--output", out, "--calibration-samples", 2, "--json", *data]
    first = json.loads(run(*args, "--decode", "2x32:512", status=1).stdout)
    assert first == json.loads((out / "results.json").read_text())
    assert first["workloads"] == {"prefill": "8x480:32", "decode": "2x32:480"}
    none, int8, failed, smooth, existing = first["rows"]
    assert failed["error"]["code"] == "bad-group-size" and failed["kl_divergence"] is None
    assert (none["kl_divergence"], none["decode_speedup"], existing["kl_divergence"]) == (0, 1, 0)
    assert int8["results"] == evaluate(out / "int8_rowwise", "--baseline", model, *data)["results"]
    assert int8["size_gb"] == (out / "int8_rowwise/model.safetensors").stat().st_size / 1e9
    assert int8["prefill_speedup"] == pytest.approx(
        int8["prefill_tokens_per_second"] / none["prefill_tokens_per_second"]
    )
    page = (out / "report.html").read_text()
    assert page.count("<svg") == 6 and not re.search("<b>|<script|https?:", page)
    assert r"\<b\>\|other" in (out / "report.md").read_text()

    assert json.loads(run(*args, "--decode", "2x32:512", status=1).stdout) == first
    (out / "int8_rowwise/model.safetensors").write_bytes((model / "model.safetensors").read_bytes())
    again = json.loads(run(*args, "--decode", "2x32:512", "--alpha", 0.9, status=1).stdout)["rows"]
    assert again[0] == none and again[3]["kl_divergence"] != smooth["kl_divergence"]
    assert again[1]["results"] == int8["results"] and again[1]["quantize_seconds"] != int8["quantize_seconds"]
    assert "no comparison wrote" in refusal("compare", model, "--output", tmp_path, *data)


def test_tokenizer_info_has_what_the_harness_reads(server):
    info = json.load(server.send("/tokenizer_info"))
    assert (info["bos_token"], info["chat_template"]) == ("<s>", tiny.TEMPLATE)


@pytest.mark.serial
def test_scoring_a_long_prompt_keeps_no_logits(tmp_path):
    config = tiny.CONFIG | {"vocab_size": 60_000, "max_position_embeddings": 4096, "tie_word_embeddings": True}
    with Server(tiny.write(tmp_path, config)) as server:
        server.scores([7] * 600)
        before = server.peak_bytes()
        assert len(server.scores([9] * 4000)) == 3999
        assert server.peak_bytes() - before < 4000 * 60_000 * 4 / 20


def test_wikitext_with_a_record_for_each_line_reads_as_articles(model, data, tmp_path):
    lines = "\n".join(texts.articles()).splitlines()
    path = texts.write_lines(tmp_path / "lines.jsonl", [{"text": line if line.strip() else ""} for line in lines])
    assert logprobs(evaluate(model, "--data", f"wikitext={path}"))[:4] == logprobs(evaluate(model, *data[:2]))[:4]
