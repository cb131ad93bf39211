use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::qwen2;
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    let mut model = qwen2::base(&config.with_defaults(json!({"head_dim": 128})))?;
    model.blocks.qk_norm = true;
    Ok(model)
}
