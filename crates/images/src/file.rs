//! An image file whose header has been read and checked.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use ops::{Bytes, Error, Result, bail, error};

use crate::jpeg;

/// A photograph of 108 megapixels passes.
const MAX_PIXELS: u64 = 120_000_000;
const MAX_DECODED_BYTES: u64 = 512 << 20;
/// For what a decoder inflates besides pixels, such as a colour profile.
const MAX_METADATA_BYTES: u64 = 4 << 20;

pub struct ImageFile {
    bytes: Vec<u8>,
    format: ImageFormat,
    orientation: Orientation,
    /// Of the pixels, in the file's own colour type.
    decoded_bytes: u64,
    /// The most that decoding it to RGB holds at once.
    pub(crate) peak_bytes: usize,
    /// Width and height, as it is meant to be seen.
    pub(crate) size: [usize; 2],
}

fn broken(cause: impl std::fmt::Display) -> Error {
    error!("bad-image", "it is damaged ({cause}); save it again")
}

fn decoder(bytes: &[u8], format: ImageFormat, most_bytes: u64) -> Result<impl ImageDecoder> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(most_bytes);
    reader.limits(limits);
    reader.into_decoder().map_err(broken)
}

/// A decoder's mistake on one file must not reach further than that file.
fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(read))
        .unwrap_or_else(|_| Err(broken("its decoder gave up")))
}

impl ImageFile {
    pub fn open(bytes: Vec<u8>) -> Result<Self> {
        use ImageFormat::{Gif, Jpeg, Png, WebP};
        let Ok(format @ (Png | Jpeg | WebP | Gif)) = image::guess_format(&bytes) else {
            bail!(
                "bad-image",
                "it is not a PNG, JPEG, WebP or GIF file; check that it is an image, in one of \
                 those formats"
            );
        };
        let ((width, height), color, decoded_bytes, orientation) = guarded(|| {
            let mut decoder = decoder(&bytes, format, MAX_METADATA_BYTES + bytes.len() as u64)?;
            Ok((
                decoder.dimensions(),
                decoder.color_type(),
                decoder.total_bytes(),
                decoder.orientation().unwrap_or(Orientation::NoTransforms),
            ))
        })?;
        if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height)))
            || decoded_bytes > MAX_DECODED_BYTES
        {
            bail!(
                "bad-image",
                "it has {width} × {height} pixels, but must have from 1 to {MAX_PIXELS}, in at \
                 most {}; scale it down",
                Bytes(MAX_DECODED_BYTES)
            );
        }
        let pixels = u64::from(width) * u64::from(height);
        let decoder_bytes_per_pixel = match format {
            // With several scans it holds every coefficient, in 16 bits.
            Jpeg if jpeg::count_scans(&bytes).ok_or_else(|| broken("it is cut short"))? > 1 => 8,
            WebP | Gif => 8,
            _ => 0,
        };
        let is_converted = color != ColorType::Rgb8 || orientation != Orientation::NoTransforms;
        let copy_bytes_per_pixel = if is_converted { 4 } else { 0 };
        let pixel_bytes = decoded_bytes.max(3 * pixels)
            + pixels * u64::max(decoder_bytes_per_pixel, copy_bytes_per_pixel);
        // A decoder may copy the file.
        let peak_bytes = pixel_bytes as usize + bytes.len();
        let is_turned = orientation.to_exif() >= 5;
        let size = if is_turned {
            [height, width]
        } else {
            [width, height]
        }
        .map(|side| side as usize);
        Ok(Self {
            bytes,
            format,
            orientation,
            decoded_bytes,
            peak_bytes,
            size,
        })
    }

    pub fn pixels(&self) -> u64 {
        (self.size[0] * self.size[1]) as u64
    }

    pub fn file_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// The first frame, upright and on white.
    pub(crate) fn decode(&self) -> Result<RgbImage> {
        // A GIF's frame has a size of its own, which must not be far beyond the one that was
        // checked.
        let most_bytes = 2 * self.decoded_bytes + MAX_METADATA_BYTES + self.file_bytes();
        let image = guarded(|| {
            DynamicImage::from_decoder(decoder(&self.bytes, self.format, most_bytes)?)
                .map_err(broken)
        })?;
        let mut image = DynamicImage::from(if image.color().has_alpha() {
            on_white(image)
        } else {
            image.into_rgb8()
        });
        image.apply_orientation(self.orientation);
        Ok(image.into_rgb8())
    }
}

fn on_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        [red, green, blue]
            .map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
            .into()
    })
}
