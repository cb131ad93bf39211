//! GGUF's names of tensors, and transformers'. A `#` stands for an expert's number.

use super::families::GgufFamily;

/// Modules or single parameters, in GGUF and in transformers.
pub type Names = &'static [(&'static str, &'static str)];

const NAMES: Names = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("cls.output", "score"),
];

const LAYER_NAMES: Names = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_exps", "mlp.experts.#.gate_proj"),
    ("ffn_up_exps", "mlp.experts.#.up_proj"),
    ("ffn_down_exps", "mlp.experts.#.down_proj"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
    ("nextn.enorm", "enorm"),
    ("nextn.hnorm", "hnorm"),
    ("nextn.eh_proj", "eh_proj"),
    ("nextn.embed_tokens", "embed_tokens"),
    ("nextn.shared_head_norm", "shared_head.norm"),
    ("nextn.shared_head_head", "shared_head.head"),
];

/// The number of a tensor's layer, and its name there.
pub fn split_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// The first part of a tensor's name in its layer, such as `attn_q`. Empty outside the layers.
pub fn module(name: &str) -> &str {
    let within = split_layer(name).and_then(|(_, rest)| rest.split('.').next());
    within.unwrap_or_default()
}

pub fn in_layer(family: &GgufFamily, name: &str) -> Option<String> {
    let own = family.layer_names.iter().copied().flatten();
    translate(own.chain(LAYER_NAMES), name)
}

/// Whether the family has a layer's tensor as a parameter that is no part of a module.
pub fn is_parameter(family: &GgufFamily, name: &str) -> bool {
    let mut own = family.layer_names.iter().copied().flatten();
    split_layer(name).is_some_and(|(_, rest)| own.any(|&(known, _)| known == rest))
}

pub fn hf_name(family: &GgufFamily, name: &str) -> Option<String> {
    if let Some((layer, rest)) = split_layer(name) {
        let rest = in_layer(family, rest)?;
        return Some(format!("{}.{layer}.{rest}", family.layers));
    }
    // Ollama keeps a vision or audio tower in the same file.
    if matches!(name.split('.').next(), Some("v" | "a" | "mm")) {
        return Some(name.into());
    }
    translate(family.names.iter().chain(NAMES), name)
}

/// Some of transformers' parameters are no module's weight or bias, and are listed whole.
fn translate<'a>(
    names: impl Iterator<Item = &'a (&'a str, &'a str)> + Clone,
    name: &str,
) -> Option<String> {
    let find = |wanted| names.clone().find(|(known, _)| *known == wanted);
    if let Some(&(_, parameter)) = find(name) {
        return Some(parameter.into());
    }
    let (module, part) = name.rsplit_once('.')?;
    Some(format!("{}.{part}", find(module)?.1))
}
