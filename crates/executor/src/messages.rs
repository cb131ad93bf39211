//! The messages that the driver (rank 0) sends to the workers, and their serialization.

use std::collections::HashMap;
use std::sync::Arc;

use models::{DraftPass, EncoderStage, Patches};
use ops::{Batch, Choice, Penalties, Result, Sampling, SamplingInputs, SamplingMetadata, error};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Work {
    /// Samples from the logits of `rows`.
    Generate { batch: Batch, rows: Vec<u32> },
    /// Returns the hidden states of `rows`.
    Pool { batch: Batch, rows: Vec<u32> },
    /// Runs the draft head, and samples from any logits.
    Draft(DraftPass),
    /// The patches are sent only with an image's first stage.
    EncodeImage {
        patches: Option<Arc<Patches>>,
        stage: EncoderStage,
    },
    /// The next message has one layer of an adapter. This is no step, and nothing is collected.
    LoadLora { slot: usize, is_first: bool },
    /// Replies with the contents of these blocks.
    ReadBlocks(Vec<u32>),
    /// Their contents follow. An empty reply says that they have been written.
    WriteBlocks(Vec<u32>),
}

/// A deserialized [`SamplingMetadata`]. The format is positional, so this type and its parts must
/// keep the field order of the borrowed types.
#[derive(Deserialize)]
pub struct OwnedSamplingMetadata {
    choice: OwnedChoice,
    logprobs: Option<usize>,
}

#[derive(Deserialize)]
enum OwnedChoice {
    Given(u32),
    Sample(OwnedSamplingInputs),
}

#[derive(Deserialize)]
struct OwnedSamplingInputs {
    sampling: Sampling,
    uniform: f64,
    allowed: Vec<u32>,
    mask: Vec<u32>,
    banned: Vec<u32>,
    bias: Vec<(u32, f32)>,
    penalties: Penalties,
    seen: HashMap<u32, u32>,
}

impl OwnedSamplingMetadata {
    pub fn borrowed(&self) -> SamplingMetadata<'_> {
        let choice = match &self.choice {
            OwnedChoice::Given(token) => Choice::Given(*token),
            OwnedChoice::Sample(draw) => Choice::Sample(SamplingInputs {
                sampling: draw.sampling,
                uniform: draw.uniform,
                allowed: &draw.allowed,
                mask: &draw.mask,
                banned: &draw.banned,
                bias: &draw.bias,
                penalties: draw.penalties,
                seen: &draw.seen,
            }),
        };
        SamplingMetadata {
            choice,
            logprobs: self.logprobs,
        }
    }
}

pub fn encode(value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    postcard::to_stdvec(value).expect("all that is sent has a known length")
}

pub fn decode<T: for<'a> Deserialize<'a>>(bytes: &[u8]) -> Result<T> {
    decode_borrowed(bytes)
}

pub fn decode_borrowed<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| {
        error!(
            "ranks-differ",
            "another rank's message cannot be read ({cause}); run one version everywhere"
        )
    })
}
