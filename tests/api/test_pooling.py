"""Embeddings, scores and rankings."""

import base64
import json

import numpy as np
import pytest

from helpers import tiny
from helpers.harness import Server, refusal, run
from helpers.pooling import TEXTS, encoder, vectors


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    flags = encoder(tmp_path_factory.mktemp("bert"), is_matryoshka=True)
    with Server(*flags, "--pooler-config", '{"pooling_type": "MEAN"}') as running:
        yield running


def test_openais_client_gets_the_same_bits_in_any_company(embedder):
    reply = embedder.openai().embeddings.create(model="", input=TEXTS * 30)
    alone = np.concatenate([vectors(embedder, text) for text in TEXTS])
    assert (np.array([entry.embedding for entry in reply.data], np.float32) == np.tile(alone, (30, 1))).all()
    assert reply.usage.prompt_tokens == 30 * sum(len(text) + 1 for text in TEXTS)
    assert np.linalg.norm(alone, axis=1) == pytest.approx(1) and alone[0] @ alone[1] < 0.999
    assert (vectors(embedder, tiny.tokenizer().encode("one").ids) == alone[:1]).all()


def test_dimensions_are_cut_before_they_are_normalized(embedder):
    raw = vectors(embedder, use_activation=False)[:, :10]
    assert vectors(embedder, dimensions=10) == pytest.approx(raw / np.linalg.norm(raw, axis=1, keepdims=True), abs=1e-6)


def test_a_cut_keeps_the_special_tokens(embedder):
    assert (vectors(embedder, "one two", truncate_prompt_tokens=4) == vectors(embedder, "one")).all()
    assert (
        vectors(embedder, "one two", truncate_prompt_tokens=4, truncation_side="left") == vectors(embedder, "two")
    ).all()


def test_an_embedder_ranks_by_cosine(embedder):
    cosines = vectors(embedder) @ vectors(embedder, "two")[0]
    scores = [entry["score"] for entry in embedder.post("/score", text_1="two", text_2=TEXTS)["data"]]
    assert scores == pytest.approx(cosines, abs=1e-6)
    ranked = embedder.post("/v1/rerank", query="two", documents=[{"text": text} for text in TEXTS], top_n=2)["results"]
    assert [entry["document"]["text"] for entry in ranked] == [TEXTS[index] for index in np.argsort(-cosines)[:2]]


def test_queries_and_documents_are_cut_between_characters(embedder):
    def scores(query, documents, **limits):
        return [entry["score"] for entry in embedder.post("/score", text_1=query, text_2=documents, **limits)["data"]]

    documents = ["green tea " * 2000, "abcd€", "tea"]
    cut = scores("two words", documents, max_tokens_per_query=3, max_tokens_per_doc=5)
    assert cut == scores("two", ["green", "abcd", "tea"], max_tokens_per_query=0, max_tokens_per_doc=4096)
    results = embedder.post("/v1/rerank", query="a", documents=documents[:1], max_tokens_per_doc=5)["results"]
    assert results[0]["document"]["text"] == documents[0]


def test_a_ranking_has_cohere_s_meta(embedder):
    reply = embedder.post("/v2/rerank", query="a", documents=["b"] * 101, top_n=1, return_documents=False)
    assert reply["meta"] == {"billed_units": {"search_units": 2}, "tokens": {"input_tokens": 204, "output_tokens": 0}}
    assert set(reply["results"][0]) == {"index", "relevance_score"}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {}, "input must be"),
        ("/v1/embeddings", {"messages": []}, "at least 1 message"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "a" * 200}]}, "input 0 has 208"),
        ("/v1/embeddings", {"input": []}, "from 1 to 16384 inputs"),
        ("/v1/embeddings", {"input": ["a", "b" * 200]}, "input 1 has 201"),
        ("/v1/embeddings", {"input": [259]}, "from 0 to 258"),
        ("/v1/embeddings", {"input": ["a"] * 16385}, "16384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 49}, "from 1 to 48"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "float or base64"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "one for each query"),
        ("/v1/rerank", {"query": "a", "documents": []}, "from 1 to"),
        ("/v1/rerank", {"query": "a", "documents": "b", "max_tokens_per_doc": -1}, "at least 0"),
        ("/pooling", {"input": "a", "task": "token_classify"}, "embed or token_embed for this model"),
        ("/pooling", {"input": "a", "task": "plugin"}, "task must be embed, classify,"),
        ("/pooling", {"input": ["a" * 199] * 900, "task": "token_embed"}, "at most 174762 tokens"),
        ("/classify", {"input": "a"}, "no classifier"),
        ("/v1/completions", {"prompt": "a"}, "does not generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "does not generate"),
    ],
)
def test_refusals(embedder, path, body, words):
    assert words in embedder.refused(path, body)["message"]


def test_a_decoder_embeds_only_when_asked_and_then_shares_prefixes(server, model):
    assert "--runner pooling" in server.refused("/v1/embeddings", {"input": "a"})["message"]
    with (
        Server(model, "--runner", "pooling") as whole,
        Server(model, "--task", "embed", "--max-num-batched-tokens", 7, "-tp", 2) as cut,
    ):
        assert (vectors(whole) == vectors(cut)).all() and (vectors(whole) == vectors(cut)).all()


def test_a_cross_encoder_scores_in_a_batch_file(tmp_path):
    flags = encoder(tmp_path, architectures=["BertForSequenceClassification"], num_labels=1)
    bodies = {"/v1/score": {"text_1": "a", "text_2": TEXTS[:2]}, "/v1/rerank": {"query": "a", "documents": TEXTS[:2]}}
    (tmp_path / "in").write_text(
        "\n".join(json.dumps({"custom_id": url, "url": url, "body": bodies[url]}) for url in bodies)
    )
    run("run-batch", *flags, "-i", tmp_path / "in", "-o", tmp_path / "out")
    scored, ranked = (json.loads(line)["response"]["body"] for line in (tmp_path / "out").read_text().splitlines())
    scores = sorted((entry["score"] for entry in scored["data"]), reverse=True)
    assert scores == [entry["relevance_score"] for entry in ranked["results"]] and 0 < scores[1] < scores[0] < 1


def test_what_cannot_work_is_refused_by_the_plan(tmp_path):
    flags = encoder(tmp_path)
    assert "cannot generate" in refusal("plan", *flags, "--runner", "generate")
    assert "pipeline stages" in refusal("plan", *flags, "-pp", 2)
    assert "CLS, MEAN or LAST" in refusal("plan", *flags, "--pooler-config", '{"pooling_type": "ALL"}')
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.LSTM", "path": "1"}]')
    assert "LSTM" in refusal("plan", *flags)


def test_a_reply_of_too_many_numbers_is_refused(tmp_path):
    with Server(*encoder(tmp_path, hidden_size=768)) as server:
        assert "at most 10922 inputs" in server.refused("/v1/embeddings", {"input": ["a"] * 11000})["message"]


def test_a_decoder_that_looks_both_ways_is_refused(model):
    assert "is_causal" in refusal("plan", model, "--runner", "pooling", "--hf-overrides", '{"is_causal": false}')


def test_conversations_are_embedded_through_the_chat_template(embedder):
    def embedded(**fields):
        return [entry["embedding"] for entry in embedder.post("/v1/embeddings", **fields)["data"]]

    tea, cup = ([{"role": "user", "content": content}] for content in ["tea", [{"type": "text", "text": "cup"}]])
    texts = embedded(input=["[user]tea<|end|>", "[user]cup<|end|>", "[user]tea<|end|>[assistant]?", "[user]"])
    assert embedded(messages=tea) == embedded(input=tea) == texts[:1]
    assert embedded(messages=[tea, cup]) == embedded(input=[tea, cup]) == texts[:2]
    assert embedded(messages=tea, add_generation_prompt=True, chat_template_kwargs={"opener": "?"}) == texts[2:3]
    assert embedded(messages=tea, truncate_prompt_tokens=7) == texts[3:]
    reply = embedder.send("/v1/embeddings", {"messages": [tea, cup], "chat_template_kwargs": {"unread": 1}})
    assert reply.getheader("x-tokenmill-ignored-fields") == "chat_template_kwargs.unread"
    assert embedder.refused("/v1/embeddings", {"input": [tea, [{"content": "a"}]]})["param"] == "input[1][0].role"


def pooled(server, texts=TEXTS, **fields):
    return [np.array(entry["data"], np.float32) for entry in server.post("/pooling", input=texts, **fields)["data"]]


def test_the_tokens_vectors_are_those_that_are_pooled(embedder):
    assert (np.array(pooled(embedder)) == vectors(embedder)).all()
    raw = pooled(embedder, task="token_embed", use_activation=False)
    assert [rows.shape for rows in raw] == [(len(text) + 1, 48) for text in TEXTS]
    means = np.array([rows.mean(axis=0) for rows in raw])
    assert means == pytest.approx(vectors(embedder, use_activation=False), abs=1e-5)
    (cut,) = pooled(embedder, "one", task="token_embed", dimensions=8)
    assert cut == pytest.approx(raw[0][:, :8] / np.linalg.norm(raw[0][:, :8], axis=1, keepdims=True), abs=1e-6)
    reply = embedder.post("/pooling", input="one", task="token_embed", dimensions=8, encoding_format="base64")
    assert base64.b64decode(reply["data"][0]["data"]) == cut.tobytes()


def test_a_decoder_gives_every_token_despite_chunks_and_cached_prefixes(model):
    flags = ["--runner", "pooling", "--max-num-batched-tokens", 7, "--pooler-config", '{"task": "token_embed"}']
    with Server(model, *flags) as server:
        last_tokens = vectors(server, [tiny.TOKENS[:length] for length in (1, 40, 70)])
        (rows,) = pooled(server, tiny.TOKENS)
        assert len(rows) == 70 and (rows[[0, 39, 69]] == last_tokens).all()


def test_a_classifier_labels_each_token(tmp_path):
    with Server(*encoder(tmp_path, architectures=["BertForSequenceClassification"], num_labels=3)) as server:
        (probs,) = pooled(server, "one")
        (rows,) = pooled(server, "one", task="token_classify")
        assert rows.shape == (4, 3) and (rows[0] == probs).all() and (rows[1] != probs).any()
        reply = server.post("/classify", messages=[{"role": "user", "content": "a"}])
        assert reply["data"][0]["probs"] == pooled(server, "[user]a<|end|>")[0].tolist()
