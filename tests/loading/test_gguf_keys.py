"""GGUF's keys that change the answer, as llama.cpp reads them."""

import gguf
import numpy as np
import pytest

from helpers import tiny
from helpers.harness import Server, refusal, served_scores
from helpers.pooling import vectors

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
TOKENS = [tiny.tokenizer().id_to_token(token) for token in range(259)]
NORMS = {f"model.layers.{n}.self_attn.{x}_norm.weight": np.ones(16, np.float32) for n in range(2) for x in "qk"}
WEIGHTS = tiny.weights(dtype=np.float32) | NORMS
CONFIG = tiny.CONFIG | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 16}
SIZES = {"context_length": 512, "embedding_length": 96, "feed_forward_length": 200, "block_count": 2}
SIZES |= {"attention.head_count": 6, "attention.head_count_kv": 2}
SIZES |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500.0}


def write(folder, keys, tensors=None, renamed=None):
    """A Qwen3. Keys that begin with a dot follow the architecture's name."""
    writer = gguf.GGUFWriter(folder / "a.gguf", "qwen3")
    tokens = [(renamed or {}).get(token, text) for token, text in enumerate(TOKENS)]
    vocabulary = {"model": "gpt2", "pre": "llama-bpe", "tokens": tokens, "token_type": [3] * 3 + [1] * 256}
    vocabulary |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    defaults = {f".{key}": value for key, value in SIZES.items()}
    defaults |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    for key, value in (defaults | keys).items():
        full_key = f"qwen3{key}" if key.startswith(".") else key
        writer.add_key_value(full_key, value, gguf.GGUFValueType.get_type(value))
    named = {NAMES.get_name(name, [".weight"]): values for name, values in WEIGHTS.items()}
    for name, values in (named | (tensors or {})).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "a.gguf"


def test_an_embedder_pools_as_it_says_and_appends_its_end_token(tmp_path):
    folder = tiny.write(tmp_path / "plain", CONFIG, WEIGHTS)
    with Server(folder, "--runner", "pooling", "--pooler-config", '{"pooling_type": "MEAN"}') as server:
        expected = vectors(server, "tea</s>")
    with Server(write(tmp_path, {".pooling_type": 1, "tokenizer.ggml.add_eos_token": True})) as server:
        assert (vectors(server, "tea") == expected).all()


def test_a_reranker_scores_with_its_head_and_template(tmp_path):
    head = np.random.default_rng(0).normal(0, 0.1, (2, 96)).astype(np.float32)
    keys = {".pooling_type": 4, "tokenizer.chat_template.rerank": "Q{query}D{document}?"}
    path = write(tmp_path, keys, {"cls.output.weight": head})
    with Server(path, "--convert", "embed") as server:
        logits = head @ vectors(server, "Q{document}Dtea?", use_activation=False, add_special_tokens=False)[0]
    with Server(path) as server:
        [result] = server.post("/v1/rerank", query="{document}", documents=["tea"])["results"]
    assert result["relevance_score"] == pytest.approx(np.exp(logits[0]) / np.exp(logits).sum(), abs=1e-5)


def test_tokens_get_their_roles_by_their_text_and_the_models_name(tmp_path):
    keys = {"general.name": "Phi-3", "tokenizer.ggml.suppress_tokens": [7]}
    with Server(write(tmp_path, keys, renamed={5: "<|eot_id|>", 6: "<|file_sep|>"})) as server:

        def sampled(bias):
            body = {"prompt": "a", "max_tokens": 2, "logit_bias": bias, "return_token_ids": True}
            return server.post("/v1/completions", **body)["choices"][0]["token_ids"]

        assert [sampled({5: 100}), sampled({6: 100}), sampled({7: 100, 8: 60})] == [[5], [6], [8, 8]]
        assert server.post("/tokenize", prompt="<|end|>\n<|eot_id|>")["tokens"] == [tiny.BOS, tiny.END, 5]


def test_a_suffix_is_framed_by_the_tokens_that_the_file_names(tmp_path):
    keys = {f"tokenizer.ggml.{role}_token_id": token for role, token in [("fim_pre", 5), ("suffix", 6), ("fim_mid", 7)]}
    keys["tokenizer.ggml.suppress_tokens"] = [-1, 100_000]
    with Server(write(tmp_path, keys, renamed={5: "<a>", 6: "<b>", 7: "<c>", 8: "<|fim_prefix|>"})) as server:
        [choice] = server.post("/v1/completions", prompt="x", suffix="y", return_token_ids=True)["choices"]
    assert choice["prompt_token_ids"] == [tiny.BOS, 5, TOKENS.index("x"), 6, TOKENS.index("y"), 7]


def test_an_older_files_rope_factor_is_linear(tmp_path):
    scaled = CONFIG | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    expected = served_scores(tiny.write(tmp_path / "plain", scaled, WEIGHTS))
    assert served_scores(write(tmp_path, {".rope.scale_linear": 2.0})) == expected


@pytest.mark.parametrize(
    "keys",
    [
        {".attention.causal": False},
        {".attention.value_length": 8},
        {".pooling_type": 4},
        {".pooling_type": 0},
        {".rope.scaling.type": "longrope"},
    ],
)
def test_keys_that_are_refused_by_name(tmp_path, keys):
    [key] = keys
    assert key[1:] in refusal("plan", write(tmp_path, keys), "--runner", "pooling")
