//! transformers' image processors. Each turns an image into crops, and into the text that stands
//! for it in the prompt. A crop is one input of the vision encoder: a tile, or the whole image
//! resized.

mod idefics3;
mod qwen2_vl;

use budget::{Budget, CpuMeter};
use checkpoint::{Config, Folder};
use image::RgbImage;
use ops::{Image, ImageShape, Result};
use serde::Deserialize;

use self::idefics3::Idefics3;
use self::qwen2_vl::Qwen2Vl;
use crate::ImageFile;
use crate::resize::Filter;

/// Beyond this, resizing leaves too little of an image.
const MAX_ASPECT_RATIO: usize = 200;
const PROCESSOR_CONFIG: &str = "processor_config.json";
const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
/// The config keys that every processor reads.
const COMMON_KEYS: &[&str] = &[
    "do_resize",
    "do_rescale",
    "do_normalize",
    "rescale_factor",
    "image_mean",
    "image_std",
    "resample",
];

#[derive(Clone)]
pub struct Processor {
    config: Config,
    shape: ImageShape,
    processor_type: ProcessorType,
    filter: Filter,
    /// Rescaling and normalization in one step: a factor and an offset for each channel.
    scaling: [[f32; 2]; 3],
}

#[derive(Clone, Copy)]
enum ProcessorType {
    Qwen2Vl(Qwen2Vl),
    Idefics3(Idefics3),
}

#[derive(Deserialize)]
#[serde(default)]
struct ProcessorSteps {
    do_resize: bool,
    do_rescale: bool,
    do_normalize: bool,
}

impl Default for ProcessorSteps {
    fn default() -> Self {
        Self {
            do_resize: true,
            do_rescale: true,
            do_normalize: true,
        }
    }
}

/// For red, green and blue.
struct Normalization {
    mean: [f64; 3],
    std: [f64; 3],
}

/// How one image will be cropped, which its size alone decides. Sizes are `[width, height]`.
pub struct Layout {
    /// Stands for the image in the prompt, with one placeholder for each crop.
    pub text: String,
    /// The sizes that the image is resized to, one after another.
    resizes: Vec<[usize; 2]>,
    crops: Vec<Crop>,
}

#[derive(Clone, Copy)]
enum Crop {
    /// A square of the resized image.
    Tile {
        left: usize,
        top: usize,
        side: usize,
    },
    /// The whole image, resized once more. It must be the last crop.
    Whole { size: [usize; 2] },
}

impl Crop {
    fn size(&self) -> [usize; 2] {
        match *self {
            Self::Tile { side, .. } => [side; 2],
            Self::Whole { size } => size,
        }
    }
}

impl Layout {
    /// The size of each crop.
    pub fn sizes(&self) -> impl Iterator<Item = [usize; 2]> {
        self.crops.iter().map(Crop::size)
    }

    /// The peak memory of resizing an image of this size, horizontally and then vertically.
    fn resizing_bytes(&self, mut size: [usize; 2]) -> usize {
        let mut peak = 0;
        for next in self.resizes.iter().copied().chain(self.sizes().last()) {
            let [_, height] = size;
            let [next_width, _] = next;
            let intermediate = rgb_bytes([next_width, height]);
            peak = peak.max(intermediate + rgb_bytes(size).max(rgb_bytes(next)));
            size = next;
        }
        peak
    }
}

impl Normalization {
    const NONE: Self = Self {
        mean: [0.0; 3],
        std: [1.0; 3],
    };

    fn read(config: &Config, default: Self) -> Result<Self> {
        let channels = |key: &str, default, min: f64| match config.one_or_many::<f64>(key)?[..] {
            [] => Ok(default),
            [all] if all >= min => Ok([all; 3]),
            [red, green, blue] if red.min(green).min(blue) >= min => Ok([red, green, blue]),
            _ => Err(config.invalid(key, &format!("one number or three, of at least {min}"))),
        };
        Ok(Self {
            mean: channels("image_mean", default.mean, 0.0)?,
            std: channels("image_std", default.std, 0.001)?,
        })
    }
}

fn rgb_bytes([width, height]: [usize; 2]) -> usize {
    3 * width * height
}

fn tile_pixels(image: &RgbImage, left: usize, top: usize, side: usize) -> Vec<u8> {
    let mut pixels = Vec::with_capacity(rgb_bytes([side; 2]));
    for row in image
        .chunks(3 * image.width() as usize)
        .skip(top)
        .take(side)
    {
        pixels.extend_from_slice(&row[3 * left..][..3 * side]);
    }
    pixels
}

impl Processor {
    /// The files that may hold its config.
    pub const FILES: [&str; 2] = [PROCESSOR_CONFIG, PREPROCESSOR_CONFIG];

    /// A folder with no processor config gets transformers' defaults.
    pub fn load(folder: &Folder, shape: ImageShape) -> Result<Self> {
        if let Some(processor) = folder.config(PROCESSOR_CONFIG)?
            && let Some(config) = processor.section("image_processor")?
        {
            return Self::new(config, shape);
        }
        Self::new(
            folder.config(PREPROCESSOR_CONFIG)?.unwrap_or_default(),
            shape,
        )
    }

    fn new(config: Config, shape: ImageShape) -> Result<Self> {
        let steps: ProcessorSteps = config.deserialize()?;
        if !steps.do_resize {
            return Err(config.invalid("do_resize", "true"));
        }
        let processor_type = match shape.side {
            None => ProcessorType::Qwen2Vl(Qwen2Vl::read(&config, shape)?),
            Some(side) => ProcessorType::Idefics3(Idefics3::read(&config, side)?),
        };
        let (default_resample, default_normalization) = match processor_type {
            ProcessorType::Qwen2Vl(_) => (Qwen2Vl::RESAMPLE, Qwen2Vl::NORMALIZATION),
            ProcessorType::Idefics3(_) => (Idefics3::RESAMPLE, Idefics3::NORMALIZATION),
        };
        let Normalization { mean, std } = if steps.do_normalize {
            Normalization::read(&config, default_normalization)?
        } else {
            Normalization::NONE
        };
        let rescale_factor = if steps.do_rescale {
            config.positive("rescale_factor")?.unwrap_or(1.0 / 255.0)
        } else {
            1.0
        };
        let scaling = std::array::from_fn(|channel| {
            let factor = rescale_factor / std[channel];
            let offset = -mean[channel] / std[channel];
            [factor as f32, offset as f32]
        });
        Ok(Self {
            filter: Filter::read(&config, default_resample)?,
            config,
            shape,
            processor_type,
            scaling,
        })
    }

    /// Applies `mm_processor_kwargs`. Also returns the keys that have no effect.
    pub fn with(&self, overrides: &Config) -> Result<(Self, Vec<String>)> {
        let type_keys = match self.processor_type {
            ProcessorType::Qwen2Vl(_) => Qwen2Vl::KEYS,
            ProcessorType::Idefics3(_) => Idefics3::KEYS,
        };
        let is_known = |key: &str| type_keys.contains(&key) || COMMON_KEYS.contains(&key);
        let unknown = overrides.entries().keys().filter(|key| !is_known(key));
        let mut defaults = self.config.entries().clone();
        if let ProcessorType::Qwen2Vl(qwen) = self.processor_type {
            qwen.merge_pixel_limits(&mut defaults, overrides);
        }
        let mut config = overrides.clone();
        for (key, value) in defaults {
            // Clients send null for what they do not override.
            if overrides.raw(&key).is_none() {
                config.set(&key, value);
            }
        }
        Ok((Self::new(config, self.shape)?, unknown.cloned().collect()))
    }

    /// The most tokens that one crop can have.
    pub fn max_crop_tokens(&self) -> usize {
        match self.processor_type {
            ProcessorType::Qwen2Vl(qwen) => qwen.max_tokens(),
            ProcessorType::Idefics3(idefics) => self.shape.tokens([idefics.tile_size; 2]),
        }
    }

    pub fn layout(&self, file: &ImageFile, placeholder: &str) -> Result<Layout> {
        let [width, height] = file.size;
        if width.max(height) > MAX_ASPECT_RATIO * width.min(height) {
            ops::bail!(
                "bad-image",
                "it has {width} × {height} pixels, but one side may be at most \
                 {MAX_ASPECT_RATIO} times the other; crop it"
            );
        }
        Ok(match self.processor_type {
            ProcessorType::Qwen2Vl(qwen) => qwen.layout(file.size, placeholder),
            ProcessorType::Idefics3(idefics) => idefics.layout(file.size, placeholder),
        })
    }

    /// Decodes the file into its crops. Their pixels stay charged to the budget.
    pub fn crops(&self, file: &ImageFile, layout: &Layout, budget: &Budget) -> Result<Vec<Image>> {
        let crop_bytes = layout.sizes().map(rgb_bytes).sum();
        let mut memory =
            budget.lease(file.peak_bytes.max(layout.resizing_bytes(file.size)) + crop_bytes)?;
        let mut cpu = CpuMeter::start(budget);
        let mut image = file.decode()?;
        for &size in &layout.resizes {
            cpu.check()?;
            image = self.filter.resize(image, size)?;
        }
        let mut crops = Vec::with_capacity(layout.crops.len());
        for crop in &layout.crops {
            let pixels = match *crop {
                Crop::Tile { left, top, side } => tile_pixels(&image, left, top, side),
                Crop::Whole { size } => self
                    .filter
                    .resize(std::mem::take(&mut image), size)?
                    .into_raw(),
            };
            crops.push(Image {
                size: crop.size(),
                pixels,
                scaling: self.scaling,
            });
        }
        cpu.check()?;
        memory.resize(crop_bytes)?;
        memory.keep();
        Ok(crops)
    }
}
