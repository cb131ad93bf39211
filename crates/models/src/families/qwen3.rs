//! Qwen3 (arXiv:2505.09388): Llama with QK-norm.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{llama, qwen2};
use crate::Architecture;
use crate::nn::QkNorm;

pub fn read(config: &Config) -> Result<Architecture> {
    let mut c = qwen2::read_shared_config(&config.with_defaults(json!({"head_dim": 128})))?;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    c.build(llama::layer)
}
