//! An image file whose header has been read and checked.

use std::io::Cursor;
use std::sync::{Mutex, PoisonError};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use ops::{Bytes, Error, Result, bail, error};

use crate::jpeg;

/// A photograph of 108 megapixels passes.
const MAX_PIXELS: u64 = 120_000_000;
const MAX_DECODED_BYTES: u64 = 512 << 20;
/// Images with more pixels are decoded one at a time, which bounds the memory that they take.
const LARGE: u64 = 4_000_000;

pub struct ImageFile {
    bytes: Vec<u8>,
    format: ImageFormat,
    orientation: Orientation,
    /// Width and height, as it is meant to be seen.
    pub(crate) size: [usize; 2],
}

fn broken(cause: impl std::fmt::Display) -> Error {
    error!("bad-image", "it is damaged ({cause}); save it again")
}

fn decoder(bytes: &[u8], format: ImageFormat, most_bytes: u64) -> Result<impl ImageDecoder> {
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(bytes), format), Limits::no_limits());
    limits.max_alloc = Some(most_bytes);
    reader.limits(limits);
    reader.into_decoder().map_err(broken)
}

/// A decoder's mistake on one file must not reach further than that file.
fn guarded<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(read)).unwrap_or_else(|_| Err(broken("its decoder gave up")))
}

impl ImageFile {
    pub fn open(bytes: Vec<u8>) -> Result<Self> {
        use ImageFormat::{Gif, Jpeg, Png, WebP};
        let Ok(format @ (Png | Jpeg | WebP | Gif)) = image::guess_format(&bytes) else {
            bail!(
                "bad-image",
                "it is not a PNG, JPEG, WebP or GIF file; check that it is an image, in one of those formats"
            );
        };
        let ((width, height), decoded_bytes, orientation) = guarded(|| {
            let mut decoder = decoder(&bytes, format, MAX_DECODED_BYTES)?;
            Ok((
                decoder.dimensions(),
                decoder.total_bytes(),
                decoder.orientation().unwrap_or(Orientation::NoTransforms),
            ))
        })?;
        if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) || decoded_bytes > MAX_DECODED_BYTES {
            bail!(
                "bad-image",
                "it has {width} × {height} pixels, but must have from 1 to {MAX_PIXELS}, in at most {}; scale it down",
                Bytes(MAX_DECODED_BYTES)
            );
        }
        if format == Jpeg && !jpeg::is_whole(&bytes) {
            return Err(broken("it is cut short"));
        }
        let is_turned = orientation.to_exif() >= 5;
        let size = if is_turned { [height, width] } else { [width, height] }.map(|side| side as usize);
        Ok(Self { bytes, format, orientation, size })
    }

    pub fn pixels(&self) -> u64 {
        (self.size[0] * self.size[1]) as u64
    }

    pub fn file_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Gives `shrink` the first frame, upright and on white.
    pub(crate) fn decode<T>(&self, shrink: impl FnOnce(RgbImage) -> Result<T>) -> Result<T> {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = (self.pixels() > LARGE).then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner));
        // A GIF's frame has a size of its own, which must not be far beyond the one that was checked.
        let most_bytes =
            if self.format == ImageFormat::Gif { 8 * self.pixels() + (1 << 20) } else { MAX_DECODED_BYTES };
        let image =
            guarded(|| DynamicImage::from_decoder(decoder(&self.bytes, self.format, most_bytes)?).map_err(broken))?;
        let mut image = DynamicImage::from(if image.color().has_alpha() { on_white(image) } else { image.into_rgb8() });
        image.apply_orientation(self.orientation);
        shrink(image.into_rgb8())
    }
}

fn on_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        [red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8).into()
    })
}
