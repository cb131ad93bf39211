//! sentence-transformers' settings for a whole model, and for its Transformer module.

use checkpoint::{Config, Folder};
use ops::{Result, error};
use serde_json::{Map, Value};

use crate::diagnostics::Diagnostics;

pub const MODULES: &str = "modules.json";
const MODEL_FILE: &str = "config_sentence_transformers.json";
/// Early versions named the file after the architecture.
const TRANSFORMER_FILES: [&str; 3] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_xlm-roberta_config.json",
];
/// Arguments that the library passes on to transformers, under their older and newer names.
const LOADING_ARGUMENTS: [&str; 6] = [
    "model_args",
    "model_kwargs",
    "tokenizer_args",
    "processor_kwargs",
    "config_args",
    "config_kwargs",
];
/// Loading and tokenizer arguments that do not change a text's output.
const HARMLESS_ARGUMENTS: [&str; 13] = [
    "add_pooling_layer",
    "attn_implementation",
    "dtype",
    "logits_to_keep",
    "pad_to_multiple_of",
    "padding",
    "padding_side",
    "return_tensors",
    "torch_dtype",
    "truncation",
    "trust_remote_code",
    "use_cache",
    "use_fast",
];
const LENGTH_ARGUMENTS: [&str; 2] = ["max_length", "model_max_length"];

#[derive(Default)]
pub struct SentenceTransformersConfig {
    /// The one that `default_prompt_name` names.
    pub prompt: String,
    pub truncate_dim: Option<usize>,
    pub activation_fn: Option<String>,
    pub do_lower_case: bool,
    /// The length that it was trained for, and where that is written.
    pub max_seq_length: Option<(usize, &'static str)>,
    /// Whether the Transformer module gives a language model's logits, for a LogitScore.
    pub gives_logits: bool,
    /// Present if texts are written as messages, through the chat template.
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

impl SentenceTransformersConfig {
    pub fn read(folder: &Folder, diagnostics: &mut Diagnostics) -> Result<Self> {
        let model = folder.config(MODEL_FILE)?.unwrap_or_default();
        let name = TRANSFORMER_FILES
            .into_iter()
            .find(|name| folder.has(name))
            .unwrap_or(TRANSFORMER_FILES[0]);
        let transformer = folder.config(name)?.unwrap_or_default();
        let length = transformer.get("max_seq_length")?;
        let mut config = Self {
            activation_fn: model.get("activation_fn")?,
            do_lower_case: transformer.or("do_lower_case", false)?,
            max_seq_length: length
                .map(|length| (length, "max_seq_length in sentence_bert_config.json")),
            ..Self::default()
        };
        if !folder.has(MODULES) {
            return Ok(config);
        }
        config.read_model(&model, diagnostics)?;
        config.read_transformer(&transformer)?;
        // Since its version 6, sentence-transformers leaves the length to the tokenizer.
        if config.max_seq_length.is_none()
            && let Some(tokenizer) = folder.config("tokenizer_config.json")?
            // Tokenizers with no length have an enormous one.
            && let Ok(Some(length)) = tokenizer.get("model_max_length")
        {
            config.max_seq_length = Some((length, "model_max_length in tokenizer_config.json"));
        }
        Ok(config)
    }

    fn read_model(&mut self, model: &Config, diagnostics: &mut Diagnostics) -> Result<()> {
        let kind = model.get::<String>("model_type")?;
        if kind.is_some_and(|kind| kind != "SentenceTransformer" && kind != "CrossEncoder") {
            let expected = "SentenceTransformer or CrossEncoder: sparse and multi-vector models \
                            are not supported";
            return Err(model.invalid("model_type", expected));
        }
        if let Some(name) = model.get::<String>("default_prompt_name")? {
            let prompts = model.section("prompts")?.unwrap_or_default();
            // The library has these two in any case, empty.
            if !prompts.mentions(&name) && name != "query" && name != "document" {
                return Err(model.invalid(
                    "default_prompt_name",
                    "null, or the name of one of its prompts",
                ));
            }
            self.prompt = prompts.or(&name, String::new())?;
        }
        self.truncate_dim = model.get("truncate_dim")?;
        if let Some(name) = model
            .get::<String>("similarity_fn_name")?
            .filter(|name| name != "cosine")
        {
            let notice = error!(
                "no-effect",
                "similarity_fn_name {name:.40?} in {MODEL_FILE} has no effect: as in vLLM, scores \
                 are cosines"
            );
            diagnostics.notice(notice);
        }
        Ok(())
    }

    fn read_transformer(&mut self, transformer: &Config) -> Result<()> {
        let task = transformer.or("transformer_task", String::from("feature-extraction"))?;
        let (method_output, module_output) = match task.as_str() {
            "feature-extraction" => ("last_hidden_state", "token_embeddings"),
            "sequence-classification" => ("logits", "scores"),
            "text-generation" => ("logits", "causal_logits"),
            _ => {
                let expected = "feature-extraction, sequence-classification or text-generation";
                return Err(transformer.invalid("transformer_task", expected));
            }
        };
        self.gives_logits = task == "text-generation";
        transformer.expect("module_output_name", module_output)?;
        if transformer.is_on("query_expansion") {
            return Err(transformer.invalid(
                "query_expansion",
                "absent: multi-vector models are not supported",
            ));
        }
        let modalities = transformer.section("modality_config")?.unwrap_or_default();
        let message = modalities.section("message")?;
        let processing = transformer
            .section("processing_kwargs")?
            .unwrap_or_default();
        if message.is_some() {
            self.chat_template_kwargs = Some(
                processing
                    .section("chat_template")?
                    .unwrap_or_default()
                    .entries()
                    .clone(),
            );
        }
        if let Some(call) = message.or(modalities.section("text")?) {
            call.expect("method", "forward")?;
            if call.one_or_many::<String>("method_output_name")? != [method_output] {
                return Err(call.invalid("method_output_name", method_output));
            }
        }
        for key in LOADING_ARGUMENTS {
            self.read_arguments(&transformer.section(key)?.unwrap_or_default())?;
        }
        for key in ["text", "common"] {
            self.read_arguments(&processing.section(key)?.unwrap_or_default())?;
        }
        Ok(())
    }

    fn read_arguments(&mut self, arguments: &Config) -> Result<()> {
        for key in arguments.entries().keys().map(String::as_str) {
            if LENGTH_ARGUMENTS.contains(&key) {
                if let Some(length) = arguments.get(key)? {
                    self.max_seq_length = Some((
                        length,
                        "the tokenizer's arguments in sentence_bert_config.json",
                    ));
                }
            } else if key == "add_special_tokens" {
                arguments.expect(key, true)?;
            } else if !HARMLESS_ARGUMENTS.contains(&key) && arguments.raw(key).is_some() {
                return Err(arguments.invalid(
                    key,
                    "absent: it is not supported, and may change the answer",
                ));
            }
        }
        Ok(())
    }
}
