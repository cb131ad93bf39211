"""Embeddings and scores, against sentence-transformers itself. Two of the models come from the Hub."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from helpers import tiny
from helpers.harness import Server
from helpers.hf_models import SHAPE, randomized

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How deep is the lake?"
TEXTS = [
    "The lake reaches 1,642 metres at its deepest.",
    "Ein See ist ein Gewässer, und manche sind tief.",
    "Deep learning needs a lot of data.",
    "x",
    "Boats cross the lake in summer, and lorries in winter. " * 60,
]


def embeddings(server, texts=TEXTS):
    return np.array(
        [entry["embedding"] for entry in server.post("/v1/embeddings", input=texts, truncate_prompt_tokens=-1)["data"]]
    )


def cosines(ours, theirs):
    return (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)


def test_minilm_embeds_alike():
    with Server(EMBEDDER) as server:
        assert cosines(embeddings(server), SentenceTransformer(EMBEDDER).encode(TEXTS)).min() > 0.9999


def test_minilm_ranks_alike():
    theirs = CrossEncoder(RANKER).rank(QUERY, TEXTS)
    with Server(RANKER) as server:
        ours = server.post("/v1/rerank", query=QUERY, documents=TEXTS, truncate_prompt_tokens=-1)["results"]
    assert [entry["index"] for entry in ours] == [entry["corpus_id"] for entry in theirs]
    assert [entry["relevance_score"] for entry in ours] == pytest.approx([entry["score"] for entry in theirs], abs=0.03)


def test_models_that_the_library_has_saved_again_keep_their_length_and_activation(tmp_path):
    embedder = SentenceTransformer(EMBEDDER)
    ranker = CrossEncoder(RANKER)
    embedder.save(str(tmp_path / "embedder"))
    ranker.save(str(tmp_path / "ranker"))
    with Server(tmp_path / "embedder") as server:
        assert cosines(embeddings(server), embedder.encode(TEXTS)).min() > 0.9999
    with Server(tmp_path / "ranker") as server:
        score = server.post("/score", text_1=QUERY, text_2=TEXTS[0])["data"][0]["score"]
    assert score == pytest.approx(ranker.predict((QUERY, TEXTS[0])), abs=0.03)


def saved(kind, family, folder, **settings):
    config = transformers.AutoConfig.for_model(family, **SHAPE | {"head_dim": 16, "pad_token_id": tiny.EOS} | settings)
    model = randomized(kind.from_config(config))
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer(), pad_token="</s>").save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "modes"),
    [
        ("xlm-roberta", "cls"),
        ("bert", ["max", "weightedmean", "mean_sqrt_len_tokens"]),
        ("qwen3", "lasttoken"),
        ("llama", "mean"),
    ],
)
def test_pooling_files_are_followed(family, modes, tmp_path):
    saved(transformers.AutoModel, family, tmp_path / "base")
    pooling = Pooling(64, modes)
    modules = [
        Transformer(str(tmp_path / "base"), max_seq_length=200),
        pooling,
        Dense(pooling.get_embedding_dimension(), 40),
    ]
    model = SentenceTransformer(modules=modules + [Normalize()] * (family != "bert"))
    model.save(str(tmp_path / "model"))
    with Server(tmp_path / "model", "--max-num-batched-tokens", 70, "-tp", 2, "--max-model-len", 200) as server:
        assert embeddings(server) == pytest.approx(model.encode(TEXTS), abs=0.02)


@pytest.mark.parametrize("family", ["xlm-roberta", "bert", "qwen3"])
def test_classifiers_give_their_probabilities(family, tmp_path):
    model = saved(transformers.AutoModelForSequenceClassification, family, tmp_path, num_labels=3)
    tokens = list(range(5, 60))
    with Server(tmp_path) as server:
        ours = server.post("/classify", input=tokens)["data"][0]
        assert "warning" not in server.log()
    theirs = model(torch.tensor([tokens])).logits[0].softmax(-1)
    assert ours["probs"] == pytest.approx(theirs.tolist(), abs=0.003) and ours["label"] == f"LABEL_{theirs.argmax()}"
