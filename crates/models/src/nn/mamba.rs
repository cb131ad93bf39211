//! Mamba (Gu and Dao, arXiv:2312.00752), with norms on `dt`, `B` and `C`.

use ops::{Activation, Conv1dShape, Epilogue, MAX_STATE_DIM, MambaShape, Result, Role, bail};

use super::{conv1d_weight, decay_rate, transposed};
use crate::graph::{Builder, Gemm, Input, Module, NormConfig, Recurrent, Value};

pub struct MambaConfig {
    pub shape: MambaShape,
    pub conv_kernel_size: usize,
    pub dt_rank: usize,
    pub use_bias: bool,
    pub use_conv_bias: bool,
    pub norm: NormConfig,
}

/// Up to `out_proj`.
pub fn mamba(b: &mut Builder, module: &Module, x: &Input, config: &MambaConfig) -> Result<Value> {
    let MambaShape {
        channels,
        state_size,
    } = config.shape;
    if state_size > MAX_STATE_DIM {
        bail!(
            "bad-config",
            "config.json gives Mamba a state of size {state_size}; it may be at most \
             {MAX_STATE_DIM}"
        );
    }
    let in_proj = module
        .linear("in_proj")
        .with_bias(config.use_bias)
        .weight(2 * channels, x.width());
    let h = b.gemm(
        Gemm::column_parallel(vec![in_proj.rows(0..channels)], Epilogue::Plain),
        x,
    );
    let conv1d = module.at("conv1d");
    let conv = Recurrent::CausalConv1d {
        shape: Conv1dShape {
            channels,
            kernel_size: config.conv_kernel_size,
            dilation: 1,
        },
        weight: conv1d_weight(&conv1d, channels, config.conv_kernel_size)?,
        bias: config
            .use_conv_bias
            .then(|| conv1d.vector("bias", channels)),
    };
    let h = b.recurrent(conv, &[h], channels);

    let small = |name| {
        module
            .linear(name)
            .with_role(Role::Sensitive { is_small: true })
    };
    let first_c = config.dt_rank + state_size;
    let dt_b_c = b.linear(small("x_proj"), h, first_c + state_size);
    let parts = [
        ("dt_layernorm", 0..config.dt_rank),
        ("b_layernorm", config.dt_rank..first_c),
        ("c_layernorm", first_c..dt_b_c.width),
    ];
    let norms = parts.map(|(name, columns)| {
        (
            columns.clone(),
            config.norm.at(module.at(name), columns.len()),
        )
    });
    b.norm_columns(norms.into(), dt_b_c);
    let dt = b.select_columns(dt_b_c, 0..config.dt_rank);
    let dt = b.linear(small("dt_proj").with_bias(true), dt, channels);

    let scan = Recurrent::Mamba {
        shape: config.shape,
        decay_rate: transposed(
            decay_rate(module, channels * state_size),
            channels,
            state_size,
        ),
        skip: module.vector("D", channels),
    };
    let y = b.recurrent(scan, &[h, dt, dt_b_c], channels);
    Ok(b.gate(in_proj.rows(channels..2 * channels), Activation::Silu, x, y))
}
