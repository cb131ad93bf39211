//! The self-test's cases. Each is written once, and runs on both the GPU and the reference.

use ops::{Backend, KvCacheDtype, Result, StateSpec};

use super::harness::Harness;
use crate::format::Format;
use crate::params::{TYPE_FP8, TYPE_I8};

#[derive(Clone, Copy)]
pub enum Case {
    Gemm {
        format: Format,
        rows: usize,
    },
    Attention {
        dim: usize,
        cache: KvCacheDtype,
        is_mla: bool,
    },
    Recurrent(StateSpec),
    Indexer {
        dim: usize,
    },
    Rows,
    Columns,
    Streams,
    LatentMoe,
    GreedySampling,
    RandomSampling,
    /// The same step several times with different tokens, so that it is captured and replayed.
    RepeatedSteps,
    /// Several projections in turn, twice, so that prefetching starts.
    Offload,
}

impl Case {
    /// The tolerance: a few times the rounding error of bf16, or of 8 bits with `quantizes_inputs`.
    pub fn limit(self, quantizes_inputs: bool) -> f32 {
        match self {
            Self::Gemm { format, .. } => {
                match format.quantized_input_type().filter(|_| quantizes_inputs) {
                    Some(TYPE_FP8) => 0.4,
                    Some(TYPE_I8) => 0.15,
                    _ => 0.05,
                }
            }
            Self::Attention { .. }
            | Self::Recurrent(StateSpec::GatedDeltaNet(_))
            | Self::LatentMoe
            | Self::RepeatedSteps
            | Self::Offload => 0.05,
            Self::Recurrent(_)
            | Self::Indexer { .. }
            | Self::Rows
            | Self::Columns
            | Self::Streams
            | Self::GreedySampling => 0.001,
            // Back ends order tokens differently, which can move one sample.
            Self::RandomSampling => 0.2,
        }
    }

    pub fn run<B: Backend>(self, backend: &mut B, is_reference: bool) -> Result<Vec<Vec<f32>>> {
        let mut harness = Harness::new(backend);
        match self {
            Self::Gemm { format, rows } => harness.gemm(format, rows, is_reference),
            Self::Attention { dim, cache, is_mla } => harness.attention(dim, cache, is_mla),
            Self::Recurrent(spec) => harness.recurrent(spec),
            Self::Indexer { dim } => harness.indexer(dim),
            Self::Rows => harness.row_operations(),
            Self::Columns => harness.column_operations(),
            Self::Streams => harness.heads_and_streams(),
            Self::LatentMoe => harness.latent_moe(),
            Self::GreedySampling => harness.greedy_sampling(),
            Self::RandomSampling => harness.random_sampling(),
            Self::RepeatedSteps => harness.repeated_steps(),
            Self::Offload => harness.offload(),
        }?;
        Ok(harness.results)
    }
}
