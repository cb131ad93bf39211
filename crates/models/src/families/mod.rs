//! Model families. Each has a file with its config's defaults and its layer, and a row in
//! `registry.rs`.

mod afmoe;
mod apertus;
mod arcee;
mod bailing_hybrid;
mod bert;
mod bloom;
mod cohere;
mod deepseek_v2;
mod deepseek_v3;
mod deepseek_v32;
mod deepseek_v4;
mod eagle3;
mod ernie4_5;
mod exaone;
mod falcon;
mod falcon_h1;
mod gemma;
mod gemma2;
mod gemma3;
mod gemma3n;
mod gemma4;
mod glm;
mod glm5_next;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod gptj;
mod granite;
mod hunyuan;
mod idefics3;
mod jamba;
mod kimi_linear;
mod laguna;
mod layers;
mod lfm2;
mod llama;
mod llama4;
mod mamba;
mod mellum;
mod mimo_v2_flash;
mod minicpm5_moe;
mod minimax_m2;
mod minimax_m3;
mod mistral;
mod mixtral;
mod mtp;
mod multimodal;
mod muse_glimmer;
mod nemotron;
mod nemotron_h;
mod olmo;
mod opt;
mod phi;
mod phi3;
mod qwen2;
mod qwen2_5_vl;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen4;
mod registry;
mod seed_oss;
mod smollm3;
mod stablelm;
mod starcoder2;
mod step3;

use checkpoint::Config;
pub use eagle3::Eagle3Config;
use multimodal::text_part;
use ops::{Error, Result, error};
use registry::FAMILIES;
pub use registry::families_table;

use crate::config_keys::count_or;
use crate::{Architecture, Task};

type Read = fn(&Config) -> Result<Architecture>;

/// One way in which a config may name a family.
struct Entry {
    model_type: &'static str,
    class: &'static str,
    read: Read,
}

fn entries() -> impl Iterator<Item = Entry> {
    FAMILIES.iter().flat_map(|family| {
        family.names.iter().map(|&(model_type, class)| Entry {
            model_type,
            class,
            read: family.read,
        })
    })
}

impl Entry {
    /// Whether this is its class, or one with another head. Any other may have code of its own.
    fn has_class(&self, class: &str) -> bool {
        const MAIN_ENDINGS: [&str; 4] = [
            "ForCausalLM",
            "ForConditionalGeneration",
            "LMHeadModel",
            "Model",
        ];
        const OTHER_ENDINGS: [&str; 5] = [
            "Model",
            "TextModel",
            "ForMaskedLM",
            "ForPreTraining",
            "ForSequenceClassification",
        ];
        let stem = MAIN_ENDINGS
            .into_iter()
            .find_map(|ending| self.class.strip_suffix(ending));
        let ending = stem.and_then(|stem| class.strip_prefix(stem));
        class.eq_ignore_ascii_case(self.class)
            || ending.is_some_and(|ending| OTHER_ENDINGS.contains(&ending))
    }
}

pub fn read(config: &Config) -> Result<Architecture> {
    let model_type = config.get::<String>("model_type")?;
    let classes = config.one_or_many::<String>("architectures")?;
    let by_class = entries().find(|entry| classes.iter().any(|class| class == entry.class));
    let by_type = entries().find(|entry| {
        model_type.as_deref() == Some(entry.model_type)
            && classes.iter().all(|class| entry.has_class(class))
    });
    let Some(entry) = by_class.or(by_type) else {
        return Err(unknown_family(&classes, &model_type.unwrap_or_default()));
    };
    let mut model = (entry.read)(config)?;
    let text_config = config.section("text_config")?;
    if !model.is_encoder() {
        expect_causal(config)?;
        expect_causal(&text_config.clone().unwrap_or_default())?;
    }
    let draft_tensors = draft_tensors(text_config.as_ref().unwrap_or(config), model.num_layers())?;
    model.unused_tensors.extend(draft_tensors);
    let task = match classes.first() {
        Some(class) if class.ends_with("ForSequenceClassification") => Task::Classify,
        Some(class) if class.ends_with("Model") && !class.ends_with("LMHeadModel") => Task::Embed,
        _ => model.task,
    };
    Ok(Architecture {
        family: entry.model_type,
        task,
        ..model
    })
}

fn unknown_family(classes: &[String], model_type: &str) -> Error {
    // All classes end alike, so only their stems are compared.
    let stem = |class: &str| class.split("For").next().unwrap_or(class).to_lowercase();
    let short = |name: &str| String::from_iter(name.chars().take(64));
    let given_class = stem(&short(classes.first().map_or("", String::as_str)));
    let given_type = short(model_type);
    let likeness = |entry: &Entry| {
        // A name that holds a known one, as `chatglm` does, is most likely its relative.
        let holds_name = given_type.contains(entry.model_type);
        strsim::jaro_winkler(&given_type, entry.model_type)
            + strsim::jaro_winkler(&given_class, &stem(entry.class))
            + f64::from(holds_name)
    };
    let nearest = entries()
        .min_by(|a, b| likeness(b).total_cmp(&likeness(a)))
        .expect("there are families");
    error!(
        "unknown-architecture",
        "config.json has the architecture {classes:?} and the model_type {model_type:?}, which is \
         not supported. The nearest name that runs is {} ({}); `tokenmill families` lists them all",
        nearest.model_type,
        nearest.class
    )
}

/// Parts of the names of the layers for multi-token prediction, which follow the model's own.
fn draft_tensors(config: &Config, num_layers: usize) -> Result<Vec<String>> {
    let count = count_or(config, "num_nextn_predict_layers", 0)?.max(count_or(
        config,
        "num_mtp_modules",
        0,
    )?);
    let layers = (num_layers..num_layers + count).map(|layer| format!("layers.{layer}."));
    Ok(layers.chain(["mtp.".into(), "mtp_".into()]).collect())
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
