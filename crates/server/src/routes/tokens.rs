use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use engine::{ChatTemplate, Invalid};
use serde_json::{Value, json};

use crate::App;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::messages::Conversation;

pub fn tokenize(app: &App, fields: &mut Fields) -> Result<Json<Value>, Invalid> {
    let tokens = if fields.peek("messages").is_some() {
        Conversation::tokens(app, fields)?
    } else {
        app.engine.encode("prompt", &fields.require::<String>("prompt")?, fields.or("add_special_tokens", true)?)?
    };
    let (tokenizer, max_model_len) = (app.engine.tokenizer("prompt")?, app.engine.max_model_len());
    let names =
        fields.or("return_token_strs", false)?.then(|| tokens.iter().map(|&id| tokenizer.name(id)).collect::<Vec<_>>());
    Ok(Json(json!({"count": tokens.len(), "max_model_len": max_model_len, "tokens": tokens, "token_strs": names})))
}

pub fn detokenize(app: &App, fields: &mut Fields) -> Result<Json<Value>, Invalid> {
    let tokens = app.engine.token_ids("tokens", fields.require::<Vec<i64>>("tokens")?)?;
    Ok(Json(json!({"prompt": app.engine.tokenizer("tokens")?.decode(&tokens)})))
}

pub async fn info(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let mut info = app.engine.tokenizer("/tokenizer_info")?.settings();
    info.entry("tokenizer_class").or_insert("PreTrainedTokenizerFast".into());
    info.insert("chat_template".into(), app.engine.chat_template().map(ChatTemplate::source).into());
    Ok(Json(info.into()))
}
