//! Idefics3's image processor, which SmolVLM uses too: a grid of square tiles, and then the whole
//! image as a global tile.

use checkpoint::Config;
use ops::Result;

use super::{Crop, Layout, Normalization};
use crate::resize::LANCZOS;

const MAX_IMAGE_SIZE: usize = 4096;
const FAKE_TOKEN: &str = "<fake_token_around_image>";

#[derive(Clone, Copy)]
pub struct Idefics3 {
    pub tile_size: usize,
    /// What the image's longer side is first resized to.
    longest_edge: usize,
    do_image_splitting: bool,
}

impl Idefics3 {
    pub const KEYS: &[&str] = &["size", "max_image_size", "do_image_splitting"];
    pub const RESAMPLE: u32 = LANCZOS;
    pub(super) const NORMALIZATION: Normalization = Normalization {
        mean: [0.5; 3],
        std: [0.5; 3],
    };

    pub fn read(config: &Config, tile_size: usize) -> Result<Self> {
        let longest_edge = |key: &str, default| match config.section(key)? {
            Some(size) => size.require("longest_edge"),
            None => Ok(default),
        };
        if longest_edge("max_image_size", tile_size)? != tile_size {
            let expected =
                format!("{{\"longest_edge\": {tile_size}}}, the size that the tower reads");
            return Err(config.invalid("max_image_size", &expected));
        }
        Ok(Self {
            tile_size,
            longest_edge: longest_edge("size", 4 * tile_size)?,
            do_image_splitting: config.or("do_image_splitting", true)?,
        })
    }

    pub fn layout(self, original: [usize; 2], placeholder: &str) -> Layout {
        let side = self.tile_size;
        let mut size = scale_to(original, self.longest_edge, |edge| {
            edge.next_multiple_of(2).max(1)
        });
        if self.longest_edge > MAX_IMAGE_SIZE {
            size = scale_to(size, MAX_IMAGE_SIZE, |edge| edge.max(1));
        }
        let [width, height] = size;
        let round_to_tiles = |edge: usize| edge.max(1).next_multiple_of(side);
        let grid_size = scale_to(size, round_to_tiles(width.max(height)), round_to_tiles);

        let mut layout = Layout {
            text: String::new(),
            resizes: vec![size],
            crops: Vec::new(),
        };
        if self.do_image_splitting && grid_size != [side; 2] {
            layout.resizes.push(grid_size);
            let [columns, rows] = grid_size.map(|edge| edge / side);
            for row in 0..rows {
                for column in 0..columns {
                    layout.text += &format!(
                        "{FAKE_TOKEN}<row_{}_col_{}>{placeholder}",
                        row + 1,
                        column + 1
                    );
                    layout.crops.push(Crop::Tile {
                        left: column * side,
                        top: row * side,
                        side,
                    });
                }
                layout.text.push('\n');
            }
            layout.text.push('\n');
        }
        layout.text += &format!("{FAKE_TOKEN}<global-img>{placeholder}{FAKE_TOKEN}");
        layout.crops.push(Crop::Whole { size: [side; 2] });
        layout
    }
}

/// Keeps the aspect ratio. As in transformers, the shorter edge is truncated and then rounded.
fn scale_to(
    [width, height]: [usize; 2],
    longest_edge: usize,
    round: impl Fn(usize) -> usize,
) -> [usize; 2] {
    let aspect_ratio = width as f64 / height as f64;
    if width >= height {
        [
            longest_edge,
            round((longest_edge as f64 / aspect_ratio) as usize),
        ]
    } else {
        [
            round((longest_edge as f64 * aspect_ratio) as usize),
            longest_edge,
        ]
    }
}
