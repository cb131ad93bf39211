"""Draft heads' own logprobs, against transformers' layers. These need the packages in requirements.txt.

A head's row `i` reads the model's hidden states at `i` and the token at `i + 1`, as in vLLM. Each later draft token
adds a row, which reads the head's own output.
"""

import copy
import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from helpers import draft_heads, gguf_converter, hybrids, tiny
from helpers.draft_heads import DEBUG, always_draft, logged_drafts
from helpers.harness import Server, until
from helpers.hf_models import SHAPE, randomized

WIDTH = SHAPE["hidden_size"]
DEEPSEEK = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "norm": "shared_head.norm"}
QWEN = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "norm": "norm"}
SPARSE = hybrids.GROUPED | {"first_k_dense_replace": 1}
MLA = hybrids.MLA | SPARSE | {"head_dim": 8, "mlp_layer_types": ["dense", "sparse", "sparse"]}
DELTA = hybrids.DELTA | {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 20}
DENSE_HEAD = {"mlp_layer_types": ["dense", "sparse", "dense"]}


def within(module, names=DEEPSEEK):
    return {part: f"{module}.{name}" for part, name in names.items()}


AFTER_LAYERS = within("model.layers.2")
IN_MTP = within("mtp", QWEN) | {"model.layers.2": "mtp.layers.0"}

# By `model_type`: the settings of a model whose last layers become the head, and the names of the head's modules.
MTP = {
    "deepseek_v3": (MLA, AFTER_LAYERS),
    "glm_moe_dsa": (MLA | hybrids.INDEXER | {"indexer_types": ["full", "shared", "full"]}, AFTER_LAYERS),
    "glm4_moe": (SPARSE | {"use_qk_norm": True}, AFTER_LAYERS),
    "hy_v3": (hybrids.EXPERTS | {"num_experts": 4}, AFTER_LAYERS | {"norm": "model.layers.2.final_layernorm"}),
    "qwen3_next": (DELTA | hybrids.QWEN_EXPERTS, IN_MTP),
    "qwen3_5_text": (DELTA, IN_MTP),
    "exaone_moe": (hybrids.EXPERTS | {"num_experts": 4} | WINDOWS | DENSE_HEAD, IN_MTP),
    "ernie4_5_moe": (
        {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32, "moe_layer_end_index": 1},
        within("model", {"enorm": "mtp_emb_norm.0", "hnorm": "mtp_hidden_norm.0", "eh_proj": "mtp_linear_proj.0"})
        | {"model.layers.2": "model.mtp_block.0"},
    ),
    "mimo_v2_flash": (
        hybrids.GROUPED | WINDOWS | DENSE_HEAD | {"v_head_dim": 16},
        within("model.mtp.layers.0", DEEPSEEK | {"norm": "final_layernorm"})
        | {"model.layers.2.post_attention_layernorm": "model.mtp.layers.0.pre_mlp_layernorm"}
        | {"model.layers.2": "model.mtp.layers.0"},
    ),
    "nemotron_h": (
        hybrids.GROUPED
        | {"hybrid_override_pattern": "M**E", "mtp_hybrid_override_pattern": "*E", "num_hidden_layers": 4}
        | {"moe_shared_expert_intermediate_size": 24},
        within("mtp.layers.0")
        | {"norm": "mtp.layers.1.final_layernorm", "backbone.layers.2": "mtp.layers.0"}
        | {"backbone.layers.3": "mtp.layers.1"},
    ),
    "bailing_hybrid": (
        {key: (MLA | DELTA)[key] for key in ["layer_types", "mlp_layer_types"]},
        AFTER_LAYERS | {"norm": "model.layers.2.final_layernorm"},
    ),
    "glm5_next": ({key: (MLA | DELTA)[key] for key in ["layer_types", "mlp_layer_types"]}, AFTER_LAYERS),
    "minimax_m3_vl_text": (
        {"layer_types": 3 * ["indexed_attention"]},
        within("model.mtp.layers.0", DEEPSEEK | {"norm": "final_layernorm"})
        | {"model.layers.2": "model.mtp.layers.0.transformer_layer"},
    ),
    "step3p7": (
        WINDOWS | {"moe_layer_freq": [0, 1, 0]},
        AFTER_LAYERS | within("model.layers.2.transformer.shared_head", {"norm": "norm", "lm_head": "output"}),
    ),
}


def one_stream(states):
    """Of a batch of one. GLM-5.3 averages its residual streams."""
    return states[0].mean(1) if states.dim() == 4 else states[0]


def without_hyper_connection(states):
    """The weights that make equal streams act as one."""
    count = states.shape[2]
    return torch.ones(states.shape[:3]), torch.eye(count).expand(*states.shape[:3], count), states[:, :, 0]


def run_layers(decoder, first, tokens, states=None):
    """The input of layer `first`, and the last layer's output. `states` take the place of the former."""
    seen = {}

    def before(_, args):
        seen["input"] = one_stream(args[0])
        if states is not None:
            return (states.view(1, len(states), *[1] * (args[0].dim() - 3), -1).expand_as(args[0]), *args[1:])

    def after(_, __, output):
        seen["output"] = one_stream(output[0] if isinstance(output, tuple) else output)

    with decoder.layers[first].register_forward_pre_hook(before), decoder.layers[-1].register_forward_hook(after):
        decoder(torch.tensor([tokens]), use_cache=False)
    return seen["input"], seen["output"]


class Mtp(torch.nn.Module):
    """`eh_proj([enorm(embedding), hnorm(states)])`, and then the layers from the third on."""

    def __init__(self, model, names, recycles_normed):
        super().__init__()
        decoder = getattr(model.model, "language_model", model.model)
        final_norm = getattr(decoder, "norm", None) or decoder.norm_f
        self.enorm = copy.deepcopy(final_norm)
        self.hnorm = copy.deepcopy(final_norm)
        self.eh_proj = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.norm = copy.deepcopy(final_norm) if "norm" in names else torch.nn.Identity()
        self.lm_head = copy.deepcopy(model.lm_head) if "lm_head" in names else None
        randomized(self)
        self.shared = decoder, final_norm, model.lm_head
        self.recycles_normed = recycles_normed
        for name in ["attn_hc", "ffn_hc"]:
            if hasattr(decoder.layers[2], name):
                getattr(decoder.layers[2], name).forward = without_hyper_connection

    def target_states(self, tokens):
        decoder, final_norm, _ = self.shared
        return final_norm(run_layers(decoder, 2, tokens)[0])

    def forward(self, tokens, states):
        decoder, _, lm_head = self.shared
        embeddings = decoder.get_input_embeddings()(torch.tensor(tokens))
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(states)], -1))
        x = run_layers(decoder, 2, tokens, x)[1][-1:]
        return (self.lm_head or lm_head)(self.norm(x))[0].log_softmax(-1), self.norm(x) if self.recycles_normed else x


@torch.no_grad()
def assert_drafts(head, folder, *flags, **settings):
    prompts = [tiny.TOKENS, [*tiny.TOKENS[:64], 9]]
    flags = [folder, "--max-num-batched-tokens", 27, *flags, *always_draft(**settings)]
    with Server(*flags, env=DEBUG) as server:
        sequences = []
        # With two tokens to choose from, some drafts are accepted.
        for prompt, fields in zip(prompts, [{"allowed_token_ids": [3, 5]}, {}], strict=True):
            body = {"prompt": prompt, "max_tokens": 7, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
            sequences.append(prompt + server.post("/v1/completions", **body, **fields)["choices"][0]["token_ids"])
        until(lambda: any(id == 1 for id, _, _ in logged_drafts(server.log())))
        drafts = logged_drafts(server.log())
        assert "warning" not in server.log()
    errors = []
    for (id, length, draft), logprob in drafts.items():
        tokens = sequences[id][:length]
        # The shorter drafts that lead to this one come just before it.
        if len(draft) == 1:
            states = head.target_states(tokens[:-1])
        logprobs, recycled = head([*tokens[1:], *draft[:-1]], states)
        states = torch.cat([states, recycled])
        errors.append(abs(logprobs[draft[-1]] - logprob))
        if id == 1:
            errors.append(logprobs.max() - logprobs[draft[-1]])
    # A router or an indexer may break a near tie the other way.
    assert len(drafts) > 5 and np.quantile(errors, 0.9) < 0.02, errors


def save_mtp(family, folder):
    settings, names = MTP[family]
    settings = {"num_hidden_layers": 3} | settings

    def write_config(settings):
        if family in hybrids.FAMILIES:
            return hybrids.write_config(folder, family, **settings)
        (folder / "config.json").write_text(json.dumps(SHAPE | settings | {"model_type": family}))

    tiny.write(folder, tensors={})
    write_config(settings)
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = transformers.AutoModelForImageTextToText if family in hybrids.TOWERS else transformers.AutoModelForCausalLM
    model = randomized(auto.from_config(config, dtype=torch.float32, experts_implementation="eager"))
    model.save_pretrained(folder)
    head = Mtp(model, names, recycles_normed=family not in ["step3p7", "minimax_m3_vl_text"])

    def rename(name):
        module = next((module for module in names if name.startswith(f"{module}.")), None)
        return name.replace(module, names[module], 1) if module else name

    saved = load_file(folder / "model.safetensors")
    tensors = {name.replace("model.language_model.", "model."): values for name, values in saved.items()}
    in_layers = {rename(name) if ".layers." in name else name: values for name, values in tensors.items()}
    save_file(
        in_layers | {rename(name): values for name, values in head.state_dict().items()}, folder / "model.safetensors"
    )
    # Only Step's lists go on into the head.
    lists = (
        [] if family == "step3p7" else ["layer_types", "mlp_layer_types", "indexer_types", "hybrid_override_pattern"]
    )
    settings |= {key: settings[key][:2] for key in lists if key in settings}
    write_config(settings | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1})
    return model, head


@pytest.mark.parametrize("family", MTP)
def test_each_mtp_head_gives_the_logprobs_of_its_reference(family, tmp_path):
    _, head = save_mtp(family, tmp_path)
    assert_drafts(head, tmp_path, "-tp", 2, method="mtp")


def test_the_mtp_head_of_a_gguf_file_runs(tmp_path):
    model, head = save_mtp("glm4_moe", tmp_path / "source")
    tensors = gguf_converter.gguf_tensors(model, "glm4moe", {})
    for name, values in head.state_dict().items():
        tensors[f"blk.2.nextn.{re.sub('^norm', 'shared_head_norm', name)}"] = values.numpy()
    keys = gguf_converter.usual_keys(model.config) | {"nextn_predict_layers": 1, "leading_dense_block_count": 1}
    keys |= {"expert_shared_count": 1, "expert_weights_norm": True, "expert_gating_func": 2}
    assert_drafts(head, gguf_converter.write(tmp_path / "model.gguf", "glm4moe", keys, tensors), method="mtp")


class Eagle3(torch.nn.Module):
    def __init__(self, model, config, aux_layers, settings):
        super().__init__()
        own = transformers.AutoModel.from_config(config)
        self.layers = own.layers
        self.norm = own.norm
        layer = own.layers[0]
        layer.hidden_norm = copy.deepcopy(own.norm)
        for name in ["q_proj", "k_proj", "v_proj"]:
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, torch.nn.Linear(2 * WIDTH, outputs, bias=False))
        self.fc = torch.nn.Linear(3 * WIDTH, WIDTH, bias=False)
        self.lm_head = torch.nn.Linear(WIDTH, 100, bias=False)
        if settings.get("fc_norm"):
            self.input_norm = type(own.norm)(3 * WIDTH, config.rms_norm_eps)
            self.fc_norm = torch.nn.ModuleList(copy.deepcopy(own.norm) for _ in range(3))
            self.embed_tokens = own.embed_tokens
        randomized(self)
        self.register_buffer("d2t", torch.arange(100) + 1)
        self.shared = model, own.rotary_emb, aux_layers, settings

    def target_states(self, tokens):
        model, _, aux_layers, settings = self.shared
        states = torch.cat([run_layers(model.model, layer, tokens)[0] for layer in aux_layers], -1)
        if settings.get("fc_norm"):
            parts = zip(self.fc_norm, self.input_norm(states).chunk(3, -1), strict=True)
            states = torch.cat([norm(part) for norm, part in parts], -1)
        return self.fc(states)

    def forward(self, tokens, states):
        model, rotary_emb, _, settings = self.shared
        layer = self.layers[0]
        embeddings = getattr(self, "embed_tokens", model.model.embed_tokens)(torch.tensor(tokens))
        both = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(states)], -1)[None]
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        attended = layer.self_attn(both, rotary_emb(both, torch.arange(len(tokens))[None]), mask)[0][0]
        x = attended + (layer.hidden_norm(states) if settings.get("norm_before_residual") else states)
        x = (x + layer.mlp(layer.post_attention_layernorm(x)))[-1:]
        logprobs = torch.full([SHAPE["vocab_size"]], -torch.inf)
        logprobs[torch.arange(100) + self.d2t] = self.lm_head(self.norm(x))[0].log_softmax(-1)
        return logprobs, self.norm(x) if settings.get("norm_output") else x


AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"
EVERY_NORM = dict.fromkeys(["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"], True)


@pytest.mark.parametrize(
    ("layout", "layer_type", "aux_layers", "settings"),
    [
        ("specforge", "llama", [2, 4, 5], {}),
        ("specforge", "llama", [1, 3, 7], {"eagle_config": {AUX_LAYERS: [0, 2, 6]}}),
        ("speculators", "qwen3", [0, 3, 6], EVERY_NORM | {AUX_LAYERS: [0, 3, 6]}),
    ],
)
def test_each_eagle3_head_gives_the_logprobs_of_its_reference(layout, layer_type, aux_layers, settings, tmp_path):
    config = transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": 8})
    model = randomized(transformers.LlamaForCausalLM(config))
    # Errors would grow through so many random layers.
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.2
    model.save_pretrained(tiny.write(tmp_path / "model", tensors={}))
    shape = SHAPE | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    head = Eagle3(model, transformers.AutoConfig.for_model(layer_type, **shape), aux_layers, settings)
    layer_name = "midlayer" if layout == "specforge" else "layers.0"
    tensors = {name.replace("layers.0", layer_name): values.numpy() for name, values in head.state_dict().items()}
    config = draft_heads.eagle3_config(shape | {"model_type": layer_type}, layout, draft_vocab_size=100, **settings)
    folder = draft_heads.write_head(tmp_path / "head", config, tensors)
    assert_drafts(head, tmp_path / "model", "-tp", 2, method="eagle3", model=str(folder))
