//! The gated short convolution of LFM2 (arXiv:2511.23404).

use ops::{Result, ShortConvShape};

use super::conv1d_weight;
use crate::graph::{Builder, Gemm, HeadSplit, Input, Module, Recurrent, Value};

/// Up to `out_proj`.
pub fn short_conv(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    conv_kernel_size: usize,
    has_bias: bool,
) -> Result<Value> {
    let channels = x.width();
    let shape = ShortConvShape {
        channels,
        conv_kernel_size,
    };
    let heads = shape.grouping();
    let in_proj = module
        .linear("in_proj")
        .with_bias(has_bias)
        .weight(3 * channels, channels);
    let third = |index: usize| {
        let rows = in_proj.rows(index * channels..(index + 1) * channels);
        (
            rows,
            HeadSplit::Query {
                heads,
                rows: heads.dim,
            },
        )
    };
    let projected = b.gemm(Gemm::by_heads((0..3).map(third).collect(), 0), x);

    let conv = module.at("conv");
    let mixer = Recurrent::ShortConv {
        shape,
        conv_weight: conv1d_weight(&conv, channels, conv_kernel_size)?,
        conv_bias: has_bias.then(|| conv.vector("bias", channels)),
    };
    Ok(b.recurrent(mixer, &[projected], channels))
}
