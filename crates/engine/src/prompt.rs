use std::ops::Range;
use std::sync::Arc;

use ops::{Picture, PictureShape};

/// Tokens, and the pictures that some of them stand for.
#[derive(Clone, Default)]
pub struct Prompt {
    pub(crate) tokens: Vec<u32>,
    pub(crate) pictures: Arc<[Placed]>,
}

/// A picture in a prompt.
pub(crate) struct Placed {
    pub picture: Arc<Picture>,
    /// A hash of all that the tower sees of it.
    pub content: [u8; 32],
    pub tokens: Range<usize>,
    /// Tokens across and down.
    pub grid: [usize; 2],
    /// Its first token's time, for a spatial rope. There a picture lasts only as long as its longer side.
    pub time: usize,
}

impl From<Vec<u32>> for Prompt {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, pictures: Arc::default() }
    }
}

impl Prompt {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn has_images(&self) -> bool {
        !self.pictures.is_empty()
    }

    /// Repeats each `placeholder` for all the tokens of its picture.
    pub(crate) fn expand(short: &[u32], placeholder: u32, shape: PictureShape, pictures: Vec<Picture>) -> Self {
        let mut tokens = Vec::new();
        let mut placed = Vec::new();
        let mut pictures = pictures.into_iter();
        for &token in short {
            let Some(picture) = (token == placeholder).then(|| pictures.next()).flatten() else {
                tokens.push(token);
                continue;
            };
            let grid = shape.grid(picture.size);
            let mut hasher = blake3::Hasher::new();
            hasher.update(format!("{:?}{:?}", picture.size, picture.scaling).as_bytes()).update(&picture.pixels);
            let start = tokens.len();
            let time = coordinates(&placed, tokens.len())[0] as usize;
            tokens.resize(start + grid[0] * grid[1], token);
            placed.push(Placed {
                picture: picture.into(),
                content: hasher.finalize().into(),
                tokens: start..tokens.len(),
                grid,
                time,
            });
        }
        Self { tokens, pictures: placed.into() }
    }
}

/// The time, height and width of the token at `position`.
pub(crate) fn coordinates(pictures: &[Placed], position: usize) -> [u32; 3] {
    let coordinates = match pictures[..pictures.partition_point(|placed| placed.tokens.start <= position)].last() {
        None => [position; 3],
        Some(&Placed { ref tokens, grid: [width, _], time, .. }) if position < tokens.end => {
            [time, time + (position - tokens.start) / width, time + (position - tokens.start) % width]
        }
        Some(&Placed { ref tokens, grid: [width, height], time, .. }) => {
            [time + width.max(height) + position - tokens.end; 3]
        }
    };
    coordinates.map(|coordinate| coordinate as u32)
}
