//! EXAONE 4.0 and K-EXAONE in GGUF.

use super::{GgufFamily, shared};

/// llama.cpp gives a model of this depth sliding windows, whether or not its keys do.
const DEPTH_OF_32B: usize = 64;

pub const EXAONE4: GgufFamily = GgufFamily {
    add_to_config: |config, keys| {
        if keys.num_layers == DEPTH_OF_32B && config.get("sliding_window").is_none() {
            config["sliding_window"] = 4096.into();
        }
        shared::add_sliding_layers(config, keys, 4)
    },
    ..GgufFamily::new("exaone4", "exaone4")
};

pub const EXAONE_MOE: GgufFamily = GgufFamily {
    add_to_config: |config, keys| {
        keys.expect("expert_gating_func", shared::SIGMOID)?;
        shared::add_grouped_experts(config, keys)?;
        config["sliding_window"] = keys.size("attention.sliding_window")?.into();
        shared::add_sliding_layers(config, keys, 4)
    },
    ..GgufFamily::new("exaone-moe", "exaone_moe")
};
