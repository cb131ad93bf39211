"""A tiny BERT, and embeddings from a server."""

import numpy as np

from helpers import tiny

TEXTS = ["one", "two words", "A longer text, which takes several blocks of the cache. " * 3]
ENCODER = {"model_type": "bert", "vocab_size": 259, "hidden_size": 48, "num_attention_heads": 3, "num_hidden_layers": 2}
ENCODER |= {"intermediate_size": 80, "max_position_embeddings": 200}


def encoder(folder, **settings):
    return tiny.write(folder, ENCODER | settings, tensors={}), "--load-format", "dummy"


def vectors(server, texts=TEXTS, **fields):
    return np.array(
        [entry["embedding"] for entry in server.post("/v1/embeddings", input=texts, **fields)["data"]], np.float32
    )
