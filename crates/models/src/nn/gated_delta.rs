//! Gated DeltaNet (Yang et al., arXiv:2412.06464), the linear attention of Qwen3.5.

use ops::{GatedDeltaHeads, Result, Role};

use super::{check_state, conv1d_weight, decay_rate};
use crate::graph::{Builder, Gemm, HeadSplit, Input, Module, NormConfig, Recurrent, Value};

/// Up to `out_proj`.
pub fn gated_delta_net(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    heads: GatedDeltaHeads,
    epsilon: f32,
) -> Result<Value> {
    let grouping = heads.grouping();
    check_state(
        grouping,
        heads.value_dim,
        "linear_num_value_heads",
        "linear_num_key_heads",
    )?;
    let columns = heads.columns();
    let value_size = heads.value * heads.value_dim;

    let weight = |name, outputs, role| {
        module
            .linear(name)
            .with_role(role)
            .weight(outputs, x.width())
    };
    let by_key_head = HeadSplit::Kv {
        heads: grouping,
        rows: heads.key_dim,
    };
    let by_value_head = |rows| HeadSplit::Query {
        heads: grouping,
        rows,
    };
    let qkv = weight(
        "in_proj_qkv",
        columns.z,
        Role::Sensitive { is_small: false },
    );
    let weights = vec![
        (qkv.rows(0..columns.k), by_key_head),
        (qkv.rows(columns.k..columns.v), by_key_head),
        (
            qkv.rows(columns.v..columns.z),
            by_value_head(heads.value_dim),
        ),
        (
            weight("in_proj_z", value_size, Role::Projection),
            by_value_head(heads.value_dim),
        ),
        (
            weight("in_proj_b", heads.value, Role::Exact),
            by_value_head(1),
        ),
        (
            weight("in_proj_a", heads.value, Role::Exact),
            by_value_head(1),
        ),
    ];
    let projected = b.gemm(Gemm::by_heads(weights, 0), x);

    let mixer = Recurrent::GatedDeltaNet {
        heads,
        conv_weight: conv1d_weight(&module.at("conv1d"), columns.z, heads.conv_kernel_size)?,
        decay_rate: decay_rate(module, heads.value),
        dt_bias: module.vector("dt_bias", heads.value),
        norm: NormConfig::rms(epsilon).at(module.at("norm"), heads.value_dim),
    };
    Ok(b.recurrent(mixer, projected, value_size))
}
