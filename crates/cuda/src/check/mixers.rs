//! The cases for attention and for recurrent layers.

use std::sync::Arc;

use ops::{
    Attention, AttentionSpec, Backend, Batch, CacheSpec, Float, GatedDeltaHeads, GatedDeltaNet,
    Heads, KvScales, KvSource, LayerCacheSpec, NormKind, Result, Slice, State, StateSpec, States,
};

use super::harness::{Harness, rope};

impl<B: Backend> Harness<'_, B> {
    pub fn attention(&mut self, dim: usize, float: Float, is_mla: bool) -> Result<()> {
        let heads = Heads {
            query: 6,
            kv: 2,
            dim,
        };
        let kv_source = if is_mla { KvSource::Mla } else { KvSource::Own };
        let [full, sliding] = [None, Some(40)].map(|window| {
            LayerCacheSpec::Attention(AttentionSpec {
                heads,
                window,
                is_mla,
            })
        });
        let mut cache = self.backend.alloc_cache(
            &CacheSpec::whole(&[full, sliding, full, sliding], float),
            16,
        )?;
        let scale = 2.0 / (dim as f32).sqrt();
        let rope_dim = dim / 4 * 2;
        let plain = Attention {
            kv_source,
            ..Attention::new(2, heads, 2.0 * scale)
        };
        let mut windowed = Attention {
            kv_source,
            soft_cap: Some(2.0),
            ..Attention::new(1, heads, scale)
        };
        if is_mla {
            windowed.k_norm = Some(self.norm(NormKind::Rms, dim - rope_dim)?);
        } else {
            windowed.q_norm = Some(self.norm(NormKind::GemmaRms, dim)?);
            windowed.k_norm = Some(self.norm(NormKind::Rms, dim)?);
            windowed.v_norm = Some(self.norm(NormKind::Rms, dim)?);
            windowed.kv_scales = Some(KvScales {
                k_scale: self.vector(1, 0.5)?,
                v_scale: self.vector(1, 2.0)?,
            });
        }
        let shared = Attention {
            kv_source: KvSource::Shared,
            sinks: Some(self.vector(heads.query, 2.0)?),
            ..Attention::new(1, heads, scale)
        };

        let block_tables = [&[5, 2, 7, 0][..], &[3], &[6, 1]].map(|blocks| {
            Arc::new(
                [0, 8]
                    .map(|shift| blocks.iter().map(|block| block + shift).collect())
                    .to_vec(),
            )
        });
        let slice = |sequence: usize, start, len| {
            Slice::causal(start, len, Arc::clone(&block_tables[sequence]))
        };
        // Prefills, a bidirectional slice, a later prefill chunk, draft tokens and decodes.
        let steps = [
            vec![
                slice(0, 0, 61),
                slice(1, 0, 5),
                Slice {
                    bidirectional_len: Some(35),
                    ..slice(2, 0, 35)
                },
            ],
            vec![slice(1, 5, 7), slice(0, 61, 50)],
            vec![slice(0, 111, 1), slice(1, 12, 1)],
        ];
        let mut cos_sin = self.backend.alloc_tensor(128, dim)?;
        let mut out = self.backend.alloc_tensor(128, heads.query * dim)?;
        for (step, slices) in steps.iter().enumerate() {
            let layers: &[_] = if step == 0 {
                &[&plain, &windowed]
            } else {
                &[&plain, &windowed, &shared]
            };
            for &attention in layers {
                let is_plain = attention.cache_layer == plain.cache_layer;
                let slices = slices
                    .iter()
                    .filter(|slice| slice.bidirectional_len.is_none() || is_plain)
                    .cloned()
                    .collect();
                let batch = Batch {
                    slices,
                    ..Batch::default()
                };
                let pairs = if is_plain { dim / 2 } else { rope_dim / 2 };
                let mut qkv = self.random(batch.row_count(), heads.value_column(heads.kv))?;
                self.backend
                    .rope_cos_sin(&rope(pairs.max(1)), &batch, &mut cos_sin);
                self.backend.rope_and_cache_kv(
                    attention,
                    &batch,
                    (pairs > 0).then_some(&cos_sin),
                    &mut qkv,
                    &mut cache,
                );
                self.backend
                    .attention(attention, &batch, &qkv, None, &cache, &mut out);
                self.record(&out);
            }
        }
        Ok(())
    }

    pub fn gated_delta_net(&mut self, heads: GatedDeltaHeads) -> Result<()> {
        // Another pipeline stage's pages make a block hold three cells, so that a layer starts in
        // the middle of a block.
        let kv = (3 * heads.cell_bytes()).div_ceil(2048);
        let layers = [
            LayerCacheSpec::State(StateSpec::GatedDeltaNet(heads)),
            LayerCacheSpec::State(StateSpec::GatedDeltaNet(heads)),
            LayerCacheSpec::attention(
                Heads {
                    query: kv,
                    kv,
                    dim: 16,
                },
                None,
            ),
        ];
        let spec = CacheSpec::new(&layers, 0..2, self.backend.rank(), Float::Bf16);
        let blocks = spec.groups.state_blocks;
        let columns = heads.columns();
        let mut cache = self.backend.alloc_cache(&spec, 4 * blocks)?;
        let delta = GatedDeltaNet {
            cache_layer: 1,
            heads,
            conv_weight: self.vector(heads.conv_kernel_size * columns.z, 0.3)?,
            decay_rate: self.vector(heads.value, 0.4)?,
            dt_bias: self.vector(heads.value, 0.0)?,
            norm: self.norm(NormKind::Rms, heads.value_dim)?,
            gates: ops::DeltaGates::default(),
        };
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
        // Two prefills, one of which saves a state checkpoint. Then one continues, and a third
        // starts from the checkpoint.
        let steps = [
            vec![slice(None, &[(5, 1), (9, 0)]), slice(None, &[(2, 2)])],
            vec![slice(Some(2), &[(1, 2)]), slice(Some(1), &[(3, 3)])],
        ];
        let mut out = self
            .backend
            .alloc_tensor(16, heads.value * heads.value_dim)?;
        for slices in steps {
            let batch = Batch {
                slices,
                ..Batch::default()
            };
            let projected = self.random(batch.row_count(), columns.width)?;
            self.backend
                .gated_delta_net(&delta, &batch, &projected, &mut cache, &mut out);
            self.record(&out);
        }
        Ok(())
    }
}
