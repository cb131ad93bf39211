//! The request of the Responses API, and its translation.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::response::{EchoedParams, ResponsesResponse, ResponsesWriter};
use crate::error::{ApiError, Result, reject, reject_unless, required};
use crate::job::Job;
use crate::protocols::{Endpoint, PendingJob};
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, JsonObject, from_field, shared_fields};
use crate::request::conversation::{ChatTemplateParams, Conversation};
use crate::request::deserialize::StringOr;
use crate::request::generation::{
    ChatOutputParams, FieldNames, GenerationInput, GenerationOptions, GenerationRequest,
};
use crate::request::messages::{Content, ContentPartParam, ConversationMessage};
use crate::request::sampling::SamplingParams;
use crate::request::structured_outputs::{
    GuidedDecodingParams, OutputFormat, ResponseFormatType, any_object_schema,
};
use crate::request::tools::{FunctionDefinition, ToolChoice, ToolDefinition};

#[derive(Deserialize, ToSchema)]
pub struct ResponsesRequest {
    #[schema(inline)]
    input: StringOr<Vec<ResponseInputItem>>,
    instructions: Option<String>,
    #[schema(minimum = 0)]
    max_output_tokens: Option<i64>,
    /// Nothing is stored, so `true` has no effect.
    store: Option<bool>,

    // The response repeats these as they were written.
    #[schema(value_type = Option<Object>)]
    metadata: Option<JsonObject>,
    #[schema(value_type = Option<ResponseReasoningConfig>)]
    reasoning: Option<Value>,
    #[schema(value_type = Option<ResponseTextConfig>)]
    text: Option<Value>,
    #[schema(value_type = Option<Vec<FunctionDefinition>>)]
    tools: Option<Vec<JsonObject>>,
    /// `none`, `auto`, `required`, or `{"type": "function", "name": …}`.
    #[schema(examples("auto", "required"))]
    tool_choice: Option<Value>,

    #[serde(skip)]
    unsupported: UnsupportedResponsesParams,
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

shared_fields!(ResponsesRequest {
    unsupported: UnsupportedResponsesParams,
    template: ChatTemplateParams,
    output: ChatOutputParams,
    base: BaseParams,
    sampling: SamplingParams,
    guided: GuidedDecodingParams,
});

/// These are not supported. They are rejected, unless their value asks for nothing.
#[derive(Default, Deserialize, ToSchema)]
struct UnsupportedResponsesParams {
    #[schema(ignore)]
    previous_response_id: Option<Value>,
    #[schema(ignore)]
    conversation: Option<Value>,
    #[schema(ignore)]
    prompt: Option<Value>,
    #[schema(ignore)]
    background: Option<Value>,
    #[schema(ignore)]
    truncation: Option<Value>,
    #[schema(ignore)]
    top_logprobs: Option<Value>,
    #[schema(ignore)]
    logprobs: Option<Value>,
    #[schema(ignore)]
    echo: Option<Value>,
    #[schema(ignore)]
    messages: Option<Value>,
}

/// Which fields an item needs depends on its type.
#[derive(Deserialize, ToSchema)]
struct ResponseInputItem {
    r#type: Option<ResponseInputItemType>,
    #[schema(examples("user"))]
    role: Option<String>,
    #[schema(inline)]
    content: Option<StringOr<Vec<ContentPartParam>>>,
    summary: Option<Vec<ContentPartParam>>,
    call_id: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    #[schema(inline)]
    output: Option<StringOr<Vec<ContentPartParam>>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ResponseInputItemType {
    Message,
    Reasoning,
    FunctionCall,
    FunctionCallOutput,
}

#[derive(Deserialize, ToSchema)]
struct ResponseReasoningConfig {
    effort: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct ResponseTextConfig {
    format: Option<ResponseTextFormat>,
}

#[derive(Deserialize, ToSchema)]
struct ResponseTextFormat {
    r#type: ResponseFormatType,
    schema: Option<Value>,
    #[serde(rename = "name")]
    _name: Option<String>,
    /// A schema is always enforced.
    #[serde(rename = "strict")]
    _strict: Option<bool>,
}

impl Endpoint for ResponsesRequest {
    type Response = ResponsesResponse<'static>;
    const CAN_STREAM: bool = true;

    fn translate(mut self, ignored: &mut IgnoredFields) -> Result<PendingJob> {
        self.unsupported.reject()?;
        self.sampling.expect_single_sequence()?;
        let echoed = self.echoed_params();
        if self.store == Some(true) {
            ignored.push("store");
        }
        self.sampling.max_tokens = self.max_output_tokens.or(self.sampling.max_tokens);
        if let Some(text) = self.text {
            let text: ResponseTextConfig = from_field("text", text, ignored)?;
            self.guided.output_format = text.format.map(ResponseTextFormat::translate);
        }
        if let Some(reasoning) = self.reasoning {
            let reasoning: ResponseReasoningConfig = from_field("reasoning", reasoning, ignored)?;
            self.template.reasoning_effort = reasoning.effort.or(self.template.reasoning_effort);
        }
        self.template.is_agent = true;
        let conversation = Conversation {
            field: "input",
            messages: translate_input(self.instructions, self.input, ignored)?,
            tools: translate_tools(self.tools.unwrap_or_default())?,
            tool_choice: translate_tool_choice(&self.tool_choice.unwrap_or_default())?,
            template: self.template,
        };
        let field_names = FieldNames {
            prompt: "input",
            max_tokens: "max_output_tokens",
            ..FieldNames::default()
        };
        let request = GenerationRequest {
            base: self.base,
            sampling: self.sampling,
            guided: self.guided,
            input: GenerationInput::Chat(conversation.into(), self.output),
            options: GenerationOptions {
                field_names,
                ..GenerationOptions::default()
            },
        };
        Ok(PendingJob::new(request.workload(), |context| {
            let processed = request.process(context)?;
            let writer = ResponsesWriter::new(echoed, processed.blocks);
            Ok(Job::run(processed.submission, writer))
        }))
    }
}

impl ResponsesRequest {
    fn echoed_params(&mut self) -> EchoedParams {
        let default_text = || json!({"format": {"type": "text"}});
        EchoedParams {
            instructions: self.instructions.clone(),
            max_output_tokens: self.max_output_tokens,
            metadata: self.metadata.take().unwrap_or_default(),
            parallel_tool_calls: self.template.parallel_tool_calls.unwrap_or(true),
            reasoning: self.reasoning.clone(),
            temperature: self.sampling.temperature,
            text: self.text.clone().unwrap_or_else(default_text),
            tool_choice: self.tool_choice.clone().unwrap_or("auto".into()),
            tools: self.tools.clone().unwrap_or_default(),
            top_p: self.sampling.top_p,
        }
    }
}

impl UnsupportedResponsesParams {
    fn reject(&self) -> Result<()> {
        let advice = "nothing is stored, so send the whole conversation as input";
        reject("previous_response_id", &self.previous_response_id, advice)?;
        reject("conversation", &self.conversation, advice)?;
        reject("prompt", &self.prompt, advice)?;
        let advice = "wait for the reply, or stream it";
        reject_unless(
            "background",
            &self.background,
            |value| *value == false,
            advice,
        )?;
        let advice = "use chat completions";
        reject_unless(
            "top_logprobs",
            &self.top_logprobs,
            |count| *count == 0.0,
            advice,
        )?;
        reject("logprobs", &self.logprobs, advice)?;
        reject("echo", &self.echo, advice)?;
        reject("messages", &self.messages, advice)?;
        let advice = "shorten the input";
        reject_unless(
            "truncation",
            &self.truncation,
            |mode| mode == "disabled",
            advice,
        )
    }
}

impl ResponseTextFormat {
    fn translate(self) -> OutputFormat {
        let schema = match self.r#type {
            ResponseFormatType::Text => None,
            ResponseFormatType::JsonObject => Some(any_object_schema()),
            ResponseFormatType::JsonSchema => Some(self.schema.unwrap_or_default()),
        };
        OutputFormat {
            field: "text.format",
            schema_field: "text.format.schema",
            schema,
        }
    }
}

fn translate_tools(tools: Vec<JsonObject>) -> Result<Vec<ToolDefinition>> {
    let mut definitions = Vec::new();
    for (index, mut function) in tools.into_iter().enumerate() {
        function.retain(|_, value| !value.is_null());
        let kind = function.shift_remove("type");
        let field = format!("tools[{index}].type");
        reject_unless(
            &field,
            &kind,
            |kind| kind == "function",
            "only functions can be tools",
        )?;
        definitions.push(ToolDefinition::from_function(index, function));
    }
    Ok(definitions)
}

fn translate_tool_choice(choice: &Value) -> Result<ToolChoice> {
    let function = if choice["type"] == "function" {
        choice
    } else {
        &choice["function"]
    };
    ToolChoice::parse(choice, function["name"].as_str())
}

fn translate_input(
    instructions: Option<String>,
    input: StringOr<Vec<ResponseInputItem>>,
    ignored: &mut IgnoredFields,
) -> Result<Vec<ConversationMessage>> {
    let mut builder = MessageBuilder::default();
    if let Some(text) = instructions {
        builder.push(ConversationMessage::new("system", Content::Text(text)));
    }
    match input {
        StringOr::String(text) => {
            builder.push(ConversationMessage::new("user", Content::Text(text)))
        }
        StringOr::Other(items) => {
            for (index, item) in items.into_iter().enumerate() {
                builder.add_item(&format!("input[{index}]"), item, ignored)?;
            }
        }
    }
    Ok(builder.messages)
}

/// Merges consecutive items of reasoning, text and function calls into one assistant message.
#[derive(Default)]
struct MessageBuilder {
    messages: Vec<ConversationMessage>,
    /// Whether an item has given the last message its content.
    last_has_content: bool,
}

impl MessageBuilder {
    fn push(&mut self, message: ConversationMessage) {
        self.messages.push(message);
        self.last_has_content = true;
    }

    /// The last message, if it is the assistant's and `can_merge`, or else a new one.
    fn assistant_message(&mut self, can_merge: bool) -> &mut ConversationMessage {
        let is_assistant = self
            .messages
            .last()
            .is_some_and(|last| last.role == "assistant");
        if !is_assistant || !can_merge {
            self.push(ConversationMessage::new(
                "assistant",
                Content::Text(String::new()),
            ));
            self.last_has_content = false;
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    fn add_item(
        &mut self,
        field: &str,
        item: ResponseInputItem,
        ignored: &mut IgnoredFields,
    ) -> Result<()> {
        match item.r#type.unwrap_or(ResponseInputItemType::Message) {
            ResponseInputItemType::Message => {
                let role = required(item.role, field, "role", "a string")?;
                let is_assistant_text = role == "assistant" && item.content.is_some();
                let content =
                    Content::translate(&format!("{field}.content"), &role, item.content, ignored)?;
                if is_assistant_text {
                    self.assistant_message(!self.last_has_content).content = content;
                    self.last_has_content = true;
                } else {
                    self.push(ConversationMessage::new(role, content));
                }
            }
            ResponseInputItemType::Reasoning => {
                let text = reasoning_text(field, item.content, item.summary)?;
                let has_reasoning = self
                    .messages
                    .last()
                    .is_some_and(ConversationMessage::has_reasoning);
                self.assistant_message(!self.last_has_content && !has_reasoning)
                    .set_reasoning(text);
            }
            ResponseInputItemType::FunctionCall => {
                let name = required(item.name, field, "name", "a string")?;
                let arguments = required(item.arguments, field, "arguments", "a string")?;
                let id = required(item.call_id, field, "call_id", "a string")?;
                self.assistant_message(true)
                    .add_tool_call(id, name, arguments.into());
            }
            ResponseInputItemType::FunctionCallOutput => {
                let id = required(item.call_id, field, "call_id", "a string")?;
                let content =
                    Content::translate(&format!("{field}.output"), "tool", item.output, ignored)?;
                self.push(ConversationMessage::tool_result(id, content));
            }
        }
        Ok(())
    }
}

/// The parts of a reasoning item's content, or else of its summary, one a line.
fn reasoning_text(
    field: &str,
    content: Option<StringOr<Vec<ContentPartParam>>>,
    summary: Option<Vec<ContentPartParam>>,
) -> Result<String> {
    let (field, parts) = match content {
        None => (format!("{field}.summary"), summary.unwrap_or_default()),
        Some(StringOr::Other(parts)) => (format!("{field}.content"), parts),
        Some(StringOr::String(_)) => {
            return Err(ApiError::bad_value(
                &format!("{field}.content"),
                "a list",
                "a string",
            ));
        }
    };
    let mut texts = Vec::new();
    for (index, part) in parts.into_iter().enumerate() {
        texts.push(required(
            part.into_text(),
            &format!("{field}[{index}]"),
            "text",
            "a string",
        )?);
    }
    Ok(texts.join("\n"))
}
