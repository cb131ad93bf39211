//! The executor: loads a planned model onto its ranks, and runs each step on all of them.

mod distributed;
pub mod handshake;
mod load;
mod lora;
mod messages;
mod model_runner;
mod parallel_state;

use std::sync::Arc;

pub use load::{Loaded, gpu_settings, is_cached, load, reference};
pub use lora::AdapterFile;
use models::{DraftPass, EncoderStage, Patches};
use ops::{Batch, Result, SamplerOutput, SamplingMetadata};

/// How steps may overlap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overlap {
    None,
    /// Async scheduling: the next step may be submitted while one runs, with [`ops::PENDING`]
    /// tokens.
    Async,
    /// Pipeline parallelism: this many micro-batches may be in flight.
    Pipeline(usize),
}

/// The contents of some KV cache blocks, on each rank.
pub type BlockShards = Vec<Vec<u8>>;

pub trait Executor: Send {
    /// Called once, on the thread that will execute.
    fn pin_thread(&self);

    fn overlap(&self) -> Overlap;

    /// Starts to run the batch, and to sample from the logits of each of `rows`.
    fn submit(&mut self, batch: Batch, rows: Vec<u32>, sampling: &[SamplingMetadata])
    -> Result<()>;

    /// Waits for the oldest step.
    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>>;

    /// Runs a batch on a pooling model, and returns the hidden states of `rows`. No step may be in
    /// flight.
    fn hidden_states(&mut self, batch: Batch, rows: Vec<u32>) -> Result<Vec<f32>>;

    /// Runs the draft head, and samples from the logits of each of the pass's `logit_rows`. No step
    /// may be in flight.
    fn draft(
        &mut self,
        pass: DraftPass,
        sampling: &[SamplingMetadata],
    ) -> Result<Vec<Option<SamplerOutput>>>;

    /// Runs one of the vision encoder's stages on an image. No step may be in flight.
    fn encode_image(&mut self, patches: Arc<Patches>, stage: EncoderStage) -> Result<()>;

    /// Loads one of an adapter's layers into a slot. They must all load, in order, before a batch
    /// uses the slot. No step may be in flight.
    fn load_lora(&mut self, slot: usize, adapter: &AdapterFile, layer: usize) -> Result<()>;

    /// Starts to copy blocks out, as the submitted steps leave them.
    fn read_blocks(&mut self, blocks: Vec<u32>) -> Result<()>;

    /// The oldest copy that `read_blocks` has started, if all ranks have sent their shards.
    fn collect_blocks(&mut self, should_wait: bool) -> Result<Option<BlockShards>>;

    /// Fills blocks, after the submitted steps.
    fn write_blocks(&mut self, blocks: Vec<u32>, shards: BlockShards) -> Result<()>;

    /// Runs the worker loop, in an MPI process other than rank 0.
    fn run_worker_loop(&mut self) -> Result<()>;
}
