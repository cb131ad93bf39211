//! Hunyuan and Hy3 in GGUF. The converter has already put RoPE's `alpha` into its base.

use super::{GgufFamily, shared};
use crate::gguf::names::Names;

const QK_NORMS: Names = &[
    ("attn_q_norm", "self_attn.query_layernorm"),
    ("attn_k_norm", "self_attn.key_layernorm"),
];

const SHARED_MLP: Names = &[
    ("ffn_gate_shexp", "mlp.shared_mlp.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_mlp.up_proj"),
    ("ffn_down_shexp", "mlp.shared_mlp.down_proj"),
];

pub const HUNYUAN_DENSE: GgufFamily = GgufFamily {
    layer_names: &[QK_NORMS],
    ..GgufFamily::new("hunyuan-dense", "hunyuan_v1_dense")
};

pub const HUNYUAN_MOE: GgufFamily = GgufFamily {
    layer_names: &[QK_NORMS, SHARED_MLP, &[("ffn_gate_inp", "mlp.gate.wg")]],
    add_to_config: |config, keys| {
        config["num_shared_expert"] = shared::num_shared_experts(config, keys, "intermediate_size");
        Ok(())
    },
    ..GgufFamily::new("hunyuan-moe", "hunyuan_v1_moe")
};

pub const HY_V3: GgufFamily = GgufFamily {
    layer_names: &[
        SHARED_MLP,
        &[
            ("ffn_gate_inp", "mlp.router.gate"),
            ("exp_probs_b", "mlp.expert_bias"),
            ("exp_probs_b.bias", "mlp.expert_bias"),
        ],
    ],
    add_to_config: |config, keys| {
        keys.expect("expert_gating_func", shared::SIGMOID)?;
        keys.expect("expert_group_count", 1.0)?;
        shared::add_grouped_experts(config, keys)?;
        config["num_shared_experts"] = config["n_shared_experts"].take();
        config["route_norm"] = config["norm_topk_prob"].take();
        config["router_scaling_factor"] = config["routed_scaling_factor"].take();
        Ok(())
    },
    ..GgufFamily::new("hy_v3", "hy_v3")
};
