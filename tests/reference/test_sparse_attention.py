"""Sparse attention against transformers, on a prompt of which each indexer keeps about an eighth."""

import numpy as np
import pytest

from helpers import hybrids, tiny
from helpers.harness import Server
from helpers.hf_models import hf_scores

PROMPT = np.random.default_rng(1).integers(3, 259, 200).tolist()
QSA = {"indexer_n_heads": 16, "indexer_head_dim": 24, "indexer_budget": 24, "indexer_compress_ratio": 3}
# Each model has one indexer. Two keys of nearly equal scores may change places in a bfloat16 cache, and a second
# indexer would magnify that, as it does in transformers itself.
ONE_LAYER = {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}
# The key that says how much an indexer keeps, and any further settings.
INDEXERS = {
    "deepseek_v32": ("index_topk", ONE_LAYER),
    "glm_moe_dsa": ("index_topk", {}),
    "glm5_next": ("index_topk", {}),
    "deepseek_v4": ("index_topk", {}),
    "minimax_m3_vl_text": ("index_topk_blocks", ONE_LAYER | {"layer_types": ["indexed_attention"]}),
    "qwen4_text": ("indexer_budget", QSA),
}
# Chunks end within blocks of keys.
FLAGS = ["--max-num-batched-tokens", 37]


def generate(server):
    """The tokens and logprobs of the prompt, and of those that are decoded after it."""
    body = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    choice = server.post("/v1/completions", prompt=PROMPT, echo=True, **body)["choices"][0]
    return PROMPT + choice["token_ids"], choice["logprobs"]["token_logprobs"][1:]


@pytest.mark.parametrize("family", INDEXERS)
def test_an_indexer_drops_the_keys_that_transformers_drops(family, tmp_path):
    top_k_key, settings = INDEXERS[family]
    model = hybrids.save(tmp_path, family, **settings)
    with Server(tmp_path, *FLAGS) as server:
        tokens, logprobs = generate(server)
        assert "warning" not in server.log()
    expected = hf_scores(model, tokens)
    decoded = slice(len(PROMPT), None)
    assert tiny.error(logprobs, expected) < 0.01
    assert tiny.error(logprobs[decoded], expected[decoded]) < 0.01

    with Server(tmp_path, "--max-num-batched-tokens", 64, "-tp", 2) as server:
        assert generate(server) == (tokens, logprobs)

    hybrids.write_config(tmp_path, family, **settings | {top_k_key: 240})
    with Server(tmp_path, *FLAGS) as server:
        with_all_keys = server.scores(tokens)
    # The first tokens have no keys to drop.
    assert tiny.error(with_all_keys[:20], expected[:20]) < 0.01
    assert tiny.error(with_all_keys[decoded], expected[decoded]) > 0.05
