//! The layers that families are made of. Each function records its nodes with a builder.

mod attention;
mod experts;
mod gated_delta;
mod hyper_connections;
mod indexer;
mod mamba;
mod mamba2;
mod mla;
mod mlp;
mod moe;
mod ngram;
mod short_conv;

pub use attention::{AttentionConfig, OutputGate, QkNorm, QkNormScope, Qkv, attention};
pub use experts::find_experts;
pub use gated_delta::{DeltaConfig, DeltaWeights, gated_delta_net, kimi_delta_attention};
pub use hyper_connections::{GatedResidual, HyperConnections};
pub use indexer::{LightningIndexer, index_queries};
pub use mamba::{MambaConfig, mamba};
pub use mamba2::{GatedNorm, Mamba2Config, mamba2};
pub use mla::{MlaConfig, mla, sparse_mla};
pub use mlp::{MlpConfig, MlpNames};
pub use moe::{MoeConfig, MoeKeys, SharedExpert};
pub use ngram::NgramConfig;
pub use short_conv::short_conv;

use ops::{Heads, MAX_CONV_KERNEL_SIZE, MAX_STATE_DIM, Result, bail};

use crate::graph::{Module, Vector, check_heads};

/// A depthwise `nn.Conv1d`'s weight, transposed to `[kernel_size, channels]`.
fn conv1d_weight(conv1d: &Module, channels: usize, kernel_size: usize) -> Result<Vector> {
    if kernel_size > MAX_CONV_KERNEL_SIZE {
        bail!(
            "bad-config",
            "config.json gives a convolution over {kernel_size} positions; it may have at most \
             {MAX_CONV_KERNEL_SIZE}"
        );
    }
    Ok(transposed(
        conv1d.vector("weight", channels * kernel_size),
        channels,
        kernel_size,
    ))
}

/// A matrix that is stored as `[rows, columns]`, as `[columns, rows]`.
fn transposed(matrix: Vector, rows: usize, columns: usize) -> Vector {
    matrix.reordered(move |index| index % rows * columns + index / rows)
}

/// `exp(A_log)`.
fn decay_rate(mixer: &Module, heads: usize) -> Vector {
    mixer
        .vector("A_log", heads)
        .map(|logs| logs.into_iter().map(f32::exp).collect())
}

/// Checks the heads of a recurrent layer, whose state is `grouping.dim` by `other_dim`.
fn check_state(grouping: Heads, other_dim: usize, heads_key: &str, groups_key: &str) -> Result<()> {
    let dim = grouping.dim.max(other_dim);
    check_heads(
        Heads { dim, ..grouping },
        heads_key,
        groups_key,
        MAX_STATE_DIM,
    )
}
