//! One file a family: its defaults, and how it differs from Llama.

mod llama;

use checkpoint::Config;
use ops::{Activation, Result, bail};

use crate::Architecture;

struct Family {
    model_type: &'static str,
    /// The transformers class, for configs that give only that.
    class: &'static str,
    read: fn(&Config) -> Result<Architecture>,
}

const FAMILIES: &[Family] = &[Family { model_type: "llama", class: "LlamaForCausalLM", read: llama::read }];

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

fn activation(config: &Config, key: &str) -> Result<Activation> {
    match config.or(key, String::from("silu"))?.as_str() {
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
