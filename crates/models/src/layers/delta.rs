//! A recurrent layer, under the gated delta rule.

use ops::{Backend, Batch, Device, GatedDeltaHeads, GatedDeltaNet, Norm, Result, Role};

use super::Scratch;
use crate::adapted::{Adapted, Adapting};
use crate::loader::{Loader, within};

pub struct Recurrent<D: Device> {
    projections: Adapted<D>,
    delta: GatedDeltaNet<D>,
}

impl<D: Device> Recurrent<D> {
    pub fn load(
        load: &mut Loader<D>,
        module: &str,
        layer: usize,
        heads: GatedDeltaHeads,
    ) -> Result<Self> {
        let GatedDeltaHeads {
            value,
            key_dim,
            value_dim,
            conv_kernel_size: taps,
            ..
        } = heads;
        let c = heads.columns();
        let columns = [0, c.k, c.v, c.z, c.b, c.a, c.width];
        let hidden = load.blocks.hidden;
        let channels = columns[3];
        let named = |name: &str| within(module, name);
        let ops::HeadShard {
            query: values,
            kv: keys,
        } = heads.grouping().shard(load.device.rank());
        let mut find =
            |name, outputs, role| load.find(&named(name), [outputs, hidden], role, false);
        let fused = find("in_proj_qkv", channels, Role::Sensitive { is_small: false })?;
        let third = |at: usize| fused.rows(columns[at]..columns[at + 1]);
        let parts = vec![
            third(0).heads(&keys, key_dim, 0),
            third(1).heads(&keys, key_dim, columns[1]),
            third(2).heads(&values, value_dim, columns[2]),
            find("in_proj_z", value * value_dim, Role::Projection)?
                .heads(&values, value_dim, columns[3]),
            find("in_proj_b", value, Role::Exact)?.heads(&values, 1, columns[4]),
            find("in_proj_a", value, Role::Exact)?.heads(&values, 1, columns[5]),
        ];
        let by_tap = move |stored: Vec<f32>| {
            (0..stored.len())
                .map(|at| stored[at % channels * taps + at / channels])
                .collect()
        };
        Ok(Self {
            projections: load.adapted(load.own(parts), columns[6])?,
            delta: GatedDeltaNet {
                cache_layer: layer,
                heads,
                conv_weight: load.changed_vector(
                    &named("conv1d.weight"),
                    channels * taps,
                    by_tap,
                )?,
                decay_rate: load.changed_vector(&named("A_log"), value, |logs| {
                    logs.into_iter().map(f32::exp).collect()
                })?,
                dt_bias: load.vector(&named("dt_bias"), value)?,
                norm: load.scaled_norm(&named("norm.weight"), value_dim, 1.0)?,
            },
        })
    }
}

impl<B: Backend> Recurrent<B> {
    pub fn mix(
        &self,
        run: &mut Adapting<B>,
        scratch: &mut Scratch<B>,
        norm: Option<&Norm<B>>,
        batch: &Batch,
        cache: &mut B::Cache,
    ) {
        run.project(
            &scratch.x,
            norm,
            &self.projections,
            self.delta.heads.columns().width,
            &mut scratch.wide,
        );
        run.backend
            .gated_delta_net(&self.delta, batch, &scratch.wide, cache, &mut scratch.mixed);
    }
}
