//! Rope settings in both of transformers' spellings, and the scalings.

use std::f64::consts::TAU;

use checkpoint::Config;
use ops::{LengthRule, Result, Rope};

use crate::Context;

/// YaRN's factor on cosines and sines, for a stretch and a weight.
pub fn yarn_magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

/// The rope of one type of layer, and the context length that it gives.
pub fn read(config: &Config, head_dim: usize, layer_type: &str) -> Result<(Rope, Context)> {
    let mut settings = config.section("rope_parameters")?.unwrap_or_default();
    settings = settings.section(layer_type)?.unwrap_or(settings);
    // As in transformers, the older spelling wins.
    if let Some(scaling) = config
        .section("rope_scaling")?
        .filter(|scaling| !scaling.entries().is_empty())
    {
        let kept = ["rope_theta", "partial_rotary_factor"].into_iter();
        let kept = kept
            .filter_map(|key| Some((key.to_owned(), settings.raw(key)?.clone())))
            .collect();
        settings = scaling
            .section(layer_type)?
            .unwrap_or(scaling)
            .with_defaults(serde_json::Value::Object(kept));
    }
    scaled(config, &settings, head_dim)
}

/// Gives runs of pairs to time, height and width in turn, as `mrope_section` says.
pub fn add_axes(config: &Config, rope: &mut Rope) -> Result<()> {
    let key = "mrope_section";
    let places = [
        config.section("rope_scaling")?,
        config.section("rope_parameters")?,
    ]
    .into_iter()
    .flatten();
    let settings = places
        .into_iter()
        .find(|settings| settings.raw(key).is_some())
        .unwrap_or(config.clone());
    let sections = settings.or::<Vec<usize>>(key, vec![16, 24, 24])?;
    let pairs = rope.frequencies.len();
    if sections.iter().sum::<usize>() != pairs {
        return Err(settings.invalid(
            key,
            &format!("a list of numbers that add up to {pairs}, half of a head"),
        ));
    }
    rope.axes = sections
        .iter()
        .zip([0, 1, 2].into_iter().cycle())
        .flat_map(|(&count, axis)| vec![axis; count])
        .collect();
    Ok(())
}

fn scaled(config: &Config, settings: &Config, head_dim: usize) -> Result<(Rope, Context)> {
    let either = |key: &str| Ok(settings.positive(key)?.or(config.positive(key)?));
    let theta = either("rope_theta")?.unwrap_or(10_000.0);
    if theta <= 1.0 {
        return Err(if settings.mentions("rope_theta") {
            settings
        } else {
            config
        }
        .invalid("rope_theta", "above 1"));
    }
    let type_key = if settings.raw("rope_type").is_some() {
        "rope_type"
    } else {
        "type"
    };
    let kind = settings
        .get::<String>(type_key)?
        .filter(|kind| kind != "mrope")
        .unwrap_or("default".into());
    let turning = (head_dim as f64 * either("partial_rotary_factor")?.unwrap_or(1.0)) as usize / 2;
    // A proportional rope pairs the whole head, and the slowest pairs stand still.
    let pairs = if kind == "proportional" {
        head_dim / 2
    } else {
        turning
    };
    if !(1..=head_dim / 2).contains(&turning) {
        let place = if settings.mentions("partial_rotary_factor") {
            settings
        } else {
            config
        };
        return Err(place.invalid(
            "partial_rotary_factor",
            &format!("a share of the head's {head_dim} dimensions"),
        ));
    }
    // GGUF keeps what Llama 3's scaling does, and not its settings.
    let divisors = config.or("rope_frequency_divisors", vec![1.0; pairs])?;
    if divisors.len() != pairs || divisors.iter().any(|&divisor| divisor <= 0.0) {
        return Err(config.invalid(
            "rope_frequency_divisors",
            &format!("a list of {pairs} numbers above 0"),
        ));
    }
    let plain: Vec<f64> = (0..pairs)
        .map(|pair| theta.powf(-(pair as f64) / pairs as f64) / divisors[pair])
        .collect();
    let each = |scale: &dyn Fn(usize, f64) -> f64| {
        (0..pairs)
            .map(|pair| scale(pair, plain[pair]) as f32)
            .collect::<Vec<_>>()
    };
    let limit: usize = config.require("max_position_embeddings")?;
    let key = "original_max_position_embeddings";
    let original: usize = config.get(key)?.or(settings.get(key)?).unwrap_or(limit);
    let factor = || {
        settings
            .positive("factor")?
            .ok_or_else(|| settings.invalid("factor", "a number above 0"))
    };
    let implied_factor = settings
        .positive("factor")?
        .unwrap_or(limit as f64 / original as f64);

    let mut rope = Rope {
        frequencies: each(&|_, frequency| frequency),
        axes: Vec::new(),
        magnitude: 1.0,
        rule: LengthRule::Fixed,
    };

    // The length that the scaling stretches, unless max_position_embeddings is known to count it
    // already.
    let mut stretches = None;
    match kind.as_str() {
        "default"
            if settings.raw(type_key).is_none()
                && implied_factor != 1.0
                && settings.raw("factor").is_some() =>
        {
            return Err(settings.invalid("rope_type", "given along with a factor"));
        }
        "default" => {}
        "proportional" => {
            let factor = settings.positive("factor")?.unwrap_or(1.0);
            rope.frequencies = each(&|pair, frequency| {
                if pair < turning {
                    frequency / factor
                } else {
                    0.0
                }
            });
        }
        "linear" => {
            let factor = factor()?;
            rope.frequencies = each(&|_, frequency| frequency / factor);
            stretches = Some(original);
        }
        "dynamic" => {
            rope.rule = LengthRule::Dynamic {
                original: limit,
                factor: factor()?,
            };
            stretches = Some(limit);
        }
        "llama3" => {
            let factor = factor()?;
            let low = settings.or("low_freq_factor", 1.0)?;
            let high = settings.or("high_freq_factor", 4.0)?;
            rope.frequencies = each(&|_, frequency| {
                let kept = ((original as f64 * frequency / TAU - low) / (high - low).max(1e-9))
                    .clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            });
        }
        // Early Phi-3 configs call longrope "yarn".
        "yarn" if settings.raw("long_factor").is_none() => {
            let (low, high) = yarn_ramp(settings, theta, pairs, original)?;
            rope.frequencies = each(&|pair, frequency| {
                let stretched = ((pair as f64 - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (1.0 - stretched + stretched / implied_factor)
            });
            let magnitude = |weight: f64| yarn_magnitude(implied_factor, weight);
            let default = match (
                settings.or("mscale", 0.0)?,
                settings.or("mscale_all_dim", 0.0)?,
            ) {
                (one, all) if one > 0.0 && all > 0.0 => magnitude(one) / magnitude(all),
                _ => magnitude(1.0),
            };
            rope.magnitude = settings.positive("attention_factor")?.unwrap_or(default) as f32;
            stretches = Some(original);
        }
        "longrope" | "su" | "yarn" => {
            let divided = |key: &str| match settings.require::<Vec<f64>>(key)? {
                factors if factors.len() == pairs && factors.iter().all(|&factor| factor > 0.0) => {
                    Ok(each(&|pair, frequency| frequency / factors[pair]))
                }
                _ => Err(settings.invalid(key, &format!("a list of {pairs} numbers above 0"))),
            };
            rope.frequencies = divided("short_factor")?;
            rope.rule = LengthRule::Switch {
                original,
                long: divided("long_factor")?,
            };
            let default =
                (1.0 + implied_factor.max(1.0).ln() / (original.max(2) as f64).ln()).sqrt();
            rope.magnitude = settings.positive("attention_factor")?.unwrap_or(default) as f32;
        }
        _ => {
            return Err(settings.invalid(
                type_key,
                "one of default, linear, dynamic, llama3, yarn, longrope and proportional",
            ));
        }
    }
    // GGUF has a factor of its own on cosines and sines.
    rope.magnitude *= config.positive("rope_magnitude")?.unwrap_or(1.0) as f32;
    let stretched = stretches.map(|base| {
        (
            base,
            (base as f64 * implied_factor).min(f64::from(1 << 24)) as usize,
        )
    });
    let (length, source) = match stretched {
        _ if kind == "default" || kind == "proportional" => (
            limit,
            "max_position_embeddings, with no rope scaling".into(),
        ),
        Some((base, length)) if length > limit => (
            length,
            format!("{base} positions × {implied_factor} by {kind} rope scaling, already applied"),
        ),
        _ => (
            limit,
            format!(
                "max_position_embeddings, with {kind} rope scaling × {implied_factor} already \
                 applied"
            ),
        ),
    };
    Ok((
        rope,
        Context {
            length,
            source,
            is_hard: false,
        },
    ))
}

/// The pairs between which YaRN goes from keeping a frequency to stretching it.
fn yarn_ramp(settings: &Config, theta: f64, pairs: usize, original: usize) -> Result<(f64, f64)> {
    let pair_turning =
        |turns: f64| pairs as f64 * (original as f64 / (turns * TAU)).ln() / theta.ln();
    let mut low = pair_turning(settings.positive("beta_fast")?.unwrap_or(32.0));
    let mut high = pair_turning(settings.positive("beta_slow")?.unwrap_or(1.0));
    if settings.or("truncate", true)? {
        low = low.floor();
        high = high.ceil();
    }
    low = low.max(0.0);
    high = high.min((2 * pairs - 1) as f64);
    Ok((low, if high == low { high + 0.001 } else { high }))
}
