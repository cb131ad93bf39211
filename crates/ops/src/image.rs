//! Images, as a vision encoder takes them.

/// What a vision encoder reads at once: a resized image, or a tile of one.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Image {
    /// Width and height.
    pub size: [usize; 2],
    /// Red, green and blue, row after row.
    pub pixels: Vec<u8>,
    /// For each channel, what a byte is multiplied by and what is then added.
    pub scaling: [[f32; 2]; 3],
}

/// How a vision encoder cuts images into tokens.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct ImageShape {
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of a token, in patches: Qwen-VL's `spatial_merge_size`.
    pub merge: usize,
    /// The side of every image, if the encoder reads only squares of one size.
    pub side: Option<usize>,
}

impl ImageShape {
    /// Tokens across and down.
    pub fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        size.map(|side| side / self.patch / self.merge)
    }

    pub fn tokens(&self, size: [usize; 2]) -> usize {
        self.grid(size).iter().product()
    }
}
