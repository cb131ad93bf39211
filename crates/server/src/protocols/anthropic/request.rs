//! The requests of the Messages API, and their translation.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::response::{AnthropicMessagesResponse, MessagesWriter};
use crate::error::{ApiError, Result, quote, reject, reject_unless, required};
use crate::job::Job;
use crate::protocols::{Endpoint, PendingJob};
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, JsonObject, shared_fields};
use crate::request::conversation::{ChatTemplateParams, Conversation};
use crate::request::deserialize::StringOr;
use crate::request::generation::{
    ChatOutputParams, FieldNames, GenerationInput, GenerationOptions, GenerationRequest,
};
use crate::request::messages::{Content, ContentPart, ConversationMessage};
use crate::request::sampling::SamplingParams;
use crate::request::structured_outputs::{GuidedDecodingParams, OutputFormat};
use crate::request::tools::{FunctionDefinition, ToolChoice, ToolDefinition};
use crate::response::json::to_json;

const FIELD_NAMES: FieldNames = FieldNames {
    prompt: "messages",
    max_tokens: "max_tokens",
    stop: "stop_sequences",
    thinking_token_budget: "thinking.budget_tokens",
};

#[derive(Deserialize, ToSchema)]
pub struct AnthropicMessagesRequest {
    /// It is lowered to what fits in the context.
    #[schema(minimum = 0)]
    max_tokens: i64,
    #[schema(inline)]
    stop_sequences: Option<StringOr<Vec<String>>>,
    /// The older form of `output_config.format`.
    output_format: Option<AnthropicOutputFormat>,
    #[serde(skip)]
    conversation: AnthropicConversation,
    #[serde(skip)]
    template: ChatTemplateParams,
    #[serde(skip)]
    output: ChatOutputParams,
    #[serde(skip)]
    base: BaseParams,
    #[serde(skip)]
    sampling: SamplingParams,
    #[serde(skip)]
    guided: GuidedDecodingParams,
}

shared_fields!(AnthropicMessagesRequest {
    conversation: AnthropicConversation,
    template: ChatTemplateParams,
    output: ChatOutputParams,
    base: BaseParams,
    sampling: SamplingParams,
    guided: GuidedDecodingParams,
});

#[derive(Deserialize, ToSchema)]
pub struct AnthropicCountTokensRequest {
    #[serde(rename = "model")]
    _model: Option<String>,
    #[serde(skip)]
    conversation: AnthropicConversation,
    #[serde(skip)]
    template: ChatTemplateParams,
}

shared_fields!(AnthropicCountTokensRequest {
    conversation: AnthropicConversation,
    template: ChatTemplateParams,
});

#[derive(Serialize, ToSchema)]
pub struct AnthropicCountTokensResponse {
    input_tokens: usize,
}

#[derive(Default, Deserialize, ToSchema)]
struct AnthropicConversation {
    #[schema(inline)]
    system: Option<StringOr<Vec<AnthropicContentBlock>>>,
    messages: Option<Vec<AnthropicMessage>>,
    tools: Option<Vec<AnthropicTool>>,
    tool_choice: Option<AnthropicToolChoice>,
    thinking: Option<AnthropicThinking>,
    output_config: Option<AnthropicOutputConfig>,

    // These are not supported.
    #[schema(ignore)]
    logprobs: Option<Value>,
    #[schema(ignore)]
    top_logprobs: Option<Value>,
    #[schema(ignore)]
    echo: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicMessage {
    #[schema(examples("user"))]
    role: String,
    #[schema(inline)]
    content: Option<StringOr<Vec<AnthropicContentBlock>>>,
}

/// Which fields a block needs depends on its type.
#[derive(Deserialize, ToSchema)]
struct AnthropicContentBlock {
    /// `text`, `image`, `thinking`, `tool_use` or `tool_result`.
    #[schema(examples("text"))]
    r#type: String,
    text: Option<String>,
    /// Blocks of other types have a string here.
    #[schema(value_type = Option<AnthropicImageSource>)]
    source: Option<StringOr<Box<AnthropicImageSource>>>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    #[schema(value_type = Option<Object>)]
    input: Option<Box<JsonObject>>,
    tool_use_id: Option<String>,
    /// A string, or a list of text and image blocks.
    #[schema(value_type = Option<Value>)]
    content: Option<StringOr<Vec<AnthropicContentBlock>>>,
    is_error: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
struct AnthropicImageSource {
    url: Option<String>,
    media_type: Option<String>,
    /// In base64.
    data: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicTool {
    #[schema(ignore)]
    r#type: Option<Value>,
    #[schema(value_type = String, pattern = "^[A-Za-z0-9_.-]{1,128}$")]
    name: Option<String>,
    description: Option<String>,
    #[schema(value_type = Object)]
    input_schema: Option<JsonObject>,
    strict: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
struct AnthropicToolChoice {
    r#type: Option<AnthropicToolChoiceType>,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum AnthropicToolChoiceType {
    Auto,
    Any,
    Tool,
    None,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
struct AnthropicThinking {
    r#type: Option<AnthropicThinkingType>,
    #[schema(minimum = 0)]
    budget_tokens: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum AnthropicThinkingType {
    Enabled,
    Adaptive,
    Disabled,
}

#[derive(Default, Deserialize, ToSchema)]
struct AnthropicOutputConfig {
    effort: Option<String>,
    format: Option<AnthropicOutputFormat>,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicOutputFormat {
    /// Always `json_schema`.
    #[serde(rename = "type")]
    _type: Option<Value>,
    schema: Option<Value>,
}

impl Endpoint for AnthropicMessagesRequest {
    type Response = AnthropicMessagesResponse<'static>;
    const CAN_STREAM: bool = true;

    fn translate(mut self, ignored: &mut IgnoredFields) -> Result<PendingJob> {
        self.sampling.expect_single_sequence()?;
        if self.stop_sequences.is_some() {
            self.sampling.stop = self.stop_sequences;
        }
        // The field is required, so clients send a ceiling that suits much larger models.
        let mut default_max_tokens = None;
        if self.max_tokens > 0 {
            default_max_tokens = Some(self.max_tokens as usize);
            self.sampling.max_completion_tokens = None;
        } else {
            self.sampling.max_tokens = Some(self.max_tokens);
        }
        let thinking = self.conversation.thinking.unwrap_or_default();
        if thinking.budget_tokens.is_some() {
            if thinking.r#type.is_some() {
                self.output.thinking_token_budget = thinking.budget_tokens;
            } else {
                ignored.push(FIELD_NAMES.thinking_token_budget);
            }
        }
        let format = self
            .conversation
            .output_config
            .as_mut()
            .and_then(|config| config.format.take());
        self.guided.output_format = format.or(self.output_format).map(|format| OutputFormat {
            field: "output_config.format",
            schema_field: "output_config.format.schema",
            schema: Some(format.schema.unwrap_or_default()),
        });
        let conversation = self.conversation.translate(self.template, ignored)?;
        let request = GenerationRequest {
            base: self.base,
            sampling: self.sampling,
            guided: self.guided,
            input: GenerationInput::Chat(conversation.into(), self.output),
            options: GenerationOptions {
                default_max_tokens,
                reserves_default_max_tokens: true,
                field_names: FIELD_NAMES,
                ..GenerationOptions::default()
            },
        };
        Ok(PendingJob::new(request.workload(), |context| {
            let processed = request.process(context)?;
            let writer = MessagesWriter {
                blocks: processed.blocks,
            };
            Ok(Job::run(processed.submission, writer))
        }))
    }
}

impl Endpoint for AnthropicCountTokensRequest {
    type Response = AnthropicCountTokensResponse;

    fn translate(self, ignored: &mut IgnoredFields) -> Result<PendingJob> {
        if self
            .conversation
            .thinking
            .is_some_and(|thinking| thinking.budget_tokens.is_some())
        {
            ignored.push(FIELD_NAMES.thinking_token_budget);
        }
        if self
            .conversation
            .output_config
            .as_ref()
            .is_some_and(|config| config.format.is_some())
        {
            ignored.push("output_config.format");
        }
        let conversation = self.conversation.translate(self.template, ignored)?;
        Ok(PendingJob::new(conversation.workload(), |context| {
            let input_tokens = conversation.tokenize(context)?.len();
            Ok(Job::Done(to_json(&AnthropicCountTokensResponse {
                input_tokens,
            })))
        }))
    }
}

impl AnthropicConversation {
    fn translate(
        self,
        mut template: ChatTemplateParams,
        ignored: &mut IgnoredFields,
    ) -> Result<Conversation> {
        let advice = "use chat completions";
        reject("logprobs", &self.logprobs, advice)?;
        reject("top_logprobs", &self.top_logprobs, advice)?;
        reject("echo", &self.echo, advice)?;

        let mut messages = Vec::new();
        if self.system.is_some() {
            add_message(&mut messages, "system".into(), "system", self.system)?;
        }
        for (index, message) in self.messages.into_iter().flatten().enumerate() {
            let field = format!("messages[{index}].content");
            add_message(&mut messages, message.role, &field, message.content)?;
        }
        // A final message of the assistant's is a prefill.
        let has_prefill = messages.last().is_some_and(|last| last.role == "assistant");
        template.continue_final_message = Some(has_prefill);
        template.is_agent = true;

        let mut tools = Vec::new();
        for (index, tool) in self.tools.into_iter().flatten().enumerate() {
            tools.push(tool.translate(index)?);
        }
        let choice = self.tool_choice.unwrap_or_default();
        template.parallel_tool_calls = Some(choice.disable_parallel_tool_use != Some(true));

        if let Some(kind) = self.thinking.and_then(|thinking| thinking.r#type) {
            let is_enabled = kind != AnthropicThinkingType::Disabled;
            let kwargs = template.chat_template_kwargs.get_or_insert_default();
            kwargs.entry("enable_thinking").or_insert(is_enabled.into());
        }
        if let Some(effort) = self.output_config.and_then(|config| config.effort) {
            template.reasoning_effort = Some(effort);
        }
        Ok(Conversation {
            field: "messages",
            messages,
            tools,
            tool_choice: choice.translate(ignored)?,
            template,
        })
    }
}

impl AnthropicToolChoice {
    fn translate(self, ignored: &mut IgnoredFields) -> Result<ToolChoice> {
        if self.name.is_some() && self.r#type != Some(AnthropicToolChoiceType::Tool) {
            ignored.push("tool_choice.name");
        }
        Ok(match self.r#type {
            None | Some(AnthropicToolChoiceType::Auto) => ToolChoice::Auto,
            Some(AnthropicToolChoiceType::Any) => ToolChoice::Required,
            Some(AnthropicToolChoiceType::None) => ToolChoice::None,
            Some(AnthropicToolChoiceType::Tool) => ToolChoice::Function {
                name: required(self.name, "tool_choice", "name", "a string")?,
            },
        })
    }
}

impl AnthropicTool {
    fn translate(self, index: usize) -> Result<ToolDefinition> {
        let field = format!("tools[{index}]");
        let advice = "only tools with an input_schema can be used";
        reject_unless(
            &format!("{field}.type"),
            &self.r#type,
            |kind| kind == "custom",
            advice,
        )?;
        let function = FunctionDefinition {
            name: required(self.name, &field, "name", "a string")?,
            description: self.description.map(Value::String),
            parameters: Some(required(
                self.input_schema,
                &field,
                "input_schema",
                "an object",
            )?),
            strict: self.strict,
        };
        Ok(ToolDefinition::from_function(index, function))
    }
}

/// Each tool result becomes a message of its own, before the message with the other blocks.
fn add_message(
    messages: &mut Vec<ConversationMessage>,
    role: String,
    field: &str,
    content: Option<StringOr<Vec<AnthropicContentBlock>>>,
) -> Result<()> {
    let (mut parts, blocks) = split_content(content);
    let mut message = ConversationMessage::new(role, Content::Parts(Vec::new()));
    let mut tool_calls = Vec::new();
    let mut has_tool_results = false;
    for (index, block) in blocks.into_iter().enumerate() {
        let field = &format!("{field}[{index}]");
        match block.r#type.as_str() {
            "thinking" => {
                message.set_reasoning(required(block.thinking, field, "thinking", "a string")?)
            }
            "redacted_thinking" => {}
            "tool_use" => tool_calls.push((field.clone(), block)),
            "tool_result" => {
                messages.push(block.into_tool_result(field)?);
                has_tool_results = true;
            }
            _ => parts.push(block.into_part(field)?),
        }
    }
    // Templates may print a message's keys, so the calls always follow the reasoning.
    for (field, block) in tool_calls {
        let name = required(block.name, &field, "name", "a string")?;
        let input = required(block.input, &field, "input", "an object")?;
        let id = required(block.id, &field, "id", "a string")?;
        message.add_tool_call(id, name, Value::Object(*input));
    }
    if !parts.is_empty() || !has_tool_results {
        message.content = Content::Parts(parts);
        messages.push(message);
    }
    Ok(())
}

/// Gives the one text part of a string, or the blocks of a list.
fn split_content(
    content: Option<StringOr<Vec<AnthropicContentBlock>>>,
) -> (Vec<ContentPart>, Vec<AnthropicContentBlock>) {
    match content {
        None => (Vec::new(), Vec::new()),
        Some(StringOr::String(text)) => (vec![ContentPart::Text { text }], Vec::new()),
        Some(StringOr::Other(blocks)) => (Vec::new(), blocks),
    }
}

impl AnthropicContentBlock {
    fn into_tool_result(self, field: &str) -> Result<ConversationMessage> {
        let (mut parts, blocks) = split_content(self.content);
        for (index, block) in blocks.into_iter().enumerate() {
            parts.push(block.into_part(&format!("{field}.content[{index}]"))?);
        }
        if self.is_error == Some(true) {
            let text = "Error:".into();
            parts.insert(0, ContentPart::Text { text });
        }
        let id = required(self.tool_use_id, field, "tool_use_id", "a string")?;
        Ok(ConversationMessage::tool_result(id, Content::Parts(parts)))
    }

    fn into_part(self, field: &str) -> Result<ContentPart> {
        match self.r#type.as_str() {
            "text" => {
                let text = required(self.text, field, "text", "a string")?;
                Ok(ContentPart::Text { text })
            }
            "image" => {
                let field = format!("{field}.source");
                let url = match self.source {
                    Some(StringOr::Other(source)) => source.into_url(&field)?,
                    Some(StringOr::String(text)) => {
                        return Err(ApiError::bad_value(
                            &field,
                            "an object",
                            quote(text.as_str()),
                        ));
                    }
                    None => AnthropicImageSource::default().into_url(&field)?,
                };
                Ok(ContentPart::Image { field, url })
            }
            other => {
                let expected = "text, image, thinking, tool_use or tool_result";
                Err(ApiError::bad_value(
                    &format!("{field}.type"),
                    expected,
                    quote(other),
                ))
            }
        }
    }
}

impl AnthropicImageSource {
    fn into_url(self, field: &str) -> Result<String> {
        if let Some(url) = self.url {
            return Ok(url);
        }
        let media_type = required(self.media_type, field, "media_type", "a string")?;
        let data = required(self.data, field, "data", "a string")?;
        Ok(format!("data:{media_type};base64,{data}"))
    }
}
