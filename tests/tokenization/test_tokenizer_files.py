"""Tokenizers without tokenizer.json. tests/reference compares their ids with the libraries'."""

import json

import pytest

from helpers import stand_in_hub, tiny
from helpers.harness import Server, run
from helpers.vocabularies import BYTES, sentencepiece_file, tekken, tiktoken_file

VOCAB = json.dumps({"a": 3, "b": 4, "ab": 5})
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}
OWN = {"tokenizer_class": "MillTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_mill.MillTokenizer", None]}}


def write(folder, files, config):
    (tiny.write(folder, tiny.EVEN) / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "{{ messages[0].content }}"}))
    for name, content in files.items():
        content = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.mark.parametrize(
    ("files", "config", "text", "tokens"),
    [
        ({"tokenizer.model": sentencepiece_file()}, LLAMA, "a a", [3, 3]),
        ({"vocab.json": VOCAB, "merges.txt": "#version: 0.2\r\na b\r\n"}, GPT2, "abb", [5, 4]),
        ({"qwen.tiktoken": tiktoken_file([*BYTES, b"ab"])}, {}, "abb", [256, 98]),
        ({"tekken.json": tekken(BYTES, ["<unk>", "<s>", "</s>"], 3)}, {}, "a", [100]),
    ],
    ids=["sentencepiece", "merges", "tiktoken", "tekken"],
)
def test_from_the_hub_through_quantize_to_a_structured_chat(tmp_path, files, config, text, tokens):
    source = write(tmp_path / "model", files | {"spiece.model": "junk"} if "tekken.json" in files else files, config)
    with stand_in_hub.serving(source, tmp_path) as hub:
        run("complete", "org/tiny", "a", "--max-tokens", 1, env=hub.env)
        run("check", "org/tiny", env=hub.env | {"HF_HUB_OFFLINE": "1"})
        assert not any("spiece" in request.path for request in hub.requests)
        run("quantize", "org/tiny", "--recipe", "int8_rowwise", "--output", tmp_path / "out", env=hub.env)
    messages = [{"role": "user", "content": text}]
    with Server(tmp_path / "out") as server:
        assert server.post("/tokenize", messages=messages)["tokens"] == tokens
        reply = server.post("/v1/chat/completions", messages=messages, structured_outputs={"choice": [text]})
        assert reply["choices"][0]["message"]["content"] == text


def edited_tekken(**config):
    file = tekken()
    return {"tekken.json": file | {"config": file["config"] | config}}


BAD = {
    "no SentencePiece model": ({"tokenizer.model": sentencepiece_file()[:18]}, LLAMA),
    "ends before": ({"tokenizer.model": sentencepiece_file()[:-4]}, LLAMA),
    "twice": ({"tokenizer.model": sentencepiece_file() * 2}, LLAMA),
    "other than bpe and unigram": ({"tokenizer.model": sentencepiece_file(4)}, LLAMA),
    "T5Tokenizer": ({"spiece.model": sentencepiece_file(1)}, {"tokenizer_class": "T5Tokenizer"}),
    "must be an id": ({"tokenizer.model": sentencepiece_file()}, {"added_tokens_decoder": {"4000000000": "a"}}),
    "leave out the id 6": ({"tokenizer.model": sentencepiece_file(1), "added_tokens.json": {"b": 7}}, {}),
    "git lfs pull": ({"tokenizer.model": "version https://git-lfs.github.com/spec/v1"}, LLAMA),
    "no merges.txt": ({"vocab.json": VOCAB}, GPT2),
    "vocab.json cannot be read": ({"vocab.json": "[]", "merges.txt": ""}, GPT2),
    "line 2 does not join": ({"vocab.json": VOCAB, "merges.txt": "a b\nb a"}, GPT2),
    "how a text is split": ({"vocab.json": VOCAB, "merges.txt": ""}, {}),
    "MillTokenizer": ({"tiktoken.model": tiktoken_file(BYTES)}, OWN),
    "line 257 is not": ({"tokenizer.model": tiktoken_file(BYTES) + b"YWI="}, {}),
    "lacks the byte 0xff": ({"tiktoken.model": tiktoken_file(BYTES[:-1])}, {}),
    "two tokens have the id 0": ({"tiktoken.model": tiktoken_file(BYTES) + b"YWI= 0"}, {}),
    "missing field": ({"tekken.json": {}}, {}),
    "default_vocab_size of 9": (edited_tekken(default_vocab_size=9), {}),
    "its version": (edited_tekken(version="new"), {}),
    "tekken.json cannot be read": (edited_tekken(pattern="("), {}),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, words):
    report = json.loads(run("check", write(tmp_path, *BAD[words]), "--json", status=1).stdout)
    assert [words in finding["message"] for finding in report["findings"]] == [True]


def test_an_added_letter_is_not_taken_for_a_byte(tmp_path):
    """As in DeepSeek-Coder. `ä` also stands for a byte that begins 中."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["ö", "ä", "café"])
    tokenizer.save(str(tiny.write(tmp_path, tiny.CONFIG | {"vocab_size": 260}) / "tokenizer.json"))
    with Server(tmp_path) as server:
        tokens = server.post("/tokenize", prompt="schön 中 café", add_special_tokens=False)["tokens"]
        assert server.post("/detokenize", tokens=tokens)["prompt"] == "schön 中 café"
        bias = {tokenizer.token_to_id("ö"): 100}
        assert server.post("/v1/completions", prompt="a", max_tokens=2, logit_bias=bias)["choices"][0]["text"] == "öö"
