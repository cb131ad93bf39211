//! Records mixes of residual streams.

use ops::{MixWeights, StreamMix};

use super::{Builder, plain};
use crate::graph::{Node, Op, Value, Vector};

/// The weights of a [`StreamMix`].
pub enum Mix {
    /// One number for all.
    Uniform(f32),
    Constant(Vec<f32>),
    /// Those in a value's columns, from this one on.
    PerToken(Value, usize),
}

impl Builder {
    /// Mixes the streams of `x`, each `width` wide, into `outputs` new ones.
    pub fn mix_streams(&mut self, mix: Mix, x: Value, width: usize, outputs: usize) -> Value {
        let output = self.value(outputs * width, x.rows);
        self.push_mix(mix, x, width, output, false)
    }

    /// The same, but adds them to `streams`.
    pub fn add_streams(&mut self, mix: Mix, x: Value, width: usize, streams: Value) -> Value {
        self.push_mix(mix, x, width, streams, true)
    }

    fn push_mix(
        &mut self,
        mix: Mix,
        x: Value,
        width: usize,
        output: Value,
        accumulates: bool,
    ) -> Value {
        let inputs = x.width / width;
        let outputs = output.width / width;
        let mut values = vec![x];
        let weights = match mix {
            Mix::Uniform(value) => MixWeights::Constant(Vector::Constant {
                len: inputs * outputs,
                value,
            }),
            Mix::Constant(weights) => MixWeights::Constant(Vector::Computed(weights)),
            Mix::PerToken(weights, first_column) => {
                values.push(weights);
                MixWeights::PerToken { first_column }
            }
        };
        let op = Op::MixStreams(StreamMix {
            inputs,
            outputs,
            accumulates,
            weights,
        });
        self.push(Node::new(op, plain(&values), output))
    }
}
