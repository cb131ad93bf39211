//! Mamba2 (Dao and Gu, arXiv:2405.21060), a selective state space model (SSM).

use std::ops::RangeInclusive;

use ops::{Mamba2Heads, Result, bail};

use super::{check_state, conv1d_weight, decay_rate};
use crate::graph::{Builder, Gemm, HeadSplit, Input, Module, NormConfig, Recurrent, Value};

const MAX_GROUPS: usize = 128;

pub struct Mamba2Config {
    pub heads: Mamba2Heads,
    pub use_bias: bool,
    pub use_conv_bias: bool,
    pub dt_limit: RangeInclusive<f32>,
    pub epsilon: f32,
}

/// Up to `out_proj`.
pub fn mamba2(b: &mut Builder, module: &Module, x: &Input, config: &Mamba2Config) -> Result<Value> {
    let heads = config.heads;
    let grouping = heads.grouping();
    check_state(
        grouping,
        heads.state_size,
        "the number of Mamba heads",
        "n_groups",
    )?;
    if heads.n_groups > MAX_GROUPS {
        bail!(
            "bad-config",
            "config.json: n_groups is {}, but must be at most {MAX_GROUPS}",
            heads.n_groups
        );
    }
    let columns = heads.columns();
    let intermediate_size = heads.num_heads * heads.head_dim;

    let in_proj = module
        .linear("in_proj")
        .with_bias(config.use_bias)
        .weight(columns.width, x.width());
    let by_head = |rows| HeadSplit::Query {
        heads: grouping,
        rows,
    };
    let by_group = HeadSplit::Kv {
        heads: grouping,
        rows: heads.state_size,
    };
    let weights = vec![
        (in_proj.rows(0..columns.x), by_head(heads.head_dim)),
        (in_proj.rows(columns.x..columns.b), by_head(heads.head_dim)),
        (in_proj.rows(columns.b..columns.c), by_group),
        (in_proj.rows(columns.c..columns.dt), by_group),
        (in_proj.rows(columns.dt..columns.width), by_head(1)),
    ];
    let projected = b.gemm(Gemm::by_heads(weights, 0), x);

    let conv1d = module.at("conv1d");
    let channels = columns.dt - columns.x;
    let mixer = Recurrent::Mamba2 {
        heads,
        conv_weight: conv1d_weight(&conv1d, channels, heads.conv_kernel_size)?,
        conv_bias: config
            .use_conv_bias
            .then(|| conv1d.vector("bias", channels)),
        decay_rate: decay_rate(module, heads.num_heads),
        dt_bias: module.vector("dt_bias", heads.num_heads),
        dt_limit: config.dt_limit.clone(),
        skip: module.vector("D", heads.num_heads),
    };
    let y = b.recurrent(mixer, projected, intermediate_size);

    // The gated output is normed group by group.
    let group_size = intermediate_size / heads.n_groups;
    let mut norms = Vec::new();
    for start in (0..intermediate_size).step_by(group_size) {
        let group = start..start + group_size;
        let weight = module
            .vector("norm.weight", intermediate_size)
            .slice(group.clone());
        norms.push((group, NormConfig::rms(config.epsilon).with_weight(weight)));
    }
    Ok(b.norm_columns(norms, y))
}
