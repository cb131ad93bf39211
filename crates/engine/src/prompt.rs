use std::ops::Range;
use std::sync::Arc;

use ops::{Image, ImageShape};

/// Tokens, and the images that some of them stand for.
#[derive(Clone, Default)]
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) images: Arc<[Placed]>,
}

/// An image in a prompt.
pub(crate) struct Placed {
    pub image: Arc<Image>,
    /// A hash of all that the tower sees of it.
    pub content: [u8; 32],
    pub tokens: Range<usize>,
    /// Tokens across and down.
    pub grid: [usize; 2],
    /// Its first token's time, for a spatial rope. There an image lasts only as long as its longer
    /// side.
    pub time: usize,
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

    /// Repeats each `placeholder` for all the tokens of its image.
    pub(crate) fn expand(
        short: &[u32],
        placeholder: u32,
        shape: ImageShape,
        images: Vec<Image>,
    ) -> Self {
        let mut tokens = Vec::new();
        let mut placed = Vec::new();
        let mut images = images.into_iter();
        for &token in short {
            let Some(image) = (token == placeholder).then(|| images.next()).flatten() else {
                tokens.push(token);
                continue;
            };
            let grid = shape.grid(image.size);
            let mut hasher = blake3::Hasher::new();
            hasher
                .update(format!("{:?}{:?}", image.size, image.scaling).as_bytes())
                .update(&image.pixels);
            let start = tokens.len();
            let time = coordinates(&placed, tokens.len())[0] as usize;
            tokens.resize(start + grid[0] * grid[1], token);
            placed.push(Placed {
                image: image.into(),
                content: hasher.finalize().into(),
                tokens: start..tokens.len(),
                grid,
                time,
            });
        }
        Self {
            tokens,
            images: placed.into(),
        }
    }
}

/// The time, height and width of the token at `position`.
pub(crate) fn coordinates(images: &[Placed], position: usize) -> [u32; 3] {
    let coordinates =
        match images[..images.partition_point(|placed| placed.tokens.start <= position)].last() {
            None => [position; 3],
            Some(&Placed {
                ref tokens,
                grid: [width, _],
                time,
                ..
            }) if position < tokens.end => [
                time,
                time + (position - tokens.start) / width,
                time + (position - tokens.start) % width,
            ],
            Some(&Placed {
                ref tokens,
                grid: [width, height],
                time,
                ..
            }) => [time + width.max(height) + position - tokens.end; 3],
        };
    coordinates.map(|coordinate| coordinate as u32)
}
