use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{llama, set_windows};
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096,
    }));
    let mut model = llama::read(config)?;
    set_windows(&mut model, config, |_| true)?;
    Ok(model)
}
