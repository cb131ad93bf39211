//! Images' placeholder tokens in a prompt, and their M-RoPE positions (Qwen2-VL, Wang et al.,
//! 2024).

use std::ops::Range;
use std::sync::Arc;

use ops::Image;

/// An image and its placeholder tokens.
pub struct ImageSpan {
    /// The scheduler only passes it on to its hooks.
    pub image: Arc<Image>,
    /// A hash of the encoder's input. All images have the same placeholder token, so prefix caching
    /// needs this to tell them apart.
    pub mm_hash: [u8; 32],
    pub positions: Range<usize>,
    /// In tokens.
    pub grid_width: usize,
    pub grid_height: usize,
    /// The temporal M-RoPE position of all its tokens.
    pub mrope_start: usize,
}

/// The images that have tokens among `positions`.
pub fn overlapping(
    images: &[ImageSpan],
    positions: Range<usize>,
) -> impl Iterator<Item = &ImageSpan> {
    let first = images.partition_point(|image| image.positions.end <= positions.start);
    images[first..]
        .iter()
        .take_while(move |image| image.positions.start < positions.end)
}

/// The temporal, height and width positions of the token at `position`.
pub fn mrope_position(images: &[ImageSpan], position: usize) -> [u32; 3] {
    let num_started = images.partition_point(|image| image.positions.start <= position);
    let Some(image) = images[..num_started].last() else {
        return [position as u32; 3];
    };
    if position < image.positions.end {
        let offset = position - image.positions.start;
        let height = image.mrope_start + offset / image.grid_width;
        let width = image.mrope_start + offset % image.grid_width;
        return [image.mrope_start as u32, height as u32, width as u32];
    }
    // An image advances the position of later text only by its longer side.
    let text_start = image.mrope_start + image.grid_width.max(image.grid_height);
    [(text_start + position - image.positions.end) as u32; 3]
}
