//! Mamba2 (Dao and Gu, arXiv:2405.21060), a selective state space model (SSM).

use std::ops::RangeInclusive;

use checkpoint::Config;
use ops::{Activation, Epilogue, Mamba2Heads, Result, bail};

use super::{check_state, conv1d_weight, decay_rate};
use crate::config_keys::spelling;
use crate::graph::{Builder, Gemm, HeadSplit, Input, Module, NormConfig, Recurrent};

const MAX_GROUPS: usize = 128;

pub struct Mamba2Config {
    pub heads: Mamba2Heads,
    pub use_bias: bool,
    pub use_conv_bias: bool,
    pub dt_limit: RangeInclusive<f32>,
    pub norm: Option<GatedNorm>,
    /// Falcon-H1's, on `z`, `x`, `B`, `C` and `dt`.
    pub multipliers: [f32; 5],
}

#[derive(Clone, Copy)]
pub struct GatedNorm {
    pub epsilon: f32,
    /// The runs of columns that are normed apart.
    pub groups: usize,
    pub is_before_gate: bool,
}

impl Mamba2Config {
    /// With no bias but the convolution's, and a norm of each group after the gate.
    pub fn new(config: &Config, heads: Mamba2Heads, epsilon: f32) -> Result<Self> {
        Ok(Self {
            heads,
            use_bias: false,
            use_conv_bias: true,
            dt_limit: read_dt_limit(config)?,
            norm: Some(GatedNorm {
                epsilon,
                groups: heads.n_groups,
                is_before_gate: false,
            }),
            multipliers: [1.0; 5],
        })
    }

    /// With the keys of Bamba, which all begin with `mamba_`.
    pub fn read_prefixed(config: &Config, intermediate_size: usize, epsilon: f32) -> Result<Self> {
        let num_heads = config.or("mamba_n_heads", 128)?;
        let head_dim = intermediate_size / num_heads;
        let is_auto = config.raw("mamba_d_head").is_none_or(|size| size == "auto");
        if head_dim * num_heads != intermediate_size
            || !is_auto && config.require::<usize>("mamba_d_head")? != head_dim
        {
            let expected = format!("such that mamba_d_head times it is {intermediate_size}");
            return Err(config.invalid("mamba_n_heads", &expected));
        }
        let heads = Mamba2Heads {
            num_heads,
            head_dim,
            n_groups: config.or("mamba_n_groups", 1)?,
            state_size: config.or("mamba_d_state", 256)?,
            conv_kernel_size: config.or("mamba_d_conv", 4)?,
        };
        Ok(Self {
            use_bias: config.or("mamba_proj_bias", false)?,
            use_conv_bias: config.or("mamba_conv_bias", true)?,
            ..Self::new(config, heads, epsilon)?
        })
    }
}

fn read_dt_limit(config: &Config) -> Result<RangeInclusive<f32>> {
    let key = spelling(config, &["mamba_dt_limit", "time_step_limit"]);
    let Some(limit) = config.raw(key) else {
        return Ok(0.0..=f32::INFINITY);
    };
    // transformers 5 writes an infinity as an object.
    let is_infinite = limit[1]["__float__"] == "Infinity" || limit[1].is_null();
    let max = if is_infinite {
        Some(f64::INFINITY)
    } else {
        limit[1].as_f64()
    };
    match (limit[0].as_f64(), max) {
        (Some(min), Some(max)) if min <= max => Ok(min as f32..=max as f32),
        _ => Err(config.invalid(key, "a list of the least and the greatest time step")),
    }
}

/// Up to `out_proj`.
pub fn mamba2(b: &mut Builder, module: &Module, x: &Input, config: &Mamba2Config) -> Result<Input> {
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
    let parts = [
        (0..columns.x, by_head(heads.head_dim)),
        (columns.x..columns.b, by_head(heads.head_dim)),
        (columns.b..columns.c, by_group),
        (columns.c..columns.dt, by_group),
        (columns.dt..columns.width, by_head(1)),
    ];
    let parts = parts.into_iter().zip(config.multipliers);
    let mut weights = Vec::from_iter(
        parts.map(|((rows, split), factor)| (in_proj.rows(rows).scaled(factor), split)),
    );
    let late_gate = config
        .norm
        .is_some_and(|norm| norm.is_before_gate)
        .then(|| weights.remove(0).0);
    let first_column = if late_gate.is_some() { columns.x } else { 0 };
    let projected = b.gemm(Gemm::by_heads(weights, first_column), x);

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
        is_gated: late_gate.is_none(),
    };
    let y = b.recurrent(mixer, &[projected], intermediate_size);

    let Some(GatedNorm {
        epsilon, groups, ..
    }) = config.norm
    else {
        return Ok(y.into());
    };
    let norm = NormConfig::rms(epsilon);
    if groups == 1 && late_gate.is_none() {
        return Ok(norm.apply(module.at("norm"), y));
    }
    let weight = module.vector("norm.weight", intermediate_size);
    b.norm_columns(norm.grouped(weight, groups, intermediate_size / groups), y);
    if let Some(z) = late_gate {
        b.gemm_into(
            Gemm::column_parallel(vec![z], Epilogue::Scale(Activation::Silu)),
            x,
            y,
        );
    }
    Ok(y.into())
}
