//! The layers that families are made of. Each function records its nodes with a builder.

mod attention;
mod gated_delta;
mod mamba2;
mod mla;
mod mlp;
mod moe;
mod short_conv;

pub use attention::{AttentionConfig, Qkv, attention};
pub use gated_delta::gated_delta_net;
pub use mamba2::{Mamba2Config, mamba2};
pub use mla::{MlaConfig, mla};
pub use mlp::{MlpConfig, activated, gate_up, glu};
pub use moe::{MoeConfig, MoeKeys};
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
    Ok(conv1d
        .vector("weight", channels * kernel_size)
        .map(move |stored| {
            let transposed =
                |index: usize| stored[index % channels * kernel_size + index / channels];
            (0..stored.len()).map(transposed).collect()
        }))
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
