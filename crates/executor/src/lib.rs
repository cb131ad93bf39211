//! The executor: loads a planned model onto its ranks, and runs each step on all of them.

mod distributed;
pub mod handshake;
mod load;
mod model_runner;
mod parallel_state;
mod wire;

use std::sync::Arc;

pub use load::{Loaded, gpu_settings, load, reference};
use models::{Patches, Stage};
use ops::{Batch, Result, SamplerOutput, SamplingMetadata};

/// How steps may overlap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overlap {
    None,
    /// The next step may be submitted while one runs, with [`ops::PENDING`] tokens.
    Async,
    /// This many may be on their way, with other tokens each.
    Pipeline(usize),
}

pub trait Executor: Send {
    /// Called once, on the thread that will execute.
    fn pin_thread(&self);

    fn overlap(&self) -> Overlap;

    /// Begins to run the batch, and to apply one pick to the logits of each of `rows`.
    fn submit(&mut self, batch: Batch, rows: Vec<u32>, picks: &[SamplingMetadata]) -> Result<()>;

    /// Waits for the oldest step.
    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>>;

    /// Runs a batch on a model that pools, and gives the states of `rows`. No step may be in
    /// flight.
    fn hidden_states(&mut self, batch: Batch, rows: Vec<u32>) -> Result<Vec<f32>>;
    /// Runs one of the tower's stages on an image. No step may be in flight.
    fn encode_image(&mut self, patches: Arc<Patches>, stage: Stage) -> Result<()>;

    /// For the only rank of a process that is not the first.
    fn follow(&mut self) -> Result<()>;
}
