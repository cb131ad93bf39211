//! Attention to selected blocks of positions, or to a sliding window and compressed entries.

use ops::{
    Attention, AttentionSpec, Backend, Heads, KvCacheDtype, KvSource, LayerCacheSpec, Selection,
};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::{Cpu, Level};

use super::{ATTENTION_LAYER, ENTRY_LAYER, KnownEntries, chunk_sizes, dims, rows};
use crate::attention::{for_mla, kv_cache_dtypes, qkv_values, tolerance};
use crate::sequence::Sequence;
use crate::{MAX_ROWS, assert_close, cases, cpu, dot, download, softmax, tensor, widen};

#[derive(Clone, Copy, Debug)]
struct Case {
    heads: Heads,
    len: usize,
    /// With one, blocks are compressed entries, and are seen besides it.
    window: Option<usize>,
    block_size: usize,
    selection: Option<Selection>,
    is_mla: bool,
    dtype: KvCacheDtype,
    seed: u64,
}

prop_compose! {
    fn case()(
        kv in 1..3usize,
        queries_per_kv in select(vec![1, 3]),
        dim in dims(),
        len in prop_oneof![2 => 1..150usize, 1 => 300..450usize],
        window in select(vec![None, None, Some(5), Some(40)]),
        block_size in select(vec![1, 1, 3, 4, 32, 64]),
        // The most make more than one partition.
        selected_keys in select(vec![2usize, 20, 70, 280]),
        dtype in kv_cache_dtypes(),
        seed: u64,
    ) -> Case {
        let heads = Heads { query: kv * queries_per_kv, kv, dim };
        let groups = [1, kv, heads.query][seed as usize % 3];
        let selection = Selection { groups, len: selected_keys.div_ceil(block_size), block_size };
        let is_mla = window.is_some() || seed % 7 < 2;
        Case {
            heads,
            len,
            window,
            block_size,
            selection: (window.is_none() || seed % 5 < 3).then_some(selection),
            is_mla,
            dtype: if is_mla { for_mla(dtype) } else { dtype },
            seed,
        }
    }
}

impl Case {
    fn width(&self) -> usize {
        self.heads.value_column(self.heads.kv)
    }

    fn scale(&self) -> f32 {
        5.0 / (self.heads.dim as f32).sqrt()
    }

    fn qkv(&self) -> Vec<f32> {
        qkv_values(self.len, self.heads, self.dtype, self.seed)
    }

    fn entries(&self) -> KnownEntries {
        KnownEntries::new(self.len, self.heads.dim, self.block_size, !self.seed)
    }

    /// The blocks that a group of a token's heads sees, chosen at random.
    fn blocks(&self, position: usize, group: usize) -> Vec<usize> {
        let count = match self.window {
            Some(_) => (position + 1) / self.block_size,
            None => position / self.block_size + 1,
        };
        let mut random = fastrand::Rng::with_seed(self.seed ^ (position * 8 + group) as u64);
        let len = self.selection.map_or(count, |selection| selection.len);
        let mut blocks = random.choose_multiple(0..count, len);
        blocks.sort_unstable();
        blocks
    }

    /// As an indexer gives them.
    fn selected(&self, selection: Selection) -> Vec<f32> {
        let mut indices = Vec::new();
        for position in 0..self.len {
            for group in 0..selection.groups {
                let end = indices.len() + selection.len;
                indices.extend(
                    self.blocks(position, group)
                        .iter()
                        .map(|&block| block as f32),
                );
                indices.resize(end, -1.0);
            }
        }
        indices
    }

    fn attention(&self) -> Attention<Cpu> {
        let mut attention = Attention::new(ATTENTION_LAYER, self.heads, self.scale());
        attention.compressed_layer = self.window.map(|_| ENTRY_LAYER);
        attention.options.selection = self.selection;
        if self.is_mla {
            attention.kv_source = KvSource::Mla;
        }
        attention
    }

    fn run(&self, selected: &[f32], level: Level, threads: usize, chunk_size: usize) -> Vec<f32> {
        let entries = self.entries();
        let attention = self.attention();
        let values = self.qkv();
        let mut layers = entries.layers();
        layers.push(LayerCacheSpec::Attention(AttentionSpec {
            heads: self.heads,
            window: self.window,
            is_mla: self.is_mla,
        }));
        let cpu = &mut cpu(level, threads);
        let mut sequence = Sequence::new(cpu, &layers, self.dtype, self.len);
        let mut out = tensor(cpu, self.heads.query * self.heads.dim, &[]);
        let mut outputs = Vec::new();
        for (positions, batch) in sequence.chunks(chunk_size) {
            let cache = &mut sequence.cache;
            let x = entries.inputs(cpu, &positions);
            let mut qkv = rows(cpu, &values, self.width(), &positions);
            let selection = self
                .selection
                .map(|selection| rows(cpu, selected, selection.width(), &positions));
            cpu.compress(&entries.compressor(), &batch, &x, cache);
            cpu.rope_and_cache_kv(&attention, &batch, None, &mut qkv, cache);
            cpu.attention(
                &attention,
                &batch,
                &qkv,
                selection.as_ref(),
                cache,
                &mut out,
            );
            outputs.extend(download(cpu, &out));
        }
        outputs
    }

    fn expected(&self) -> Vec<f64> {
        let qkv = widen(&self.qkv());
        let entries = widen(&self.entries().values);
        let mut out = Vec::new();
        for position in 0..self.len {
            for head in 0..self.heads.query {
                out.extend(self.expected_head(&qkv, &entries, position, head));
            }
        }
        out
    }

    fn expected_head(
        &self,
        qkv: &[f64],
        entries: &[f64],
        position: usize,
        head: usize,
    ) -> Vec<f64> {
        let Self {
            heads, block_size, ..
        } = *self;
        let vector =
            |position: usize, column: usize| &qkv[position * self.width() + column..][..heads.dim];
        let kv_head = head / heads.queries_per_kv();
        let key_and_value = |position: usize| {
            let key = vector(position, heads.key_column(kv_head));
            let value = vector(position, heads.value_column(kv_head));
            (key, if self.is_mla { key } else { value })
        };
        let groups = self.selection.map_or(1, |selection| selection.groups);
        let blocks = self.blocks(position, head * groups / heads.query);
        let seen: Vec<_> = match self.window {
            Some(window) => {
                let entries = blocks
                    .iter()
                    .map(|block| &entries[block * heads.dim..][..heads.dim]);
                ((position + 1).saturating_sub(window)..=position)
                    .map(key_and_value)
                    .chain(entries.map(|entry| (entry, entry)))
                    .collect()
            }
            None => blocks
                .iter()
                .flat_map(|block| block * block_size..(block + 1) * block_size)
                .filter(|&other| other <= position)
                .map(key_and_value)
                .collect(),
        };
        let query = vector(position, head * heads.dim);
        let scores: Vec<f64> = seen
            .iter()
            .map(|(key, _)| dot(query, key) * f64::from(self.scale()))
            .collect();
        let mut sums = vec![0.0; heads.dim];
        for (weight, (_, value)) in softmax(&scores).iter().zip(seen) {
            for (sum, value) in sums.iter_mut().zip(value) {
                *sum += weight * value;
            }
        }
        sums
    }
}

proptest! {
    #![proptest_config(cases(70))]

    #[test]
    fn sparse_attention_matches_its_definition_and_chunks_change_no_bit(
        case in case(), chunk_size in chunk_sizes(), threads in 1..5usize,
    ) {
        let expected = case.expected();
        let selected = case.selection.map_or_else(Vec::new, |selection| case.selected(selection));
        for level in Level::available() {
            let whole = case.run(&selected, level, 1, MAX_ROWS);
            assert_close(level, &whole, &expected, tolerance(level, case.dtype));
            prop_assert!(case.run(&selected, level, threads, chunk_size) == whole, "{level:?}");
        }
    }
}
