//! Replies that are a list of choices, as those of completions and chat completions are.

use engine::{Finish, Output};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::job::{Protocol, Turn, Usage};
use crate::json::JsonObject;
use crate::logprobs::Names;
use crate::params::Style;

/// What differs between the two.
pub trait Shape: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply and of a chunk.
    const OBJECTS: [&str; 2];

    /// The choice for one output, with its `finish_reason`. Fields that belong beside the choices
    /// go into `envelope`.
    fn choice(
        &mut self,
        context: &Context,
        output: &Output,
        envelope: &mut JsonObject,
    ) -> JsonObject;

    /// A choice that is streamed before the first output's.
    fn opening(&self, _context: &Context, _envelope: &mut JsonObject) -> Option<JsonObject> {
        None
    }
}

/// What a shape knows about the output that it writes.
pub struct Context<'a> {
    pub style: Style,
    pub names: Names<'a>,
    pub prompt: &'a [u32],
    pub prompt_index: usize,
    pub is_first: bool,
}

pub struct Choices<S>(pub S);

fn usage(
    Usage {
        prompt,
        generated,
        cached,
    }: Usage,
) -> Value {
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}

fn event(data: String) -> String {
    format!("data: {data}\n\n")
}

impl<'a> Context<'a> {
    fn new(turn: &'a Turn, output: &Output, is_first: bool) -> Self {
        let style = turn.style;
        let prompt_index = turn.prompt_index(output);
        let names = Names {
            tokenizer: turn.app.engine.tokenizer("").ok(),
            as_ids: style.tokens_as_ids,
        };
        Self {
            style,
            names,
            prompt: &turn.prompts[prompt_index],
            prompt_index,
            is_first,
        }
    }
}

impl<S: Shape> Choices<S> {
    fn envelope(turn: &Turn) -> JsonObject {
        let mut envelope = JsonObject::default();
        envelope
            .set("id", &turn.id)
            .set("object", S::OBJECTS[usize::from(turn.style.stream)]);
        envelope
            .set("created", turn.created)
            .set("model", &turn.model);
        envelope
    }

    fn choice(
        &mut self,
        context: &Context,
        output: &Output,
        envelope: &mut JsonObject,
    ) -> JsonObject {
        let mut choice = self.0.choice(context, output, envelope);
        choice.set("index", output.index);
        choice.set(
            "stop_reason",
            output.finish.as_ref().map(Finish::stop_reason),
        );
        choice.set(
            "token_ids",
            context.style.token_ids.then_some(&output.tokens),
        );
        choice
    }
}

impl<S: Shape> Protocol for Choices<S> {
    const ID_PREFIX: &str = S::ID_PREFIX;

    fn whole(&mut self, turn: &Turn, outputs: Vec<Output>) -> String {
        let mut envelope = Self::envelope(turn);
        let choice = |output: Output| {
            self.choice(&Context::new(turn, &output, true), &output, &mut envelope)
        };
        let mut body = JsonObject::default();
        body.set_objects("choices", outputs.into_iter().map(choice));
        body.append(envelope);
        body.set("usage", usage(turn.usage()));
        body.into_text()
    }

    fn events(&mut self, turn: &Turn, output: &Output, is_first: bool) -> String {
        let context = Context::new(turn, output, is_first);
        let seal = |mut chunk: JsonObject, choice: JsonObject, generated| {
            chunk.set_objects("choices", [choice]);
            if turn.style.continuous_usage {
                let so_far = Usage {
                    prompt: context.prompt.len(),
                    generated,
                    cached: output.cached_tokens,
                };
                chunk.set("usage", usage(so_far));
            }
            event(chunk.into_text())
        };
        let opening = is_first
            .then(|| Self::envelope(turn))
            .and_then(|mut chunk| {
                let mut choice = self.0.opening(&context, &mut chunk)?;
                choice.set("index", output.index);
                Some(seal(chunk, choice, 0))
            });
        let mut chunk = Self::envelope(turn);
        let choice = self.choice(&context, output, &mut chunk);
        opening.unwrap_or_default()
            + &seal(chunk, choice, turn.generated[output.index].unwrap_or(0))
    }

    fn end(&mut self, turn: &Turn, failure: Option<ApiError>) -> String {
        let totals = || {
            let mut chunk = Self::envelope(turn);
            chunk
                .set("usage", usage(turn.usage()))
                .set_objects("choices", []);
            chunk.into_text()
        };
        let last = failure
            .map(|error| error.body().to_string())
            .or_else(|| turn.style.final_usage.then(totals));
        last.map(event).unwrap_or_default() + "data: [DONE]\n\n"
    }
}
