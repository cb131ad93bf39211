//! Arcee's AFM: Llama with no gate in its MLP.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;
use crate::nn::MlpNames;

pub fn read(config: &Config) -> Result<Architecture> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "hidden_size": 2560, "intermediate_size": 18432, "hidden_act": "relu2",
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    })))?;
    c.mlp.names = MlpNames::UP_DOWN;
    c.build(llama::layer)
}
