"""What a transformers model makes of tokens. This needs the packages in reference.txt."""

import tiny
import torch


@torch.no_grad()
def their_logprobs(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].log_softmax(-1)


def chosen(logprobs, tokens):
    return logprobs[range(len(tokens) - 1), tokens[1:]].numpy()


def their_scores(model, tokens=tiny.TOKENS):
    return chosen(their_logprobs(model, tokens), tokens)
