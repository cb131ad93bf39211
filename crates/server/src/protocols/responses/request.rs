//! The request of the Responses API, and its translation.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::history::{History, Recorder, is_reference, resolve_references};
use super::input::{ResponseInputItem, Transcript};
use super::response::{EchoedParams, ResponseOutput, ResponsesResponse};
use super::tools::{ResponseTool, ToolSource};
use super::writer::ResponsesWriter;
use crate::blocking::Workload;
use crate::error::{ApiError, Result, reject, reject_unless};
use crate::job::Job;
use crate::protocols::{Endpoint, PendingJob, tool_images};
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, JsonObject, from_field, shared_fields};
use crate::request::conversation::{ChatTemplateParams, Conversation};
use crate::request::deserialize::StringOr;
use crate::request::generation::{
    ChatOutputParams, FieldNames, GenerationInput, GenerationOptions, GenerationRequest,
};
use crate::request::messages::{Content, ConversationMessage};
use crate::request::sampling::SamplingParams;
use crate::request::structured_outputs::{
    GuidedDecodingParams, OutputFormat, ResponseFormatType, any_object_schema,
};
use crate::response::json::to_json;

#[derive(Deserialize, ToSchema)]
pub struct ResponsesRequest {
    #[schema(inline, value_type = StringOr<Vec<ResponseInputItem>>)]
    input: Option<StringOr<Vec<JsonObject>>>,
    instructions: Option<String>,
    #[schema(minimum = 0)]
    max_output_tokens: Option<i64>,
    /// A stored response, whose input and output go before `input`.
    previous_response_id: Option<String>,
    /// Whether later requests can refer to the response and its items. By default, they can.
    store: Option<bool>,

    // The response repeats these as they were written.
    #[schema(value_type = Option<Object>)]
    metadata: Option<JsonObject>,
    #[schema(value_type = Option<ResponseReasoningConfig>)]
    reasoning: Option<Value>,
    #[schema(value_type = Option<ResponseTextConfig>)]
    text: Option<Value>,
    #[schema(value_type = Option<Vec<ResponseTool>>)]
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

#[derive(Deserialize, ToSchema)]
pub struct ResponseReasoningConfig {
    pub effort: Option<String>,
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
        let mut input = match self.input.take() {
            Some(StringOr::String(text)) => vec![user_message(text)],
            Some(StringOr::Other(items)) => items,
            None if self.previous_response_id.is_some() => Vec::new(),
            None => {
                return Err(ApiError::bad_value(
                    "input",
                    "a string or a list",
                    "nothing",
                ));
            }
        };
        if self.previous_response_id.is_none() && !input.iter().any(is_reference) {
            return self.into_job(History::default(), input, ignored);
        }
        Ok(PendingJob::new(Some(Workload::History), move |context| {
            let history = History::load(context, self.previous_response_id.as_deref())?;
            resolve_references(context, &mut input)?;
            let job = self.into_job(history, input, &mut context.ignored)?;
            job.process(context)
        }))
    }
}

impl ResponsesRequest {
    fn into_job(
        mut self,
        history: History,
        input: Vec<JsonObject>,
        ignored: &mut IgnoredFields,
    ) -> Result<PendingJob> {
        let echoed = self.echoed_params();
        let store = self.store;
        let mut to_store = (store != Some(false)).then_some(history.stored);
        if let Some(items) = &mut to_store {
            items.extend(input.iter().map(|item| to_json(item).into()));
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

        let mut transcript = Transcript::default();
        let tools = self.tools.unwrap_or_default();
        transcript
            .tools
            .add("tools", tools, ToolSource::Request, ignored)?;
        if let Some(text) = self.instructions {
            transcript.push(ConversationMessage::new("system", Content::Text(text)));
        }
        transcript.add_items("previous_response_id", history.items, ignored)?;
        transcript.add_items("input", input, ignored)?;
        let effort = transcript.reasoning_effort;
        self.template.reasoning_effort = effort.or(self.template.reasoning_effort);
        let choice = self.tool_choice.unwrap_or_default();
        let (tools, tool_choice, identities) = transcript.tools.finish(choice)?;
        let conversation = Conversation {
            field: "input",
            messages: transcript.messages,
            tools,
            tool_choice,
            template: self.template,
        };
        let field_names = FieldNames {
            prompt: "input",
            max_tokens: "max_output_tokens",
            ..FieldNames::default()
        };
        let mut request = GenerationRequest {
            base: self.base,
            sampling: self.sampling,
            guided: self.guided,
            input: GenerationInput::Chat(conversation.into(), self.output),
            options: GenerationOptions {
                field_names,
                ..GenerationOptions::default()
            },
        };
        Ok(PendingJob::new(request.workload(), move |context| {
            let recorder = match to_store {
                Some(input) => Recorder::new(context, input)?,
                None => None,
            };
            let is_stored = recorder.as_ref().is_some_and(Recorder::keeps_response);
            if store == Some(true) && !is_stored {
                context.ignored.push("store");
            }
            if let GenerationInput::Chat(conversation, _) = &mut request.input {
                tool_images::replace_unreadable(conversation, context);
            }
            let processed = request.process(context)?;
            // Whoever knows a response's id can read it, so no client may choose one.
            if processed.submission.request_id.is_some() {
                context.ignored.push("request_id");
            }
            let output = ResponseOutput::new(echoed, identities, processed.blocks, is_stored);
            let writer = ResponsesWriter::new(output, recorder);
            Ok(Job::run(processed.submission, writer))
        }))
    }

    fn echoed_params(&mut self) -> EchoedParams {
        let default_text = || json!({"format": {"type": "text"}});
        EchoedParams {
            instructions: self.instructions.clone(),
            max_output_tokens: self.max_output_tokens,
            metadata: self.metadata.take().unwrap_or_default(),
            parallel_tool_calls: self.template.parallel_tool_calls.unwrap_or(true),
            previous_response_id: self.previous_response_id.clone(),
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
        let advice = "use previous_response_id, or send the whole conversation as input";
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

fn user_message(text: String) -> JsonObject {
    JsonObject::from_iter([
        ("role".into(), "user".into()),
        ("content".into(), text.into()),
    ])
}
