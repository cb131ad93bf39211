//! The order in which a tower reads an image, and the stages that it takes.
//!
//! Tokens go window by window, and a token's patches stay together. They are cut into *chunks* of
//! whole windows, so that scratch is as large as a chunk, and no stage holds up other requests for
//! long.

use std::ops::Range;
use std::sync::Arc;

use ops::{BLOCK_TOKENS, Batch, Image, ImageShape, Slice};

use crate::Vision;

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Patches {
    image: Arc<Image>,
    shape: ImageShape,
    /// Each token's column and row, in the tower's order.
    tokens: Vec<[usize; 2]>,
    /// For each chunk, its windows as ranges of `tokens`.
    chunks: Vec<Vec<Range<usize>>>,
    /// Where each token's features go, in reading order.
    feature_rows: Arc<[u32]>,
}

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Stage {
    pub(crate) chunk: usize,
    pub(crate) work: Work,
}

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum Work {
    Embed,
    /// Before any chunk attends to the whole image, all must have cached their keys and values.
    Remember(usize),
    Layer(usize),
    Merge,
}

impl Patches {
    /// `feature_rows` has a row for each of the image's tokens, which must be at most the tower's
    /// `most_tokens`.
    pub fn new(vision: &Vision, image: Arc<Image>, feature_rows: Arc<[u32]>) -> Self {
        let [width, height] = vision.shape.grid(image.size);
        let side = vision.window().unwrap_or(1);
        let most = vision.chunk_tokens_of(width * height);
        let mut tokens = Vec::new();
        let mut chunks = Vec::<Vec<Range<usize>>>::new();
        for (top, left) in (0..height)
            .step_by(side)
            .flat_map(|top| (0..width).step_by(side).map(move |left| (top, left)))
        {
            let start = tokens.len();
            let columns = left..width.min(left + side);
            tokens.extend(
                (top..height.min(top + side))
                    .flat_map(|row| columns.clone().map(move |column| [column, row])),
            );
            if chunks
                .last()
                .is_none_or(|windows| tokens.len() - windows[0].start > most)
            {
                chunks.push(Vec::new());
            }
            chunks
                .last_mut()
                .into_iter()
                .for_each(|windows| windows.push(start..tokens.len()));
        }
        Self {
            image,
            shape: vision.shape,
            tokens,
            chunks,
            feature_rows,
        }
    }

    pub fn stages(&self, vision: &Vision) -> Vec<Stage> {
        let layers = vision
            .blocks
            .layers
            .iter()
            .enumerate()
            .flat_map(|(index, layer)| {
                (layer.window.is_none() && self.is_chunked())
                    .then_some(Work::Remember(index))
                    .into_iter()
                    .chain([Work::Layer(index)])
            });
        let works = [Work::Embed].into_iter().chain(layers).chain([Work::Merge]);
        works
            .flat_map(|work| (0..self.chunks.len()).map(move |chunk| Stage { chunk, work }))
            .collect()
    }

    pub(crate) fn is_chunked(&self) -> bool {
        self.chunks.len() > 1
    }

    fn span(&self, chunk: usize) -> Range<usize> {
        let windows = &self.chunks[chunk];
        windows[0].start..windows[windows.len() - 1].end
    }

    /// A chunk's patches, among all of the image's.
    pub(crate) fn rows(&self, chunk: usize) -> Range<usize> {
        let span = self.span(chunk);
        let each = self.shape.merge.pow(2);
        span.start * each..span.end * each
    }

    /// The column and the row of each of a chunk's patches.
    fn places(&self, chunk: usize) -> impl Iterator<Item = [usize; 2]> {
        let merge = self.shape.merge;
        let within = move |&[column, row]: &[usize; 2]| {
            (0..merge * merge)
                .map(move |at| [column * merge + at % merge, row * merge + at / merge])
        };
        self.tokens[self.span(chunk)].iter().flat_map(within)
    }

    /// Each patch's place in reading order.
    pub(crate) fn positions(&self, chunk: usize) -> impl Iterator<Item = u32> {
        self.places(chunk)
            .map(|[column, row]| (row * (self.image.size[0] / self.shape.patch) + column) as u32)
    }

    /// For each patch: channel after channel, and within that frame after frame, its pixels.
    pub(crate) fn values(&self, chunk: usize, frames: usize) -> Vec<f32> {
        let Image {
            size: [width, _],
            pixels,
            scaling,
        } = &*self.image;
        let patch = self.shape.patch;
        let mut values = Vec::with_capacity(self.rows(chunk).len() * 3 * frames * patch * patch);
        for [column, row] in self.places(chunk) {
            for (channel, [factor, offset]) in scaling.iter().enumerate() {
                for y in (0..frames).flat_map(|_| row * patch..(row + 1) * patch) {
                    let line = pixels[3 * (y * width + column * patch)..][..3 * patch]
                        .as_chunks::<3>()
                        .0;
                    values.extend(
                        line.iter()
                            .map(|pixel| f32::from(pixel[channel]) * factor + offset),
                    );
                }
            }
        }
        values
    }

    /// A chunk as a layer sees it: a slice for each window, or one of the whole image.
    pub(crate) fn batch(&self, chunk: usize, is_windowed: bool) -> Batch {
        let each = self.shape.merge.pow(2);
        let mut next_block = 0;
        let mut slice = |rows: Range<usize>, seen: usize| {
            let first = next_block;
            next_block += seen.div_ceil(BLOCK_TOKENS) as u32;
            Slice {
                bidirectional_len: Some(seen),
                ..Slice::causal(
                    rows.start,
                    rows.len(),
                    Arc::new(vec![(first..next_block).collect()]),
                )
            }
        };
        let slices = match is_windowed {
            true => self.chunks[chunk]
                .iter()
                .map(|window| slice(0..window.len() * each, window.len() * each))
                .collect(),
            false => vec![slice(self.rows(chunk), self.tokens.len() * each)],
        };
        let coordinates = self
            .places(chunk)
            .map(|[column, row]| [0, row as u32, column as u32])
            .collect();
        Batch {
            slices,
            mrope_positions: coordinates,
            ..Batch::default()
        }
    }

    /// Each of a chunk's tokens, with its row in the features.
    pub(crate) fn destinations(&self, chunk: usize) -> Vec<(u32, u32)> {
        let width = self.shape.grid(self.image.size)[0];
        (0..)
            .zip(
                self.tokens[self.span(chunk)]
                    .iter()
                    .map(|[column, row]| self.feature_rows[row * width + column]),
            )
            .collect()
    }
}
