//! The tokenizer class that transformers' `AutoTokenizer` picks. A vocabulary file does not say how
//! a text is split, and the class does.

use ops::{Error, error};

use super::FIX;
use super::settings::Settings;

/// The class that adds nothing to what the file says.
pub const GENERIC: &str = "TokenizersBackend";

pub const MISTRAL_MODEL_TYPES: [&str; 7] = [
    "mistral",
    "mistral3",
    "mistral4",
    "mixtral",
    "ministral",
    "ministral3",
    "pixtral",
];

/// Model types for which `tokenizer_class` is ignored, since released ones are often wrong.
const FIXED_CLASSES: [(&str, &str); 3] = [
    ("Qwen2Tokenizer", "qwen2"),
    (
        "Qwen3_5Tokenizer",
        "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp",
    ),
    (
        GENERIC,
        "deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5 ernie4_5_moe flex_olmo glm glm4 \
         glm4_moe glm4_moe_lite glm4v glm4v_moe gpt_bigcode granite granitemoe granitemoehybrid \
         granitemoeshared hyperclovax internlm2 jamba kimi_k25 kimi_linear llava llava_next \
         mimo_v2_flash minicpm3 minimax_m2 ministral ministral3 mistral mistral3 mixtral nemotron \
         olmo2 olmo3 olmo_hybrid persimmon phi3 phimoe pixtral smolvlm stablelm step3p5",
    ),
];

/// The classes of model types whose files name none.
const DEFAULT_CLASSES: [(&str, &str); 8] = [
    ("BertTokenizer", "bert"),
    (
        "GPT2Tokenizer",
        "codegen dbrx gpt2 gpt_neo gptj jais2 opt phi starcoder2",
    ),
    (
        "GPTNeoXTokenizer",
        "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe",
    ),
    (
        "GemmaTokenizer",
        "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma",
    ),
    (
        "Qwen2Tokenizer",
        "qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe",
    ),
    ("Qwen3_5Tokenizer", "qwen3_5_text"),
    ("RobertaTokenizer", "roberta"),
    ("XLMRobertaTokenizer", "xlm-roberta"),
];

impl Settings {
    /// Whether the model's type is among these, which spaces separate.
    pub fn is_model_type(&self, model_types: &str) -> bool {
        model_types.split(' ').any(|name| name == self.model_type)
    }

    fn class_in(&self, table: &[(&'static str, &str)]) -> Option<&'static str> {
        let row = table.iter().find(|(_, types)| self.is_model_type(types));
        row.map(|&(class, _)| class)
    }

    /// The class of the model's type, whatever the files name.
    pub fn default_class(&self) -> &'static str {
        self.class_in(&DEFAULT_CLASSES).unwrap_or(GENERIC)
    }

    pub fn resolved_class(&self) -> &str {
        if !self.has_own_code
            && let Some(class) = self.class_in(&FIXED_CLASSES)
        {
            return class;
        }
        match self.class.as_str() {
            "" => self.default_class(),
            "PreTrainedTokenizer" | "PythonBackend" => GENERIC,
            class => class,
        }
    }

    /// The error for a file that none of the `known` classes is to read.
    pub fn unknown_class(&self, name: &str, known: &str) -> Error {
        let Self {
            class, model_type, ..
        } = self;
        let ignored = if !self.has_own_code && self.class_in(&FIXED_CLASSES).is_some() {
            ", for which tokenizer_class is not trusted"
        } else {
            ""
        };
        error!(
            "bad-tokenizer",
            "{name} does not say how a text is split, and that is not known for the \
             tokenizer_class {class:.80?} with the model_type {model_type:.80?}{ignored}. It is \
             known for {known}; otherwise {FIX}"
        )
    }
}
