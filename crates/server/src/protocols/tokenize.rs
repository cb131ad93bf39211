//! vLLM's Tokenizer API.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use text::ChatTemplate;
use utoipa::ToSchema;
use utoipa::openapi::schema::AnyOfBuilder;
use utoipa::openapi::{RefOr, Schema};

use super::chat::ChatMessages;
use super::{Endpoint, PendingJob};
use crate::app::AppState;
use crate::error::Result;
use crate::footprint::text_bytes;
use crate::job::Job;
use crate::request::body::{
    IgnoredFields, JsonObject, NamedSchemas, RequestBody, has_field, shared_fields,
};
use crate::request::context::RequestContext;
use crate::request::conversation::ChatTemplateParams;
use crate::response::json::{LazyList, to_json};

/// A token's id as digits, and the commas and quotes around its name.
const TOKEN_ID_BYTES: usize = 12;

pub enum TokenizeRequest {
    Completion(TokenizeCompletionRequest),
    Chat(Box<TokenizeChatRequest>),
}

#[derive(Deserialize, ToSchema)]
pub struct TokenizeCompletionRequest {
    #[serde(rename = "model")]
    _model: Option<String>,
    prompt: String,
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

shared_fields!(TokenizeCompletionRequest {});

#[derive(Deserialize, ToSchema)]
pub struct TokenizeChatRequest {
    #[serde(rename = "model")]
    _model: Option<String>,
    return_token_strs: Option<bool>,
    #[serde(skip)]
    chat: ChatMessages,
    #[serde(skip)]
    template: ChatTemplateParams,
}

shared_fields!(TokenizeChatRequest {
    chat: ChatMessages,
    template: ChatTemplateParams
});

#[derive(Serialize, ToSchema)]
pub struct TokenizeResponse<'a> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [u32],
    #[schema(value_type = Option<Vec<String>>)]
    token_strs: Option<LazyList<'a, String>>,
}

#[derive(Deserialize, ToSchema)]
pub struct DetokenizeRequest {
    #[serde(rename = "model")]
    _model: Option<String>,
    tokens: Vec<i64>,
}

shared_fields!(DetokenizeRequest {});

#[derive(Serialize, ToSchema)]
pub struct DetokenizeResponse {
    prompt: String,
}

/// The keys of tokenizer_config.json, with the chat template that is in use.
#[derive(Serialize, ToSchema)]
#[schema(value_type = Object)]
pub struct TokenizerInfoResponse(JsonObject);

impl RequestBody for TokenizeRequest {
    fn take_from(object: &mut JsonObject, ignored: &mut IgnoredFields) -> Result<Self> {
        if has_field(object, "messages") {
            Ok(Self::Chat(
                TokenizeChatRequest::take_from(object, ignored)?.into(),
            ))
        } else {
            TokenizeCompletionRequest::take_from(object, ignored).map(Self::Completion)
        }
    }

    fn body_schema(components: &mut NamedSchemas) -> RefOr<Schema> {
        let completion = TokenizeCompletionRequest::body_schema(components);
        let chat = TokenizeChatRequest::body_schema(components);
        AnyOfBuilder::new().item(completion).item(chat).into()
    }
}

impl Endpoint for TokenizeRequest {
    type Response = TokenizeResponse<'static>;

    fn translate(self, ignored: &mut IgnoredFields) -> Result<PendingJob> {
        match self {
            Self::Completion(request) => Ok(PendingJob::new(None, move |context| {
                let options =
                    context.encode_options(request.add_special_tokens.unwrap_or(true), false);
                let tokens = context
                    .engine
                    .tokenize("prompt", &request.prompt, &options)?;
                tokenize_response(context, &tokens, request.return_token_strs)
            })),
            Self::Chat(request) => {
                let return_token_strs = request.return_token_strs;
                let conversation = request.chat.translate(request.template, ignored)?;
                Ok(PendingJob::new(conversation.workload(), move |context| {
                    let tokens = conversation.tokenize(context)?;
                    tokenize_response(context, &tokens, return_token_strs)
                }))
            }
        }
    }
}

fn tokenize_response(
    context: &RequestContext,
    tokens: &[u32],
    return_token_strs: Option<bool>,
) -> Result<Job> {
    let tokenizer = context.engine.tokenizer("prompt")?;
    let mut bytes = tokens.len() * TOKEN_ID_BYTES;
    let mut token_strs = None;
    if return_token_strs == Some(true) {
        let names = tokens.iter().map(|&token| tokenizer.name(token));
        bytes += names.clone().map(|name| text_bytes(&name)).sum::<usize>();
        token_strs = Some(LazyList::new(names));
    }
    context.charge("prompt", bytes)?;
    Ok(Job::Done(to_json(&TokenizeResponse {
        count: tokens.len(),
        max_model_len: context.engine.max_model_len(),
        tokens,
        token_strs,
    })))
}

impl Endpoint for DetokenizeRequest {
    type Response = DetokenizeResponse;

    fn translate(self, _ignored: &mut IgnoredFields) -> Result<PendingJob> {
        Ok(PendingJob::new(None, move |context| {
            let tokens = context.engine.token_ids("tokens", self.tokens)?;
            let prompt = context.decode("tokens", &tokens)?;
            context.charge("tokens", text_bytes(&prompt))?;
            Ok(Job::Done(to_json(&DetokenizeResponse { prompt })))
        }))
    }
}

pub async fn tokenizer_info(
    State(app): State<Arc<AppState>>,
) -> Result<Json<TokenizerInfoResponse>> {
    let mut info = app.engine.tokenizer("/tokenizer_info")?.settings();
    info.entry("tokenizer_class")
        .or_insert("PreTrainedTokenizerFast".into());
    let template = app.engine.chat_template().map(ChatTemplate::source);
    info.insert("chat_template".into(), template.into());
    Ok(Json(TokenizerInfoResponse(info)))
}
