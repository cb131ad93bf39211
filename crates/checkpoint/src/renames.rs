//! The modules that transformers renames as it loads a checkpoint. PEFT names an adapter's matrices
//! after the loaded model, and compressed-tensors matches its `ignore` list against it.

/// Replacements in a module's path, which apply in order.
type Renames = &'static [(&'static str, &'static str)];

const DEEPSEEK_V4: Renames = &[
    (".attn.", ".self_attn."),
    (".ffn.", ".mlp."),
    (".indexer.compressor.", ".indexer."),
    (".indexer.", ".compressor.indexer."),
    (".weights_proj.", ".scorer.weights_proj."),
    (".wq_a.", ".q_a_proj."),
    (".wq_b.", ".q_b_proj."),
    (".wkv.", ".kv_proj."),
    (".wgate.", ".gate_proj."),
    (".wo_a.", ".o_a_proj."),
    (".wo_b.", ".o_b_proj."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
];

fn renames(family: &str) -> Renames {
    match family {
        "bailing_hybrid" => &[
            (".attention.", ".self_attn."),
            (".dense.", ".o_proj."),
            (".f_proj.", ".forget_gate.f_proj."),
        ],
        "deepseek_v4" => DEEPSEEK_V4,
        "glm5_next" | "glm5_next_text" | "kimi_linear" => &[
            (".block_sparse_moe.", ".mlp."),
            (".f_a_proj.", ".forget_gate.f_a_proj."),
            (".f_b_proj.", ".forget_gate.f_b_proj."),
        ],
        "hy_v3" => &[(".shared_mlp.", ".shared_experts.")],
        "laguna" => &[(".shared_expert.", ".shared_experts.")],
        "lfm3" => &[(".self_attn.gate_proj.", ".self_attn.g_proj.")],
        "minicpm5_moe" => &[(".q_proj.", ".q_gate_proj.")],
        "step3p5" | "step3p7" => &[(".share_expert.", ".mlp.shared_experts.")],
        _ if family.starts_with("minimax_m3") => &[
            (".block_sparse_moe.", ".mlp."),
            (".index_q_proj.", ".indexer.q_proj."),
            (".index_k_proj.", ".indexer.k_proj."),
            (".gate_proj.", ".gate_up_proj."),
            (".up_proj.", ".gate_up_proj."),
        ],
        _ => &[],
    }
}

/// The name of one of a checkpoint's modules, once transformers has loaded it.
pub fn transformers_name(family: &str, module: &str) -> String {
    let mut path = format!("{module}.");
    for (stored, loaded) in renames(family) {
        path = path.replace(stored, loaded);
    }
    path.pop();
    path
}
