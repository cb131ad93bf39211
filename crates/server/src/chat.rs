//! The checked chat request. Other protocols translate theirs into its fields.

use engine::{ChatTemplate, Invalid, Prompt, Reasoning, ReplyParser, Thinking};
use serde_json::json;

use crate::blocks::Blocks;
use crate::context::RequestContext;
use crate::fields::Fields;
use crate::messages::Conversation;
use crate::params::Common;
use crate::tools::Offer;

pub struct ChatRequest {
    pub common: Common,
    pub prompt: Prompt,
    pub prompt_text: String,
    /// What each sequence's reply starts from.
    pub blocks: Blocks,
    /// The start of the reply that the request brought, if it is echoed.
    pub echo: String,
}

impl ChatRequest {
    pub fn read(context: &RequestContext, fields: &mut Fields) -> Result<Self, Invalid> {
        let engine = context.engine;
        let mut common = Common::read(context, fields)?;
        let offer = Offer::read(context, fields)?;
        let conversation = Conversation::read(context, fields, offer.is_some())?;
        fields.refuse("modalities", &[json!(["text"])], "only text is generated")?;
        let logprobs = fields.or("logprobs", false)?;
        let top_logprobs = fields.or("top_logprobs", 0)?;
        if engine.logprob_count("top_logprobs", Some(top_logprobs))? > Some(0) && !logprobs {
            return Err(Invalid::value(
                "logprobs",
                "true when top_logprobs is set",
                false,
            ));
        }
        let echo = if fields.or("echo", false)? {
            conversation.open_reply()
        } else {
            String::new()
        };
        common.charge_echoes(context, std::slice::from_ref(&echo))?;
        let (prompt_text, prompt) = conversation.prompt(context, fields, !common.truncates())?;

        let params = &mut common.params;
        params.logprobs = logprobs.then_some(top_logprobs);
        params.max_tokens = fields.get("max_completion_tokens")?.or(params.max_tokens);
        let style = engine.chat_template().and_then(ChatTemplate::reasoning);
        if context.settings.splits_reasoning.unwrap_or(style.is_some()) {
            let chat = &conversation.chat;
            let budget = thinking_budget(fields)?;
            let begun = if chat.continue_final_message {
                conversation.open_reply()
            } else {
                String::new()
            };
            let is_off = chat
                .variables
                .get("enable_thinking")
                .is_some_and(|is_on| is_on == false);
            // A template that cannot turn it off leaves a budget of nothing to do so.
            params.thinking = Thinking::after(
                style.unwrap_or(Reasoning::Think),
                &prompt_text,
                &begun,
                if is_off { Some(0) } else { budget },
            );
        }
        if let Some(offer) = &offer {
            params.constraint = offer.constrain(params.constraint.take(), fields)?;
        }
        params.keep_markers = offer.is_some() || params.thinking.is_some();
        let format = offer.as_ref().map(|offer| offer.tools.format);
        let tools = offer.map(|offer| offer.tools);
        let mut blocks = Blocks::new(
            ReplyParser::new(params.thinking, tools, params.stream),
            format,
        );
        blocks.shows_reasoning = fields.or("include_reasoning", true)?;

        let prompt = common.truncated_prompt(engine, prompt)?;
        Ok(Self {
            common,
            prompt,
            prompt_text,
            blocks,
            echo,
        })
    }
}

fn thinking_budget(fields: &mut Fields) -> Result<Option<usize>, Invalid> {
    match fields.get::<i64>("thinking_token_budget")? {
        None | Some(-1) => Ok(None),
        Some(budget) => budget.try_into().map(Some).map_err(|_| {
            Invalid::value(
                "thinking_token_budget",
                "at least 0, or -1 for none",
                budget,
            )
        }),
    }
}

/// Names a refused field as the request's own protocol does. Each pair is the checked request's
/// name, or what follows an index in it, and then that.
pub fn respell(invalid: Invalid, spellings: &[(&str, &str)]) -> Invalid {
    match spellings.iter().find(|(ours, _)| {
        invalid.field == *ours || ours.starts_with(']') && invalid.field.contains(ours)
    }) {
        Some(&("prompt", theirs)) => Invalid::new(theirs, invalid.message),
        Some((ours, theirs)) => Invalid::new(
            &invalid.field.replace(ours, theirs),
            invalid.message.replace(ours, theirs),
        ),
        None => invalid,
    }
}
