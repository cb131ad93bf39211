"""GGUF files that llama.cpp's own package writes, against what it says that they hold."""

import itertools

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16

from helpers import gguf_converter, gguf_types, tiny
from helpers.harness import Server, evaluate, refusal, run

CONFIG = tiny.CONFIG | {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
BYTES = [tiny.tokenizer().id_to_token(token) for token in range(259)]


def byte_level(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(BYTES)
    writer.add_token_types([3] * 3 + [1] * 256)


def write(path, kinds="Q8_0", architecture="llama", vocabulary=byte_level, scaled=("F8_E4M3", "NVFP4"), **splitting):
    """The matrices take the `kinds` in turn. Returns the weights that the file stands for."""
    kinds = itertools.cycle(kinds.split())
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    rng = np.random.default_rng(2)
    weights = {}
    writer.add_context_length(512)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500.0)
    writer.add_bos_token_id(tiny.BOS)
    writer.add_eos_token_id(tiny.EOS)
    writer.add_chat_template(tiny.TEMPLATE)
    vocabulary(writer)
    for name, values in tiny.weights(CONFIG, np.float32).items():
        stored_name = NAMES.get_name(name, [".weight"])
        stored_kind = gguf_types.KINDS["F32" if values.ndim == 1 else next(kinds)]
        stored = gguf_types.quantize(values, stored_kind, rng)
        weights[name] = gguf_types.dequantize(stored, stored_kind)
        if stored_kind.name in scaled:
            scale = np.float32([rng.choice([0.5, 2.0])])
            weights[name] = weights[name] * scale
            writer.add_tensor(stored_name.replace(".weight", ".scale"), scale)
            writer.add_tensor(stored_name.replace(".weight", ".input_scale"), np.float32([7]))
        if "q_proj" in name or "k_proj" in name:
            stored = stored.reshape(-1, 2, 32, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(stored_name, stored, raw_dtype=stored_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def is_right(server, weights):
    return tiny.error(server.scores(tiny.TOKENS), tiny.scores(weights, CONFIG)) < 0.05


@pytest.mark.parametrize(
    "kinds",
    [
        "F16",
        "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q1_0 Q2_0",
        "Q2_K Q3_K Q4_K Q5_K Q6_K TQ1_0 TQ2_0",
        "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S",
        "IQ4_XS IQ4_NL MXFP4 BF16 NVFP4 F8_E4M3",
    ],
)
def test_each_type(tmp_path, kinds):
    weights = write(tmp_path / "a.gguf", kinds)
    with Server(tmp_path / "a.gguf", "-tp", 2) as server:
        assert is_right(server, weights) and "warning" not in server.log()
    # eval widens each weight to bf16, so one that is read wrongly changes the score's bits.
    dtype = np.float16 if kinds == "F16" else bfloat16
    widened = {name: values.astype(dtype) if values.ndim == 2 else values for name, values in weights.items()}
    (tmp_path / "page.txt").write_text("The wheel turns and the stones grind the grain.")
    actual, plain = (
        evaluate(model, "--data", f"wikitext={tmp_path / 'page.txt'}")["samples"]
        for model in [tmp_path / "a.gguf", tiny.write(tmp_path / "plain", CONFIG, widened)]
    )
    assert actual == plain


def test_the_tokenizer_and_template_are_the_files_own(tmp_path, server):
    write(tmp_path / "a.gguf")
    with Server(tmp_path, "--load-format", "gguf", "--quantization", "gguf") as actual:
        for body in [{"prompt": "It's 12345 é</s>"}, {"messages": [{"role": "user", "content": "Hi"}]}]:
            assert actual.post("/tokenize", **body)["tokens"] == server.post("/tokenize", **body)["tokens"]
        assert actual.post("/v1/completions", prompt="a", logit_bias={tiny.END: 100})["usage"]["completion_tokens"] == 1


def test_a_vocabulary_of_any_architecture_serves_as_a_tokenizer(tmp_path, model):
    pieces = [*tiny.SPECIAL, "▁", "a", "b", "ab"]
    writer = gguf.GGUFWriter(tmp_path / "vocab.gguf", "mpt")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_types([3] * 3 + [1] * 4)
    writer.add_token_scores([0.0] * len(pieces))
    gguf_converter.finish(writer, tmp_path / "vocab.gguf", {})
    with Server(model, "--tokenizer", tmp_path / "vocab.gguf") as server:
        tokens = server.post("/tokenize", prompt="aab", add_special_tokens=False)["tokens"]
        assert [pieces[token] for token in tokens] == ["▁", "a", "ab"]
    assert 'architecture "mpt" is not supported' in refusal("serve", tmp_path / "vocab.gguf")


def test_sentencepiece_joins_the_best_pair_first(tmp_path):
    pieces = [*tiny.SPECIAL, "▁", "a", "b", "c", "ab", "bc", "▁a", "<0xC3>", "<0xA9>"]

    def vocabulary(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(pieces)
        writer.add_token_types([3] * 3 + [1] * 7 + [6] * 2)
        writer.add_token_scores([0.0] * 7 + [-2.0, -1.0, -3.0, 0.0, 0.0])

    write(tmp_path / "a.gguf", vocabulary=vocabulary)
    with Server(tmp_path / "a.gguf") as server:
        tokens = server.post("/tokenize", prompt="abc abé")["tokens"]
        assert [pieces[token] for token in tokens] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
        assert server.post("/detokenize", tokens=tokens[1:])["prompt"] == "abc abé"


def test_parts_and_choosing_among_files(tmp_path):
    (tmp_path / "Q4_0").mkdir()
    weights = write(tmp_path / "Q4_0/tiny-Q4_0.gguf", "Q4_0", split_max_tensors=8)
    write(tmp_path / "tiny-Q8_0.gguf")
    (tmp_path / "mtp-tiny-Q8_0.gguf").touch()
    for name in [f"{tmp_path}:q4_0", tmp_path / "Q4_0/tiny-Q4_0-00002-of-00003.gguf"]:
        with Server(name) as server:
            assert is_right(server, weights)
    assert "gguf Q8_0" in run("check", f"{tmp_path}:Q8_0").stdout
    assert f"{tmp_path}:Q4_0" in refusal("plan", tmp_path) and "tiny-Q8_0" in refusal("plan", f"{tmp_path}:Q5_K")
    (tmp_path / "Q4_0/tiny-Q4_0-00003-of-00003.gguf").unlink()
    assert "lacks Q4_0/tiny-Q4_0-00003" in refusal("plan", f"{tmp_path}:Q4_0")


def test_a_file_with_any_name(tmp_path):
    write(tmp_path / "sha256-0a")
    assert "gguf Q8_0" in run("check", tmp_path / "sha256-0a").stdout


def test_refusals(tmp_path):
    path = tmp_path / "a.gguf"
    assert "no file" in refusal("plan", path)
    write(path, "Q4_0_4_4")
    assert "is Q4_0_4_4" in refusal("plan", path)
    write(path, "Q8_0", scaled=["Q8_0"])
    assert "q_proj.scale" in refusal("plan", path)
    write(path, architecture="rwkv7")
    assert '"rwkv7" is not supported' in refusal("plan", path)
    write(path, "F16")
    assert "is GGUF" in refusal("quantize", path, "--recipe", "int8_rowwise", "--output", tmp_path / "out")
    path.write_bytes(path.read_bytes()[:-99])
    assert "cut short" in refusal("plan", path)


def test_the_hub_gives_only_the_file_that_is_named(hub, tmp_path):
    write(tmp_path / "a.gguf")
    hub.files |= {"Q8_0/tiny-Q8_0.gguf": (tmp_path / "a.gguf").read_bytes(), "tiny-Q4_0.gguf": b"not read"}
    hub.allowance = 1 << 30
    flags = ["Once", "--temperature", 0, "--max-tokens", 8]
    expected = run("complete", tmp_path / "a.gguf", *flags).stdout
    for env in [hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}]:
        assert run("complete", "org/tiny:Q8_0", *flags, env=env).stdout == expected
    assert len(list((tmp_path / "hub/models--org--tiny/blobs").glob("*"))) == 1
