//! The requests of the Messages API, and their translation.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::content::{AnthropicContentBlock, Transcript};
use super::response::{AnthropicMessagesResponse, MessagesWriter};
use super::tools::{AnthropicTool, AnthropicToolChoice, Toolbox};
use crate::error::{Result, reject};
use crate::job::Job;
use crate::protocols::{Endpoint, PendingJob, tool_images};
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, shared_fields};
use crate::request::conversation::{ChatTemplateParams, Conversation};
use crate::request::deserialize::StringOr;
use crate::request::generation::{
    ChatOutputParams, FieldNames, GenerationInput, GenerationOptions, GenerationRequest,
};
use crate::request::sampling::SamplingParams;
use crate::request::structured_outputs::{GuidedDecodingParams, OutputFormat};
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
    /// The conversation is never edited, so only `"keep": "all"` is honoured.
    context_management: Option<AnthropicContextManagement>,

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
    /// `next_user_message` hides a system message once a user's follows it.
    clear_at: Option<String>,
    /// A system message may change the effort.
    output_config: Option<Box<AnthropicOutputConfig>>,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicContextManagement {
    edits: Option<Vec<AnthropicContextEdit>>,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicContextEdit {
    keep: Option<Value>,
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
    BetweenTools,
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
        let mut request = GenerationRequest {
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
            if let GenerationInput::Chat(conversation, _) = &mut request.input {
                tool_images::replace_unreadable(conversation, context);
            }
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
        let mut conversation = self.conversation.translate(self.template, ignored)?;
        Ok(PendingJob::new(conversation.workload(), |context| {
            tool_images::replace_unreadable(&mut conversation, context);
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

        let edits = self
            .context_management
            .and_then(|management| management.edits);
        for (index, edit) in edits.into_iter().flatten().enumerate() {
            if !edit
                .keep
                .is_some_and(|keep| keep == "all" || keep["type"] == "all")
            {
                ignored.push(format!("context_management.edits[{index}]"));
            }
        }

        let tools = Toolbox::new(self.tools.unwrap_or_default(), ignored)?;
        let mut transcript = Transcript::new(tools, ignored);
        transcript.add_message("system".into(), "system", self.system, true)?;
        let mut effort = self.output_config.and_then(|config| config.effort);
        let given = self.messages.unwrap_or_default();
        let last_of_user = given.iter().rposition(|message| message.role == "user");
        for (index, message) in given.into_iter().enumerate() {
            let is_cleared = message.clear_at.as_deref() == Some("next_user_message")
                && last_of_user.is_some_and(|last| index < last);
            effort = message
                .output_config
                .and_then(|config| config.effort)
                .or(effort);
            let field = format!("messages[{index}].content");
            transcript.add_message(message.role, &field, message.content, !is_cleared)?;
        }
        let Transcript {
            messages, tools, ..
        } = transcript;
        // A final message of the assistant's is a prefill.
        let has_prefill = messages.last().is_some_and(|last| last.role == "assistant");
        template.continue_final_message = Some(has_prefill);
        template.is_agent = true;

        let choice = self.tool_choice.unwrap_or_default();
        template.parallel_tool_calls = Some(choice.disable_parallel_tool_use != Some(true));

        if let Some(kind) = self.thinking.and_then(|thinking| thinking.r#type) {
            let is_enabled = kind != AnthropicThinkingType::Disabled;
            let kwargs = template.chat_template_kwargs.get_or_insert_default();
            kwargs.entry("enable_thinking").or_insert(is_enabled.into());
        }
        template.reasoning_effort = effort.or(template.reasoning_effort);
        let tool_choice = choice.translate(ignored)?;
        Ok(Conversation {
            field: "messages",
            messages,
            tools: tools.finish(&tool_choice),
            tool_choice,
            template,
        })
    }
}
