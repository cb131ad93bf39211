use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::qwen2;
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    Ok(Architecture { qk_norm: true, ..qwen2::base(&config.with_defaults(json!({"head_dim": 128})))? })
}
