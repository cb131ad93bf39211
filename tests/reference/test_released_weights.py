"""Released weights from the Hub, against transformers in float32. RELEASED_MODELS names others than the default."""

import os

import numpy as np
import pytest
import torch
import transformers

from helpers.harness import Server
from helpers.hf_models import gather_logprobs, hf_logprobs, hf_scores

MODELS = os.environ.get("RELEASED_MODELS", "EleutherAI/pythia-160m").split()
TEXT = (
    "A water mill turns the flow of a river into the rotation of a stone. The miller lets water out of a pond and "
    "along a channel, where it fills the buckets of a wheel. Gears carry that slow turn to a shaft that spins about "
    "120 times a minute. Grain falls through the eye of the upper stone, and flour leaves at the rim.\n\n"
    "def flour(grain_kg: float) -> float:\n    return round(grain_kg * 0.72, 1)\n\n"
    "Die Mühle steht am Bach. The chief reason that most such mills closed was"
)
NEW_TOKENS = 16


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_are_as_near_to_float32_as_transformers_own_bfloat16(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
    with Server(name, "--max-model-len", 512, "--generation-config", "vllm") as server:
        assert server.post("/tokenize", prompt=TEXT)["tokens"] == prompt
        body = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
        choice = server.post("/v1/completions", prompt=prompt, echo=True, logprobs=0, **body)["choices"][0]
        assert "warning" not in server.log()
    tokens = prompt + choice["token_ids"][-NEW_TOKENS:]
    ours = np.array(choice["logprobs"]["token_logprobs"][1:])

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = hf_scores(model, tokens)
    rounded = gather_logprobs(hf_logprobs(model.bfloat16(), tokens).float(), tokens)
    our_error = np.abs(ours - exact)
    their_error = np.abs(rounded - exact)
    print(f"{name}: mean {our_error.mean():.4f}, max {our_error.max():.4f}; bfloat16 mean {their_error.mean():.4f}")
    # Pythia is far off in bfloat16, so that bound alone would let much through.
    assert our_error.mean() < min(their_error.mean(), 0.03)
