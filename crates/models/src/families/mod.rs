//! One file a family: its defaults, and how it differs from Llama.

mod gemma2;
mod gemma3;
mod gpt2;
mod idefics3;
mod llama;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen2_5_vl;
mod qwen3;
mod qwen3_moe;

use checkpoint::Config;
use ops::{Activation, Heads, Result, bail};

use crate::Architecture;
use crate::blocks::Routing;

struct Family {
    model_type: &'static str,
    /// The transformers class, for configs that give only that.
    class: &'static str,
    read: fn(&Config) -> Result<Architecture>,
}

const FAMILIES: &[Family] = &[
    Family { model_type: "llama", class: "LlamaForCausalLM", read: llama::read },
    Family { model_type: "mistral", class: "MistralForCausalLM", read: mistral::read },
    Family { model_type: "mixtral", class: "MixtralForCausalLM", read: mixtral::read },
    Family { model_type: "qwen2", class: "Qwen2ForCausalLM", read: qwen2::read },
    Family { model_type: "qwen3", class: "Qwen3ForCausalLM", read: qwen3::read },
    Family { model_type: "qwen3_moe", class: "Qwen3MoeForCausalLM", read: qwen3_moe::read },
    Family { model_type: "gemma2", class: "Gemma2ForCausalLM", read: gemma2::read },
    Family { model_type: "gemma3_text", class: "Gemma3ForCausalLM", read: gemma3::read },
    Family { model_type: "phi3", class: "Phi3ForCausalLM", read: phi3::read },
    Family { model_type: "gpt2", class: "GPT2LMHeadModel", read: gpt2::read },
    Family { model_type: "qwen2_5_vl", class: "Qwen2_5_VLForConditionalGeneration", read: qwen2_5_vl::read },
    Family { model_type: "idefics3", class: "Idefics3ForConditionalGeneration", read: idefics3::read },
    Family { model_type: "smolvlm", class: "SmolVLMForConditionalGeneration", read: idefics3::read },
];

pub fn read(config: &Config) -> Result<Architecture> {
    let (model_type, classes) = (config.get::<String>("model_type")?, config.one_or_many::<String>("architectures")?);
    let by_class = FAMILIES.iter().find(|family| classes.iter().any(|class| class == family.class));
    let by_type = FAMILIES.iter().find(|family| model_type.as_deref() == Some(family.model_type));
    // A class that is named but unknown may be a classifier or a variant with code of its own.
    let spelled_otherwise = |family: &&Family| {
        let stem = family.class.trim_end_matches("ForCausalLM").trim_end_matches("LMHeadModel");
        classes.iter().all(|class| class.eq_ignore_ascii_case(family.class) || *class == format!("{stem}Model"))
    };
    let Some(family) = by_class.or(by_type.filter(spelled_otherwise)) else {
        let supported: Vec<_> = FAMILIES.iter().map(|family| family.class).collect();
        bail!(
            "unknown-architecture",
            "config.json has the architecture {classes:?} and the model_type {:?}, which is not supported. Use one of: {}",
            model_type.unwrap_or_default(),
            supported.join(", ")
        );
    };
    Ok(Architecture { family: family.model_type, ..(family.read)(config)? })
}

fn activation(config: &Config, key: &str, default: &str) -> Result<Activation> {
    match config.or(key, String::from(default))?.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        _ => Err(config.invalid(key, "one of silu, gelu, gelu_new, gelu_pytorch_tanh and relu")),
    }
}

/// A count that sizes a list, so it has a tighter limit than other sizes.
fn count(config: &Config, key: &str) -> Result<usize> {
    Some(config.require(key)?).filter(|&count| count <= 1024).ok_or_else(|| config.invalid(key, "at most 1024"))
}

/// Gives `sliding_window` to the layers that `layer_types` marks or, without that list, to those that `slides` does.
fn set_windows(model: &mut Architecture, config: &Config, slides: impl Fn(usize) -> bool) -> Result<()> {
    let (window, types) = (config.get("sliding_window")?, config.get::<Vec<String>>("layer_types")?);
    let is_known = |kind: &String| kind == "sliding_attention" || kind == "full_attention";
    if types.as_ref().is_some_and(|types| types.len() < model.blocks.layers.len() || !types.iter().all(is_known)) {
        return Err(config.invalid("layer_types", "sliding_attention or full_attention for each layer"));
    }
    for (index, layer) in model.blocks.layers.iter_mut().enumerate() {
        layer.window =
            window.filter(|_| types.as_ref().map_or(slides(index), |types| types[index] == "sliding_attention"));
    }
    Ok(())
}

/// A tower's width and heads.
fn tower_heads(config: &Config, count_key: &str) -> Result<(usize, Heads)> {
    let (hidden, count): (usize, usize) = (config.require("hidden_size")?, config.require(count_key)?);
    if hidden % count != 0 {
        return Err(config.invalid(count_key, &format!("a divisor of hidden_size ({hidden})")));
    }
    for key in ["in_chans", "in_channels", "num_channels"] {
        if config.or(key, 3usize)? != 3 {
            return Err(config.invalid(key, "3, for red, green and blue"));
        }
    }
    Ok((hidden, Heads { query: count, kv: count, dim: hidden / count }))
}

fn routing(config: &Config, count_key: &str, normalize: bool) -> Result<Routing> {
    let (count, active) = (count(config, count_key)?, config.require("num_experts_per_tok")?);
    if active > count {
        return Err(config.invalid("num_experts_per_tok", &format!("at most {count_key} ({count})")));
    }
    Ok(Routing { count, active, normalize })
}
