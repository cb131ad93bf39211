//! An image file whose header has been read and checked.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};
use ops::{Bytes, Error, Result, bail, error};

use crate::jpeg;

/// A photograph of 108 megapixels passes.
const MAX_PIXELS: u64 = 120_000_000;
const MAX_DECODED_BYTES: u64 = 512 << 20;
/// For what a decoder decompresses besides pixels, such as a colour profile.
const MAX_METADATA_BYTES: u64 = 4 << 20;

pub struct ImageFile {
    bytes: Vec<u8>,
    format: ImageFormat,
    orientation: Orientation,
    /// Of the pixels, in the file's own colour type.
    decoded_bytes: u64,
    /// The peak memory of decoding it to RGB.
    pub(crate) peak_bytes: usize,
    /// Width and height, after its EXIF orientation is applied.
    pub(crate) size: [usize; 2],
}

struct ImageHeader {
    width: u32,
    height: u32,
    color: ColorType,
    decoded_bytes: u64,
    orientation: Orientation,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!("bad-image", "it is damaged ({cause}); save it again")
}

fn decoder(bytes: &[u8], format: ImageFormat, max_bytes: u64) -> Result<impl ImageDecoder> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(max_bytes);
    reader.limits(limits);
    reader.into_decoder().map_err(damaged)
}

/// Turns a decoder's panic into an error for this one file.
fn catch_panic<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(read))
        .unwrap_or_else(|_| Err(damaged("its decoder gave up")))
}

fn read_header(bytes: &[u8], format: ImageFormat) -> Result<ImageHeader> {
    let mut decoder = decoder(bytes, format, MAX_METADATA_BYTES + bytes.len() as u64)?;
    let (width, height) = decoder.dimensions();
    Ok(ImageHeader {
        width,
        height,
        color: decoder.color_type(),
        decoded_bytes: decoder.total_bytes(),
        orientation: decoder.orientation().unwrap_or(Orientation::NoTransforms),
    })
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
        let ImageHeader {
            width,
            height,
            color,
            decoded_bytes,
            orientation,
        } = catch_panic(|| read_header(&bytes, format))?;
        let pixels = u64::from(width) * u64::from(height);
        if !(1..=MAX_PIXELS).contains(&pixels) || decoded_bytes > MAX_DECODED_BYTES {
            bail!(
                "bad-image",
                "it has {width} × {height} pixels, but must have from 1 to {MAX_PIXELS}, in at \
                 most {}; scale it down",
                Bytes(MAX_DECODED_BYTES)
            );
        }
        let decoder_bytes_per_pixel = match format {
            // A progressive JPEG's decoder holds every coefficient, in 16 bits.
            Jpeg if jpeg::count_scans(&bytes).ok_or_else(|| damaged("it is cut short"))? > 1 => 8,
            WebP | Gif => 8,
            _ => 0,
        };
        let is_converted = color != ColorType::Rgb8 || orientation != Orientation::NoTransforms;
        let copy_bytes_per_pixel = if is_converted { 4 } else { 0 };
        let pixel_bytes = decoded_bytes.max(3 * pixels)
            + pixels * u64::max(decoder_bytes_per_pixel, copy_bytes_per_pixel);
        // A decoder may copy the file.
        let peak_bytes = pixel_bytes as usize + bytes.len();
        // EXIF's orientations 5 to 8 swap the axes.
        let is_transposed = orientation.to_exif() >= 5;
        let sides = if is_transposed {
            [height, width]
        } else {
            [width, height]
        };
        let size = sides.map(|side| side as usize);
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
        let [width, height] = self.size;
        (width * height) as u64
    }

    pub fn file_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// The first frame, with its orientation applied and any transparency composited on white.
    pub(crate) fn decode(&self) -> Result<RgbImage> {
        // A GIF's frame has a size of its own, which must not be far beyond the one that was
        // checked.
        let max_bytes = 2 * self.decoded_bytes + MAX_METADATA_BYTES + self.file_bytes();
        let image = catch_panic(|| {
            DynamicImage::from_decoder(decoder(&self.bytes, self.format, max_bytes)?)
                .map_err(damaged)
        })?;
        let mut image = DynamicImage::from(if image.color().has_alpha() {
            composite_on_white(image)
        } else {
            image.into_rgb8()
        });
        image.apply_orientation(self.orientation);
        Ok(image.into_rgb8())
    }
}

fn composite_on_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        [red, green, blue]
            .map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
            .into()
    })
}
