//! Antialiased resizing, as Pillow does it: across and then down, rounding to bytes after each.

use checkpoint::Config;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;
use ops::{Result, error};

#[derive(Clone, Copy, Debug)]
pub struct Filter(FilterType);

impl Filter {
    /// From `resample`, which is one of Pillow's numbers.
    pub fn read(config: &Config, default: u32) -> Result<Self> {
        Ok(Self(match config.or("resample", default)? {
            1 => FilterType::Lanczos3,
            2 => FilterType::Bilinear,
            3 => FilterType::CatmullRom,
            4 => FilterType::Box,
            5 => FilterType::Hamming,
            _ => {
                return Err(config.invalid(
                    "resample",
                    "1 (Lanczos), 2 (bilinear), 3 (bicubic), 4 (box) or 5 (Hamming)",
                ));
            }
        }))
    }

    pub fn resize(self, mut image: RgbImage, [width, height]: [usize; 2]) -> Result<RgbImage> {
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(self.0));
        for size in [
            (width as u32, image.height()),
            (width as u32, height as u32),
        ] {
            if size != image.dimensions() {
                let mut resized = RgbImage::new(size.0, size.1);
                let from =
                    TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), &image).ok();
                from.zip(TypedImage::<U8x3>::from_buffer(size.0, size.1, &mut resized).ok())
                    .and_then(|(from, mut to)| {
                        Resizer::new().resize_typed(&from, &mut to, &options).ok()
                    })
                    .ok_or_else(|| {
                        error!(
                            "bad-image",
                            "it cannot be resized to {width} × {height} pixels"
                        )
                    })?;
                image = resized;
            }
        }
        Ok(image)
    }
}
