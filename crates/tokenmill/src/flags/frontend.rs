//! Flags for the OpenAI-compatible frontend, shared by `serve`, `run-batch` and the Python API.

use checkpoint::Config;
use clap::Args;
use clap::builder::PossibleValuesParser;
use engine::Options;
use server::Settings;
use text::{REASONING_PARSERS, TOOL_CALL_PARSERS};

use super::lora::allows_lora_updating;
use super::values::{count, json_object};

#[derive(Args)]
#[command(next_help_heading = "Requests")]
pub struct FrontendFlags {
    /// The model's names in the API. The default is MODEL
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// Default variables for the chat template, which a request may override
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    default_chat_template_kwargs: Option<Config>,
    /// The format of the model's tool calls. It takes any of vLLM's names. By default it is
    /// derived from the chat template
    #[arg(long, value_name = "FORMAT", value_parser = PossibleValuesParser::new(TOOL_CALL_PARSERS))]
    tool_call_parser: Option<String>,
    /// none leaves reasoning in the content, and any of vLLM's names separates it. By default it is
    /// separated if the chat template has reasoning
    #[arg(long, value_name = "FORMAT", value_parser = PossibleValuesParser::new(REASONING_PARSERS))]
    reasoning_parser: Option<String>,
    /// fcfs schedules in order of arrival. priority schedules by each request's priority, the
    /// lowest value first
    #[arg(long, value_name = "POLICY", default_value = "fcfs", value_parser = ["fcfs", "priority"])]
    scheduling_policy: String,
    /// The maximum size of a request body
    #[arg(long, value_name = "SIZE", default_value_t = Settings::MAX_BODY_BYTES)]
    #[arg(value_parser = count::<{ 1 << 30 }>)]
    max_body_size: usize,
    /// Put usage in every chunk of a streamed completion, whatever its stream_options say
    #[arg(long)]
    enable_force_include_usage: bool,
    /// Write the tokens in logprobs as token_id:N, unless the request says otherwise
    #[arg(long)]
    return_tokens_as_token_ids: bool,
    /// Leave the tools out of the prompt of a request whose tool_choice is none
    #[arg(long)]
    exclude_tools_when_tool_choice_none: bool,
    /// Log each request's id and size
    #[arg(long)]
    enable_log_requests: bool,
    /// The format of the log
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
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
            tool_call_parser: self.tool_call_parser,
            reasoning_parser: self.reasoning_parser,
            has_priorities: self.scheduling_policy == "priority",
            allows_lora_updating: allows_lora_updating(),
            stores_responses: stores_responses()?,
            max_body_bytes: self.max_body_size,
            log_requests: self.enable_log_requests,
            is_dev_mode: super::memory::env_flag("VLLM_SERVER_DEV_MODE"),
            force_include_usage: self.enable_force_include_usage,
            return_tokens_as_token_ids: self.return_tokens_as_token_ids,
            exclude_tools_when_tool_choice_none: self.exclude_tools_when_tool_choice_none,
            ..Settings::new(names)
        })
    }
}

/// Unlike vLLM's, the store is bounded, and so it is on by default.
fn stores_responses() -> Result<bool, String> {
    let name = "VLLM_ENABLE_RESPONSES_API_STORE";
    let value = std::env::var(name).unwrap_or_default();
    match value.trim().to_lowercase().as_str() {
        "" | "1" | "true" => Ok(true),
        "0" | "false" => Ok(false),
        _ => Err(format!("{name} must be 0 or 1, got {value:?}")),
    }
}
