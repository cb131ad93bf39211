//! Qwen2-VL's image processor (`smart_resize`): one crop that keeps the aspect ratio, is a whole
//! number of tokens on each side, and has from `min_pixels` to `max_pixels`.

use checkpoint::Config;
use ops::{ImageShape, Result};
use serde_json::{Map, Value};

use super::{Crop, Layout, MAX_ASPECT_RATIO, Normalization};
use crate::resize::BICUBIC;

const MAX_PIXEL_LIMIT: u32 = 1 << 27;

/// A limit may be at `key`, or within `size` at `size_key` or `key`.
struct PixelLimit {
    key: &'static str,
    size_key: &'static str,
    default: u32,
}

const MIN_PIXELS: PixelLimit = PixelLimit {
    key: "min_pixels",
    size_key: "shortest_edge",
    default: 56 * 56,
};
const MAX_PIXELS: PixelLimit = PixelLimit {
    key: "max_pixels",
    size_key: "longest_edge",
    default: 28 * 28 * 1280,
};

impl PixelLimit {
    fn read(&self, config: &Config) -> Result<usize> {
        let size = config.section("size")?.unwrap_or_default();
        let top_level = config.get::<u32>(self.key)?;
        let pixels = top_level
            .or(size.get(self.size_key)?)
            .or(size.get(self.key)?)
            .unwrap_or(self.default);
        if !(1..=MAX_PIXEL_LIMIT).contains(&pixels) {
            let key = if top_level.is_some() {
                self.key
            } else {
                "size"
            };
            return Err(config.invalid(key, &format!("from 1 to {MAX_PIXEL_LIMIT} pixels")));
        }
        Ok(pixels as usize)
    }

    fn raw<'a>(&self, config: &'a Config) -> Option<&'a Value> {
        let size = config.raw("size").unwrap_or(&Value::Null);
        let value = config
            .raw(self.key)
            .or(size.get(self.size_key))
            .or(size.get(self.key));
        value.filter(|value| !value.is_null())
    }
}

#[derive(Clone, Copy)]
pub struct Qwen2Vl {
    /// The side of one token, in pixels: the patch size times the merge size.
    factor: usize,
    min_pixels: usize,
    max_pixels: usize,
}

impl Qwen2Vl {
    pub const KEYS: &[&str] = &["min_pixels", "max_pixels", "size"];
    pub const RESAMPLE: u32 = BICUBIC;
    /// CLIP's.
    pub(super) const NORMALIZATION: Normalization = Normalization {
        mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
        std: [0.268_629_54, 0.261_302_58, 0.275_777_11],
    };

    pub fn read(config: &Config, shape: ImageShape) -> Result<Self> {
        let min_pixels = MIN_PIXELS.read(config)?;
        let max_pixels = MAX_PIXELS.read(config)?;
        if min_pixels > max_pixels {
            return Err(
                config.invalid("max_pixels", &format!("at least min_pixels ({min_pixels})"))
            );
        }
        Ok(Self {
            factor: shape.patch * shape.merge,
            min_pixels,
            max_pixels,
        })
    }

    /// Writes both limits at the top level of `config`, taking each from `overrides` in any of its
    /// spellings. If only one is overridden, the other is clamped to keep the minimum at most the
    /// maximum.
    pub fn merge_pixel_limits(self, config: &mut Map<String, Value>, overrides: &Config) {
        let new_min = MIN_PIXELS.raw(overrides);
        let new_max = MAX_PIXELS.raw(overrides);
        let mut min_pixels = self.min_pixels as u64;
        let mut max_pixels = self.max_pixels as u64;
        if let Some(new_max) = new_max.and_then(Value::as_u64) {
            min_pixels = min_pixels.min(new_max).max(1);
        }
        if let Some(new_min) = new_min.and_then(Value::as_u64) {
            max_pixels = max_pixels.max(new_min);
        }
        config.insert(
            MIN_PIXELS.key.into(),
            new_min.cloned().unwrap_or(min_pixels.into()),
        );
        config.insert(
            MAX_PIXELS.key.into(),
            new_max.cloned().unwrap_or(max_pixels.into()),
        );
    }

    /// This can exceed `max_pixels`: a thin image stays one token wide, and a small one is rounded
    /// up.
    pub fn max_tokens(self) -> usize {
        let pixels_per_token = self.factor.pow(2) as f64;
        let min = self.min_pixels as f64 / pixels_per_token;
        let max = self.max_pixels as f64 / pixels_per_token;
        let longest_side = |tokens: f64| (tokens * MAX_ASPECT_RATIO as f64).sqrt();
        let scaled_down = max.max(longest_side(max));
        let scaled_up = min + longest_side(min) + min.sqrt() + 1.0;
        scaled_down.max(scaled_up) as usize
    }

    pub fn layout(self, original: [usize; 2], placeholder: &str) -> Layout {
        let size = self.smart_resize(original);
        Layout {
            text: placeholder.into(),
            resizes: vec![size],
            crops: vec![Crop::Whole { size }],
        }
    }

    fn smart_resize(self, size: [usize; 2]) -> [usize; 2] {
        let sides @ [width, height] = size.map(|side| side as f64);
        let factor = self.factor as f64;
        let area = width * height;
        let rounded @ [columns, rows] = sides.map(|side| (side / factor).round_ties_even());
        let pixels = columns * rows * factor * factor;
        let grid = if pixels > self.max_pixels as f64 {
            let beta = (area / self.max_pixels as f64).sqrt();
            sides.map(|side| (side / beta / factor).floor().max(1.0))
        } else if pixels < self.min_pixels as f64 {
            let beta = (self.min_pixels as f64 / area).sqrt();
            sides.map(|side| (side * beta / factor).ceil())
        } else {
            rounded
        };
        grid.map(|tokens| tokens as usize * self.factor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_image_passes_the_planned_size() {
        let sides = || (1..60).chain((60..9000).step_by(97));
        for (min_pixels, max_pixels) in [
            (1, 1),
            (3136, 3136),
            (3136, 37_632),
            (200_704, 200_704),
            (3136, 1_003_520),
        ] {
            let processor = Qwen2Vl {
                factor: 28,
                min_pixels,
                max_pixels,
            };
            let sizes = sides().flat_map(|width| sides().map(move |height| [width, height]));
            for size in sizes.filter(|[width, height]| {
                width.max(height) <= &(MAX_ASPECT_RATIO * width.min(height))
            }) {
                let [width, height] = processor.layout(size, "").resizes[0];
                assert!(
                    (1..=processor.max_tokens()).contains(&(width * height / 784)),
                    "{size:?} within {min_pixels} and {max_pixels}"
                );
            }
        }
    }
}
