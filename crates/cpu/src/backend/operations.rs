//! The operations of a forward pass. Each has finished when it returns.

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::cast_slice_mut;
use ops::{
    Addend, Attention, Backend, Batch, CausalConv1d, ColumnNorm, Compressor, Device, GatedDeltaNet,
    HeadRotation, Indexer, LinearInput, Mamba, Mamba2, MambaInputs, Moe, MoeWorkspace, NgramHash,
    Norm, Result, Rope, RowwiseOp, SamplerOutput, SamplingMetadata, ShortConv, StreamMix,
};

use super::Cpu;
use crate::attention::PagedAttention;
use crate::cache::CpuCache;
use crate::gemm::{CpuLinear, GemmGroup, GemmInput};
use crate::level::with_simd;
use crate::recurrent::MambaScan;
use crate::simd::LANES;
use crate::tensor::CpuTensor;
use crate::{ngram, rowwise, rowwise_ops, sampler, sparse, streams, trace};

impl Backend for Cpu {
    fn upload(&mut self, values: &[f32], columns: usize, out: &mut CpuTensor) {
        out.fill(columns, values);
    }

    fn download(&mut self, x: &CpuTensor, values: &mut Vec<f32>) {
        for row in 0..x.rows {
            values.extend(x.row(row));
        }
    }

    fn embed(&mut self, table: &CpuLinear, ids: &[u32], scale: f32, out: &mut CpuTensor) {
        let table = &table.parts[0];
        let local_ids = table.columns();
        let columns = table.weight.layout.spec.inputs;
        let is_local = |row: usize| local_ids.contains(&(ids[row] as usize));
        out.reshape(ids.len(), columns);
        self.for_each_row(out, 0, |row, values, _| {
            if is_local(row) {
                let embedding = table.weight.unpack_row(ids[row] as usize - local_ids.start);
                embedding.dequantize_row(0, values);
                for value in values {
                    *value *= scale;
                }
            }
        });
        self.all_gather(out, |row| if is_local(row) { 0..columns } else { 0..0 });
    }

    fn embed_ngrams(
        &mut self,
        table: &CpuLinear,
        hash: &NgramHash<Vec<f32>>,
        batch: &Batch,
        cache: &mut CpuCache,
        out: &mut CpuTensor,
    ) {
        let ids = ngram::table_rows(hash, batch, cache);
        let head_dim = table.parts[0].weight.layout.spec.inputs;
        out.reshape(ids.len(), hash.head_sizes.len() * head_dim);
        self.for_each_row(out, 0, |row, values, _| {
            ngram::look_up(table, &ids[row], values)
        });
        // A token's ids rise from head to head, so those of this rank's shard are neighbours.
        let local_ids = table.local_columns();
        let first_column = |row: usize, id: usize| {
            ids[row].partition_point(|&other| (other as usize) < id) * head_dim
        };
        self.all_gather(out, |row| {
            first_column(row, local_ids.start)..first_column(row, local_ids.end)
        });
    }

    fn select_rows(&mut self, x: &CpuTensor, rows: &[u32], out: &mut CpuTensor) {
        self.select_columns(x, Some(rows), 0..x.columns, out);
    }

    fn select_columns(
        &mut self,
        x: &CpuTensor,
        rows: Option<&[u32]>,
        columns: Range<usize>,
        out: &mut CpuTensor,
    ) {
        out.reshape(rows.map_or(x.rows, <[u32]>::len), columns.len());
        self.for_each_row(out, 0, |row, values, _| {
            let source = rows.map_or(row, |rows| rows[row] as usize);
            values.copy_from_slice(&x.row(source)[columns.clone()]);
        });
    }

    fn scatter_rows(&mut self, from: &CpuTensor, pairs: &[(u32, u32)], to: &mut CpuTensor) {
        let ends = pairs.iter().map(|&(_, row)| row as usize + 1);
        to.reshape(ends.fold(to.rows, usize::max), from.columns);
        for &(source, row) in pairs {
            to.row_mut(row as usize)
                .copy_from_slice(from.row(source as usize));
        }
    }

    fn norm(&mut self, x: &CpuTensor, norm: &Norm<Self>, count: usize, out: &mut CpuTensor) {
        let level = self.settings.level;
        out.reshape(x.rows / count, x.columns * count);
        self.for_each_row(out, 0, |row, values, _| {
            for (index, part) in values.chunks_mut(x.columns).enumerate() {
                part.copy_from_slice(x.row(row * count + index));
                with_simd!(level, |s| rowwise::normalize(s, norm, part));
            }
        });
    }

    fn norm_columns(&mut self, x: &mut CpuTensor, norms: &[ColumnNorm<Self>]) {
        let level = self.settings.level;
        self.for_each_row(x, 0, |_, values, _| {
            for ColumnNorm { columns, norm } in norms {
                let part = &mut values[columns.clone()];
                with_simd!(level, |s| rowwise::normalize(s, norm, part));
            }
        });
    }

    fn linear(
        &mut self,
        x: &CpuTensor,
        norm: Option<&Norm<Self>>,
        linear: &CpuLinear,
        columns: usize,
        out: &mut CpuTensor,
    ) {
        let rows = 0..x.rows;
        let groups = [GemmGroup { linear, rows }];
        self.grouped_linear(GemmInput::all_rows(x, norm), &groups, None, columns, out);
    }

    fn linear_with_addend(
        &mut self,
        x: &CpuTensor,
        norm: Option<&Norm<Self>>,
        linear: &CpuLinear,
        addend: Addend<CpuTensor>,
        columns: usize,
        out: &mut CpuTensor,
    ) {
        let rows = 0..x.rows;
        let groups = [GemmGroup { linear, rows }];
        let input = GemmInput::all_rows(x, norm);
        self.grouped_linear(input, &groups, Some(&addend), columns, out);
    }

    fn add(&mut self, x: &mut CpuTensor, update: &CpuTensor, norm: Option<&Norm<Self>>) {
        let level = self.settings.level;
        self.for_each_row(x, update.columns.div_ceil(LANES), |row, values, scratch| {
            with_simd!(level, |s| {
                let mut update = update.row(row);
                if let Some(norm) = norm {
                    let normed = &mut scratch[..update.len()];
                    normed.copy_from_slice(update);
                    rowwise::normalize(s, norm, normed);
                    update = normed;
                }
                rowwise::add(values, update, 1.0);
            });
        });
    }

    fn scale(&mut self, x: &mut CpuTensor, factor: &Vec<f32>) {
        self.for_each_row(x, 0, |_, values, _| {
            for value in values {
                *value *= factor[0];
            }
        });
    }

    fn rowwise(&mut self, op: &RowwiseOp<Vec<f32>>, other: Option<&CpuTensor>, x: &mut CpuTensor) {
        let level = self.settings.level;
        self.for_each_row(x, 0, |row, values, _| {
            let other = other.map_or(&[][..], |other| other.row(row));
            with_simd!(level, |s| rowwise_ops::apply(s, op, other, values));
        });
    }

    fn mix_streams(
        &mut self,
        mix: &StreamMix<Vec<f32>>,
        x: &CpuTensor,
        weights: Option<&CpuTensor>,
        out: &mut CpuTensor,
    ) {
        let level = self.settings.level;
        out.reshape(x.rows, x.columns / mix.inputs * mix.outputs);
        self.for_each_row(out, 0, |row, values, _| {
            let weights = weights.map_or(&[][..], |weights| weights.row(row));
            with_simd!(level, |s| streams::mix(s, mix, x.row(row), weights, values));
        });
    }

    fn rope_cos_sin(&mut self, rope: &Rope, batch: &Batch, out: &mut CpuTensor) {
        out.reshape(batch.row_count(), 2 * rope.inv_freq.len());
        let rows: Vec<_> = batch.rows().collect();
        self.for_each_row(out, 0, |row, cos_sin, _| {
            let (slice, position) = rows[row];
            let mrope_positions = batch.mrope_positions.get(row).copied();
            let positions = mrope_positions.unwrap_or([position as u32; 3]);
            rope.cos_sin(positions, slice.rope_length, cos_sin);
        });
    }

    fn rotate_heads(&mut self, rotation: HeadRotation, cos_sin: &CpuTensor, x: &mut CpuTensor) {
        let direction = if rotation.is_inverse { -1.0 } else { 1.0 };
        self.for_each_row(x, 0, |row, values, _| {
            for head in values.chunks_exact_mut(rotation.head_dim) {
                rowwise::apply_rope(head, cos_sin.row(row), rotation.style, direction);
            }
        });
    }

    fn compress(
        &mut self,
        compressor: &Compressor<Self>,
        batch: &Batch,
        x: &CpuTensor,
        cache: &mut CpuCache,
    ) {
        sparse::compress(&mut self.workers, compressor, batch, x, cache);
    }

    fn select_keys(
        &mut self,
        indexer: &Indexer,
        batch: &Batch,
        queries: &CpuTensor,
        weights: Option<&CpuTensor>,
        cache: &CpuCache,
        out: &mut CpuTensor,
    ) {
        sparse::select_keys(
            &mut self.workers,
            indexer,
            batch,
            queries,
            weights,
            cache,
            out,
        );
    }

    fn rope_and_cache_kv(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        cos_sin: Option<&CpuTensor>,
        qkv: &mut CpuTensor,
        cache: &mut CpuCache,
    ) {
        let layer = PagedAttention::new(attention, cache, self.rank());
        layer.rope_and_cache_kv(&mut self.workers, batch, cos_sin, qkv);
        trace::describe_rowwise(qkv.rows * qkv.columns);
    }

    fn attention(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        qkv: &CpuTensor,
        selection: Option<&CpuTensor>,
        cache: &CpuCache,
        out: &mut CpuTensor,
    ) {
        out.reshape(qkv.rows, attention.heads.query * attention.v_head_dim());
        let layer = PagedAttention::new(attention, cache, self.rank());
        self.reserve_simulated_partials();
        let partials = &mut self.attention_partials;
        let columns = layer.attend(&mut self.workers, batch, qkv, selection, partials, out);
        trace::describe_attention(attention, batch, qkv, cache);
        self.all_gather(out, |_| columns.clone());
    }

    fn gated_delta_net(
        &mut self,
        layer: &GatedDeltaNet<Self>,
        batch: &Batch,
        projected: &CpuTensor,
        cache: &mut CpuCache,
        out: &mut CpuTensor,
    ) {
        self.recurrent(layer, batch, projected, cache, out);
    }

    fn mamba2(
        &mut self,
        layer: &Mamba2<Self>,
        batch: &Batch,
        projected: &CpuTensor,
        cache: &mut CpuCache,
        out: &mut CpuTensor,
    ) {
        self.recurrent(layer, batch, projected, cache, out);
    }

    fn mamba(
        &mut self,
        layer: &Mamba<Self>,
        batch: &Batch,
        inputs: MambaInputs<CpuTensor>,
        cache: &mut CpuCache,
        out: &mut CpuTensor,
    ) {
        let MambaInputs { x, dt, bc } = inputs;
        self.recurrent(&MambaScan { layer, dt, bc }, batch, x, cache, out);
    }

    fn causal_conv1d(
        &mut self,
        layer: &CausalConv1d<Self>,
        batch: &Batch,
        x: &CpuTensor,
        cache: &mut CpuCache,
        out: &mut CpuTensor,
    ) {
        self.recurrent(layer, batch, x, cache, out);
    }

    fn short_conv(
        &mut self,
        layer: &ShortConv<Self>,
        batch: &Batch,
        projected: &CpuTensor,
        cache: &mut CpuCache,
        out: &mut CpuTensor,
    ) {
        self.recurrent(layer, batch, projected, cache, out);
    }

    fn moe(
        &mut self,
        moe: &Moe<Self>,
        tokens: &[u32],
        router_input: LinearInput<Self>,
        expert_input: LinearInput<Self>,
        workspace: MoeWorkspace<CpuTensor>,
        out: &mut CpuTensor,
    ) {
        self.fused_moe(moe, tokens, router_input, expert_input, workspace, out);
    }

    fn sample(&mut self, logits: &mut CpuTensor, metadata: &[SamplingMetadata]) {
        let level = self.settings.level;
        let vocab_size = logits.columns;
        let logits = logits.shared_rows();
        let outputs: Vec<_> = metadata.iter().map(|_| OnceLock::new()).collect();
        let scratch_lines = sampler::scratch_lines(vocab_size);
        self.workers
            .for_each(metadata.len(), scratch_lines, |index, scratch| {
                // SAFETY: each row is given to one task, and rows are padded to whole vectors.
                let row = unsafe { logits.slice(index, 0, vocab_size.next_multiple_of(LANES)) };
                row[vocab_size..].fill(f32::NEG_INFINITY);
                let row = cast_slice_mut(row);
                let metadata = &metadata[index];
                let output = with_simd!(level, |s| sampler::sample(s, row, metadata, scratch));
                outputs[index].get_or_init(|| output);
            });
        trace::describe_rowwise(metadata.len() * vocab_size);
        for output in outputs {
            self.sampler_outputs.push(output.into_inner().flatten());
        }
    }

    fn read_blocks(&mut self, cache: &CpuCache, blocks: &[u32]) -> Result<Vec<u8>> {
        let blocks: Vec<_> = blocks.iter().map(|&block| cache.block(block)).collect();
        Ok(blocks.concat())
    }

    fn write_blocks(&mut self, cache: &mut CpuCache, blocks: &[u32], bytes: &[u8]) -> Result<()> {
        for (&block, bytes) in blocks.iter().zip(bytes.chunks(cache.spec.block_bytes)) {
            cache.block_mut(block).copy_from_slice(bytes);
        }
        Ok(())
    }

    fn submit(&mut self) -> Result<()> {
        match &self.settings.peers {
            Some(peers) => peers.group.check(),
            None => Ok(()),
        }
    }

    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        Ok(std::mem::take(&mut self.sampler_outputs))
    }
}
