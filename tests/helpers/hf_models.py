"""Random transformers models and their logprobs. This needs tests/reference/requirements.txt."""

import torch
import transformers

from helpers import tiny

SHAPE = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "pad_token_id": 0}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24, "max_position_embeddings": 256}


def randomized(model):
    torch.manual_seed(0)
    for name, values in model.state_dict().items():
        if name.endswith("tid2eid"):
            # Each token's experts, which all differ.
            values.copy_(torch.rand(len(values), model.config.n_routed_experts).argsort()[:, : values.shape[1]])
        elif values.dim() > 1:
            values.copy_(torch.randn_like(values) * (0.5 if "conv1d" in name else 0.12))
        elif values.is_floating_point():
            is_scale = values.mean() > 0.5 and "A_log" not in name
            # Gemma 4 leaves it to these norms to keep its scores small.
            size = 0.5 if "q_norm" in name or "k_norm" in name else 1
            values.copy_((torch.randn_like(values) * 0.2 + is_scale) * size)
    return model.eval()


def load_quantized(folder, rounds_activations=True, model_class=transformers.AutoModelForCausalLM):
    model, info = model_class.from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        # The first call unpacks the weights.
        model(torch.tensor([tiny.TOKENS[:2]]))
    for module in model.modules():
        module.quantization_enabled = rounds_activations
    return torch.nn.Module.float(model)


@torch.no_grad()
def hf_logprobs(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].log_softmax(-1)


def gather_logprobs(logprobs, tokens):
    return logprobs[range(len(tokens) - 1), tokens[1:]].numpy()


def hf_scores(model, tokens=tiny.TOKENS):
    return gather_logprobs(hf_logprobs(model, tokens), tokens)
