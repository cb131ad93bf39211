//! What a model's image processor makes of an image: which images, and what text stands for them.

mod tiles;
mod whole;

use budget::{Budget, CpuMeter};
use checkpoint::{Config, Folder};
use ops::{Image, ImageShape, Result};
use tiles::Tiles;
use whole::Whole;

use crate::ImageFile;
use crate::resize::Filter;

/// Beyond this ratio of its sides, too little is left of an image.
const MAX_ASPECT: usize = 200;

#[derive(Clone)]
pub struct Processor {
    config: Config,
    shape: ImageShape,
    rule: Rule,
    filter: Filter,
    /// For each channel, what a byte is multiplied by and what is then added.
    scaling: [[f32; 2]; 3],
}

#[derive(Clone, Copy)]
enum Rule {
    Whole(Whole),
    Tiles(Tiles),
}

/// What will become of one image, known from its size alone.
pub struct Layout {
    /// Stands for the image in the prompt, with one placeholder for each image.
    pub text: String,
    /// The sizes that it is resized to, one after another.
    resizes: Vec<[usize; 2]>,
    /// Each image's size, and its corner in the resized image. One with no corner shows all of
    /// that.
    cuts: Vec<([usize; 2], Option<[usize; 2]>)>,
}

impl Layout {
    pub fn sizes(&self) -> impl Iterator<Item = [usize; 2]> {
        self.cuts.iter().map(|&(size, _)| size)
    }

    /// The most that resizing an image of this size holds at once. It goes across first, and then
    /// down.
    fn resizing_bytes(&self, mut size: [usize; 2]) -> usize {
        let mut peak = 0;
        for next in self.resizes.iter().copied().chain(self.sizes().last()) {
            let halfway = rgb_bytes([next[0], size[1]]);
            peak = peak.max(halfway + rgb_bytes(size).max(rgb_bytes(next)));
            size = next;
        }
        peak
    }
}

fn rgb_bytes([width, height]: [usize; 2]) -> usize {
    3 * width * height
}

impl Processor {
    /// Newer folders nest its config in the first.
    pub const FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];

    /// A folder with no processor config gets transformers' defaults.
    pub fn load(folder: &Folder, shape: ImageShape) -> Result<Self> {
        let nested = folder
            .config(Self::FILES[0])?
            .map(|config| config.section("image_processor"))
            .transpose()?;
        let own = match nested.flatten() {
            Some(nested) => nested,
            None => folder.config(Self::FILES[1])?.unwrap_or_default(),
        };
        Self::new(own, shape)
    }

    fn new(config: Config, shape: ImageShape) -> Result<Self> {
        if !config.or("do_resize", true)? {
            return Err(config.invalid("do_resize", "true"));
        }
        let (rule, resample, [mean, spread]) = match shape.side {
            None => (
                Rule::Whole(Whole::read(&config, shape)?),
                Whole::RESAMPLE,
                Whole::COLOURS,
            ),
            Some(side) => (
                Rule::Tiles(Tiles::read(&config, side)?),
                Tiles::RESAMPLE,
                Tiles::COLOURS,
            ),
        };
        let channels =
            |key: &str, default: [f64; 3], least: f64| match config.one_or_many::<f64>(key)?[..] {
                [] => Ok(default),
                [all] if all >= least => Ok([all; 3]),
                [red, green, blue] if red.min(green).min(blue) >= least => Ok([red, green, blue]),
                _ => Err(config.invalid(key, &format!("one number or three, of at least {least}"))),
            };
        let (mean, spread) = match config.or("do_normalize", true)? {
            true => (
                channels("image_mean", mean, 0.0)?,
                channels("image_std", spread, 0.001)?,
            ),
            false => ([0.0; 3], [1.0; 3]),
        };
        let factor = if config.or("do_rescale", true)? {
            config.positive("rescale_factor")?.unwrap_or(1.0 / 255.0)
        } else {
            1.0
        };
        let scaling = [0, 1, 2]
            .map(|channel| [factor, -mean[channel]].map(|value| (value / spread[channel]) as f32));
        Ok(Self {
            filter: Filter::read(&config, resample)?,
            config,
            shape,
            rule,
            scaling,
        })
    }

    /// With `--mm-processor-kwargs`, or a request's. Also gives the keys that have no effect.
    pub fn with(&self, overrides: &Config) -> Result<(Self, Vec<String>)> {
        let own = match self.rule {
            Rule::Whole(_) => Whole::KEYS,
            Rule::Tiles(_) => Tiles::KEYS,
        };
        let shared = [
            "do_resize",
            "do_rescale",
            "do_normalize",
            "rescale_factor",
            "image_mean",
            "image_std",
            "resample",
        ];
        let unknown = overrides
            .entries()
            .keys()
            .filter(|key| !own.iter().chain(&shared).any(|known| known == key));
        let mut earlier = self.config.entries().clone();
        if let Rule::Whole(whole) = self.rule {
            whole.spell_as_defaults(&mut earlier, overrides);
        }
        // Clients send null for what they leave alone.
        let mut settings = overrides.clone();
        earlier
            .into_iter()
            .filter(|(key, _)| overrides.raw(key).is_none())
            .for_each(|(key, value)| settings.set(&key, value));
        Ok((Self::new(settings, self.shape)?, unknown.cloned().collect()))
    }

    /// The most tokens that one image can have.
    pub fn most_tokens(&self) -> usize {
        match self.rule {
            Rule::Whole(whole) => whole.most_tokens(),
            Rule::Tiles(tiles) => self.shape.tokens([tiles.side; 2]),
        }
    }

    pub fn layout(&self, file: &ImageFile, placeholder: &str) -> Result<Layout> {
        let [width, height] = file.size;
        if width.max(height) > MAX_ASPECT * width.min(height) {
            ops::bail!(
                "bad-image",
                "it has {width} × {height} pixels, but one side may be at most {MAX_ASPECT} times \
                 the other; crop it"
            );
        }
        Ok(match self.rule {
            Rule::Whole(whole) => whole.layout(file.size, placeholder),
            Rule::Tiles(tiles) => tiles.layout(file.size, placeholder),
        })
    }

    /// The images stay charged to the budget.
    pub fn images(&self, file: &ImageFile, layout: &Layout, budget: &Budget) -> Result<Vec<Image>> {
        let image_bytes = layout.sizes().map(rgb_bytes).sum();
        let mut memory =
            budget.lease(file.peak_bytes.max(layout.resizing_bytes(file.size)) + image_bytes)?;
        let mut cpu = CpuMeter::start(budget);
        let mut image = file.decode()?;
        for &size in &layout.resizes {
            cpu.check()?;
            image = self.filter.resize(image, size)?;
        }
        let cut = |&(size, corner): &([usize; 2], Option<[usize; 2]>)| {
            let pixels = match corner {
                Some([left, top]) => {
                    let rows = image
                        .chunks(3 * image.width() as usize)
                        .skip(top)
                        .take(size[1]);
                    rows.map(|row| &row[3 * left..][..3 * size[0]])
                        .collect::<Vec<_>>()
                        .concat()
                }
                // It comes last.
                None => self
                    .filter
                    .resize(std::mem::take(&mut image), size)?
                    .into_raw(),
            };
            Ok(Image {
                size,
                pixels,
                scaling: self.scaling,
            })
        };
        let images = layout.cuts.iter().map(cut).collect::<Result<_>>()?;
        cpu.check()?;
        memory.resize(image_bytes)?;
        memory.keep();
        Ok(images)
    }
}
