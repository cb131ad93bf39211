"""A long text is tokenized in windows, and must get the tokens that the library gives for the whole."""

import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from helpers import texts, tiny
from helpers.harness import Server

SPLIT = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UNITS = ["a", "ab", "the", " ", "\n", " \n", "7", "123", "=", "é", "e\u0301", "日本", "😀", "<|end|>", "<|end|> ", "a "]
TRAINING = {"vocab_size": 600, "special_tokens": [*tiny.SPECIAL, "<unk>"], "show_progress": False}


def byte_level(split):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*split, pre_tokenizers.ByteLevel(not split, use_regex=not split)]
    )
    return tokenizer, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **TRAINING)


def sentencepiece_bpe():
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer, trainers.BpeTrainer(max_token_length=16, **TRAINING)


def unigram():
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer, trainers.UnigramTrainer(unk_token="<unk>", **TRAINING)


def word_piece():
    tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer, trainers.WordPieceTrainer(**TRAINING)


KINDS = {
    "GPT-2": lambda: byte_level([]),
    "Llama 3": lambda: byte_level([pre_tokenizers.Split(Regex(SPLIT), "isolated")]),
    "Llama 2": sentencepiece_bpe,
    "XLM-R": unigram,
    "BERT": word_piece,
}


def awkward(seed, prose):
    """Prose among runs of one thing, which may be longer than a window."""
    rng = random.Random(seed)
    text = ""
    while len(text) < 20_000:
        start = rng.randrange(len(prose))
        length = int(2 ** rng.uniform(0, 13))
        text += prose[start : start + length] if rng.random() < 0.4 else rng.choice(UNITS) * (length // 2 + 1)
    return text


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_tokens_of_the_whole(kind, tmp_path):
    prose = "".join(texts.articles(20))
    tokenizer, trainer = KINDS[kind]()
    tokenizer.train_from_iterator([*prose.splitlines(), *[unit * 9 for unit in UNITS] * 9], trainer)
    tiny.write(tmp_path, tiny.CONFIG | {"vocab_size": tokenizer.get_vocab_size()})
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with Server(tmp_path) as server:
        for seed in range(30):
            text = awkward(seed, prose)
            assert server.post("/tokenize", prompt=text)["tokens"] == tokenizer.encode(text).ids, seed
