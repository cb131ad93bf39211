//! A tokenized prompt, and its images before and after preprocessing.

use std::sync::Arc;

use checkpoint::Config;
use ops::{Image, ImageShape};
use scheduler::{ImageSpan, mrope_position};

/// One prompt's images, in the order of their placeholders.
#[derive(Clone, Default)]
pub struct Images {
    /// The field that gave each, for messages, and its URL.
    pub urls: Vec<(String, String)>,
    /// vLLM's `mm_processor_kwargs`, which replace keys of the image processor.
    pub settings: Config,
}

/// Tokens, and the images that some of them are placeholders for.
#[derive(Clone, Default)]
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) images: Arc<[ImageSpan]>,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self {
            tokens,
            images: Arc::default(),
        }
    }
}

impl Prompt {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn has_images(&self) -> bool {
        !self.images.is_empty()
    }

    /// Repeats each `image_token_id` once for each of its image's embeddings.
    pub(crate) fn expand_placeholders(
        unexpanded: &[u32],
        image_token_id: u32,
        shape: ImageShape,
        images: Vec<Image>,
    ) -> Self {
        let mut tokens = Vec::new();
        let mut spans = Vec::new();
        let mut images = images.into_iter();
        for &token in unexpanded {
            if token == image_token_id
                && let Some(image) = images.next()
            {
                let [grid_width, grid_height] = shape.grid(image.size);
                let start = tokens.len();
                let [mrope_start, ..] = mrope_position(&spans, start);
                tokens.resize(start + grid_width * grid_height, token);
                spans.push(ImageSpan {
                    mm_hash: mm_hash(&image),
                    image: image.into(),
                    positions: start..tokens.len(),
                    grid_width,
                    grid_height,
                    mrope_start: mrope_start as usize,
                });
            } else {
                tokens.push(token);
            }
        }
        Self {
            tokens,
            images: spans.into(),
        }
    }
}

/// A hash of all that the vision encoder sees of an image.
fn mm_hash(image: &Image) -> [u8; 32] {
    blake3::Hasher::new()
        .update(format!("{:?}{:?}", image.size, image.scaling).as_bytes())
        .update(&image.pixels)
        .finalize()
        .into()
}
