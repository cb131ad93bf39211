//! The inference engine and its Rust API.
//!
//! ```no_run
//! # use tokenmill_engine::{Engine, Options, Params};
//! let engine = Engine::start(Options::new("HuggingFaceTB/SmolLM2-135M-Instruct"))?;
//! let prompt = engine.encode("prompt", "The capital of France is", true)?;
//! let params = Params { max_tokens: Some(8), ..Params::default() };
//! let requests = engine.requests(vec![prompt], &params)?;
//! println!("{}", engine.generate(requests)?[0].text);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A request's path:
//!
//! 1. `input_processor` tokenizes and checks it, on the caller's thread.
//! 2. `engine` sends it to one of the data-parallel `replicas`, whose `run_loop` has a thread.
//! 3. `engine_core` does continuous batching: each step is schedule, execute, update.
//! 4. `output_processor` detokenizes its tokens, checks its stops and sends its outputs.
//!
//! Later releases keep what `tests/promised_api.rs` uses. Build and match structs with `..`, since
//! they gain fields.

mod chunked_prefill;
mod command;
mod disk_cache;
mod encoder_cache;
mod engine;
mod engine_core;
mod events;
mod input_processor;
mod lora;
mod output;
mod output_processor;
mod prompt;
mod replicas;
mod request;
mod request_state;
mod run_loop;
mod sampling_state;
mod spec_decode;
mod start;
mod status;
mod structured_output;
mod suppression;

pub use config::{Invalid, Options, Params};
pub use engine::{Engine, Ticket};
pub use ops::{Error, Logprob, Logprobs, Result};
pub use output::{Finish, Output};
pub use request::Request;
// For the project's other crates. These may change in any release.
#[doc(hidden)]
pub use {
    events::{Event, Observer},
    input_processor::MAX_SEQUENCES,
    lora::{AdapterInfo, AdapterRegistry},
    prompt::{Images, Prompt},
    start::follow,
};
