//! Nemotron-4 and Minitron in GGUF.

use super::{GgufFamily, shared};

pub const NEMOTRON: GgufFamily = GgufFamily {
    adds_one_to_norms: true,
    add_to_config: |config, _| {
        config["norm_eps"] = config["layer_norm_eps"].take();
        shared::default_to_full_rope(config);
        Ok(())
    },
    ..GgufFamily::new("nemotron", "nemotron")
};
