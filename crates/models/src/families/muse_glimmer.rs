//! Muse Glimmer: Gemma 2's layer with gated attention, QK-norm with no weights, and no positions
//! (NoPE) in full attention.

use checkpoint::Config;
use ops::{NormKind, Result};
use serde_json::json;

use super::llama::LlamaConfig;
use super::{layers, text_part};
use crate::Architecture;
use crate::config_keys::{activation, by_layer, epsilon, factor, limit};
use crate::graph::{Builder, Module, NormConfig};
use crate::nn::{OutputGate, QkNorm};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, read_text)
}

fn read_text(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968,
        "num_hidden_layers": 52, "num_key_value_heads": 2, "head_dim": 128,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "sliding_window": 2048,
        "final_logit_softcapping": 20.0,
    }));
    let mut c = LlamaConfig::read(config)?;
    let num_layers = c.num_layers;
    // Every fourth layer, counting back from the last.
    let is_global = |layer: usize| (num_layers - 1 - layer).is_multiple_of(4);
    c.read_sliding_windows(config, |layer| !is_global(layer))?;
    c.nope_layers = match by_layer::<f64>(config, "layer_rope_theta", num_layers)? {
        Some(thetas) => thetas.into_iter().map(|theta| theta == 0.0).collect(),
        None => (0..num_layers).map(is_global).collect(),
    };
    let final_norm = c.norm;
    let unweighted = c.norm.without_weight();
    c.norm.kind = NormKind::GemmaRms;
    let post_norm = NormConfig {
        epsilon: epsilon(config, "post_norm_eps", 1e-8)?,
        ..c.norm
    };
    c.attention.qk_norm = QkNorm::per_head(unweighted);
    c.attention.scale *= factor(config, "qk_scale_factor", 3.87)?;
    c.attention.output_gate = Some(OutputGate::sigmoid("gate_proj", false));
    c.mlp.activation = activation(config, "hidden_activation", "silu")?;

    let mut b = Builder::decoder(c.hidden_size);
    let x = b.norm(unweighted.apply(Module::model(), b.input()));
    let x = b.layers("layers", num_layers, x, |b, layer, x| {
        layers::sandwich(b, layer, x, &c, layers::GEMMA_NORMS, post_norm)
    })?;
    Ok(Architecture {
        logit_scale: Some(factor(config, "output_multiplier", 26f64.sqrt().recip())?),
        logit_cap: limit(config, "final_logit_softcapping")?,
        ..c.architecture(b.finish(final_norm.apply(Module::model().at("norm"), x)))
    })
}
