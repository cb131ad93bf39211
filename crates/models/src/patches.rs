//! The order in which a vision encoder reads an image's patches, and the stages that it takes.
//!
//! Tokens go window by window, and a token's patches stay together. They are cut into *chunks* of
//! whole windows, so that buffers are as large as a chunk, and no stage holds up decoding for long.

use std::ops::Range;
use std::sync::Arc;

use ops::{BLOCK_TOKENS, Batch, Image, ImageShape, Slice};

use crate::Vision;

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Patches {
    image: Arc<Image>,
    shape: ImageShape,
    /// Each token's place in the grid of tokens, in the encoder's order.
    tokens: Vec<GridPosition>,
    /// For each chunk, its windows as ranges of `tokens`.
    chunks: Vec<Vec<Range<usize>>>,
    /// Each token's row in the encoder cache, in reading order.
    cache_rows: Arc<[u32]>,
}

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct GridPosition {
    row: usize,
    column: usize,
}

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct EncoderStage {
    pub(crate) chunk: usize,
    pub(crate) work: Work,
}

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum Work {
    Embed,
    /// Before any chunk attends to the whole image, all must have cached their keys and values.
    CacheKv(usize),
    Layer(usize),
    Merge,
}

impl Patches {
    /// `cache_rows` has a row for each of the image's tokens, of which there are at most
    /// `max_image_tokens`.
    pub fn new(vision: &Vision, image: Arc<Image>, cache_rows: Arc<[u32]>) -> Self {
        let [width, height] = vision.shape.grid(image.size);
        let side = vision.window().unwrap_or(1);
        let chunk_tokens = vision.chunk_tokens_of(width * height);
        let mut tokens = Vec::new();
        let mut chunks = Vec::<Vec<Range<usize>>>::new();
        for top in (0..height).step_by(side) {
            for left in (0..width).step_by(side) {
                let start = tokens.len();
                for row in top..height.min(top + side) {
                    let columns = left..width.min(left + side);
                    tokens.extend(columns.map(|column| GridPosition { row, column }));
                }
                let window = start..tokens.len();
                match chunks.last_mut() {
                    Some(windows) if window.end - windows[0].start <= chunk_tokens => {
                        windows.push(window)
                    }
                    _ => chunks.push(Vec::from([window])),
                }
            }
        }
        Self {
            image,
            shape: vision.shape,
            tokens,
            chunks,
            cache_rows,
        }
    }

    pub fn stages(&self, vision: &Vision) -> Vec<EncoderStage> {
        let mut passes = vec![Work::Embed];
        for (layer, window) in vision.sliding_windows().into_iter().enumerate() {
            if window.is_none() && self.is_chunked() {
                passes.push(Work::CacheKv(layer));
            }
            passes.push(Work::Layer(layer));
        }
        passes.push(Work::Merge);
        let stages_of =
            |work| (0..self.chunks.len()).map(move |chunk| EncoderStage { chunk, work });
        passes.into_iter().flat_map(stages_of).collect()
    }

    pub(crate) fn is_chunked(&self) -> bool {
        self.chunks.len() > 1
    }

    fn token_range(&self, chunk: usize) -> Range<usize> {
        let windows = &self.chunks[chunk];
        windows[0].start..windows[windows.len() - 1].end
    }

    /// A chunk's patches, among all of the image's.
    pub(crate) fn rows(&self, chunk: usize) -> Range<usize> {
        let tokens = self.token_range(chunk);
        let patches_per_token = self.shape.merge.pow(2);
        tokens.start * patches_per_token..tokens.end * patches_per_token
    }

    /// The place of each of a chunk's patches in the grid of patches.
    fn grid_positions(&self, chunk: usize) -> impl Iterator<Item = GridPosition> {
        let merge = self.shape.merge;
        self.tokens[self.token_range(chunk)]
            .iter()
            .flat_map(move |token| {
                (0..merge * merge).map(move |patch| GridPosition {
                    row: token.row * merge + patch / merge,
                    column: token.column * merge + patch % merge,
                })
            })
    }

    /// Each patch's index in reading order.
    pub(crate) fn positions(&self, chunk: usize) -> Vec<u32> {
        let width = self.image.size[0] / self.shape.patch;
        self.grid_positions(chunk)
            .map(|patch| (patch.row * width + patch.column) as u32)
            .collect()
    }

    /// `[patches, channels, frames, patch_size, patch_size]`, normalized.
    pub(crate) fn pixel_values(&self, chunk: usize, frames: usize) -> Vec<f32> {
        let Image {
            size: [width, _],
            pixels,
            scaling,
        } = &*self.image;
        let patch = self.shape.patch;
        let mut values = Vec::with_capacity(self.rows(chunk).len() * 3 * frames * patch * patch);
        for GridPosition { row, column } in self.grid_positions(chunk) {
            for (channel, [factor, offset]) in scaling.iter().enumerate() {
                for y in (0..frames).flat_map(|_| row * patch..(row + 1) * patch) {
                    let line = &pixels[3 * (y * width + column * patch)..][..3 * patch];
                    let (line, _) = line.as_chunks::<3>();
                    values.extend(
                        line.iter()
                            .map(|pixel| f32::from(pixel[channel]) * factor + offset),
                    );
                }
            }
        }
        values
    }

    /// A chunk as a layer sees it: a slice for each window, or one slice of the whole image.
    pub(crate) fn batch(&self, chunk: usize, is_windowed: bool) -> Batch {
        let patches_per_token = self.shape.merge.pow(2);
        let mut slices = Vec::new();
        let mut next_block = 0;
        let mut add_slice = |rows: Range<usize>, visible: usize| {
            let first_block = next_block;
            next_block += visible.div_ceil(BLOCK_TOKENS) as u32;
            let block_tables = Arc::new(vec![(first_block..next_block).collect()]);
            slices.push(Slice {
                bidirectional_len: Some(visible),
                ..Slice::causal(rows.start, rows.len(), block_tables)
            });
        };
        if is_windowed {
            for window in &self.chunks[chunk] {
                let patches = window.len() * patches_per_token;
                add_slice(0..patches, patches);
            }
        } else {
            add_slice(self.rows(chunk), self.tokens.len() * patches_per_token);
        }
        let positions = self
            .grid_positions(chunk)
            .map(|patch| [0, patch.row as u32, patch.column as u32]);
        Batch {
            slices,
            mrope_positions: positions.collect(),
            ..Batch::default()
        }
    }

    /// Each of a chunk's tokens, with its row in the encoder cache.
    pub(crate) fn destinations(&self, chunk: usize) -> Vec<(u32, u32)> {
        let [width, _] = self.shape.grid(self.image.size);
        let tokens = self.tokens[self.token_range(chunk)].iter();
        (0..)
            .zip(tokens.map(|token| self.cache_rows[token.row * width + token.column]))
            .collect()
    }
}
