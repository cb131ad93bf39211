"""Filling in the middle."""

import pytest

from helpers import tiny
from helpers.harness import Server

PREFIX, SUFFIX, MIDDLE, SEPARATOR = range(259, 263)
A, B, C = (tiny.tokenizer().token_to_id(letter) for letter in "abc")


@pytest.mark.parametrize(
    "markers",
    [["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]],
    ids=["qwen", "deepseek"],
)
def test_a_suffix_is_framed_by_the_tokenizer_s_own_tokens(tmp_path, markers):
    def choices(**fields):
        body = {"prompt": "a", "suffix": "c", "return_token_ids": True, "logit_bias": {SEPARATOR: 100}} | fields
        return server.post("/v1/completions", **body)["choices"]

    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([*markers, "<|file_sep|>"])
    tokenizer.save(str(tiny.write(tmp_path, tiny.CONFIG | {"vocab_size": 263}) / "tokenizer.json"))
    with Server(tmp_path) as server:
        first, second = choices(prompt=["ab", ""])
        assert first["prompt_token_ids"] == [tiny.BOS, PREFIX, A, B, SUFFIX, C, MIDDLE]
        assert second["prompt_token_ids"] == [tiny.BOS, PREFIX, SUFFIX, C, MIDDLE]
        assert (first["text"], first["finish_reason"]) == ("", "stop")
        assert choices(ignore_eos=True)[0]["finish_reason"] == "length"
        assert choices(add_special_tokens=False)[0]["prompt_token_ids"] == [PREFIX, A, SUFFIX, C, MIDDLE]
        assert choices(suffix="")[0]["prompt_token_ids"] == [tiny.BOS, A]
        for other in [{"echo": True}, {"truncate_prompt_tokens": 3}]:
            assert server.refused("/v1/completions", {"prompt": "a", "suffix": "c"} | other)["param"] == "suffix"
        assert "context length" in server.refused("/v1/completions", {"prompt": "a", "suffix": "c" * 600})["message"]
