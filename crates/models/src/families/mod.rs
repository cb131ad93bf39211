//! One file a family: its defaults, and how it differs from Llama.

mod bert;
mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod idefics3;
mod llama;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen2_5_vl;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;

use checkpoint::Config;
use ops::{Activation, Heads, Result, bail};

use crate::blocks::{Experts, Routing};
use crate::{Architecture, Task};

struct Family {
    model_type: &'static str,
    /// The transformers class, for configs that give only that.
    class: &'static str,
    read: fn(&Config) -> Result<Architecture>,
}

const FAMILIES: &[Family] = &[
    Family {
        model_type: "llama",
        class: "LlamaForCausalLM",
        read: llama::read,
    },
    Family {
        model_type: "mistral",
        class: "MistralForCausalLM",
        read: mistral::read,
    },
    Family {
        model_type: "mixtral",
        class: "MixtralForCausalLM",
        read: mixtral::read,
    },
    Family {
        model_type: "qwen2",
        class: "Qwen2ForCausalLM",
        read: qwen2::read,
    },
    Family {
        model_type: "qwen3",
        class: "Qwen3ForCausalLM",
        read: qwen3::read,
    },
    Family {
        model_type: "qwen3_moe",
        class: "Qwen3MoeForCausalLM",
        read: qwen3_moe::read,
    },
    Family {
        model_type: "gemma2",
        class: "Gemma2ForCausalLM",
        read: gemma2::read,
    },
    Family {
        model_type: "gemma3_text",
        class: "Gemma3ForCausalLM",
        read: gemma3::read,
    },
    Family {
        model_type: "phi3",
        class: "Phi3ForCausalLM",
        read: phi3::read,
    },
    Family {
        model_type: "gpt2",
        class: "GPT2LMHeadModel",
        read: gpt2::read,
    },
    Family {
        model_type: "qwen2_5_vl",
        class: "Qwen2_5_VLForConditionalGeneration",
        read: qwen2_5_vl::read,
    },
    Family {
        model_type: "idefics3",
        class: "Idefics3ForConditionalGeneration",
        read: idefics3::read,
    },
    Family {
        model_type: "smolvlm",
        class: "SmolVLMForConditionalGeneration",
        read: idefics3::read,
    },
    Family {
        model_type: "qwen3_5",
        class: "Qwen3_5ForConditionalGeneration",
        read: qwen3_5::read,
    },
    Family {
        model_type: "qwen3_5_text",
        class: "Qwen3_5ForCausalLM",
        read: qwen3_5::read,
    },
    Family {
        model_type: "qwen3_5_moe",
        class: "Qwen3_5MoeForConditionalGeneration",
        read: qwen3_5::read_with_experts,
    },
    Family {
        model_type: "qwen3_5_moe_text",
        class: "Qwen3_5MoeForCausalLM",
        read: qwen3_5::read_with_experts,
    },
    Family {
        model_type: "gemma3",
        class: "Gemma3ForConditionalGeneration",
        read: gemma3::read,
    },
    Family {
        model_type: "gemma4",
        class: "Gemma4ForConditionalGeneration",
        read: gemma4::read,
    },
    Family {
        model_type: "gemma4_text",
        class: "Gemma4ForCausalLM",
        read: gemma4::read,
    },
    Family {
        model_type: "gpt_oss",
        class: "GptOssForCausalLM",
        read: gpt_oss::read,
    },
    Family {
        model_type: "deepseek_v3",
        class: "DeepseekV3ForCausalLM",
        read: deepseek_v3::read,
    },
    Family {
        model_type: "bert",
        class: "BertModel",
        read: bert::read,
    },
    Family {
        model_type: "roberta",
        class: "RobertaModel",
        read: bert::read_roberta,
    },
    Family {
        model_type: "xlm-roberta",
        class: "XLMRobertaModel",
        read: bert::read_roberta,
    },
];

pub fn read(config: &Config) -> Result<Architecture> {
    let model_type = config.get::<String>("model_type")?;
    let classes = config.one_or_many::<String>("architectures")?;
    let by_class = FAMILIES
        .iter()
        .find(|family| classes.iter().any(|class| class == family.class));
    let by_type = FAMILIES
        .iter()
        .find(|family| model_type.as_deref() == Some(family.model_type));
    // A class that is named but unknown may be a variant with code of its own.
    let spelled_otherwise = |family: &&Family| {
        let stem = [
            "ForCausalLM",
            "ForConditionalGeneration",
            "LMHeadModel",
            "Model",
        ]
        .into_iter()
        .find_map(|end| family.class.strip_suffix(end));
        let ends = [
            "Model",
            "TextModel",
            "ForMaskedLM",
            "ForPreTraining",
            "ForSequenceClassification",
        ];
        let is_known = |class: &String| {
            stem.and_then(|stem| class.strip_prefix(stem))
                .is_some_and(|end| ends.contains(&end))
        };
        classes
            .iter()
            .all(|class| class.eq_ignore_ascii_case(family.class) || is_known(class))
    };
    let Some(family) = by_class.or(by_type.filter(spelled_otherwise)) else {
        let supported: Vec<_> = FAMILIES.iter().map(|family| family.class).collect();
        bail!(
            "unknown-architecture",
            "config.json has the architecture {classes:?} and the model_type {:?}, which is not \
             supported. Use one of: {}",
            model_type.unwrap_or_default(),
            supported.join(", ")
        );
    };
    let model = (family.read)(config)?;
    if !model.is_encoder() {
        expect_causal(config)?;
        expect_causal(&config.section("text_config")?.unwrap_or_default())?;
    }
    let task = match classes.first() {
        Some(class) if class.ends_with("ForSequenceClassification") => Task::Classify,
        Some(class) if class.ends_with("Model") && !class.ends_with("LMHeadModel") => Task::Embed,
        _ => model.task,
    };
    Ok(Architecture {
        family: family.model_type,
        task,
        ..model
    })
}

/// transformers' masks heed these keys, whatever the family.
fn expect_causal(config: &Config) -> Result<()> {
    const WHY: &str = "a decoder with attention in both directions is not supported";
    if !config.or("is_causal", true)? {
        return Err(config.invalid("is_causal", &format!("true: {WHY}")));
    }
    let key = "use_bidirectional_attention";
    // Gemma 4's `vision` leaves text causal.
    if config.is_on(key) && config.raw(key).is_some_and(|scope| scope != "vision") {
        return Err(config.invalid(key, &format!("false or null: {WHY}")));
    }
    Ok(())
}

/// Reads a decoder that may lie within a model that also takes images or sound.
fn text_part(config: &Config, read: fn(&Config) -> Result<Architecture>) -> Result<Architecture> {
    let text = config.section("text_config")?;
    let mut model = read(text.as_ref().unwrap_or(config))?;
    model.blocks.names.prefixes = &[
        "model.",
        "model.language_model.",
        "language_model.model.",
        "language_model.",
        "",
    ];
    model.tie_word_embeddings |= config.or("tie_word_embeddings", false)?;
    model
        .unused_tensors
        .extend(["visual.", "vision", "audio", "multi_modal_projector."].map(String::from));
    Ok(Architecture {
        is_text_part: text.is_some(),
        ..model
    })
}

fn activation(config: &Config, key: &str, default: &str) -> Result<Activation> {
    match config.or(key, String::from(default))?.as_str() {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        _ => Err(config.invalid(
            key,
            "one of silu, gelu, gelu_new, gelu_pytorch_tanh and relu",
        )),
    }
}

/// A count that sizes a list, so it has a tighter limit than other sizes.
fn count(config: &Config, key: &str) -> Result<usize> {
    Some(config.require(key)?)
        .filter(|&count| count <= 1024)
        .ok_or_else(|| config.invalid(key, "at most 1024"))
}

/// Which layers are of this kind, and not full attention: as `layer_types` says or, without that
/// list, as `usual` does.
fn layer_types(
    model: &Architecture,
    config: &Config,
    kind: &str,
    usual: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    match config.get::<Vec<String>>("layer_types")? {
        None => Ok((0..model.num_layers()).map(usual).collect()),
        Some(types)
            if types.len() >= model.num_layers()
                && types
                    .iter()
                    .all(|own| own == kind || own == "full_attention") =>
        {
            Ok(types.iter().map(|own| own == kind).collect())
        }
        Some(_) => Err(config.invalid(
            "layer_types",
            &format!("{kind} or full_attention for each layer"),
        )),
    }
}

fn set_windows(
    model: &mut Architecture,
    config: &Config,
    usual: impl Fn(usize) -> bool,
) -> Result<()> {
    let window = config.get("sliding_window")?;
    let slides = layer_types(model, config, "sliding_attention", usual)?;
    model
        .blocks
        .layers
        .iter_mut()
        .zip(slides)
        .for_each(|(layer, slides)| layer.window = window.filter(|_| slides));
    Ok(())
}

/// The width of a tower or an encoder, and the heads that it is cut into.
fn even_heads(config: &Config, count_key: &str) -> Result<(usize, Heads)> {
    let hidden: usize = config.require("hidden_size")?;
    let count: usize = config.require(count_key)?;
    if hidden % count != 0 {
        return Err(config.invalid(count_key, &format!("a divisor of hidden_size ({hidden})")));
    }
    for key in ["in_chans", "in_channels", "num_channels"] {
        if config.or(key, 3usize)? != 3 {
            return Err(config.invalid(key, "3, for red, green and blue"));
        }
    }
    Ok((
        hidden,
        Heads {
            query: count,
            kv: count,
            dim: hidden / count,
        },
    ))
}

/// The keys are for the number of experts, how many are active, and their inner width.
fn routing(
    config: &Config,
    [count_key, active_key, inner_key]: [&str; 3],
    normalize: bool,
) -> Result<Routing> {
    let count = count(config, count_key)?;
    let active = config.require(active_key)?;
    if active > count {
        return Err(config.invalid(active_key, &format!("at most {count_key} ({count})")));
    }
    Ok(Routing {
        count,
        active,
        normalize,
        inner: config.require(inner_key)?,
        kind: Experts::Plain,
    })
}
