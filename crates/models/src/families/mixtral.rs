//! Mixtral (Jiang et al., arXiv:2401.04088): Mistral with a mixture of experts in every layer.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{llama, mistral};
use crate::Architecture;
use crate::nn::{MoeConfig, MoeKeys};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "sliding_window": null, "intermediate_size": 14336, "rope_theta": 1e6, "rms_norm_eps": 1e-5,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let mut c = mistral::read_config(config)?;
    c.moes.fill(Some(MoeConfig::read(
        config,
        MoeKeys::MIXTRAL,
        c.mlp.activation,
    )?));
    c.build(llama::layer)
}
