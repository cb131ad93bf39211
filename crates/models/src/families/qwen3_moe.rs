use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{qwen2, routing};
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    let mut config = config.with_defaults(json!({
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    }));
    // Here a window, if it is on, covers every layer.
    config.set("max_window_layers", json!(0));
    let mut model = qwen2::base(&config)?;
    model.blocks.qk_norm = true;
    let count_key = if config.raw("num_local_experts").is_some() {
        "num_local_experts"
    } else {
        "num_experts"
    };
    let experts = routing(
        &config,
        [count_key, "num_experts_per_tok", "moe_intermediate_size"],
        config.or("norm_topk_prob", false)?,
    )?;
    let dense: Vec<u32> = config.one_or_many("mlp_only_layers")?;
    let step: usize = config.or("decoder_sparse_step", 1)?;
    for (index, layer) in model.blocks.layers.iter_mut().enumerate() {
        if (index + 1) % step == 0 && !dense.contains(&(index as u32)) {
            layer.experts = Some(experts);
            layer.inner = 0;
        }
    }
    Ok(model)
}
