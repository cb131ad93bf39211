//! What the scheduler asks of the engine while it builds a step.

use std::sync::Arc;

use crate::block_pool::BlockKey;
use crate::multimodal::ImageSpan;
use crate::request::RequestId;

pub trait SchedulerHooks {
    /// Speculative decoding: tokens that are likely to follow a decoding request's last. The
    /// scheduler drops those that do not fit.
    fn draft_tokens(&mut self, id: RequestId) -> Vec<u32>;

    /// Called when a request reaches an image. Unless the image is encoded, the request stops
    /// before it.
    fn is_image_ready(&mut self, image: &ImageSpan, cache_salt: &Arc<str>) -> bool;

    /// For each token of an image that was ready in this step, its row in the encoder cache.
    fn encoder_cache_rows(&self, image: &ImageSpan, cache_salt: &Arc<str>) -> Arc<[u32]>;

    /// Whether the disk seems to have an entry. Restoring it may still fail.
    fn is_on_disk(&self, key: &BlockKey) -> bool;
}
