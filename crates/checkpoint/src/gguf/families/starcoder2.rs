//! StarCoder 2 in GGUF.

use super::GgufFamily;

pub const STARCODER2: GgufFamily = GgufFamily {
    layer_names: &[&[("ffn_up", "mlp.c_fc"), ("ffn_down", "mlp.c_proj")]],
    add_to_config: |config, _| {
        config["norm_epsilon"] = config["layer_norm_eps"].take();
        config["use_bias"] = false.into();
        Ok(())
    },
    ..GgufFamily::new("starcoder2", "starcoder2")
};
