"""Completion requests that several tests send."""

from helpers import tiny


def complete_batch(server, **fields):
    """The choices for twelve prompts of different lengths, sent in one request."""
    prompts = [tiny.TOKENS[:length] for length in range(3, 70, 6)]
    fields = {"max_tokens": 40, "seed": 1, "logprobs": 2, "echo": True, "repetition_penalty": 1.2} | fields
    return server.post("/v1/completions", prompt=prompts, **fields)["choices"]
