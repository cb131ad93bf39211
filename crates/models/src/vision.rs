//! A vision encoder, as plain data.

use std::sync::Arc;

use ops::{Heads, ImageShape, Result, bail};

use crate::graph::Graph;

/// Patches that go through a layer at once, unless one window has more.
const CHUNK_PATCHES: usize = 1024;
/// The encoder cache's size in tokens, unless one image has more.
const ENCODER_CACHE_TOKENS: usize = 2048;

#[derive(Clone, Debug)]
pub struct Vision {
    pub shape: ImageShape,
    /// The placeholder that stands for one token of an image.
    pub image_token_id: u32,
    /// Of the largest image. The image processor sets it, and the tower's buffers are sized for it.
    pub max_image_tokens: usize,
    /// From pixel values to embeddings. A layer with a sliding window attends within squares of
    /// that many tokens a side, and the others within the whole image.
    pub(crate) graph: Arc<Graph>,
    pub(crate) prefixes: &'static [&'static str],
    /// How many times a patch's pixels are repeated, for an encoder that also reads video.
    pub(crate) temporal_patch_size: usize,
}

impl Vision {
    /// Refuses sizes that would overflow. An encoder calls this before it builds its graph.
    pub(crate) fn check_sizes(
        shape: ImageShape,
        temporal_patch_size: usize,
        window: usize,
    ) -> Result<()> {
        let ImageShape { patch, merge, side } = shape;
        let sizes = [
            ("patch_size", patch, 64),
            ("merge size", merge, 16),
            ("temporal_patch_size", temporal_patch_size, 8),
            ("window, in patches,", window * merge, 128),
        ];
        for (name, size, max) in sizes {
            if size > max {
                bail!(
                    "bad-config",
                    "config.json: the vision tower's {name} is {size}, but must be at most {max}"
                );
            }
        }
        if side
            .is_some_and(|side| !(1..=128).contains(&(side / patch)) || side / patch % merge != 0)
        {
            bail!(
                "bad-config",
                "config.json: the vision tower's image_size must hold from 1 to 128 patches a \
                 side, and a multiple of {merge}"
            );
        }
        Ok(())
    }

    /// The rows of the encoder cache, which holds the embeddings of finished images.
    pub fn encoder_cache_size(&self) -> usize {
        self.max_image_tokens.max(ENCODER_CACHE_TOKENS)
    }

    pub fn heads(&self) -> Heads {
        self.graph
            .attentions()
            .next()
            .expect("an encoder has a layer")
            .heads
    }

    pub(crate) fn hidden_size(&self) -> usize {
        self.graph.live_values(0)[0].width
    }

    /// One for each layer.
    pub(crate) fn sliding_windows(&self) -> Vec<Option<usize>> {
        self.graph
            .attentions()
            .map(|attention| attention.sliding_window)
            .collect()
    }

    pub(crate) fn window(&self) -> Option<usize> {
        self.graph
            .attentions()
            .find_map(|attention| attention.sliding_window)
    }

    pub(crate) fn patches_per_token(&self) -> usize {
        self.shape.merge.pow(2)
    }

    /// A large image gets smaller chunks, since each attends to all of it.
    pub(crate) fn chunk_tokens_of(&self, image_tokens: usize) -> usize {
        let divisor = (image_tokens * self.patches_per_token() / (8 * CHUNK_PATCHES)).clamp(1, 4);
        self.chunk_tokens().div_ceil(divisor)
    }

    pub(crate) fn chunk_tokens(&self) -> usize {
        let window = self.window().map_or(1, |side| side * side);
        CHUNK_PATCHES
            .div_ceil(self.patches_per_token())
            .max(window)
            .min(self.max_image_tokens)
    }
}
