//! A vision tower, as plain data.

use ops::{Heads, ImageShape, Result, bail};

use crate::Architecture;
use crate::blocks::Blocks;

/// Patches that go through a layer at once, unless one window has more.
const CHUNK_PATCHES: usize = 1024;
/// Tokens whose features are kept, unless one image has more. An image that comes again soon need
/// not be read again.
const KEPT_TOKENS: usize = 2048;

#[derive(Clone, Debug)]
pub struct Vision {
    pub shape: ImageShape,
    /// The token that stands for part of an image.
    pub image_token_id: u32,
    /// Of the largest image. That is for the image processor to say, and the tower's scratch is
    /// sized for it.
    pub max_image_tokens: usize,
    /// A layer with a `window` sees squares with that many tokens a side. The others see the whole
    /// image.
    pub(crate) blocks: Blocks,
    /// How many times a patch's pixels are repeated, for a tower that also reads video.
    pub(crate) frames: usize,
    /// The projections from a token's patches to the decoder, with a GELU after all but the last.
    pub(crate) merger: &'static [&'static str],
    /// Whether their names lie under the tower's prefix.
    pub(crate) holds_merger: bool,
}

impl Vision {
    pub(crate) fn check(&self, model: &Architecture) -> Result<()> {
        let ImageShape { patch, merge, side } = self.shape;
        let window = self.window().unwrap_or(1) * merge;
        let sizes = [
            ("patch_size", patch, 64),
            ("merge size", merge, 16),
            ("temporal_patch_size", self.frames, 8),
            ("window, in patches,", window, 128),
        ];
        if let Some((name, size, most)) = sizes.into_iter().find(|(_, size, most)| size > most) {
            bail!(
                "bad-config",
                "config.json: the vision tower's {name} is {size}, but must be at most {most}"
            );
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
        if self.image_token_id as usize >= model.vocab_size {
            bail!(
                "bad-config",
                "config.json: image_token_id is {}, but the model has {} tokens",
                self.image_token_id,
                model.vocab_size
            );
        }
        self.blocks.check()
    }

    /// The rows of the tower's features, which hold finished images.
    pub fn encoder_cache_size(&self) -> usize {
        self.max_image_tokens.max(KEPT_TOKENS)
    }

    pub fn heads(&self) -> Heads {
        self.blocks.layers[0].heads
    }

    pub(crate) fn window(&self) -> Option<usize> {
        self.blocks.layers.iter().find_map(|layer| layer.window)
    }

    pub(crate) fn token_patches(&self) -> usize {
        self.shape.merge.pow(2)
    }

    pub(crate) fn patch_values(&self) -> usize {
        3 * self.frames * self.shape.patch.pow(2)
    }

    /// A large image gets smaller chunks, since each attends to all of it.
    pub(crate) fn chunk_tokens_of(&self, image_tokens: usize) -> usize {
        let shrinking = (image_tokens * self.token_patches() / (8 * CHUNK_PATCHES)).clamp(1, 4);
        self.chunk_tokens().div_ceil(shrinking)
    }

    pub(crate) fn chunk_tokens(&self) -> usize {
        let window = self.window().map_or(1, |side| side * side);
        CHUNK_PATCHES
            .div_ceil(self.token_patches())
            .max(window)
            .min(self.max_image_tokens)
    }
}
