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

mod agreement;
mod check;
mod defaults;
mod device;
mod digest;
pub mod doctor;
mod engine;
mod events;
mod findings;
mod gallery;
mod generation;
mod language;
pub mod layerwise;
mod load;
mod machine;
mod model;
mod options;
mod output;
mod pace;
mod planning;
mod pooling;
mod prompt;
mod ranks;
mod replicas;
mod request;
mod run_loop;
mod sight;
mod speculation;
mod start;
mod weight_cache;

pub use check::Check;
pub use checkpoint::{Config, HubSettings, decode_text};
pub use cpu::Level;
pub use engine::{Engine, Ticket};
pub use events::{Event, Observer};
pub use images::MediaAccess;
pub use machine::{HostMemory, threads};
pub use models::Task;
pub use ops::{BLOCK_TOKENS, Bytes, Error, Float, Logprob, Logprobs, Result};
pub use options::{Device, GenerationConfig, ImageOptions, Options, Runner, quantization_methods};
pub use output::{Finish, Output};
pub use planning::{PlanReport, plan};
pub use pooling::{Pooler, PoolingParams};
pub use prompt::Prompt;
pub use request::{Invalid, MAX_SEQUENCES, Params, Request};
pub use scheduler::Stats;
pub use sight::Images;
pub use speculation::Speculation;
pub use start::follow;
pub use text::{
    CallFormat, Chat, ChatTemplate, Constraint, Cut, JsonStyle, Passage, Piece, Reasoning, ReplyParser, Thinking,
    Tokenizer, Tool, Tools,
};
pub use weight_cache::{CacheEntry, WeightCache};
