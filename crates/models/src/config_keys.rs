//! Config keys that many families have.

use checkpoint::Config;
use ops::{Activation, Heads, Result};

/// The most layers, and the most experts in one.
pub const MAX_COUNT: usize = 1024;

pub fn activation(config: &Config, key: &str, default: &str) -> Result<Activation> {
    match config.or(key, String::from(default))?.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        "relu2" => Ok(Activation::ReluSquared),
        _ => Err(config.invalid(
            key,
            "one of silu, gelu, gelu_new, gelu_pytorch_tanh, relu and relu2",
        )),
    }
}

/// A count that sizes a list, so it has a tighter limit than other sizes.
pub fn count(config: &Config, key: &str) -> Result<usize> {
    let count = config.require(key)?;
    if count > MAX_COUNT {
        return Err(config.invalid(key, &format!("at most {MAX_COUNT}")));
    }
    Ok(count)
}

pub fn epsilon(config: &Config, key: &str, default: f64) -> Result<f32> {
    Ok(config.positive(key)?.unwrap_or(default) as f32)
}

/// Heads that divide `hidden_size` evenly, each with keys and values of its own.
pub fn even_heads(config: &Config, count_key: &str) -> Result<Heads> {
    let hidden_size: usize = config.require("hidden_size")?;
    let count: usize = config.require(count_key)?;
    if !hidden_size.is_multiple_of(count) {
        return Err(config.invalid(
            count_key,
            &format!("a divisor of hidden_size ({hidden_size})"),
        ));
    }
    Ok(Heads {
        query: count,
        kv: count,
        dim: hidden_size / count,
    })
}

/// For each layer, whether it is of this type and not `full_attention`: as `layer_types` says or,
/// without that list, as `by_default` does.
pub fn layer_types(
    config: &Config,
    num_layers: usize,
    layer_type: &str,
    by_default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        return Ok((0..num_layers).map(by_default).collect());
    };
    let is_known = |name: &String| name == layer_type || name == "full_attention";
    if types.len() < num_layers || !types.iter().all(is_known) {
        return Err(config.invalid(
            "layer_types",
            &format!("{layer_type} or full_attention for each layer"),
        ));
    }
    Ok(types[..num_layers]
        .iter()
        .map(|name| name == layer_type)
        .collect())
}
