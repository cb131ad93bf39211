use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::messages::Conversation;
use crate::{App, body};

pub async fn tokenize(State(app): State<Arc<App>>, request: Request) -> impl IntoResponse {
    body::read(&app, request, |app, fields| {
        let tokens = if fields.peek("messages").is_some() {
            Conversation::read(app, fields)?.prompt(app, fields)?.tokens().to_vec()
        } else {
            app.engine.encode("prompt", &fields.require::<String>("prompt")?, fields.or("add_special_tokens", true)?)?
        };
        let tokenizer = app.engine.tokenizer("prompt")?;
        let names = fields
            .or("return_token_strs", false)?
            .then(|| tokens.iter().map(|&id| tokenizer.name(id)).collect::<Vec<_>>());
        let max_model_len = app.engine.max_model_len();
        Ok(Json(json!({"count": tokens.len(), "max_model_len": max_model_len, "tokens": tokens, "token_strs": names})))
    })
    .await
}

pub async fn detokenize(State(app): State<Arc<App>>, request: Request) -> impl IntoResponse {
    body::read(&app, request, |app, fields| {
        let tokens = app.engine.token_ids("tokens", fields.require::<Vec<i64>>("tokens")?)?;
        Ok(Json(json!({"prompt": app.engine.tokenizer("tokens")?.decode(&tokens)})))
    })
    .await
}

pub async fn info(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let mut info = app.engine.tokenizer("/tokenizer_info")?.settings();
    info.entry("tokenizer_class").or_insert("PreTrainedTokenizerFast".into());
    info.insert("chat_template".into(), app.engine.chat_template().into());
    Ok(Json(info.into()))
}
