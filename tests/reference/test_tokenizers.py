"""Tokenizers without tokenizer.json, against transformers, mistral-common, SentencePiece and tiktoken."""

import base64
import io
import json
import random
import unicodedata
from functools import cache
from pathlib import Path

import mistral_common
import pytest
import sentencepiece
import tiktoken
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer
from transformers import AutoTokenizer

from helpers import tiny, vocabularies
from helpers.harness import Server
from helpers.vocabularies import write_json

MISTRAL_DATA = Path(mistral_common.__file__).parent / "data"
PARTS = [
    *"The mill's wheel DON'T turnsFast camelCase I'll 1234567 3.14 a/b // ... (x) é e\u0301 ﬁ Ⅻ ½".split(),
    *"水车 中文abc 日本語です мельница नमस्ते 🙂 \u00a0 \u3000 ▁ \x00".split(" "),
    *[" ", " ", " ", " ", "  ", " " * 7, " " * 19, "\n", "\r\n", "\n\n", "\t", "!\n/", "=" * 9],
]
# Text to learn tokens from, which stays the same as long as the pinned package does.
CORPUS = MISTRAL_DATA.with_name("tokens").joinpath("tokenizers/instruct.py").read_text().splitlines()


def texts(*special):
    """Random texts, of which one is tokenized in windows."""
    rng = random.Random(0)
    return ["".join(rng.choices([*PARTS, *special], k=k)) for k in [*range(1, 25), 1500]] + [" a", "a "]


def model(folder, model_type="llama", **files):
    """The tokenizer is in a folder of its own, so that its model type need not run."""
    tiny.write(folder / "model", tiny.CONFIG | {"vocab_size": 32768, "max_position_embeddings": 32768}, {})
    return write_json(folder / "tokenizer", config={"model_type": model_type}, **files)


def serve(folder):
    return Server(folder.with_name("model"), "--tokenizer", folder, "--load-format", "dummy", "--max-num-seqs", 1)


def compare(server, encode, decode, special=()):
    for text in texts(*special):
        # A prompt that begins with BOS gets no second one here.
        prompt = "." + text if text.lstrip().startswith(("<s>", "</s>", "<|begin")) else text
        expected = encode(prompt)
        assert server.post("/tokenize", prompt=prompt)["tokens"] == expected, prompt
        if decode:
            assert server.post("/detokenize", tokens=expected)["prompt"] == decode(expected)


def compare_with_transformers(folder, special, **files):
    reference = AutoTokenizer.from_pretrained(folder, **files)
    with serve(folder) as server:
        compare(server, reference.encode, reference.decode, special)


@cache
def trained(model_type, **options):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        model_type=model_type,
        vocab_size=700,
        user_defined_symbols=["<user>"],
        control_symbols=["<control>"],
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return file.getvalue()


def llama_like():
    return trained("bpe", byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False)


def listed(first, *tokens):
    return {"added_tokens_decoder": {first + index: token for index, token in enumerate(tokens)}}


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
ADDED = listed(700, {"content": "<new>", "special": True, "rstrip": True}, {"content": "wheel", "special": False})
SENTENCEPIECE = {
    "llama": (llama_like, "llama", {"tokenizer_config": LLAMA | ADDED | {"add_bos_token": True}}),
    "legacy": (
        llama_like,
        "llama",
        {
            "tokenizer_config": LLAMA | {"legacy": True, "add_eos_token": True, "eos_token": "</s>"},
            "special_tokens_map": {"eos_token": {"content": "<new>", "lstrip": True}, "pad_token": "<pad>"},
            "added_tokens": {"wheel": 700},
        },
    ),
    "no prefix": (
        llama_like,
        "llama",
        {"tokenizer_config": LLAMA | {"add_prefix_space": False, "additional_special_tokens": ["<new>"]}},
    ),
    "code llama": (llama_like, "llama", {"tokenizer_config": {"tokenizer_class": "CodeLlamaTokenizer"}}),
    "gemma": (llama_like, "gemma2", {"tokenizer_config": {"add_bos_token": True}}),
    "class ignored": (llama_like, "phi3", {"tokenizer_config": LLAMA | ADDED}),
    "class ignored, not legacy": (llama_like, "phi3", {"tokenizer_config": LLAMA | {"legacy": False}}),
    "unigram": (lambda: trained("unigram", byte_fallback=True), "llama", {"tokenizer_config": {}}),
    "xlm-roberta": (lambda: trained("unigram"), "xlm-roberta", {}),
}


@pytest.mark.parametrize("name", SENTENCEPIECE)
def test_sentencepiece_as_in_transformers(tmp_path, name):
    content, model_type, files = SENTENCEPIECE[name]
    folder = model(tmp_path, model_type, **files)
    (folder / ("sentencepiece.bpe.model" if name == "xlm-roberta" else "tokenizer.model")).write_bytes(content())
    compare_with_transformers(folder, ["<s>", "</s>", "<unk>", "<user>", "<control>", "<new>", "<pad>", "<mask>"])


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_a_class_of_the_models_own_is_sentencepiece_itself(tmp_path, model_type):
    config = {"tokenizer_class": "MillTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_mill.Mill", None]}}
    folder = model(tmp_path, tokenizer_config=config)
    (folder / "tokenizer.model").write_bytes(trained(model_type, byte_fallback=True))
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    with serve(folder) as server:
        compare(server, reference.encode, reference.decode, ["<user>"])


@cache
def byte_level():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS + PARTS * 3, 700, special_tokens=["<|endoftext|>"], show_progress=False)
    return tokenizer


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("opt", {"add_bos_token": True, "bos_token": "</s>", "add_prefix_space": True}),
        ("gpt_neox", {}),
        ("qwen2", {"tokenizer_class": "GPT2Tokenizer"} | ADDED),
        ("qwen3_5", {}),
        ("roberta", {}),
    ],
)
def test_vocab_and_merges(tmp_path, model_type, config):
    folder = model(tmp_path, model_type, tokenizer_config=config)
    vocab, merges = byte_level().save_model(str(folder))
    # Qwen3.5's class does not find these files by itself.
    files = {"vocab": vocab, "merges": merges} if model_type == "qwen3_5" else {}
    compare_with_transformers(folder, ["<|endoftext|>", "</s>", "<new>", "<|padding|>", "<mask>"], **files)


def test_wordpiece(tmp_path):
    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator(CORPUS, 400, show_progress=False)
    folder = model(tmp_path, "bert")
    tokenizer.save_model(str(folder))
    compare_with_transformers(folder, ["[SEP]", "[MASK]"])


@cache
def ranks():
    """The first ranks of a released vocabulary, and tokens that only some split patterns allow."""
    vocab = json.loads((MISTRAL_DATA / "tekken_240718.json").read_text())
    tokens = [base64.b64decode(token["token_bytes"]) for token in vocab["vocab"][:3000]]
    extra = [text.encode() for text in ["12", "123", "1234", "lC", "l's", "N'T", "文a", "\n/", "abc"]]
    return list(dict.fromkeys(tokens + extra)), vocab["config"]["pattern"]


def split_pattern(words, digits):
    return "|".join([*words, rf"\p{{N}}{{1,{digits}}}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)|\s+"])


SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
WORDS = [SUFFIX, LEAD + r"\p{L}+"]
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI = [r"\p{Han}+", f"{LEAD}{UPPER}*{LOWER}+{SUFFIX}?", f"{LEAD}{UPPER}+{LOWER}*{SUFFIX}?"]
# The file, the pattern, some special tokens with their places after the ranks, and the tokens before a text.
TIKTOKEN = {
    "PreTrainedTokenizerFast": ("tokenizer.model", WORDS, 3, {"<|begin_of_text|>": 0, "<|eot_id|>": 9}, [0]),
    "QWenTokenizer": ("qwen.tiktoken", WORDS, 1, {"<|im_end|>": 2, "<|extra_204|>": 207}, []),
    "HYTokenizer": ("hy.tiktoken", WORDS, 1, {"<|eos|>": 3, "<|extra_0|>": 5}, []),
    "ChatGLM4Tokenizer": ("tokenizer.model", WORDS, 3, {"<|user|>": 7}, [2, 4]),
    "TikTokenTokenizer": ("tiktoken.model", KIMI, 3, {"[EOS]": 1}, []),
}


@pytest.mark.parametrize("name", TIKTOKEN)
def test_tiktoken(tmp_path, name):
    file, words, digits, special, prefix = TIKTOKEN[name]
    tokens, _ = ranks()
    special = {token: len(tokens) + index for token, index in (special | {"<new>": 11}).items()}
    prefix = [len(tokens) + index for index in prefix]
    config = {"tokenizer_class": name} | listed(special["<new>"], {"content": "<new>", "special": True})
    folder = model(tmp_path, tokenizer_config=config)
    (folder / file).write_bytes(vocabularies.tiktoken_file(tokens))
    mergeable = {token: rank for rank, token in enumerate(tokens)}
    pattern = split_pattern(words, digits)
    reference = tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=mergeable, special_tokens=special)

    def encode(text):
        text = unicodedata.normalize("NFC", text) if file.endswith(".tiktoken") else text
        return prefix + reference.encode(text, allowed_special="all")

    with serve(folder) as server:
        compare(server, encode, None if prefix else reference.decode, special)


def call(call_id, city):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": f'{{"city":"{city}"}}'}}


def say(role, content, **fields):
    return {"role": role, "content": content} | fields


TOOLS = [{"type": "function", "function": {"parameters": {"type": "object"}, "name": "weather"}}]
TURNS = [say("user", "Hi  "), say("assistant", "Hello.  "), say("user", " Grind"), say("user", "it")]
PARTED = say("user", [{"type": "text", "text": text} for text in "ab"])
CHATS = [TURNS, [say("system", "Be brief."), say("system", "Be kind."), *TURNS], [PARTED], TURNS[1:]]
ONE_CALL = [
    say("assistant", None, tool_calls=[call("aaaaaaaa1", "Köln")]),
    say("tool", '{"sky":"grey"}', tool_call_id="aaaaaaaa1", name="weather"),
]
TWO_CALLS = [
    say("assistant", None, tool_calls=[call("bbbbbbbb1", "Oslo"), call("bbbbbbbb2", "Rome")]),
    say("tool", "sun", tool_call_id="bbbbbbbb2", name="weather"),
    say("tool", "7", tool_call_id="bbbbbbbb1", name="weather"),
]
MISTRAL = ["tokenizer.model.v1", "*.model.v2", "*.model.v3", "*.model.v7", "v3", "v7", "v11", "v13", "v15"]


@pytest.mark.parametrize("name", MISTRAL)
def test_mistrals_files_and_chat_formats(tmp_path, name):
    folder = model(tmp_path, "mistral")
    version = int(name.rpartition("v")[2])
    if "model" in name:
        path = folder / f"tokenizer.model.v{version}"
        path.write_bytes(next(MISTRAL_DATA.glob(name)).read_bytes())
    else:
        tokens, pattern = ranks()
        special = [token.value for token in SpecialTokens] if version > 7 else None
        tekken = vocabularies.tekken(tokens, special, 100, name, pattern)
        tekken["config"]["default_vocab_size"] -= 1
        if version == 15:
            effort = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
            tekken["model_settings_builder"] = {"reasoning_effort": effort}
        path = write_json(folder, tekken=tekken) / "tekken.json"
    reference = MistralTokenizer.from_file(path)
    inner = reference.instruct_tokenizer.tokenizer

    requests = [{"messages": messages} for messages in CHATS]
    if version >= 2:
        called = [TURNS[0], *ONE_CALL, *TURNS[1:], *(TWO_CALLS if version >= 3 else ONE_CALL)]
        requests.append({"messages": called, "tools": TOOLS})
    if version >= 13:
        requests.append({"messages": [TURNS[0], TURNS[1] | {"reasoning": "Hm."}, TURNS[2]]})
    if version >= 15:
        requests.append({"messages": TURNS, "reasoning_effort": "high"})
    with serve(folder) as server:
        compare(server, lambda text: inner.encode(text, True, False), None, ["[REFERENCE_DOC_1]"])
        for text in texts()[:25]:
            tokens = inner.encode(text, False, False)
            assert server.post("/detokenize", tokens=tokens)["prompt"] == inner.decode(tokens)
        for request in requests:
            expected = reference.encode_chat_completion(ChatCompletionRequest.from_openai(**request)).tokens
            tokens = server.post("/tokenize", **request)["tokens"]
            assert list(map(inner.id_to_piece, tokens)) == list(map(inner.id_to_piece, expected))
            assert tokens == expected
