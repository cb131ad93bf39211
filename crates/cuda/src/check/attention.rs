//! The cases for attention.

use std::sync::Arc;

use ops::{
    Attention, AttentionOptions, AttentionSpec, Backend, Batch, CacheSpec, Heads, KvCacheDtype,
    KvScales, KvSource, LayerCacheSpec, NormKind, QueryScale, Result, Selection, Slice,
};

use super::harness::{Harness, rope};

impl<B: Backend> Harness<'_, B> {
    pub fn attention(&mut self, dim: usize, dtype: KvCacheDtype, is_mla: bool) -> Result<()> {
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
            &CacheSpec::whole(&[full, sliding, full, sliding], dtype),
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
        self.attention_options(dim, dtype, is_mla)
    }

    /// Sparse attention, scaled queries, and norms after RoPE or MLA without RoPE.
    fn attention_options(&mut self, dim: usize, dtype: KvCacheDtype, is_mla: bool) -> Result<()> {
        let heads = Heads {
            query: 4,
            kv: 1,
            dim,
        };
        let layer = LayerCacheSpec::Attention(AttentionSpec {
            heads,
            window: None,
            is_mla,
        });
        let mut cache = self
            .backend
            .alloc_cache(&CacheSpec::whole(&[layer], dtype), 2)?;
        let selection = Selection {
            groups: 2,
            len: 12,
            block_size: 3,
        };
        let mut attention = Attention {
            options: AttentionOptions {
                query_scale: Some(QueryScale {
                    beta: 0.7,
                    period: 20,
                    offset: 1,
                }),
                norms_after_rope: !is_mla,
                selection: Some(selection),
                ..AttentionOptions::default()
            },
            ..Attention::new(0, heads, 1.0 / (dim as f32).sqrt())
        };
        if is_mla {
            attention.kv_source = KvSource::Mla;
            attention.k_norm = Some(self.norm(NormKind::Rms, dim - dim / 4)?);
        } else {
            attention.k_norm = Some(self.norm(NormKind::Rms, dim)?);
        }

        let block_tables = Arc::new(vec![vec![1, 0]]);
        let batch = |slices: &[(usize, usize)]| Batch {
            slices: slices
                .iter()
                .map(|&(start, len)| Slice::causal(start, len, Arc::clone(&block_tables)))
                .collect(),
            ..Batch::default()
        };
        let mut cos_sin = self.backend.alloc_tensor(64, dim)?;
        let mut cache_kv = |harness: &mut Self, batch: &Batch| {
            let mut qkv = harness.random(batch.row_count(), heads.value_column(heads.kv))?;
            let backend = &mut *harness.backend;
            backend.rope_cos_sin(&rope((dim / 2).max(1)), batch, &mut cos_sin);
            let cos_sin = (!is_mla && dim > 1).then_some(&cos_sin);
            backend.rope_and_cache_kv(&attention, batch, cos_sin, &mut qkv, &mut cache);
            ops::Result::<_>::Ok(qkv)
        };
        let _context = cache_kv(self, &batch(&[(0, 55)]))?;
        // The first token is dense. The others' last blocks are cut short by their positions.
        let batch = batch(&[(7, 1), (55, 2)]);
        let qkv = cache_kv(self, &batch)?;
        let mut blocks = Vec::new();
        for list in 0..3 * selection.groups {
            // Lists of 12 blocks fill more than one page, and the others end in -1.
            let len = selection.len - list % 2 * 7;
            let earlier = (0..18).filter(|block| (block + list) % 3 > 0).take(len - 1);
            blocks.extend(earlier.chain([18]).map(|block| block as f32));
            blocks.resize((list + 1) * selection.len, -1.0);
        }
        let selected = self.tensor_from(selection.width(), &blocks)?;
        let mut out = self.backend.alloc_tensor(3, heads.query * dim)?;
        self.backend
            .attention(&attention, &batch, &qkv, Some(&selected), &cache, &mut out);
        self.record(&out);
        Ok(())
    }
}
