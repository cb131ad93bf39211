//! ERNIE 4.5 in GGUF.

use super::{GgufFamily, shared};

pub const ERNIE4_5: GgufFamily = GgufFamily::new("ernie4_5", "ernie4_5");

pub const ERNIE4_5_MOE: GgufFamily = GgufFamily {
    layer_names: &[&[(
        "exp_probs_b.bias",
        "mlp.moe_statics.e_score_correction_bias",
    )]],
    add_to_config: |config, keys| {
        shared::add_experts(config, keys);
        config["moe_num_experts"] = config["num_local_experts"].take();
        config["moe_num_shared_experts"] =
            shared::num_shared_experts(config, keys, "moe_intermediate_size");
        Ok(())
    },
    ..GgufFamily::new("ernie4_5-moe", "ernie4_5_moe")
};
