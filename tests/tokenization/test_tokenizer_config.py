"""What tokenizer_config.json changes in tokenizer.json, as in transformers 5."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers

from helpers import tiny
from helpers.harness import Server

FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def write(folder, tokenizer=None, **settings):
    tiny.write(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def names(folder, **body):
    with Server(folder) as server:
        return server.post("/tokenize", add_special_tokens=False, return_token_strs=True, **body)["token_strs"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"added_tokens_decoder": {"1": FLAGS | {"content": "</s>", "rstrip": True}}}, ["a", "</s>", "b", "c"]),
        ({"split_special_tokens": True}, [*"a</s>Ġbc"]),
        ({"additional_special_tokens": ["bc"]}, ["a", "</s>", "Ġ", "bc"]),
        ({"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}, ["Ġ", "a", "</s>", "Ġ", "b", "c"]),
    ],
)
def test_byte_level(tmp_path, settings, expected):
    assert names(write(tmp_path, **settings), prompt="a</s> bc") == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "▁ a </s> a"), ({"legacy": True}, "▁ a </s> ▁ a"), ({"add_prefix_space": False}, "a </s> a")],
)
def test_llamas_spaces(tmp_path, settings, expected):
    tokenizer = Tokenizer(models.BPE({"</s>": 0, "▁": 1, "a": 2}, []))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    folder = write(tmp_path, tokenizer, tokenizer_class="LlamaTokenizer", eos_token="</s>", **settings)
    assert names(folder, prompt="a</s>a") == expected.split()


def test_berts_case(tmp_path):
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "A": 2}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    assert names(write(tmp_path, tokenizer, tokenizer_class="BertTokenizer", do_lower_case=False), prompt="A") == ["A"]


def test_a_chat_with_tools_takes_its_own_template_and_any_named_token(tmp_path):
    templates = {"default": "{{ turn_token }}", "tool_use": "{{ tools[0].function.name }}"}
    listed = [{"name": name, "template": template} for name, template in templates.items()]
    folder = write(tmp_path, chat_template=listed, extra_special_tokens={"turn_token": "<|end|>"})
    messages = [{"role": "user", "content": "Hi"}]
    assert names(folder, messages=messages) == ["<|end|>"]
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert names(folder, messages=messages, tools=tools, tool_choice="none") == ["f"]
