//! Offline inference: requests from within the process, with the same types and checks as those
//! over HTTP.

use budget::Budget;
use engine::{Engine, Output, Ticket};
use models::Task;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::app::{AppState, Settings};
use crate::error::{ApiError, Result};
use crate::http::auth::Tenant;
use crate::protocols::chat::ChatMessages;
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, JsonObject, RequestBody, has_field, shared_fields};
use crate::request::context::RequestContext;
use crate::request::conversation::{ChatTemplateParams, images};
use crate::request::generation::{
    ChatOutputParams, GenerationInput, GenerationOptions, GenerationRequest,
};
use crate::request::pooling::{PoolingFields, PoolingInput, PoolingRequest};
use crate::request::prompt::PromptInput;
use crate::request::sampling::SamplingParams;
use crate::request::structured_outputs::GuidedDecodingParams;
use crate::request::submission::Submission;

/// What Python's `LLM` and `AsyncLLM` call.
pub struct OfflineEngine(AppState);

pub struct Submitted {
    pub ticket: Ticket,
    pub num_sequences: usize,
    /// `None` for a prompt that was given as token ids.
    pub prompt: Option<String>,
    pub prompt_token_ids: Vec<u32>,
    /// The fields that had no effect.
    pub ignored_fields: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
struct LocalPromptRequest {
    prompt: PromptInput,
    /// The URL of each image that a text prompt has a placeholder for.
    images: Option<Vec<String>>,
    #[schema(value_type = Option<Object>)]
    mm_processor_kwargs: Option<JsonObject>,
    add_special_tokens: Option<bool>,
    logprobs: Option<i64>,
    prompt_logprobs: Option<i64>,
    #[serde(skip)]
    base: BaseParams,
    #[serde(skip)]
    sampling: SamplingParams,
    #[serde(skip)]
    guided: GuidedDecodingParams,
}

shared_fields!(LocalPromptRequest {
    base: BaseParams,
    sampling: SamplingParams,
    guided: GuidedDecodingParams,
});

#[derive(Deserialize, ToSchema)]
struct LocalChatRequest {
    logprobs: Option<i64>,
    #[schema(value_type = Option<String>)]
    chat_template_content_format: Option<text::ContentFormat>,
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

shared_fields!(LocalChatRequest {
    chat: ChatMessages,
    template: ChatTemplateParams,
    output: ChatOutputParams,
    base: BaseParams,
    sampling: SamplingParams,
    guided: GuidedDecodingParams,
});

#[derive(Deserialize, ToSchema)]
struct LocalPoolingRequest {
    prompt: PromptInput,
    /// The second text of a cross-encoder's pair.
    text_pair: Option<String>,
    #[serde(skip)]
    base: BaseParams,
    #[serde(skip)]
    pooling: PoolingFields,
}

shared_fields!(LocalPoolingRequest {
    base: BaseParams,
    pooling: PoolingFields
});

impl LocalPromptRequest {
    fn translate(self, ignored: &mut IgnoredFields) -> GenerationRequest {
        let add_special_tokens = self.add_special_tokens.unwrap_or(true);
        let input = match self.prompt {
            PromptInput::Text(text) => {
                let urls = self
                    .images
                    .into_iter()
                    .flatten()
                    .map(|url| ("image".into(), url));
                let images = images(urls.collect(), self.mm_processor_kwargs);
                GenerationInput::Multimodal {
                    text,
                    images,
                    add_special_tokens,
                }
            }
            token_ids => {
                if self.mm_processor_kwargs.is_some() {
                    ignored.push("mm_processor_kwargs");
                }
                if self.add_special_tokens.is_some() {
                    ignored.push("add_special_tokens");
                }
                GenerationInput::Prompts {
                    prompts: vec![token_ids],
                    add_special_tokens,
                }
            }
        };
        GenerationRequest {
            base: self.base,
            sampling: self.sampling,
            guided: self.guided,
            input,
            options: GenerationOptions {
                logprobs: self.logprobs,
                prompt_logprobs: self.prompt_logprobs,
                ..GenerationOptions::default()
            },
        }
    }
}

impl LocalChatRequest {
    fn translate(mut self, ignored: &mut IgnoredFields) -> Result<GenerationRequest> {
        self.template.content_format = self.chat_template_content_format;
        let conversation = self.chat.translate(self.template, ignored)?;
        Ok(GenerationRequest {
            base: self.base,
            sampling: self.sampling,
            guided: self.guided,
            input: GenerationInput::Chat(conversation.into(), self.output),
            options: GenerationOptions {
                logprobs: self.logprobs,
                ..GenerationOptions::default()
            },
        })
    }
}

impl LocalPoolingRequest {
    fn translate(self, task: Task) -> Result<PoolingRequest> {
        let input = match (self.prompt, self.text_pair) {
            (prompt, None) => PoolingInput::Prompts {
                task,
                prompts: vec![prompt],
            },
            (PromptInput::Text(first), Some(second)) => PoolingInput::Pair {
                task,
                first,
                second,
            },
            (PromptInput::TokenIds(_), Some(_)) => {
                return Err(ApiError::bad_value("prompt", "a string", "token ids"));
            }
        };
        Ok(PoolingRequest {
            base: self.base,
            fields: self.pooling,
            input,
            field: "prompt",
        })
    }
}

impl OfflineEngine {
    pub fn new(engine: Engine, settings: Settings) -> Self {
        Self(AppState::new(engine, settings))
    }

    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// The process's own requests have no limits but the machine's.
    fn context(&self, ignored: IgnoredFields) -> RequestContext<'_> {
        RequestContext::new(&self.0, Budget::default(), Tenant::default(), ignored)
    }

    /// The text that the chat template makes of a request's `messages`.
    pub fn apply_chat_template(&self, fields: JsonObject) -> Result<String> {
        let (request, mut ignored) = LocalChatRequest::from_object(fields)?;
        let conversation = request.chat.translate(request.template, &mut ignored)?;
        Ok(conversation.render(&mut self.context(ignored), true)?.text)
    }

    /// Takes the fields of a `LocalChatRequest` or a `LocalPromptRequest`.
    pub fn generate(
        &self,
        fields: JsonObject,
        sink: impl Fn(Output) + Send + Sync + 'static,
    ) -> Result<Submitted> {
        let (request, ignored) = if has_field(&fields, "messages") {
            let (request, mut ignored) = LocalChatRequest::from_object(fields)?;
            (request.translate(&mut ignored)?, ignored)
        } else {
            let (request, mut ignored) = LocalPromptRequest::from_object(fields)?;
            (request.translate(&mut ignored), ignored)
        };
        let mut context = self.context(ignored);
        let processed = request.process(&mut context)?;
        Ok(submit(
            context,
            processed.submission,
            processed.prompt_text,
            sink,
        ))
    }

    /// Takes the fields of a `LocalPoolingRequest`.
    pub fn pool(
        &self,
        task: Task,
        per_token: bool,
        fields: JsonObject,
        sink: impl Fn(Output) + Send + Sync + 'static,
    ) -> Result<Submitted> {
        let (mut request, ignored) = LocalPoolingRequest::from_object(fields)?;
        request.pooling.per_token = per_token;
        let prompt = match &request.prompt {
            PromptInput::Text(text) => Some(text.clone()),
            PromptInput::TokenIds(_) => None,
        };
        let mut context = self.context(ignored);
        let submission = request.translate(task)?.process(&mut context)?;
        Ok(submit(context, submission, prompt, sink))
    }
}

fn submit(
    context: RequestContext,
    submission: Submission,
    prompt: Option<String>,
    sink: impl Fn(Output) + Send + Sync + 'static,
) -> Submitted {
    Submitted {
        num_sequences: submission.requests.len(),
        ticket: context.engine.submit(submission.requests, sink),
        prompt,
        prompt_token_ids: submission
            .prompt_token_ids
            .into_iter()
            .next()
            .unwrap_or_default(),
        ignored_fields: context.ignored.0,
    }
}
