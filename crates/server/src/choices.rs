//! Replies that are a list of choices, as those of completions and chat completions are.

use engine::{Finish, Output};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::job::{Protocol, Turn, Usage};
use crate::logprobs::Names;
use crate::params::Style;

/// What differs between the two.
pub trait Shape: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply and of a chunk.
    const OBJECTS: [&str; 2];

    /// The choice for one output. Fields that belong beside the choices go into `envelope`.
    fn choice(&mut self, context: &Context, output: &Output, envelope: &mut Value) -> Value;

    /// A choice that is streamed before the first output's.
    fn opening(&self, _context: &Context, _envelope: &mut Value) -> Option<Value> {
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

fn usage(Usage { prompt, generated, cached }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}

impl<'a> Context<'a> {
    fn new(turn: &'a Turn, output: &Output, is_first: bool) -> Self {
        let (style, prompt_index) = (turn.style, turn.prompt_index(output));
        let names = Names { tokenizer: turn.app.engine.tokenizer("").ok(), as_ids: style.tokens_as_ids };
        Self { style, names, prompt: &turn.prompts[prompt_index], prompt_index, is_first }
    }
}

impl<S: Shape> Choices<S> {
    fn envelope(turn: &Turn) -> Value {
        json!({"id": turn.id, "object": S::OBJECTS[usize::from(turn.style.stream)], "created": turn.created, "model": turn.model})
    }

    fn choice(&mut self, context: &Context, output: &Output, envelope: &mut Value) -> Value {
        let mut choice = self.0.choice(context, output, envelope);
        choice["index"] = output.index.into();
        if choice["finish_reason"].is_null() {
            choice["finish_reason"] = json!(output.finish.as_ref().map(Finish::reason));
        }
        choice["stop_reason"] = output.finish.as_ref().map(Finish::stop_reason).into();
        choice["token_ids"] = json!(context.style.token_ids.then_some(&output.tokens));
        choice
    }
}

impl<S: Shape> Protocol for Choices<S> {
    const ID_PREFIX: &str = S::ID_PREFIX;

    fn whole(&mut self, turn: &Turn, outputs: Vec<Output>) -> String {
        // As text a choice takes a small part of the memory that it does as a value.
        let (mut envelope, mut body) = (Self::envelope(turn), String::from("{\"choices\":["));
        for output in outputs {
            body.push_str(if output.index > 0 { "," } else { "" });
            body.push_str(&self.choice(&Context::new(turn, &output, true), &output, &mut envelope).to_string());
        }
        envelope["usage"] = usage(turn.usage());
        body + "]," + &envelope.to_string()[1..]
    }

    fn events(&mut self, turn: &Turn, output: &Output, is_first: bool) -> String {
        let context = Context::new(turn, output, is_first);
        let seal = |mut chunk: Value, mut choice: Value, generated| {
            choice["index"] = output.index.into();
            chunk["choices"] = Value::Array(vec![choice]);
            if turn.style.continuous_usage {
                chunk["usage"] = usage(Usage { prompt: context.prompt.len(), generated, cached: output.cached_tokens });
            }
            event(&chunk)
        };
        let opening = is_first.then(|| Self::envelope(turn)).and_then(|mut chunk| {
            let choice = self.0.opening(&context, &mut chunk)?;
            Some(seal(chunk, choice, 0))
        });
        let mut chunk = Self::envelope(turn);
        let choice = self.choice(&context, output, &mut chunk);
        opening.unwrap_or_default() + &seal(chunk, choice, turn.generated[output.index].unwrap_or(0))
    }

    fn end(&mut self, turn: &Turn, failure: Option<ApiError>) -> String {
        let totals = || {
            let mut chunk = Self::envelope(turn);
            (chunk["usage"], chunk["choices"]) = (usage(turn.usage()), json!([]));
            chunk
        };
        let last = failure.map(|error| error.body()).or_else(|| turn.style.final_usage.then(totals));
        last.as_ref().map(event).unwrap_or_default() + "data: [DONE]\n\n"
    }
}
