//! Mellum 2 in GGUF.

use super::{GgufFamily, shared};
use crate::gguf::rope;

pub const MELLUM: GgufFamily = GgufFamily {
    add_to_config: |config, keys| {
        shared::add_experts(config, keys);
        config["norm_topk_prob"] = keys.get("expert_weights_norm")?.unwrap_or(true).into();
        keys.expect("expert_gating_func", shared::SOFTMAX)?;
        rope::add_sliding(config, keys)?;
        shared::add_sliding_layers(config, keys, 4)
    },
    ..GgufFamily::new("mellum", "mellum")
};
