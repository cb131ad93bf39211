//! Mistral (Jiang et al., arXiv:2310.06825): Llama with sliding-window attention. Ministral 3
//! scales its queries by position, and Mistral 4 is DeepSeek-V3 with that and a softmax router.

use checkpoint::Config;
use ops::{Result, ScoringFunc};
use serde_json::{Value, json};

use super::deepseek_v3;
use super::llama::{self, LlamaConfig};
use crate::config_keys::with_null_as_false;
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    read_config(config)?.build(llama::layer)
}

pub fn read_ministral3(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128,
        "max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "sliding_window": null,
    }));
    let config = rope::with_default_parameters(&config, yarn(1e6, 16, 16384));
    read(&config)
}

pub fn read_mistral4(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "vocab_size": 131072, "intermediate_size": 12288, "num_hidden_layers": 36,
        "max_position_embeddings": 1048576, "q_lora_rank": 1024, "kv_lora_rank": 256,
        "qk_nope_head_dim": 64, "n_routed_experts": 128, "num_experts_per_tok": 4,
        "moe_intermediate_size": 2048, "n_shared_experts": 1,
    }));
    let config = with_null_as_false(&config, &["norm_topk_prob", "rope_interleave"]);
    config.expect("scoring_func", "softmax")?;
    let config = rope::with_default_parameters(&config, yarn(1e4, 128, 8192));
    let mut c = deepseek_v3::read_any_routing(&config)?;
    for moe in c.base.moes.iter_mut().flatten() {
        moe.scoring_func = ScoringFunc::Softmax;
        moe.correction_bias = None;
    }
    c.build()
}

pub fn read_config(config: &Config) -> Result<LlamaConfig> {
    let config = &config.with_defaults(json!({
        "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.read_sliding_windows(config, |_| true)?;
    c.attention.options.query_scale = rope::read_query_scale(config)?;
    Ok(c)
}

fn yarn(theta: f64, factor: usize, original: usize) -> Value {
    json!({
        "rope_type": "yarn", "rope_theta": theta, "factor": factor, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": original,
        "llama_4_scaling_beta": 0.1,
    })
}
