//! The names that MLX gives to modules, and transformers' for them.

/// Replacements, which apply in order. One that does not begin with a dot replaces only a prefix.
type Renames = &'static [(&'static str, &'static str)];

/// Only MLX has these names.
const OWN: Renames = &[
    (".switch_mlp.fc1.", ".experts.up_proj."),
    (".switch_mlp.fc2.", ".experts.down_proj."),
    (".switch_mlp.", ".experts."),
    (".switch_glu.", "."),
    (".embed_q.", ".k_b_proj."),
    (".unembed_out.", ".v_b_proj."),
];

const DEEPSEEK_V4: Renames = &[
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".hc_head.", ".hc_head_"),
    (".shared_experts.gate_proj.", ".shared_experts.w1."),
    (".shared_experts.down_proj.", ".shared_experts.w2."),
    (".shared_experts.up_proj.", ".shared_experts.w3."),
];

fn renames(model_type: &str) -> Renames {
    match model_type {
        "bailing_hybrid" => &[(".gate.gate_proj.", ".gate.")],
        "deepseek_v4" => DEEPSEEK_V4,
        "gpt2" | "gptj" => &[("model.", "transformer.")],
        "gpt_neox" => &[
            ("model.embed_out.", "embed_out."),
            ("model.h.", "gpt_neox.layers."),
            ("model.", "gpt_neox."),
        ],
        "granitemoehybrid" => &[
            (".mlp.down_proj.", ".shared_mlp.output_linear."),
            (".mlp.", ".shared_mlp."),
        ],
        "idefics3" | "smolvlm" => &[
            ("language_model.lm_head.", "lm_head."),
            ("language_model.", "model.text_model."),
            ("vision_model.", "model.vision_model."),
            ("connector.", "model.connector."),
        ],
        "kimi_linear" => &[
            (".q_conv.conv.", ".q_conv1d."),
            (".k_conv.conv.", ".k_conv1d."),
            (".v_conv.conv.", ".v_conv1d."),
            (
                ".mlp.e_score_correction_bias",
                ".mlp.gate.e_score_correction_bias",
            ),
        ],
        "laguna" => &[(".gate.proj.", ".gate.")],
        "lfm2_moe" => &[
            (".feed_forward.gate_proj.", ".feed_forward.w1."),
            (".feed_forward.down_proj.", ".feed_forward.w2."),
            (".feed_forward.up_proj.", ".feed_forward.w3."),
        ],
        "qwen2_5_vl" => &[("vision_tower.", "visual.")],
        _ if model_type.starts_with("qwen4") => {
            &[(".ngram_embedding.shards.", ".ngram_embedding.shard_")]
        }
        "step3p5" | "step3p7" => &[
            (".mlp.experts.", ".moe.experts."),
            (".mlp.gate.gate.", ".moe.gate."),
            (".mlp.gate.router_bias", ".moe.router_bias"),
            (".mlp.share_expert.", ".share_expert."),
        ],
        _ => &[],
    }
}

pub fn is_own(name: &str) -> bool {
    name.contains(".switch_") || name.contains(".embed_q.")
}

/// A tensor's name before MLX converted it. Experts stay stacked.
pub fn original(model_type: &str, name: &str) -> String {
    let mut name = name.to_owned();
    for (own, original) in OWN.iter().chain(renames(model_type)) {
        if own.starts_with('.') {
            name = name.replace(own, original);
        } else if let Some(rest) = name.strip_prefix(own) {
            name = [original, rest].concat();
        }
    }
    name
}
