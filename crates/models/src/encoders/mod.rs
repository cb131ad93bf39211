//! Vision encoders, each written once for the families that use it.

pub mod qwen_vl;
pub mod siglip;

use checkpoint::Config;
use ops::{Epilogue, Result, Role};

use crate::graph::{Builder, Gemm, Linear, Module, Value};

const CHANNELS: usize = 3;

/// Begins an encoder with the convolution that embeds its patches, of `pixels` pixels each.
fn embed_patches(
    config: &Config,
    module: Module,
    pixels: usize,
    hidden_size: usize,
) -> Result<(Builder, Value)> {
    for key in ["in_chans", "in_channels", "num_channels"] {
        if config.or(key, CHANNELS)? != CHANNELS {
            return Err(config.invalid(key, "3, for red, green and blue"));
        }
    }
    // An encoder is small beside its language model, so it is never quantized below 8 bits on load.
    let mut b = Builder::encoder(CHANNELS * pixels)
        .with_projection_role(Role::Sensitive { is_small: true });
    let weight = Linear::from(module)
        .with_role(Role::Exact)
        .weight(hidden_size, CHANNELS * pixels);
    let x = b.gemm(
        Gemm::column_parallel(vec![weight], Epilogue::Plain),
        b.input(),
    );
    Ok((b, x))
}
