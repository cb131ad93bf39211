//! The flags of every command that answers requests, over the network or not.

use checkpoint::Config;
use clap::Args;
use engine::Options;
use server::Settings;
use text::CallFormat;

use super::values::{count, object};

#[derive(Args)]
#[command(next_help_heading = "Requests")]
pub struct ReplyFlags {
    /// The names that the model answers to, in place of MODEL
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// Variables for the chat template, unless a request sets them
    #[arg(long, value_name = "JSON", value_parser = object)]
    default_chat_template_kwargs: Option<Config>,
    /// The format of the model's tool calls, in place of the one in its chat template
    #[arg(long, value_name = "FORMAT", value_parser = ["hermes", "llama3_json", "llama4_json", "mistral", "qwen3_coder", "qwen3_xml", "gemma4", "openai", "deepseek_v3", "deepseek_v31"])]
    tool_call_parser: Option<String>,
    /// Whether reasoning is split out, which by default it is where the chat template has it; all
    /// but none mean that it is
    #[arg(long, value_name = "FORMAT", value_parser = ["qwen3", "deepseek_r1", "deepseek_v3", "glm45", "gemma4", "openai_gptoss", "none"])]
    reasoning_parser: Option<String>,
    /// Whether a request's priority counts, the lowest first
    #[arg(long, value_name = "POLICY", default_value = "fcfs", value_parser = ["fcfs", "priority"])]
    scheduling_policy: String,
    /// The most bytes in one request
    #[arg(long, value_name = "SIZE", default_value_t = Settings::MAX_BODY_BYTES, value_parser = count::<{ 1 << 30 }>)]
    max_body_size: usize,
    /// Log each request's id and size
    #[arg(long)]
    enable_log_requests: bool,
    /// How the log is written
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
}

impl ReplyFlags {
    pub fn settings(self, options: &Options) -> Result<Settings, String> {
        let names = if self.served_model_name.is_empty() {
            vec![options.model.clone()]
        } else {
            self.served_model_name
        };
        if let Some((name, _)) = options
            .adapters
            .iter()
            .find(|(name, _)| names.contains(name))
        {
            return Err(format!(
                "{name:?} names both the model and an adapter; rename one"
            ));
        }
        let mut parser = self.tool_call_parser;
        if let Some(name) = parser.take_if(|name| name.starts_with("deepseek")) {
            tracing::info!(
                "notice: --tool-call-parser {name} has no effect: the model is asked for calls in \
                 Hermes' format"
            );
        }
        Ok(Settings {
            chat_template_kwargs: self
                .default_chat_template_kwargs
                .unwrap_or_default()
                .entries()
                .clone(),
            call_format: parser.map(|name| match name.as_str() {
                "hermes" => CallFormat::Hermes,
                "mistral" => CallFormat::Mistral,
                "qwen3_coder" | "qwen3_xml" => CallFormat::QwenXml,
                "gemma4" => CallFormat::Gemma,
                "openai" => CallFormat::Harmony,
                _ => CallFormat::Llama3,
            }),
            splits_reasoning: self.reasoning_parser.map(|name| name != "none"),
            has_priorities: self.scheduling_policy == "priority",
            max_body_bytes: self.max_body_size,
            log_requests: self.enable_log_requests,
            ..Settings::new(names)
        })
    }
}
