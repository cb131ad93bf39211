//! Qwen2-VL's rule: one image, with the image's proportions, in whole tokens and within two limits
//! on its pixels.

use checkpoint::Config;
use ops::{ImageShape, Result};
use serde_json::{Map, Value};

use super::{Layout, MAX_ASPECT};

const LIMITS: [[&str; 2]; 2] = [
    ["min_pixels", "shortest_edge"],
    ["max_pixels", "longest_edge"],
];
const MOST_PIXELS: u32 = 1 << 27;

#[derive(Clone, Copy)]
pub struct Whole {
    /// The side of one token, in pixels.
    cell: usize,
    least: usize,
    most: usize,
}

impl Whole {
    pub const KEYS: &[&str] = &["min_pixels", "max_pixels", "size"];
    pub const RESAMPLE: u32 = 3;
    /// CLIP's means and deviations.
    pub const COLOURS: [[f64; 3]; 2] = [
        [0.481_454_66, 0.457_827_5, 0.408_210_73],
        [0.268_629_54, 0.261_302_58, 0.275_777_11],
    ];

    pub fn read(config: &Config, shape: ImageShape) -> Result<Self> {
        let size = config.section("size")?.unwrap_or_default();
        let limit = |[name, newer]: [&str; 2], default: u32| {
            let pixels = config
                .get::<u32>(name)?
                .or(size.get(newer)?)
                .or(size.get(name)?)
                .unwrap_or(default);
            let wrong = || {
                config.invalid(
                    if config.raw(name).is_some() {
                        name
                    } else {
                        "size"
                    },
                    &format!("from 1 to {MOST_PIXELS} pixels"),
                )
            };
            (1..=MOST_PIXELS)
                .contains(&pixels)
                .then_some(pixels as usize)
                .ok_or_else(wrong)
        };
        let least = limit(LIMITS[0], 56 * 56)?;
        let most = limit(LIMITS[1], 28 * 28 * 1280)?;
        if least > most {
            return Err(config.invalid("max_pixels", &format!("at least min_pixels ({least})")));
        }
        Ok(Self {
            cell: shape.patch * shape.merge,
            least,
            most,
        })
    }

    /// Writes its limits so that `overrides` win in either spelling. A limit that is given alone
    /// moves the other with it.
    pub fn spell_as_defaults(self, settings: &mut Map<String, Value>, overrides: &Config) {
        let size = overrides.raw("size").unwrap_or(&Value::Null);
        let [least, most] = LIMITS.map(|[name, newer]| {
            overrides
                .raw(name)
                .or(size.get(newer))
                .or(size.get(name))
                .filter(|value| !value.is_null())
        });
        let [given_least, given_most] =
            [least, most].map(|limit| limit.and_then(Value::as_u64).map(|pixels| pixels as usize));
        let own = [
            self.least.min(given_most.unwrap_or(usize::MAX)).max(1),
            self.most.max(given_least.unwrap_or(0)),
        ];
        for (([name, _], given), own) in LIMITS.into_iter().zip([least, most]).zip(own) {
            settings.insert(name.into(), given.cloned().unwrap_or(own.into()));
        }
    }

    /// A thin image can pass `most`, since it keeps one token across, and a small one is rounded
    /// up.
    pub fn most_tokens(self) -> usize {
        let [least, most] =
            [self.least, self.most].map(|pixels| pixels as f64 / self.cell.pow(2) as f64);
        let longest = |tokens: f64| (tokens * MAX_ASPECT as f64).sqrt();
        most.max(longest(most))
            .max(least + longest(least) + least.sqrt() + 1.0) as usize
    }

    pub fn layout(self, size: [usize; 2], placeholder: &str) -> Layout {
        let sides = size.map(|side| side as f64);
        let cell = self.cell as f64;
        let area = sides[0] * sides[1];
        let rounded = sides.map(|side| (side / cell).round_ties_even());
        let cells = match rounded[0] * rounded[1] * cell * cell {
            pixels if pixels > self.most as f64 => sides.map(|side| {
                (side / (area / self.most as f64).sqrt() / cell)
                    .floor()
                    .max(1.0)
            }),
            pixels if pixels < self.least as f64 => {
                sides.map(|side| (side * (self.least as f64 / area).sqrt() / cell).ceil())
            }
            _ => rounded,
        };
        let size = cells.map(|cells| cells as usize * self.cell);
        Layout {
            text: placeholder.into(),
            resizes: vec![size],
            cuts: vec![(size, None)],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_image_passes_the_planned_size() {
        let sides = || (1..60).chain((60..9000).step_by(97));
        for (least, most) in [
            (1, 1),
            (3136, 3136),
            (3136, 37_632),
            (200_704, 200_704),
            (3136, 1_003_520),
        ] {
            let rule = Whole {
                cell: 28,
                least,
                most,
            };
            let sizes = sides().flat_map(|width| sides().map(move |height| [width, height]));
            for size in sizes
                .filter(|[width, height]| width.max(height) <= &(MAX_ASPECT * width.min(height)))
            {
                let [width, height] = rule.layout(size, "").resizes[0];
                assert!(
                    (1..=rule.most_tokens()).contains(&(width * height / 784)),
                    "{size:?} within {least} and {most}"
                );
            }
        }
    }
}
