//! The scheduler's tests, and what they share.

mod disk;
mod policy;
mod properties;

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use ops::{BLOCK_TOKENS, CacheGroups, RopeScaling};
use tokenmill_scheduler::{
    BlockKey, ImageSpan, RequestId, SchedulerConfig, SchedulerHooks, SchedulerRequest,
};

fn config(windows: &[Option<usize>], max_num_batched_tokens: usize) -> SchedulerConfig {
    SchedulerConfig {
        max_num_batched_tokens,
        max_num_seqs: 8,
        num_blocks: 1000,
        groups: CacheGroups {
            windows: windows.into(),
            state_blocks: 0,
        },
        enable_prefix_caching: true,
        has_disk_cache: false,
        has_draft_head: false,
        is_bidirectional: false,
        rope_rule: RopeScaling::Fixed,
        is_multimodal: true,
        uses_mrope: false,
    }
}

fn rope_switch(original: usize) -> RopeScaling {
    RopeScaling::Switch {
        original,
        long: Vec::new(),
    }
}

fn request(id: RequestId, len: u32) -> SchedulerRequest<()> {
    SchedulerRequest {
        id,
        prompt: (0..len).collect(),
        images: Arc::default(),
        logits_start: len as usize - 1,
        cache_salt: Arc::default(),
        adapter: None,
        second_text: None,
        uses_structured_output: false,
        payload: (),
    }
}

/// Each entry's blocks, with a number for each slot.
type Disk = HashMap<BlockKey, Vec<[u64; BLOCK_TOKENS]>>;

/// By default all images are ready, and there are no draft tokens.
#[derive(Default)]
struct TestHooks {
    is_encoder_busy: bool,
    draft_tokens: HashMap<RequestId, Vec<u32>>,
    disk: Rc<Disk>,
}

/// Where every image's rows begin in the encoder cache.
const FIRST_CACHE_ROW: u32 = 500;

impl SchedulerHooks for TestHooks {
    fn draft_tokens(&mut self, id: RequestId) -> Vec<u32> {
        self.draft_tokens.remove(&id).unwrap_or_default()
    }

    fn is_image_ready(&mut self, _: &ImageSpan, _: &Arc<str>) -> bool {
        !self.is_encoder_busy
    }

    fn encoder_cache_rows(&self, image: &ImageSpan, _: &Arc<str>) -> Arc<[u32]> {
        (FIRST_CACHE_ROW..).take(image.positions.len()).collect()
    }

    fn is_on_disk(&self, key: &BlockKey) -> bool {
        self.disk.contains_key(key)
    }
}
