//! OLMo 2, Olmo 3 and OLMoE in GGUF.

use super::{GgufFamily, shared};
use crate::gguf::rope;

pub const OLMO2: GgufFamily = GgufFamily {
    add_to_config: |config, keys| {
        if config.get("sliding_window").is_none() {
            return Ok(());
        }
        config["model_type"] = "olmo3".into();
        rope::add_sliding(config, keys)?;
        shared::add_sliding_layers(config, keys, 4)
    },
    ..GgufFamily::new("olmo2", "olmo2")
};

pub const OLMOE: GgufFamily = GgufFamily {
    add_to_config: |config, _| {
        config["norm_topk_prob"] = false.into();
        Ok(())
    },
    ..GgufFamily::new("olmoe", "olmoe")
};
