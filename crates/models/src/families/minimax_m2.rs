//! MiniMax-M2: QK-norm across all heads, partial RoPE, and experts in every layer.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::config_keys::flags_by_layer;
use crate::nn::{MoeConfig, MoeKeys, QkNorm, QkNormScope};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
        "num_hidden_layers": 62, "num_attention_heads": 48, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 196608, "rope_theta": 5e6,
        "num_local_experts": 256, "num_experts_per_tok": 8,
    }));
    let config = &rope::with_rotary_dim(&config, config.require("head_dim")?)?;
    config.expect("qk_norm_type", "per_layer")?;
    let mut c = LlamaConfig::read(config)?;
    let is_softmax = flags_by_layer(config, "attn_type_list", c.num_layers)?;
    if is_softmax.is_some_and(|flags| flags.contains(&false)) {
        let expected = "1 for each layer: lightning attention is not supported";
        return Err(config.invalid("attn_type_list", expected));
    }
    c.attention.qk_norm = Some(QkNorm::new(c.norm, QkNormScope::AllHeads));
    c.mlp_module = &["block_sparse_moe", "mlp"];
    c.moes = vec![Some(read_moe(config, &c)?); c.num_layers];
    c.build(llama::layer)
}

pub fn read_moe(config: &Config, c: &LlamaConfig) -> Result<MoeConfig> {
    config.expect("use_qk_norm", true)?;
    config.expect("scoring_func", "sigmoid")?;
    config.expect("use_routing_bias", true)?;
    let moe = MoeConfig::read(config, MoeKeys::MIXTRAL, c.mlp.activation)?;
    Ok(moe.with_sigmoid(&["e_score_correction_bias", "gate.e_score_correction_bias"]))
}
