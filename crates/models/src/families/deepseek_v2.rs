//! DeepSeek-V2 (arXiv:2405.04434): DeepSeek-V3's layer, with a softmax router.

use checkpoint::Config;
use ops::{Result, ScoringFunc};
use serde_json::json;

use super::deepseek_v3;
use crate::Architecture;
use crate::config_keys::without;

pub fn read(config: &Config) -> Result<Architecture> {
    let mut config = without(config, &["rope_interleave"]).with_defaults(json!({
        "vocab_size": 102400, "q_lora_rank": 1536, "n_routed_experts": 64, "n_shared_experts": 2,
        "moe_intermediate_size": 1407, "first_k_dense_replace": 0,
    }));
    config.expect("scoring_func", "softmax")?;
    // transformers ignores this key and DeepSeek's code does not, so only the default is safe.
    config.expect("norm_topk_prob", false)?;
    match config.or("topk_method", String::from("greedy"))?.as_str() {
        "greedy" => config = without(&config, &["n_group", "topk_group"]),
        "group_limited_greedy" => {}
        _ => return Err(config.invalid("topk_method", "greedy or group_limited_greedy")),
    }
    let mut c = deepseek_v3::read_any_routing(&config)?;
    for moe in c.base.moes.iter_mut().flatten() {
        moe.scoring_func = ScoringFunc::Softmax;
        moe.correction_bias = None;
        moe.norm_topk_prob = false;
        if let Some(groups) = &mut moe.groups {
            groups.scored_experts = 1;
        }
    }
    c.build()
}
