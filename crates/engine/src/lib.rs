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

mod agreement;
mod check;
mod defaults;
mod device;
mod digest;
#[doc(hidden)]
pub mod doctor;
mod engine;
mod events;
mod findings;
mod gallery;
mod generation;
mod kernel_bench;
mod language;
#[doc(hidden)]
pub mod layerwise;
mod load;
mod machine;
mod mask_waits;
mod model;
mod options;
mod output;
mod overrides;
mod pace;
mod planning;
mod pooling;
mod prompt;
mod quantization;
mod ranks;
mod replicas;
mod request;
mod rules;
mod run_loop;
mod sight;
mod speculation;
mod start;
mod suppression;
mod text_input;
mod unread;
mod weight_cache;
mod wishes;

pub use engine::{Engine, Ticket};
pub use ops::{Error, Logprob, Logprobs, Result};
pub use options::Options;
pub use output::{Finish, Output};
pub use request::{Invalid, Params, Request};
// For the project's other crates. These may change in any release.
#[doc(hidden)]
pub use {
    budget::Budget,
    check::Check,
    checkpoint::{Config, HubSettings, count_json_values, decode_text, redact},
    cpu::Level,
    events::{Event, Observer},
    images::MediaAccess,
    kernel_bench::KernelBench,
    machine::{HostMemory, threads},
    models::Task,
    ops::{BLOCK_TOKENS, Bytes, Float},
    options::{Device, GenerationConfig, ImageOptions, Runner, quantization_methods},
    planning::{PlanReport, plan},
    pooling::{InputOptions, Pooler, PoolingParams},
    prompt::Prompt,
    request::MAX_SEQUENCES,
    scheduler::Stats,
    sight::Images,
    speculation::Speculation,
    start::follow,
    text::{
        CallFormat, Chat, ChatTemplate, Constraint, Cut, EncodeOptions, JsonStyle, Passage, Piece,
        Reasoning, ReplyParser, Thinking, Tokenizer, Tool, Tools, is_json, run_if_worker,
        set_worker_program,
    },
    weight_cache::{CacheEntry, WeightCache},
};
