//! Muse Glimmer in GGUF, which has its scale on queries as the weight of a QK-norm.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, gemma, shared};
use crate::Config;
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::{names, rope, tensors};
use crate::tensor::{StoredAs, Tensor};

pub const MUSE_GLIMMER: GgufFamily = GgufFamily {
    layer_names: &[
        gemma::SANDWICH_NORMS,
        &[("attn_gate", "self_attn.gate_proj")],
    ],
    permutes_qk: true,
    add_to_config,
    restore,
    ..GgufFamily::new("muse-glimmer", "muse_glimmer_text")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    config["output_multiplier"] = keys.nonzero("logit_scale")?.unwrap_or(1.0).into();
    config["final_logit_softcapping"] = config["final_logit_softcapping"].take();
    config["qk_scale_factor"] = match keys.tensor("attn_q_norm.weight") {
        Some(norm) => norm.floats(0..1)?[0].into(),
        None => 1.0.into(),
    };
    let base = rope::base(keys)?;
    let theta = |is_sliding| if is_sliding { base } else { 0.0 };
    config["layer_rope_theta"] = shared::sliding_layers(keys, 4)?
        .into_iter()
        .map(theta)
        .collect();
    shared::add_sliding_layers(config, keys, 4)
}

fn restore(config: &Config, mut tensor: Tensor) -> Result<Vec<Tensor>> {
    let expected = match names::module(&tensor.name) {
        "attn_q_norm" => config.require::<f64>("qk_scale_factor")? as f32,
        "attn_k_norm" => 1.0,
        module => {
            // The final norm adds nothing to its weight.
            if module.ends_with("norm") {
                tensor.stored_as = StoredAs::PlusOne;
            }
            return Ok(vec![tensor]);
        }
    };
    let head_dim = config.require("head_dim")?;
    if tensor.len() != head_dim
        || tensor
            .floats(0..head_dim)?
            .iter()
            .any(|&weight| weight != expected)
    {
        return Err(tensors::misfit(&tensor));
    }
    Ok(Vec::new())
}
