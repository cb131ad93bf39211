//! Antialiased resizing as in Pillow: horizontally and then vertically, rounding to bytes after
//! each.

use checkpoint::Config;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;
use ops::{Result, error};

pub const LANCZOS: u32 = 1;
const BILINEAR: u32 = 2;
pub const BICUBIC: u32 = 3;
const BOX: u32 = 4;
const HAMMING: u32 = 5;

#[derive(Clone, Copy, Debug)]
pub struct Filter(FilterType);

impl Filter {
    /// Reads `resample`, a value of `PIL.Image.Resampling`.
    pub fn read(config: &Config, default: u32) -> Result<Self> {
        Ok(Self(match config.or("resample", default)? {
            LANCZOS => FilterType::Lanczos3,
            BILINEAR => FilterType::Bilinear,
            BICUBIC => FilterType::CatmullRom,
            BOX => FilterType::Box,
            HAMMING => FilterType::Hamming,
            _ => {
                return Err(config.invalid(
                    "resample",
                    "1 (Lanczos), 2 (bilinear), 3 (bicubic), 4 (box) or 5 (Hamming)",
                ));
            }
        }))
    }

    pub fn resize(self, mut image: RgbImage, [width, height]: [usize; 2]) -> Result<RgbImage> {
        let horizontal = (width as u32, image.height());
        let vertical = (width as u32, height as u32);
        for (pass_width, pass_height) in [horizontal, vertical] {
            if (pass_width, pass_height) != image.dimensions() {
                image = self
                    .convolve(&image, pass_width, pass_height)
                    .ok_or_else(|| {
                        error!(
                            "bad-image",
                            "it cannot be resized to {width} × {height} pixels"
                        )
                    })?;
            }
        }
        Ok(image)
    }

    fn convolve(self, image: &RgbImage, width: u32, height: u32) -> Option<RgbImage> {
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(self.0));
        let mut resized = RgbImage::new(width, height);
        let source =
            TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image).ok()?;
        let mut target = TypedImage::<U8x3>::from_buffer(width, height, &mut resized).ok()?;
        Resizer::new()
            .resize_typed(&source, &mut target, &options)
            .ok()?;
        Some(resized)
    }
}
