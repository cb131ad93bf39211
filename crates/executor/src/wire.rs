//! What the first rank tells the others, as bytes.

use std::collections::HashMap;
use std::sync::Arc;

use models::{Patches, Stage};
use ops::{Batch, Choice, Draw, Penalties, Result, Sampling, SamplingMetadata, error};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Work {
    /// With the rows whose logits are wanted.
    Step(Batch, Vec<u32>),
    /// With the rows whose states are wanted.
    Pool(Batch, Vec<u32>),
    /// An image is sent only with its first stage.
    EncodeImage(Option<Arc<Patches>>, Stage),
}

/// These three have the fields of [`SamplingMetadata`] and its parts, in the same order, and own
/// them.
#[derive(Deserialize)]
pub struct OwnedSamplingMetadata(OwnedChoice, Option<usize>);

#[derive(Deserialize)]
enum OwnedChoice {
    Given(u32),
    Draw(OwnedDraw),
}

#[derive(Deserialize)]
struct OwnedDraw(
    Sampling,
    f64,
    Vec<u32>,
    Vec<u32>,
    Vec<u32>,
    Vec<(u32, f32)>,
    Penalties,
    HashMap<u32, u32>,
);

impl OwnedSamplingMetadata {
    pub fn borrowed(&self) -> SamplingMetadata<'_> {
        let choice = match &self.0 {
            OwnedChoice::Given(token) => Choice::Given(*token),
            OwnedChoice::Draw(OwnedDraw(
                sampling,
                uniform,
                allowed,
                mask,
                banned,
                bias,
                penalties,
                seen,
            )) => Choice::Draw(Draw {
                sampling: *sampling,
                uniform: *uniform,
                allowed,
                mask,
                banned,
                bias,
                penalties: *penalties,
                seen,
            }),
        };
        SamplingMetadata {
            choice,
            logprobs: self.1,
        }
    }
}

pub fn encode(value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    postcard::to_stdvec(value).expect("all that is sent has a known length")
}

pub fn decode<T: for<'a> Deserialize<'a>>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|cause| {
        error!(
            "ranks-differ",
            "another rank's message cannot be read ({cause}); run one version everywhere"
        )
    })
}
