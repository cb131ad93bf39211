//! A request as the scheduler receives it.

use std::sync::Arc;

use crate::multimodal::ImageSpan;

pub type RequestId = u64;

/// A LoRA adapter that is on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActiveAdapter {
    /// Its index among the model's adapters.
    pub index: usize,
    /// Of its content. Prefixes are keyed by it, since a name or an index may pass to another.
    pub hash: [u8; 32],
}

pub struct SchedulerRequest<T> {
    /// Must be new.
    pub id: RequestId,
    /// Must not be empty.
    pub prompt: Vec<u32>,
    /// In the prompt's order.
    pub images: Arc<[ImageSpan]>,
    /// The first position whose logits are needed: the prompt's last, unless the prompt itself is
    /// scored or pooled.
    pub logits_start: usize,
    /// Only requests with the same salt share prefixes and encoder outputs.
    pub cache_salt: Arc<str>,
    pub adapter: Option<ActiveAdapter>,
    /// In a pair of texts, the position of the second's first token.
    pub second_text: Option<usize>,
    pub uses_structured_output: bool,
    /// The caller's data, which [`crate::NewRequest`] hands back when the request starts.
    pub payload: T,
}
