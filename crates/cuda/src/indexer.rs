//! What comes before sparse attention: caching an indexer's keys, and selecting among them.

use ops::{BLOCK_TOKENS, Batch, Compressor, IndexScoring, Indexer, error};

use crate::Cuda;
use crate::attention::BatchKey;
use crate::kv_cache::Cache;
use crate::memory::{Tensor, address_of};
use crate::params::{
    Address, CompressParams, EntriesView, INDEX_THREADS, IndexerParams, NormParams, TokenContext,
    WARP_ENTRIES,
};
use crate::queue::Section;

/// Room for scores grows in powers of two from this, so that a CUDA graph outlasts many steps.
const MIN_SCORES: usize = 1024;

impl Cuda {
    /// Stages each row's [`TokenContext`], unless an earlier layer has.
    fn token_contexts(&mut self, batch: &Batch, cache: &Cache, group: usize) -> Address {
        let mut staged = self.token_contexts.iter();
        if let Some(&(_, address)) = staged.find(|(key, _)| key.matches(batch, cache, group)) {
            return address;
        }
        let window = cache.spec.groups.windows[group].unwrap_or(usize::MAX);
        let mut contexts = Vec::new();
        for slice in &batch.slices {
            let end = slice.start + slice.len;
            let first_page = (slice.start + 1).saturating_sub(window) / BLOCK_TOKENS;
            let blocks = &slice.block_tables[group][first_page..end.div_ceil(BLOCK_TOKENS)];
            let block_table = self.queue.stage(Section::Indirect, blocks);
            contexts.extend((slice.start..end).map(|position| TokenContext {
                block_table,
                first_page: first_page as u32,
                position: position as u32,
            }));
        }
        let address = self.queue.stage(Section::Direct, &contexts);
        self.token_contexts
            .push((BatchKey::new(batch, cache, group), address));
        address
    }

    fn entries_view(&mut self, layer: usize, batch: &Batch, cache: &Cache) -> EntriesView {
        let entries = cache.spec.entries(layer);
        EntriesView {
            tokens: self.token_contexts(batch, cache, entries.group),
            base: cache.region.address + entries.offset as u64,
            block_bytes: cache.spec.block_bytes as u64,
            entry_bytes: entries.spec.entry_bytes() as u32,
            tokens_per_entry: entries.spec.tokens_per_entry as u32,
        }
    }

    pub(crate) fn launch_compress(
        &mut self,
        compressor: &Compressor<Self>,
        batch: &Batch,
        x: &Tensor,
        cache: &Cache,
    ) {
        let kernels = cache.indexer_kernels(compressor.cache_layer);
        let mut params = CompressParams {
            x: x.view(),
            entries: self.entries_view(compressor.cache_layer, batch, cache),
            norm: NormParams::new(compressor.norm.as_ref()),
            columns: x.columns as u32,
            ..CompressParams::default()
        };
        if let Some(rope) = &compressor.rope {
            let run = params.entries.tokens_per_entry as usize;
            let run_starts = batch
                .rows()
                .map(|(slice, position)| (slice, [(position / run * run) as u32; 3]));
            params.rope = self.stage_rope(rope, run_starts);
        }
        if let Some(pooling) = &compressor.pooling {
            params.window = self.entries_view(pooling.window_layer, batch, cache);
            params.position_bias = address_of(pooling.position_bias.as_ref());
            self.queue
                .launch(kernels.keep_in_window, [x.rows, 1, 1], params);
        }
        self.queue.launch(kernels.compress, [x.rows, 1, 1], params);
    }

    /// Takes as many rows at a time as the scratch has room for their scores.
    pub(crate) fn launch_select_keys(
        &mut self,
        indexer: &Indexer,
        batch: &Batch,
        queries: &Tensor,
        weights: Option<&Tensor>,
        cache: &Cache,
        out: &mut Tensor,
    ) {
        let kernels = cache.indexer_kernels(indexer.cache_layer);
        let entries = self.entries_view(indexer.cache_layer, batch, cache);
        let selection = indexer.selection(entries.tokens_per_entry as usize);
        let out = out.reshape(queries.rows, selection.width(), false);
        let ends = batch.slices.iter().map(|slice| slice.start + slice.len);
        let max_blocks = ends.max().unwrap_or(0).div_ceil(selection.block_size);
        let score_stride = max_blocks.next_power_of_two().max(MIN_SCORES);
        let max_rows = self.scratch.shared.bytes / (4 * selection.groups * score_stride);
        if max_rows == 0 {
            self.queue.fail(error!(
                "step-too-large",
                "the indexer's scores for one token do not fit; lower --max-model-len, or raise \
                 --max-num-batched-tokens"
            ));
            return;
        }
        let mut params = IndexerParams {
            entries,
            scores: self.scratch.shared.address,
            score_stride: score_stride as u32,
            num_heads: indexer.num_heads as u32,
            groups: selection.groups as u32,
            top_k: indexer.top_k as u32,
            block_entries: 1,
            ..IndexerParams::default()
        };
        let (score_kernel, warps) = match indexer.scoring {
            IndexScoring::Lightning { selects_tail } => {
                params.selects_tail = selects_tail.into();
                (
                    kernels.lightning_scores,
                    score_stride / WARP_ENTRIES as usize,
                )
            }
            IndexScoring::BlockMax {
                block_size,
                local_blocks,
            } => {
                params.block_entries = block_size as u32;
                params.local_blocks = local_blocks.min(score_stride) as u32;
                (kernels.block_max_scores, max_blocks.next_power_of_two())
            }
        };
        let blocks = (32 * warps).div_ceil(INDEX_THREADS as usize);
        for first in (0..queries.rows).step_by(max_rows) {
            let rows = max_rows.min(queries.rows - first);
            params.entries.tokens = entries.tokens + (first * size_of::<TokenContext>()) as u64;
            params.queries = queries.view().skip_rows(first);
            params.out = out.skip_rows(first);
            if let Some(weights) = weights {
                params.weights = weights.view().skip_rows(first);
            }
            if max_blocks > indexer.top_k {
                self.queue.launch(score_kernel, [blocks, rows, 1], params);
            }
            self.queue
                .launch(kernels.select_blocks, [selection.groups, rows, 1], params);
        }
    }
}
