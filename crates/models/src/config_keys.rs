//! Config keys that many families have.

use checkpoint::Config;
use ops::{Activation, Heads, Result};
use serde::de::DeserializeOwned;

/// The most layers, and the most experts in one.
pub const MAX_COUNT: usize = 1024;

pub fn activation(config: &Config, key: &str, default: &str) -> Result<Activation> {
    match config.or(key, String::from(default))?.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_python_tanh" | "gelu_pytorch_tanh" => {
            Ok(Activation::GeluTanh)
        }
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
    factor(config, key, default)
}

/// Heads that divide `hidden_size` evenly, each with keys and values of its own.
pub fn even_heads(config: &Config, count_key: &str) -> Result<Heads> {
    let size_key = spelling(config, &["n_embd", "n_embed", "hidden_size"]);
    let hidden_size: usize = config.require(size_key)?;
    let count: usize = config.require(count_key)?;
    if !hidden_size.is_multiple_of(count) {
        return Err(config.invalid(
            count_key,
            &format!("a divisor of {size_key} ({hidden_size})"),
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
    let choices = [(layer_type, true), ("full_attention", false)];
    choose_by_layer(config, "layer_types", num_layers, &choices, by_default)
}

/// For each layer, whether it has experts: as `mlp_layer_types` says, or else as `by_default` does.
pub fn sparse_layers(
    config: &Config,
    num_layers: usize,
    by_default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let choices = [("sparse", true), ("dense", false)];
    choose_by_layer(config, "mlp_layer_types", num_layers, &choices, by_default)
}

/// Reads a list with one of the names in `choices` for each layer.
pub fn choose_by_layer<T: Copy>(
    config: &Config,
    key: &str,
    num_layers: usize,
    choices: &[(&str, T)],
    by_default: impl Fn(usize) -> T,
) -> Result<Vec<T>> {
    let Some(names) = by_layer::<String>(config, key, num_layers)? else {
        return Ok((0..num_layers).map(by_default).collect());
    };
    let choose = |name: &String| {
        let choice = choices.iter().find(|(known, _)| known == name);
        choice.map(|&(_, value)| value).ok_or_else(|| {
            let known = Vec::from_iter(choices.iter().map(|&(known, _)| known));
            config.invalid(key, &format!("{} for each layer", known.join(" or ")))
        })
    };
    names.iter().map(choose).collect()
}

/// A setting that is given once, or in a list that has all layers and may go on past them.
pub fn by_layer<T: DeserializeOwned + Clone>(
    config: &Config,
    key: &str,
    num_layers: usize,
) -> Result<Option<Vec<T>>> {
    let Some(raw) = config.raw(key) else {
        return Ok(None);
    };
    if !raw.is_array() {
        return Ok(Some(vec![config.require(key)?; num_layers]));
    }
    let mut values: Vec<T> = config.require(key)?;
    if values.len() < num_layers {
        return Err(config.invalid(key, &format!("a list for all {num_layers} layers")));
    }
    values.truncate(num_layers);
    Ok(Some(values))
}

/// A list of 0s and 1s, or of booleans, with one for each layer.
pub fn flags_by_layer(config: &Config, key: &str, num_layers: usize) -> Result<Option<Vec<bool>>> {
    if config.raw(key).is_some_and(|flags| flags[0].is_boolean()) {
        return by_layer(config, key, num_layers);
    }
    let numbers = by_layer::<u32>(config, key, num_layers)?;
    Ok(numbers.map(|numbers| numbers.into_iter().map(|number| number != 0).collect()))
}

/// The first of a key's spellings that the config has. The last is the one that has a default.
pub fn spelling<'a>(config: &Config, keys: &[&'a str]) -> &'a str {
    let found = keys.iter().find(|key| config.raw(key).is_some());
    found.unwrap_or(&keys[keys.len() - 1])
}

/// The config with each pair's first key also under its second, which is the one that is read.
pub fn with_aliases(config: &Config, aliases: &[(&str, &str)]) -> Config {
    let mut config = config.clone();
    for (alias, key) in aliases {
        if let Some(value) = config.raw(alias).cloned() {
            config.set(key, value);
        }
    }
    config
}

/// The config with `false` for each of these keys that is null, as Python takes it.
pub fn with_null_as_false(config: &Config, keys: &[&str]) -> Config {
    let mut config = config.clone();
    for key in keys {
        if config.mentions(key) && config.raw(key).is_none() {
            config.set(key, false.into());
        }
    }
    config
}

/// A count that may be 0.
pub fn count_or(config: &Config, key: &str, default: usize) -> Result<usize> {
    let count = config
        .get::<u32>(key)?
        .map_or(default, |count| count as usize);
    if count > MAX_COUNT {
        return Err(config.invalid(key, &format!("at most {MAX_COUNT}")));
    }
    Ok(count)
}

pub fn factor(config: &Config, key: &str, default: f64) -> Result<f32> {
    Ok(config.positive(key)?.unwrap_or(default) as f32)
}

/// A limit or a cap, which 0 turns off as null does.
pub fn limit(config: &Config, key: &str) -> Result<Option<f32>> {
    if !config.is_on(key) {
        return Ok(None);
    }
    Ok(config.positive(key)?.map(|limit| limit as f32))
}

/// For a family whose kernels have SiLU built in.
pub fn expect_silu(config: &Config, key: &str) -> Result<()> {
    if activation(config, key, "silu")? != Activation::Silu {
        return Err(config.invalid(key, "silu"));
    }
    Ok(())
}

/// The config without keys that shared code would read, and this family's reference code does not.
pub fn without(config: &Config, keys: &[&str]) -> Config {
    let mut config = config.clone();
    for key in keys {
        config.set(key, serde_json::Value::Null);
    }
    config
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE.
pub fn nope_layers(config: &Config, num_layers: usize) -> Result<Vec<bool>> {
    if config.is_on("no_rope_layers")
        && let Some(has_rope) = flags_by_layer(config, "no_rope_layers", num_layers)?
    {
        return Ok(has_rope.into_iter().map(|has_rope| !has_rope).collect());
    }
    let interval: usize = config.or("no_rope_layer_interval", 4)?;
    Ok((1..=num_layers)
        .map(|number| number % interval == 0)
        .collect())
}
