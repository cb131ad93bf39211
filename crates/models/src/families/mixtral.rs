use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{mistral, routing};
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "sliding_window": null, "intermediate_size": 14336, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let mut model = mistral::read(config)?;
    let experts = routing(
        config,
        [
            "num_local_experts",
            "num_experts_per_tok",
            "intermediate_size",
        ],
        true,
    )?;
    model
        .blocks
        .layers
        .iter_mut()
        .for_each(|layer| layer.experts = Some(experts));
    Ok(model)
}
