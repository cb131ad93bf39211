//! Stable LM in GGUF.

use super::{GgufFamily, shared};

pub const STABLELM: GgufFamily = GgufFamily {
    add_to_config: |config, keys| {
        // The converter sets the key for every model whose config lacks it, so the tensors decide.
        let may_be_parallel = keys.get("use_parallel_residual")?.unwrap_or(true);
        config["use_parallel_residual"] = (may_be_parallel && !keys.has("ffn_norm.weight")).into();
        shared::default_to_full_rope(config);
        Ok(())
    },
    ..GgufFamily::new("stablelm", "stablelm")
};
