//! Flags for the OpenAI-compatible frontend, shared by `serve`, `run-batch` and the Python API.

use checkpoint::Config;
use clap::Args;
use engine::Options;
use server::Settings;
use text::CallFormat;

use super::values::{count, json_object};

const TOOL_CALL_PARSERS: [&str; 10] = [
    "hermes",
    "llama3_json",
    "llama4_json",
    "mistral",
    "qwen3_coder",
    "qwen3_xml",
    "gemma4",
    "openai",
    "deepseek_v3",
    "deepseek_v31",
];
const REASONING_PARSERS: [&str; 7] = [
    "qwen3",
    "deepseek_r1",
    "deepseek_v3",
    "glm45",
    "gemma4",
    "openai_gptoss",
    "none",
];

#[derive(Args)]
#[command(next_help_heading = "Requests")]
pub struct FrontendFlags {
    /// The model's names in the API. The default is MODEL
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// Default variables for the chat template, which a request may override
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    default_chat_template_kwargs: Option<Config>,
    /// The format of the model's tool calls. By default it is detected from the chat template
    #[arg(long, value_name = "FORMAT", value_parser = TOOL_CALL_PARSERS)]
    tool_call_parser: Option<String>,
    /// none leaves reasoning in the content, and any other value separates it. By default it is
    /// separated if the chat template has reasoning
    #[arg(long, value_name = "FORMAT", value_parser = REASONING_PARSERS)]
    reasoning_parser: Option<String>,
    /// fcfs schedules in order of arrival. priority schedules by each request's priority, the
    /// lowest value first
    #[arg(long, value_name = "POLICY", default_value = "fcfs", value_parser = ["fcfs", "priority"])]
    scheduling_policy: String,
    /// The maximum size of a request body
    #[arg(long, value_name = "SIZE", default_value_t = Settings::MAX_BODY_BYTES)]
    #[arg(value_parser = count::<{ 1 << 30 }>)]
    max_body_size: usize,
    /// Log each request's id and size
    #[arg(long)]
    enable_log_requests: bool,
    /// The format of the log
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
}

fn tool_call_format(parser: &str) -> Option<CallFormat> {
    match parser {
        "hermes" => Some(CallFormat::Hermes),
        "llama3_json" | "llama4_json" => Some(CallFormat::Llama3),
        "mistral" => Some(CallFormat::Mistral),
        "qwen3_coder" | "qwen3_xml" => Some(CallFormat::QwenXml),
        "gemma4" => Some(CallFormat::Gemma),
        "openai" => Some(CallFormat::Harmony),
        _ => {
            tracing::info!(
                "notice: --tool-call-parser {parser} has no effect: the model is asked for calls \
                 in Hermes' format"
            );
            None
        }
    }
}

impl FrontendFlags {
    pub fn settings(self, options: &Options) -> Result<Settings, String> {
        let names = if self.served_model_name.is_empty() {
            vec![options.model.clone()]
        } else {
            self.served_model_name
        };
        for (name, _) in &options.adapters {
            if names.contains(name) {
                return Err(format!(
                    "{name:?} names both the model and an adapter; rename one"
                ));
            }
        }
        let chat_template_kwargs = self.default_chat_template_kwargs.unwrap_or_default();
        Ok(Settings {
            chat_template_kwargs: chat_template_kwargs.entries().clone(),
            call_format: self.tool_call_parser.as_deref().and_then(tool_call_format),
            splits_reasoning: self.reasoning_parser.map(|name| name != "none"),
            has_priorities: self.scheduling_policy == "priority",
            max_body_bytes: self.max_body_size,
            log_requests: self.enable_log_requests,
            ..Settings::new(names)
        })
    }
}
