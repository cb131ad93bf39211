use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::{llama, set_windows};
use crate::Architecture;
use crate::blocks::{Names, Up};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    }));
    let mut model = llama::read(config)?;
    set_windows(&mut model, config, |_| true)?;
    model.blocks.names = Names {
        qkv: &["qkv_proj"],
        up: Up::Fused("gate_up_proj"),
        ..llama::NAMES
    };
    Ok(model)
}
