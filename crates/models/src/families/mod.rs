//! The registry of model families. Each has a file with its config's defaults and its layer.

mod bert;
mod cohere2;
mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
mod idefics3;
mod lfm2;
mod llama;
mod mistral;
mod mixtral;
mod nemotron_h;
mod olmo2;
mod phi3;
mod qwen2;
mod qwen2_5_vl;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;

use checkpoint::Config;
use ops::{Result, bail};

use crate::{Architecture, Task};

#[rustfmt::skip]
const FAMILIES: &[Family] = &[
    family("llama", "LlamaForCausalLM", llama::read),
    family("mistral", "MistralForCausalLM", mistral::read),
    family("mixtral", "MixtralForCausalLM", mixtral::read),
    family("qwen2", "Qwen2ForCausalLM", qwen2::read),
    family("qwen3", "Qwen3ForCausalLM", qwen3::read),
    family("qwen3_moe", "Qwen3MoeForCausalLM", qwen3_moe::read),
    family("gemma2", "Gemma2ForCausalLM", gemma2::read),
    family("gemma3_text", "Gemma3ForCausalLM", gemma3::read),
    family("phi3", "Phi3ForCausalLM", phi3::read),
    family("gpt2", "GPT2LMHeadModel", gpt2::read),
    family("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", qwen2_5_vl::read),
    family("idefics3", "Idefics3ForConditionalGeneration", idefics3::read),
    family("smolvlm", "SmolVLMForConditionalGeneration", idefics3::read),
    family("qwen3_5", "Qwen3_5ForConditionalGeneration", qwen3_5::read),
    family("qwen3_5_text", "Qwen3_5ForCausalLM", qwen3_5::read),
    family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", qwen3_5::read_moe),
    family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", qwen3_5::read_moe),
    family("gemma3", "Gemma3ForConditionalGeneration", gemma3::read),
    family("gemma4", "Gemma4ForConditionalGeneration", gemma4::read),
    family("gemma4_text", "Gemma4ForCausalLM", gemma4::read),
    family("gpt_oss", "GptOssForCausalLM", gpt_oss::read),
    family("deepseek_v3", "DeepseekV3ForCausalLM", deepseek_v3::read),
    family("bert", "BertModel", bert::read),
    family("roberta", "RobertaModel", bert::read_roberta),
    family("xlm-roberta", "XLMRobertaModel", bert::read_roberta),
    family("cohere2", "Cohere2ForCausalLM", cohere2::read),
    family("olmo2", "Olmo2ForCausalLM", olmo2::read),
    family("lfm2", "Lfm2ForCausalLM", lfm2::read),
    family("nemotron_h", "NemotronHForCausalLM", nemotron_h::read),
];

type Read = fn(&Config) -> Result<Architecture>;

struct Family {
    model_type: &'static str,
    /// The transformers class, for configs that give only that.
    class: &'static str,
    read: Read,
}

const fn family(model_type: &'static str, class: &'static str, read: Read) -> Family {
    Family {
        model_type,
        class,
        read,
    }
}

impl Family {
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
    let by_class = FAMILIES
        .iter()
        .find(|family| classes.iter().any(|class| class == family.class));
    let by_type = FAMILIES.iter().find(|family| {
        model_type.as_deref() == Some(family.model_type)
            && classes.iter().all(|class| family.has_class(class))
    });
    let Some(family) = by_class.or(by_type) else {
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

/// Reads a language model that may lie within a multimodal one.
fn text_part(config: &Config, read: Read) -> Result<Architecture> {
    let text_config = config.section("text_config")?;
    let mut model = read(text_config.as_ref().unwrap_or(config))?;
    model.prefixes = &[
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
    model.is_text_part = text_config.is_some();
    Ok(model)
}
