//! Pooling models, which give a vector for each prompt: an embedding, or the scores of labels.

mod classifier;
mod files;
mod format;
mod matryoshka;
mod modules;
mod sentence_transformers;
mod task;
mod token_head;

use config::{Invalid, PoolingParams};
pub use files::{PoolerFiles, UnloadedPooler};
pub use format::{DOCUMENT_MARK, InputFormat, InputOptions, Layout};
use matryoshka::Matryoshka;
use models::Task;

/// How the hidden states of a prompt's tokens are reduced to one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PoolingType {
    Cls,
    Max,
    Mean,
    /// The sum, divided by the square root of the length.
    MeanSqrtLen,
    /// Each token is weighted by its position.
    WeightedMean,
    Last,
}

/// How sentence-transformers spells a pooling type.
struct PoolingMode {
    pooling_type: PoolingType,
    name: &'static str,
    /// Older files have a boolean key for each type: `pooling_mode_` and this.
    legacy_suffix: &'static str,
}

const POOLING_MODES: [PoolingMode; 6] = [
    PoolingMode {
        pooling_type: PoolingType::Cls,
        name: "cls",
        legacy_suffix: "cls_token",
    },
    PoolingMode {
        pooling_type: PoolingType::Max,
        name: "max",
        legacy_suffix: "max_tokens",
    },
    PoolingMode {
        pooling_type: PoolingType::Mean,
        name: "mean",
        legacy_suffix: "mean_tokens",
    },
    PoolingMode {
        pooling_type: PoolingType::MeanSqrtLen,
        name: "mean_sqrt_len_tokens",
        legacy_suffix: "mean_sqrt_len_tokens",
    },
    PoolingMode {
        pooling_type: PoolingType::WeightedMean,
        name: "weightedmean",
        legacy_suffix: "weightedmean_tokens",
    },
    PoolingMode {
        pooling_type: PoolingType::Last,
        name: "lasttoken",
        legacy_suffix: "lasttoken",
    },
];

/// Applied last. A request may turn it off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PoolerActivation {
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
    /// The size of its output.
    pub width: usize,
    pub labels: Vec<String>,
    pub format: InputFormat,
    /// The default for requests.
    pub truncation_side: &'static str,
    /// The tokens before it are a prompt that is left out of the pooling.
    pub first_pooled: usize,
    hidden_size: usize,
    /// Their results are concatenated.
    modes: Vec<PoolingType>,
    dense: Vec<Dense<Vec<f32>>>,
    matryoshka: Matryoshka,
    /// For requests that give none.
    dimensions: Option<usize>,
    /// sentence-transformers' own truncation, which comes after normalization.
    truncate_dim: Option<usize>,
    /// Platt scaling of a classifier's logits.
    logit_mean: f32,
    logit_sigma: f32,
    activation: PoolerActivation,
    /// The default for requests.
    use_activation: bool,
    pub lowercases: bool,
    /// Whether `--pooler-config` chose a token-level task, for requests that may choose and do not.
    pub per_token: bool,
}

/// A request's pooling parameters, validated and with the defaults filled in.
#[derive(Clone, Copy)]
pub struct PoolingRules {
    /// The dimensions that are normalized.
    pub width: usize,
    /// The dimensions that are returned.
    final_width: usize,
    use_activation: bool,
    /// Whether each hidden state is finished by itself, and none are pooled.
    pub per_token: bool,
}

impl Pooler {
    /// The first position whose state is needed. All before it may come from the prefix cache.
    pub fn first_needed_position(&self, len: usize, rules: PoolingRules) -> usize {
        if self.modes == [PoolingType::Last] && !rules.per_token {
            len - 1
        } else {
            0
        }
    }

    /// Whether the hidden state at `position` may affect the result.
    pub fn needs(&self, position: usize, rules: PoolingRules) -> bool {
        rules.per_token || position <= self.first_pooled || self.modes != [PoolingType::Cls]
    }

    /// Adds the state at `position`, of a prompt of `len` tokens, to `pooled`, which starts out
    /// empty.
    pub fn add(&self, pooled: &mut Vec<f32>, state: &[f32], position: usize, len: usize) {
        pooled.resize(self.modes.len() * self.hidden_size, 0.0);
        let first = self.first_pooled.min(len - 1);
        if position < first {
            return;
        }
        let count = (len - first) as f32;
        for (mode, pooled) in self.modes.iter().zip(pooled.chunks_mut(self.hidden_size)) {
            let weight = match mode {
                PoolingType::Cls | PoolingType::Max if position == first => 1.0,
                PoolingType::Last if position + 1 == len => 1.0,
                PoolingType::Cls | PoolingType::Last => continue,
                PoolingType::Max => {
                    for (max, &value) in pooled.iter_mut().zip(state) {
                        *max = max.max(value);
                    }
                    continue;
                }
                PoolingType::Mean => 1.0 / count,
                PoolingType::MeanSqrtLen => 1.0 / count.sqrt(),
                PoolingType::WeightedMean => {
                    2.0 * (position + 1) as f32 / (len * (len + 1) - first * (first + 1)) as f32
                }
            };
            for (sum, value) in pooled.iter_mut().zip(state) {
                *sum += weight * value;
            }
        }
    }

    /// Validates a request's parameters, and fills in the model's defaults.
    pub fn rules(&self, params: PoolingParams) -> Result<PoolingRules, Invalid> {
        if params.per_token && self.modes.len() > 1 {
            let message = "this model joins several kinds of pooling, so it has no vector for a \
                           token; use the task embed or classify";
            return Err(Invalid::new("task", message));
        }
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
            use_activation: params.use_activation.unwrap_or(self.use_activation),
            per_token: params.per_token,
        })
    }

    /// Applies the dense layers, the truncation and the activation.
    pub fn finish(&self, pooled: Vec<f32>, rules: PoolingRules) -> Vec<f32> {
        let PoolingRules {
            width,
            final_width,
            use_activation,
            ..
        } = rules;
        let mut vector = self
            .dense
            .iter()
            .fold(pooled, |inputs, dense| dense.apply(&inputs));
        vector.truncate(width);
        for value in &mut vector {
            *value = (*value - self.logit_mean) / self.logit_sigma;
        }

        let divisor = match self.activation {
            _ if !use_activation => 1.0,
            PoolerActivation::Normalize => dot(&vector, &vector).sqrt().max(1e-12),
            PoolerActivation::Sigmoid => {
                return vector
                    .iter()
                    .map(|value| 1.0 / (1.0 + (-value).exp()))
                    .collect();
            }
            PoolerActivation::Softmax => {
                let max = vector.iter().copied().fold(f32::MIN, f32::max);
                for value in &mut vector {
                    *value = (*value - max).exp();
                }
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
        for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
            *sum += a * b;
        }
    }
    sums.iter().sum()
}
