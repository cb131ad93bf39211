//! OpenAI's Chat Completions API.

mod response;

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use self::response::{ChatCompletionResponse, ChatCompletionWriter};
use super::{Endpoint, PendingJob};
use crate::error::{ApiError, Result};
use crate::job::Job;
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, JsonObject, shared_fields};
use crate::request::conversation::{ChatTemplateParams, Conversation};
use crate::request::generation::{
    ChatOutputParams, FieldNames, GenerationInput, GenerationOptions, GenerationRequest,
};
use crate::request::messages::ChatCompletionMessage;
use crate::request::sampling::SamplingParams;
use crate::request::structured_outputs::GuidedDecodingParams;
use crate::request::tools::{ChatCompletionToolsParam, ToolChoice, ToolDefinition};

#[derive(Deserialize, ToSchema)]
pub struct ChatCompletionRequest {
    logprobs: Option<bool>,
    #[schema(minimum = 0)]
    top_logprobs: Option<i64>,
    /// Repeats the last message, if it is the assistant's, before the output.
    echo: Option<bool>,
    #[serde(skip)]
    chat: ChatMessages,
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

shared_fields!(ChatCompletionRequest {
    chat: ChatMessages,
    template: ChatTemplateParams,
    output: ChatOutputParams,
    base: BaseParams,
    sampling: SamplingParams,
    guided: GuidedDecodingParams,
});

/// A conversation in this API's format, which `/tokenize` and Python use too.
#[derive(Default, Deserialize, ToSchema)]
pub struct ChatMessages {
    #[schema(min_items = 1)]
    messages: Vec<ChatCompletionMessage>,
    #[schema(value_type = Option<Vec<ChatCompletionToolsParam>>, max_items = 1024)]
    tools: Option<Vec<JsonObject>>,
    /// `none`, `auto`, `required`, or `{"type": "function", "function": {"name": …}}`.
    #[schema(examples("auto", "required"))]
    tool_choice: Option<Value>,
}

impl ChatMessages {
    pub fn translate(
        self,
        template: ChatTemplateParams,
        ignored: &mut IgnoredFields,
    ) -> Result<Conversation> {
        let mut messages = Vec::with_capacity(self.messages.len());
        for (index, message) in self.messages.into_iter().enumerate() {
            messages.push(message.translate(&format!("messages[{index}]"), ignored)?);
        }
        let mut tools = Vec::new();
        for (index, json) in self.tools.into_iter().flatten().enumerate() {
            let function_field = format!("tools[{index}].function");
            tools.push(ToolDefinition {
                json,
                function_field,
            });
        }
        let choice = self.tool_choice.unwrap_or_default();
        Ok(Conversation {
            field: "messages",
            messages,
            tools,
            tool_choice: ToolChoice::parse(&choice, choice["function"]["name"].as_str())?,
            template,
        })
    }
}

impl Endpoint for ChatCompletionRequest {
    type Response = ChatCompletionResponse<'static>;
    const CAN_STREAM: bool = true;

    fn translate(self, ignored: &mut IgnoredFields) -> Result<PendingJob> {
        let has_logprobs = self.logprobs.unwrap_or(false);
        let top_logprobs = self.top_logprobs.unwrap_or(0);
        let mut field_names = FieldNames {
            prompt: "messages",
            ..FieldNames::default()
        };
        if self.sampling.max_completion_tokens.is_some() {
            field_names.max_tokens = "max_completion_tokens";
        }
        let conversation = self.chat.translate(self.template, ignored)?;
        let request = GenerationRequest {
            base: self.base,
            sampling: self.sampling,
            guided: self.guided,
            input: GenerationInput::Chat(conversation.into(), self.output),
            options: GenerationOptions {
                logprobs: has_logprobs.then_some(top_logprobs),
                prompt_logprobs: None,
                echo: self.echo.unwrap_or(false),
                default_max_tokens: None,
                reserves_default_max_tokens: false,
                field_names,
            },
        };
        Ok(PendingJob::new(request.workload(), move |context| {
            let count = context
                .engine
                .logprob_count("top_logprobs", Some(top_logprobs))?;
            if count > Some(0) && !has_logprobs {
                return Err(ApiError::bad_value(
                    "logprobs",
                    "true when top_logprobs is set",
                    false,
                ));
            }
            let processed = request.process(context)?;
            let writer = ChatCompletionWriter {
                echo: processed.echoes.into_iter().next().unwrap_or_default(),
                has_logprobs,
                prompt_logprobs: processed.prompt_logprobs,
                initial_blocks: processed.blocks,
                unfinished: Default::default(),
            };
            Ok(Job::run(processed.submission, writer))
        }))
    }
}
