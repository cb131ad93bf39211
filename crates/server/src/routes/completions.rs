use std::collections::HashMap;

use engine::{Finish, Invalid, Output};
use serde_json::{Value, json};

use crate::choices::{Choices, Context, Shape};
use crate::context::RequestContext;
use crate::fields::{Fields, FromJson, shown};
use crate::job::Job;
use crate::json::JsonObject;
use crate::params::Common;

/// OpenAI's default for this route.
const MAX_TOKENS: usize = 16;

pub struct Completion {
    /// Each prompt's text, if it is echoed.
    echoes: Vec<String>,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    shows_special_tokens: bool,
    /// Each choice's characters so far.
    offsets: HashMap<usize, usize>,
}

pub fn read(
    context: &RequestContext,
    fields: &mut Fields,
) -> Result<Job<Choices<Completion>>, Invalid> {
    let engine = context.engine;
    let mut common = Common::read(context, fields)?;
    fields.refuse(
        "suffix",
        &[json!("")],
        "write the model's fill-in-the-middle tokens into the prompt",
    )?;
    let echo = fields.or("echo", false)?;
    let add_special_tokens = fields.or("add_special_tokens", true)?;
    let params = &mut common.params;
    params.max_tokens = fields.get("max_completion_tokens")?.or(params.max_tokens);
    params.logprobs = fields.get("logprobs")?;
    params.default_max_tokens = Some(MAX_TOKENS);
    let logprobs = engine.logprob_count("logprobs", params.logprobs)?;
    let prompt_logprobs = engine.logprob_count("prompt_logprobs", params.prompt_logprobs)?;
    params.prompt_logprobs = params.prompt_logprobs.max(params.logprobs.filter(|_| echo));

    let malformed = |found: String| {
        Invalid::value(
            "prompt",
            "a string, a list of token ids, or a list of either",
            found,
        )
    };
    let batch = match fields
        .take("prompt")
        .ok_or_else(|| malformed("nothing".into()))?
    {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items,
        single => vec![single],
    };
    if batch.len() > engine::MAX_SEQUENCES {
        return Err(Invalid::value(
            "prompt",
            format_args!("at most {} prompts", engine::MAX_SEQUENCES),
            batch.len(),
        ));
    }
    let encoding = context.encode_options(add_special_tokens, !common.truncates());
    let mut prompts = Vec::new();
    let mut echoes = Vec::new();
    for prompt in batch {
        let (text, tokens) = match prompt {
            Value::String(text) => (
                echo.then(|| text.clone()),
                engine.tokenize("prompt", &text, &encoding)?,
            ),
            ids => (
                None,
                engine.token_ids(
                    "prompt",
                    Vec::from_json(ids).map_err(|found| malformed(shown(&found)))?,
                )?,
            ),
        };
        let whole = tokens.len();
        let tokens = common.truncated(engine, &tokens).unwrap_or(tokens);
        if echo {
            echoes.push(match text.filter(|_| tokens.len() == whole) {
                Some(text) => text,
                None if engine.tokenizer("echo").is_ok() => context.decode("echo", &tokens)?,
                None => String::new(),
            });
        }
        let is_too_long = tokens.len() > engine.max_model_len();
        prompts.push(tokens);
        // The request will be refused, so the rest need no tokenizing.
        if is_too_long {
            break;
        }
    }
    common.charge_echoes(context, &echoes)?;
    let shows_special_tokens = common.params.keep_special_tokens;
    Job::new(
        context,
        common,
        prompts,
        Choices(Completion {
            echoes,
            logprobs,
            prompt_logprobs,
            shows_special_tokens,
            offsets: HashMap::new(),
        }),
    )
}

impl Shape for Completion {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn choice(
        &mut self,
        context: &Context,
        output: &Output,
        _envelope: &mut JsonObject,
    ) -> JsonObject {
        let echo = self
            .echoes
            .get(context.prompt_index)
            .filter(|_| context.is_first);
        let logprobs = self.logprobs.map(|count| {
            let scores = [None]
                .into_iter()
                .chain(output.prompt_logprobs.iter().map(Some));
            let echoed = context
                .prompt
                .iter()
                .copied()
                .zip(scores)
                .filter(|_| echo.is_some());
            let generated = output
                .logprobs
                .iter()
                .map(|logprobs| (logprobs.chosen.token, Some(logprobs)));
            let offset = self.offsets.entry(output.index).or_default();
            let mut offsets = echo.map_or(Vec::new(), |text| {
                context.names.offsets_in(text, context.prompt, offset)
            });
            offsets.extend(context.names.offsets_after(
                &output.tokens,
                self.shows_special_tokens,
                offset,
            ));
            context
                .names
                .columns(echoed.chain(generated), count, offsets)
        });
        let mut choice = JsonObject::default();
        choice.set(
            "text",
            format!("{}{}", echo.map_or("", String::as_str), output.text),
        );
        choice.set("logprobs", logprobs);
        let ranked = self
            .prompt_logprobs
            .map(|count| context.names.ranked(&output.prompt_logprobs, count));
        choice.set("prompt_logprobs", ranked);
        choice.set(
            "prompt_token_ids",
            (context.style.token_ids && context.is_first).then_some(context.prompt),
        );
        choice.set("finish_reason", output.finish.as_ref().map(Finish::reason));
        choice
    }
}
