//! Rotary position embedding (RoPE; Su et al., arXiv:2104.09864): its settings in both of
//! transformers' spellings, and its scalings.

use std::f64::consts::TAU;

use checkpoint::Config;
use ops::{QueryScale, Result, Rope, RopeScaling};
use serde_json::{Map, Value, json};

use crate::Context;
use crate::config_keys::limit;

/// The longest context that scaling may give.
const MAX_SCALED_LENGTH: f64 = (1 << 24) as f64;

/// YaRN's factor on cosines and sines.
pub fn yarn_mscale(factor: f64, mscale: f64) -> f64 {
    1.0 + 0.1 * mscale * factor.max(1.0).ln()
}

/// The RoPE of one type of layer, and the context length that it gives.
pub fn read(config: &Config, head_dim: usize, layer_type: &str) -> Result<(Rope, Context)> {
    let settings = RopeSettings::read(config, parameters(config, layer_type)?, head_dim)?;
    let mut rope = settings.rope()?;
    // GGUF has a factor of its own on cosines and sines.
    let magnitude = settings.parameters.positive("rope_magnitude")?;
    rope.attention_factor *= magnitude
        .or(config.positive("rope_magnitude")?)
        .unwrap_or(1.0) as f32;
    Ok((rope, settings.context()))
}

/// The RoPE of sliding-window layers, in a family where they have their own. The older spelling,
/// `rope_scaling`, does not apply to it.
pub fn read_sliding(config: &Config, head_dim: usize, default_theta: f64) -> Result<Rope> {
    let parameters = config
        .raw("rope_parameters")
        .and_then(|all| all.get("sliding_attention"));
    let mut local = with_parameters(config, json!(parameters));
    local.set("rope_theta", json!(default_theta));
    let (rope, _) = read(&local, head_dim, "sliding_attention")?;
    Ok(rope)
}

/// The config with these settings in place of its own.
pub fn with_parameters(config: &Config, parameters: Value) -> Config {
    let mut config = config.clone();
    config.set("rope_scaling", Value::Null);
    config.set("rope_parameters", parameters);
    config
}

/// The config with these settings, unless it has any in either spelling.
pub fn with_default_parameters(config: &Config, parameters: Value) -> Config {
    if config
        .raw("rope_parameters")
        .or(config.raw("rope_scaling"))
        .is_some()
    {
        return config.clone();
    }
    with_parameters(config, parameters)
}

/// The config with `partial_rotary_factor` worked out from `rotary_dim`, where that is how it says
/// how much of a head rotates.
pub fn with_rotary_dim(config: &Config, head_dim: usize) -> Result<Config> {
    Ok(match config.get::<usize>("rotary_dim")? {
        // The half keeps the product from being rounded down.
        Some(dim) => config
            .with_defaults(json!({"partial_rotary_factor": (dim as f64 + 0.5) / head_dim as f64})),
        None => config.clone(),
    })
}

/// Mistral's `llama_4_scaling_beta`, which it keeps among RoPE's settings.
pub fn read_query_scale(config: &Config) -> Result<Option<QueryScale>> {
    let parameters = parameters(config, "full_attention")?;
    let Some(beta) = limit(&parameters, "llama_4_scaling_beta")? else {
        return Ok(None);
    };
    let period = parameters.require("original_max_position_embeddings")?;
    Ok(Some(QueryScale {
        beta,
        period,
        offset: 0,
    }))
}

/// For a checkpoint whose RoPE rotates neighbouring dimensions, as GPT-J's does. The kernels rotate
/// `i` with `i + pairs`, and this gives where the dimension that they expect at `index` is stored.
pub fn interleaved_index(index: usize, head_dim: usize, pairs: usize) -> usize {
    let within_head = index % head_dim;
    if within_head < 2 * pairs {
        index - within_head + within_head % pairs * 2 + within_head / pairs
    } else {
        index
    }
}

/// [`interleaved_index`] for the heads that `rope` rotates.
pub fn interleaved_order(rope: &Rope, head_dim: usize) -> impl Fn(usize) -> usize + Copy + use<> {
    let pairs = rope.inv_freq.len();
    move |index| interleaved_index(index, head_dim, pairs)
}

/// M-RoPE: gives runs of pairs to time, height and width in turn.
pub fn read_mrope_section(config: &Config, rope: &mut Rope) -> Result<()> {
    let key = "mrope_section";
    let places = [
        config.section("rope_scaling")?,
        config.section("rope_parameters")?,
    ];
    let parameters = places
        .into_iter()
        .flatten()
        .find(|place| place.raw(key).is_some())
        .unwrap_or(config.clone());
    let sections = parameters.or::<Vec<usize>>(key, vec![16, 24, 24])?;
    let pairs = rope.inv_freq.len();
    if sections.iter().sum::<usize>() != pairs {
        return Err(parameters.invalid(
            key,
            &format!("a list of numbers that add up to {pairs}, half of a head"),
        ));
    }
    for (count, axis) in sections.into_iter().zip([0, 1, 2].into_iter().cycle()) {
        rope.axes.resize(rope.axes.len() + count, axis);
    }
    Ok(())
}

/// `rope_parameters` or, since the older spelling wins in transformers, `rope_scaling`.
pub fn parameters(config: &Config, layer_type: &str) -> Result<Config> {
    let parameters = config.section("rope_parameters")?.unwrap_or_default();
    let parameters = parameters.section(layer_type)?.unwrap_or(parameters);
    let Some(scaling) = config
        .section("rope_scaling")?
        .filter(|scaling| !scaling.entries().is_empty())
    else {
        return Ok(parameters);
    };
    let mut inherited = Map::new();
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = parameters.raw(key) {
            inherited.insert(key.into(), value.clone());
        }
    }
    Ok(scaling
        .section(layer_type)?
        .unwrap_or(scaling)
        .with_defaults(Value::Object(inherited)))
}

struct RopeSettings {
    parameters: Config,
    /// `rope_type`, or the older `type`.
    type_key: &'static str,
    rope_type: String,
    theta: f64,
    /// The unscaled frequency of each pair.
    inv_freq: Vec<f64>,
    /// In a proportional RoPE, only the first pairs rotate.
    rotating_pairs: usize,
    max_positions: usize,
    original_max_positions: usize,
    /// `factor`, or else the ratio of the two lengths.
    implied_factor: f64,
}

impl RopeSettings {
    fn read(config: &Config, parameters: Config, head_dim: usize) -> Result<Self> {
        let number =
            |key: &str| -> Result<_> { Ok(parameters.positive(key)?.or(config.positive(key)?)) };
        let invalid = |key: &str, expected: &str| {
            let place = if parameters.mentions(key) {
                &parameters
            } else {
                config
            };
            place.invalid(key, expected)
        };
        let theta = number("rope_theta")?.unwrap_or(10_000.0);
        if theta <= 1.0 {
            return Err(invalid("rope_theta", "above 1"));
        }
        let type_key = if parameters.raw("rope_type").is_some() {
            "rope_type"
        } else {
            "type"
        };
        let rope_type = parameters
            .get::<String>(type_key)?
            .filter(|name| name != "mrope")
            .unwrap_or("default".into());
        let rotary_dim =
            (head_dim as f64 * number("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
        let rotating_pairs = rotary_dim / 2;
        if !(1..=head_dim / 2).contains(&rotating_pairs) {
            return Err(invalid(
                "partial_rotary_factor",
                &format!("a share of the head's {head_dim} dimensions"),
            ));
        }
        let dim = if rope_type == "proportional" || rotary_dim >= head_dim {
            head_dim / 2 * 2
        } else {
            rotary_dim
        };
        // As in transformers, an odd width takes in one more dimension.
        let pairs = dim.div_ceil(2);
        // GGUF stores what Llama 3's scaling does, and not its settings.
        let key = "rope_frequency_divisors";
        let divisors = parameters.or(key, config.or(key, vec![1.0; pairs])?)?;
        if divisors.len() != pairs || divisors.iter().any(|&divisor| divisor <= 0.0) {
            return Err(config.invalid(key, &format!("a list of {pairs} numbers above 0")));
        }
        let inv_freq = (0..pairs)
            .map(|pair| theta.powf(-2.0 * pair as f64 / dim as f64) / divisors[pair])
            .collect();

        let max_positions: usize = config.require("max_position_embeddings")?;
        let key = "original_max_position_embeddings";
        let original_max_positions: usize = config
            .get(key)?
            .or(parameters.get(key)?)
            .unwrap_or(max_positions);
        let ratio = max_positions as f64 / original_max_positions as f64;
        Ok(Self {
            implied_factor: parameters.positive("factor")?.unwrap_or(ratio),
            parameters,
            type_key,
            rope_type,
            theta,
            inv_freq,
            rotating_pairs,
            max_positions,
            original_max_positions,
        })
    }

    fn rope(&self) -> Result<Rope> {
        let parameters = &self.parameters;
        let mut rope = Rope {
            inv_freq: self.frequencies(|_, frequency| frequency),
            axes: Vec::new(),
            attention_factor: 1.0,
            scaling: RopeScaling::Fixed,
        };
        match self.rope_type.as_str() {
            "default" => {
                let has_factor = parameters.raw("factor").is_some() && self.implied_factor != 1.0;
                if has_factor && parameters.raw(self.type_key).is_none() {
                    return Err(parameters.invalid("rope_type", "given along with a factor"));
                }
            }
            "proportional" => {
                let factor = parameters.positive("factor")?.unwrap_or(1.0);
                rope.inv_freq = self.frequencies(|_, frequency| frequency / factor);
                rope.inv_freq[self.rotating_pairs..].fill(0.0);
            }
            "linear" => {
                let factor = self.factor()?;
                rope.inv_freq = self.frequencies(|_, frequency| frequency / factor);
            }
            "dynamic" => {
                rope.scaling = RopeScaling::Dynamic {
                    original: self.max_positions,
                    factor: self.factor()?,
                }
            }
            "llama3" => rope.inv_freq = self.llama3()?,
            _ if self.is_yarn() => self.yarn(&mut rope)?,
            "longrope" | "su" | "yarn" => self.longrope(&mut rope)?,
            _ => {
                let expected =
                    "one of default, linear, dynamic, llama3, yarn, longrope and proportional";
                return Err(parameters.invalid(self.type_key, expected));
            }
        }
        Ok(rope)
    }

    /// Early Phi-3 configs call LongRoPE "yarn".
    fn is_yarn(&self) -> bool {
        self.rope_type == "yarn" && self.parameters.raw("long_factor").is_none()
    }

    fn factor(&self) -> Result<f64> {
        self.parameters
            .positive("factor")?
            .ok_or_else(|| self.parameters.invalid("factor", "a number above 0"))
    }

    fn frequencies(&self, scale: impl Fn(usize, f64) -> f64) -> Vec<f32> {
        self.inv_freq
            .iter()
            .enumerate()
            .map(|(pair, &frequency)| scale(pair, frequency) as f32)
            .collect()
    }

    fn llama3(&self) -> Result<Vec<f32>> {
        let factor = self.factor()?;
        let low = self.parameters.or("low_freq_factor", 1.0)?;
        let high = self.parameters.or("high_freq_factor", 4.0)?;
        Ok(self.frequencies(|_, frequency| {
            let rotations = self.original_max_positions as f64 * frequency / TAU;
            let smooth = ((rotations - low) / (high - low).max(1e-9)).clamp(0.0, 1.0);
            frequency * (smooth + (1.0 - smooth) / factor)
        }))
    }

    /// YaRN (Peng et al., arXiv:2309.00071).
    fn yarn(&self, rope: &mut Rope) -> Result<()> {
        let parameters = &self.parameters;
        let pairs = self.inv_freq.len();
        let pair_with = |rotations: f64| {
            pairs as f64 * (self.original_max_positions as f64 / (rotations * TAU)).ln()
                / self.theta.ln()
        };
        // Between these two pairs, frequencies go from being kept to being interpolated.
        let mut low = pair_with(parameters.positive("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with(parameters.positive("beta_slow")?.unwrap_or(1.0));
        if parameters.or("truncate", true)? {
            low = low.floor();
            high = high.ceil();
        }
        low = low.max(0.0);
        high = high.min((2 * pairs - 1) as f64);
        if high == low {
            high += 0.001;
        }
        rope.inv_freq = self.frequencies(|pair, frequency| {
            let ramp = ((pair as f64 - low) / (high - low)).clamp(0.0, 1.0);
            frequency * (1.0 - ramp + ramp / self.implied_factor)
        });

        let mscale = parameters.or("mscale", 0.0)?;
        let mscale_all_dim = parameters.or("mscale_all_dim", 0.0)?;
        let default = if mscale > 0.0 && mscale_all_dim > 0.0 {
            yarn_mscale(self.implied_factor, mscale)
                / yarn_mscale(self.implied_factor, mscale_all_dim)
        } else {
            yarn_mscale(self.implied_factor, 1.0)
        };
        rope.attention_factor = parameters.positive("attention_factor")?.unwrap_or(default) as f32;
        Ok(())
    }

    /// LongRoPE (Ding et al., arXiv:2402.13753).
    fn longrope(&self, rope: &mut Rope) -> Result<()> {
        let pairs = self.inv_freq.len();
        let divided_by = |key: &str| {
            let factors: Vec<f64> = self.parameters.require(key)?;
            if factors.len() != pairs || factors.iter().any(|&factor| factor <= 0.0) {
                return Err(self
                    .parameters
                    .invalid(key, &format!("a list of {pairs} numbers above 0")));
            }
            Ok(self.frequencies(|pair, frequency| frequency / factors[pair]))
        };
        let original = self.original_max_positions;
        rope.inv_freq = divided_by("short_factor")?;
        rope.scaling = RopeScaling::Switch {
            original,
            long: divided_by("long_factor")?,
        };
        let default =
            (1.0 + self.implied_factor.max(1.0).ln() / (original.max(2) as f64).ln()).sqrt();
        rope.attention_factor = self
            .parameters
            .positive("attention_factor")?
            .unwrap_or(default) as f32;
        Ok(())
    }

    fn context(&self) -> Context {
        let Self {
            rope_type,
            implied_factor,
            max_positions,
            ..
        } = self;
        let context = |length, source| Context {
            length,
            source,
            is_hard: false,
        };
        // The length that the scaling stretches, unless max_position_embeddings is known to count
        // it.
        let unscaled = match rope_type.as_str() {
            "default" | "proportional" => {
                return context(
                    *max_positions,
                    "max_position_embeddings, with no rope scaling".into(),
                );
            }
            "linear" => Some(self.original_max_positions),
            "dynamic" => Some(*max_positions),
            _ => self.is_yarn().then_some(self.original_max_positions),
        };
        if let Some(unscaled) = unscaled {
            let length = (unscaled as f64 * implied_factor).min(MAX_SCALED_LENGTH) as usize;
            if length > *max_positions {
                let source = format!(
                    "{unscaled} positions × {implied_factor} by {rope_type} rope scaling, already \
                     applied"
                );
                return context(length, source);
            }
        }
        let source = format!(
            "max_position_embeddings, with {rope_type} rope scaling × {implied_factor} already \
             applied"
        );
        context(*max_positions, source)
    }
}
