//! The cases for recurrent layers.

use std::sync::Arc;

use ops::{
    Activation, Backend, Batch, CacheSpec, CausalConv1d, Conv1dShape, DeltaGates, GatedDeltaHeads,
    GatedDeltaNet, Heads, KvCacheDtype, LayerCacheSpec, Mamba, Mamba2, Mamba2Heads, MambaInputs,
    MambaShape, NormKind, Result, ShortConv, ShortConvShape, Slice, State, StateSpec, States,
};

use super::harness::Harness;

/// The layer that is run. Those before it push its cells into the middle of a block.
const LAYER: usize = 2;

impl<B: Backend> Harness<'_, B> {
    pub fn recurrent(&mut self, spec: StateSpec) -> Result<()> {
        match spec {
            StateSpec::GatedDeltaNet(heads) => self.gated_delta_net(heads),
            StateSpec::Mamba2(heads) => self.mamba2(heads),
            StateSpec::Mamba(shape) => self.mamba(shape),
            StateSpec::ShortConv(shape) => self.short_conv(shape),
            StateSpec::CausalConv1d(shape) => self.causal_conv1d(shape),
        }
    }

    /// Calls `run` with each step's index, batch, input, cache and output. Two prefills come first,
    /// one of `longest` tokens that saves a state checkpoint. Then they continue in place, and a
    /// third sequence starts from the checkpoint.
    fn scan_steps(
        &mut self,
        state: StateSpec,
        [inputs, outputs]: [usize; 2],
        longest: usize,
        mut run: impl FnMut(&mut B, usize, &Batch, &B::Tensor, &mut B::Cache, &mut B::Tensor),
    ) -> Result<()> {
        // Cells of a smaller size come first in a block.
        let smaller = StateSpec::Mamba(MambaShape {
            channels: 16,
            state_size: 1,
        });
        // Another pipeline stage's pages make a block hold three cells.
        let kv = (3 * state.cell_bytes() + smaller.cell_bytes()).div_ceil(2048);
        let mut layers = [smaller, state, state].map(LayerCacheSpec::State).to_vec();
        let heads = Heads {
            query: kv,
            kv,
            dim: 16,
        };
        layers.push(LayerCacheSpec::attention(heads, None));
        let spec = CacheSpec::new(
            &layers,
            0..LAYER + 1,
            self.backend.rank(),
            KvCacheDtype::Bf16,
        );
        let blocks = spec.groups.state_blocks;
        let mut cache = self.backend.alloc_cache(&spec, 4 * blocks)?;
        let state = |index: usize| {
            State::from_iter(
                (index * blocks..(index + 1) * blocks)
                    .rev()
                    .map(|block| block as u32),
            )
        };
        let slice = |before: Option<usize>, after: &[(usize, usize)]| Slice {
            states: States {
                before: before.map(state),
                after: after
                    .iter()
                    .map(|&(count, index)| (count, state(index)))
                    .collect(),
            },
            ..Slice::causal(0, after[after.len() - 1].0, Arc::default())
        };
        let steps = [
            vec![slice(None, &[(5, 1), (longest, 0)]), slice(None, &[(2, 2)])],
            vec![slice(Some(2), &[(1, 2)]), slice(Some(1), &[(3, 3)])],
            vec![slice(Some(0), &[(1, 0)]), slice(Some(2), &[(2, 2)])],
        ];
        let mut out = self.backend.alloc_tensor(longest + 2, outputs)?;
        for (step, slices) in steps.into_iter().enumerate() {
            let batch = Batch {
                slices,
                ..Batch::default()
            };
            let x = self.random(batch.row_count(), inputs)?;
            run(self.backend, step, &batch, &x, &mut cache, &mut out);
            self.record(&out);
        }
        Ok(())
    }

    fn gated_delta_net(&mut self, heads: GatedDeltaHeads) -> Result<()> {
        let columns = heads.columns();
        let mut layer = GatedDeltaNet {
            cache_layer: LAYER,
            heads,
            conv_weight: self.vector(heads.conv_kernel_size * columns.z, 0.3)?,
            decay_rate: self.vector(heads.value, 0.4)?,
            dt_bias: self.vector(heads.value * heads.decays_per_head(), 0.0)?,
            norm: self.norm(NormKind::Rms, heads.value_dim)?,
            gates: DeltaGates::default(),
        };
        let spec = StateSpec::GatedDeltaNet(heads);
        let widths = [columns.width, heads.value * heads.value_dim];
        self.scan_steps(spec, widths, 9, |backend, step, batch, x, cache, out| {
            if step > 0 {
                layer.gates = DeltaGates {
                    output: Activation::Sigmoid,
                    max_beta: 2.0,
                    lower_bound: heads.decays_by_channel.then_some(-2.0),
                };
            }
            backend.gated_delta_net(&layer, batch, x, cache, out);
        })
    }

    fn mamba2(&mut self, heads: Mamba2Heads) -> Result<()> {
        let columns = heads.columns();
        let channels = columns.dt - columns.x;
        let mut layer = Mamba2 {
            cache_layer: LAYER,
            heads,
            conv_weight: self.vector(heads.conv_kernel_size * channels, 0.3)?,
            conv_bias: Some(self.vector(channels, 0.0)?),
            decay_rate: self.vector(heads.num_heads, 0.4)?,
            dt_bias: self.vector(heads.num_heads, 0.0)?,
            dt_limit: 0.5..=0.9,
            skip: self.vector(heads.num_heads, 1.0)?,
            is_gated: true,
        };
        let spec = StateSpec::Mamba2(heads);
        let widths = [columns.width, columns.x];
        self.scan_steps(spec, widths, 9, |backend, step, batch, x, cache, out| {
            layer.is_gated = step != 1;
            backend.mamba2(&layer, batch, x, cache, out);
        })
    }

    fn mamba(&mut self, shape: MambaShape) -> Result<()> {
        let longest = 9;
        let layer = Mamba {
            cache_layer: LAYER,
            shape,
            decay_rate: self.vector(shape.state_size * shape.channels, 0.4)?,
            skip: self.vector(shape.channels, 1.0)?,
        };
        let dt = &self.random(longest + 2, shape.channels)?;
        let bc = &self.random(longest + 2, 3 + 2 * shape.state_size)?;
        let spec = StateSpec::Mamba(shape);
        self.scan_steps(
            spec,
            [shape.channels; 2],
            longest,
            |backend, _, batch, x, cache, out| {
                backend.mamba(&layer, batch, MambaInputs { x, dt, bc }, cache, out);
            },
        )
    }

    fn short_conv(&mut self, shape: ShortConvShape) -> Result<()> {
        let layer = ShortConv {
            cache_layer: LAYER,
            shape,
            conv_weight: self.vector(shape.conv_kernel_size * shape.channels, 0.3)?,
            conv_bias: None,
        };
        let spec = StateSpec::ShortConv(shape);
        let widths = [3 * shape.channels, shape.channels];
        self.scan_steps(spec, widths, 70, |backend, _, batch, x, cache, out| {
            backend.short_conv(&layer, batch, x, cache, out);
        })
    }

    fn causal_conv1d(&mut self, shape: Conv1dShape) -> Result<()> {
        let layer = CausalConv1d {
            cache_layer: LAYER,
            shape,
            weight: self.vector(shape.kernel_size * shape.channels, 0.3)?,
            bias: Some(self.vector(shape.channels, 0.0)?),
        };
        let spec = StateSpec::CausalConv1d(shape);
        self.scan_steps(
            spec,
            [shape.channels; 2],
            70,
            |backend, _, batch, x, cache, out| {
                backend.causal_conv1d(&layer, batch, x, cache, out);
            },
        )
    }
}
