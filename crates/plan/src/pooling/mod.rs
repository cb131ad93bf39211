//! Models that give a vector for each prompt: an embedding, or the scores of labels.

mod files;
mod format;
mod matryoshka;
mod modules;
mod saved;
mod token_head;

use config::{Invalid, PoolingParams};
pub use files::PoolerFiles;
pub use format::{DOCUMENT_MARK, InputFormat, InputOptions, Layout};
use matryoshka::Matryoshka;
use models::Task;

/// How the states of a prompt's tokens become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    First,
    Max,
    Mean,
    /// The sum, over the root of the length.
    RootMean,
    /// Each token counts as much as its position.
    WeightedMean,
    Last,
}

/// Each with its name in sentence-transformers, and the end of its switch in that library's older
/// files.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls", "cls_token"),
    (Mode::Max, "max", "max_tokens"),
    (Mode::Mean, "mean", "mean_tokens"),
    (
        Mode::RootMean,
        "mean_sqrt_len_tokens",
        "mean_sqrt_len_tokens",
    ),
    (Mode::WeightedMean, "weightedmean", "weightedmean_tokens"),
    (Mode::Last, "lasttoken", "lasttoken"),
];

/// The last thing that is done to a vector, which a request may turn off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Normalize,
    Sigmoid,
    Softmax,
}

/// A small projection of the pooled state. `M` holds a matrix or a vector.
#[derive(Clone)]
struct Dense<M> {
    weight: M,
    bias: Option<M>,
    has_tanh: bool,
}

#[derive(Clone)]
pub struct Pooler {
    pub task: Task,
    /// Of its vectors.
    pub width: usize,
    pub labels: Vec<String>,
    pub format: InputFormat,
    /// Where a text is cut, unless a request says.
    pub truncation_side: &'static str,
    /// The tokens before it are a prompt that is left out of the pooling.
    pub first_pooled: usize,
    hidden: usize,
    /// Their results lie side by side.
    modes: Vec<Mode>,
    dense: Vec<Dense<Vec<f32>>>,
    matryoshka: Matryoshka,
    /// For requests that give none.
    dimensions: Option<usize>,
    /// sentence-transformers' own cut, which follows the normalizing.
    truncate_dim: Option<usize>,
    /// Platt scaling of a classifier's logits.
    logit_mean: f32,
    logit_sigma: f32,
    ending: Ending,
    /// Whether the ending applies, unless a request says.
    activates: bool,
    pub lowercases: bool,
}

#[derive(Clone, Copy)]
pub struct PoolingRules {
    /// The numbers that are normalized, and those of them that are returned.
    pub width: usize,
    final_width: usize,
    activates: bool,
}

impl Pooler {
    /// The first position whose state is needed. All before it may come from the prefix cache.
    pub fn wanted_from(&self, len: usize) -> usize {
        if self.modes == [Mode::Last] {
            len - 1
        } else {
            0
        }
    }

    pub fn needs(&self, position: usize) -> bool {
        position <= self.first_pooled || self.modes != [Mode::First]
    }

    /// Adds the state at `position`, of a prompt of `len` tokens, to `pooled`, which starts out
    /// empty.
    pub fn add(&self, pooled: &mut Vec<f32>, state: &[f32], position: usize, len: usize) {
        pooled.resize(self.modes.len() * self.hidden, 0.0);
        let first = self.first_pooled.min(len - 1);
        if position < first {
            return;
        }
        let count = (len - first) as f32;
        for (mode, pooled) in self.modes.iter().zip(pooled.chunks_mut(self.hidden)) {
            let weight = match mode {
                Mode::First | Mode::Max if position == first => 1.0,
                Mode::Last if position + 1 == len => 1.0,
                Mode::First | Mode::Last => continue,
                Mode::Max => {
                    pooled
                        .iter_mut()
                        .zip(state)
                        .for_each(|(most, &value)| *most = most.max(value));
                    continue;
                }
                Mode::Mean => 1.0 / count,
                Mode::RootMean => 1.0 / count.sqrt(),
                Mode::WeightedMean => {
                    2.0 * (position + 1) as f32 / (len * (len + 1) - first * (first + 1)) as f32
                }
            };
            pooled
                .iter_mut()
                .zip(state)
                .for_each(|(sum, value)| *sum += weight * value);
        }
    }

    /// Joins a request's wishes with the model's defaults.
    pub fn rules(&self, params: PoolingParams) -> Result<PoolingRules, Invalid> {
        let dimensions = match params.dimensions {
            None => self.dimensions,
            Some(count) if self.task == Task::Embed => {
                Some(self.matryoshka.check(count, self.width)?)
            }
            Some(count) => {
                return Err(Invalid::value(
                    "dimensions",
                    "unset for a classifier",
                    count,
                ));
            }
        };
        let final_width = dimensions.or(self.truncate_dim).unwrap_or(self.width);
        let is_cut_first = dimensions.is_some() || params.use_activation.is_some();
        Ok(PoolingRules {
            width: if is_cut_first {
                final_width
            } else {
                self.width
            },
            final_width,
            activates: params.use_activation.unwrap_or(self.activates),
        })
    }

    pub fn finish(&self, pooled: Vec<f32>, rules: PoolingRules) -> Vec<f32> {
        let PoolingRules {
            width,
            final_width,
            activates,
        } = rules;
        let mut vector = self
            .dense
            .iter()
            .fold(pooled, |inputs, dense| dense.apply(&inputs));
        vector.truncate(width);
        for value in &mut vector {
            *value = (*value - self.logit_mean) / self.logit_sigma;
        }
        let peak = vector.iter().copied().fold(f32::MIN, f32::max);
        let divisor = match self.ending {
            _ if !activates => 1.0,
            Ending::Normalize => dot(&vector, &vector).sqrt().max(1e-12),
            Ending::Sigmoid => {
                return vector
                    .iter()
                    .map(|value| 1.0 / (1.0 + (-value).exp()))
                    .collect();
            }
            Ending::Softmax => {
                vector
                    .iter_mut()
                    .for_each(|value| *value = (*value - peak).exp());
                vector.iter().sum()
            }
        };
        vector
            .iter()
            .take(final_width)
            .map(|value| value / divisor)
            .collect()
    }
}

impl Dense<Vec<f32>> {
    fn apply(&self, inputs: &[f32]) -> Vec<f32> {
        let sums = self.weight.chunks(inputs.len()).enumerate();
        let sums = sums.map(|(output, row)| {
            dot(row, inputs) + self.bias.as_ref().map_or(0.0, |bias| bias[output])
        });
        sums.map(|sum| if self.has_tanh { sum.tanh() } else { sum })
            .collect()
    }
}

/// With several sums, so that it vectorizes.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for (a, b) in a.chunks(16).zip(b.chunks(16)) {
        sums.iter_mut()
            .zip(a.iter().zip(b))
            .for_each(|(sum, (a, b))| *sum += a * b);
    }
    sums.iter().sum()
}
