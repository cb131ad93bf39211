//! The engine: plan, load, and then loop over schedule, execute, sample and update.
//!
//! ```no_run
//! # use tokenmill_engine::{Engine, Options, Params};
//! let engine = Engine::start(Options::new("HuggingFaceTB/SmolLM2-135M-Instruct"))?;
//! let prompt = engine.encode("prompt", "The capital of France is", true)?;
//! let requests = engine.requests(vec![prompt], &Params { max_tokens: Some(8), ..Params::default() })?;
//! println!("{}", engine.generate(requests)?[0].text);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Later releases keep what `tests/promised_api.rs` uses. Build and match structs with `..`, since
//! they gain fields.

mod engine;
mod events;
mod gallery;
mod generation;
mod mask_waits;
mod multimodal;
mod output;
mod pace;
mod pooling;
mod prompt;
mod replicas;
mod request;
mod rules;
mod run_loop;
mod speculation;
mod start;
mod suppression;
mod text_input;

pub use config::{Invalid, Options, Params};
pub use engine::{Engine, Ticket};
pub use ops::{Error, Logprob, Logprobs, Result};
pub use output::{Finish, Output};
pub use request::Request;
// For the project's other crates. These may change in any release.
#[doc(hidden)]
pub use {
    checkpoint::{Config, count_json_values, decode_text},
    config::PoolingParams,
    events::{Event, Observer},
    models::Task,
    multimodal::Images,
    ops::{BLOCK_TOKENS, Float},
    plan::pooling::{InputOptions, Pooler},
    prompt::Prompt,
    request::MAX_SEQUENCES,
    scheduler::Stats,
    start::follow,
    text::{
        CallFormat, Chat, ChatTemplate, Constraint, Cut, EncodeOptions, JsonStyle, Passage, Piece,
        Reasoning, ReplyParser, Thinking, Tokenizer, Tool, Tools, is_json, set_worker_program,
    },
};
