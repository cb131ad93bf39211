use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use engine::{ChatTemplate, Invalid};
use serde_json::{Value, json};

use crate::App;
use crate::context::RequestContext;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::footprint::text_bytes;
use crate::json::{JsonObject, LazyList};
use crate::messages::Conversation;

/// A token's id as digits, and the commas and quotes of its name.
const TOKEN_ID_BYTES: usize = 12;

pub fn tokenize(context: &RequestContext, fields: &mut Fields) -> Result<String, Invalid> {
    let tokens = if fields.peek("messages").is_some() {
        Conversation::tokens(context, fields)?
    } else {
        let text = fields.require::<String>("prompt")?;
        context.engine.tokenize(
            "prompt",
            &text,
            &context.encode_options(fields.or("add_special_tokens", true)?, false),
        )?
    };
    let tokenizer = context.engine.tokenizer("prompt")?;
    let names = fields
        .or("return_token_strs", false)?
        .then(|| tokens.iter().map(|&id| tokenizer.name(id)));
    let name_bytes: usize = names
        .clone()
        .into_iter()
        .flatten()
        .map(|name| text_bytes(&name))
        .sum();
    context.charge("prompt", tokens.len() * TOKEN_ID_BYTES + name_bytes)?;
    let mut reply = JsonObject::default();
    reply
        .set("count", tokens.len())
        .set("max_model_len", context.engine.max_model_len());
    reply
        .set("tokens", &tokens)
        .set("token_strs", names.map(LazyList));
    Ok(reply.into_text())
}

pub fn detokenize(context: &RequestContext, fields: &mut Fields) -> Result<String, Invalid> {
    let tokens = context
        .engine
        .token_ids("tokens", fields.require::<Vec<i64>>("tokens")?)?;
    let text = context.decode("tokens", &tokens)?;
    context.charge("tokens", text_bytes(&text))?;
    Ok(json!({"prompt": text}).to_string())
}

pub async fn info(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let mut info = app.engine.tokenizer("/tokenizer_info")?.settings();
    info.entry("tokenizer_class")
        .or_insert("PreTrainedTokenizerFast".into());
    info.insert(
        "chat_template".into(),
        app.engine.chat_template().map(ChatTemplate::source).into(),
    );
    Ok(Json(info.into()))
}
