use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::IntoResponse;
use engine::{Invalid, Output};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::fields::Fields;
use crate::generate::{Context, Job, Shape};
use crate::messages::Conversation;
use crate::params::Common;
use crate::{App, body};

struct ChatCompletion {
    /// The start of the reply that the request brought, if it is echoed.
    echo: String,
    logprobs: bool,
    prompt_logprobs: Option<usize>,
}

pub async fn create(State(app): State<Arc<App>>, request: Request) -> Result<impl IntoResponse, ApiError> {
    let (ignored, job) = body::read(&app, request, read).await?;
    Ok((ignored, job.run(app).await?))
}

fn read(app: &App, fields: &mut Fields) -> Result<Job<ChatCompletion>, Invalid> {
    let (engine, mut common) = (&app.engine, Common::read(&app.engine, fields)?);
    let conversation = Conversation::read(app, fields)?;
    let advice = "tool calls are not parsed, so set tool_choice to \"none\" and read them from the text";
    if conversation.chat.variables.get("tools").is_some_and(|tools| tools.get(0).is_some())
        && fields.peek("tool_choice") != Some(&json!("none"))
    {
        return Err(Invalid::new("tool_choice", advice));
    }
    fields.refuse("tool_choice", &[json!("none"), json!("auto")], advice)?;
    fields.refuse("functions", &[json!([])], advice)?;
    fields.refuse("modalities", &[json!(["text"])], "only text is generated")?;

    let (logprobs, top_logprobs) = (fields.or("logprobs", false)?, fields.or("top_logprobs", 0)?);
    if engine.logprob_count("top_logprobs", Some(top_logprobs))? > Some(0) && !logprobs {
        return Err(Invalid::value("logprobs", "true when top_logprobs is set", false));
    }
    let params = &mut common.params;
    let newer_limit = fields.get("max_completion_tokens")?;
    (params.logprobs, params.max_tokens) = (logprobs.then_some(top_logprobs), newer_limit.or(params.max_tokens));
    let prompt_logprobs = engine.logprob_count("prompt_logprobs", params.prompt_logprobs)?;
    let echo = if fields.or("echo", false)? { conversation.open_reply() } else { String::new() };
    common.limit_echo(echo.len())?;
    let mut prompt = conversation.prompt(app, fields)?;
    let kept = common.truncate(engine, prompt.tokens().to_vec());
    if kept.len() < prompt.tokens().len() {
        if prompt.image_bytes() > 0 {
            return Err(Invalid::new(
                "truncate_prompt_tokens",
                "a prompt with images cannot be truncated; send fewer messages",
            ));
        }
        prompt = kept.into();
    }
    // Refusals name the field as this request spelled it.
    Job::new(app, common, vec![prompt], ChatCompletion { echo, logprobs, prompt_logprobs }).map_err(|invalid| {
        match &*invalid.field {
            "prompt" => Invalid::new("messages", invalid.message),
            "max_tokens" if newer_limit.is_some() => {
                Invalid::new("max_completion_tokens", invalid.message.replace("max_tokens", "max_completion_tokens"))
            }
            _ => invalid,
        }
    })
}

impl Shape for ChatCompletion {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn opening(&self, context: &Context, envelope: &mut Value) -> Option<Value> {
        envelope["prompt_token_ids"] = json!(context.style.token_ids.then_some(context.prompt));
        Some(json!({"delta": {"role": "assistant", "content": self.echo}, "logprobs": null, "finish_reason": null}))
    }

    fn choice(&mut self, context: &Context, output: &Output, envelope: &mut Value) -> Value {
        let logprobs = self.logprobs.then(|| context.names.content(&output.logprobs));
        if context.style.stream {
            return json!({"delta": {"content": output.text}, "logprobs": logprobs});
        }
        if output.index == 0 {
            envelope["prompt_logprobs"] =
                json!(self.prompt_logprobs.map(|count| context.names.ranked(&output.prompt_logprobs, count)));
            envelope["prompt_token_ids"] = json!(context.style.token_ids.then_some(context.prompt));
        }
        let content = format!("{}{}", self.echo, output.text);
        json!({"message": {"role": "assistant", "content": content, "refusal": null, "tool_calls": []}, "logprobs": logprobs})
    }
}
