//! `Backend` for a GPU. Operations only record commands, so a failure surfaces when a step is
//! submitted or collected.

use std::ops::Range;

use bytemuck::cast_slice;
use ops::{
    Addend, Attention, Backend, Batch, CausalConv1d, ColumnNorm, Compressor, Device, Float,
    GatedDeltaNet, HeadRotation, Indexer, LinearInput, Mamba, Mamba2, MambaInputs, MixWeights, Moe,
    MoeWorkspace, NgramHash, Norm, PENDING, Result, Rope, RowwiseOp, SamplerOutput,
    SamplingMetadata, ShortConv, StreamMix, error,
};

use crate::device::{Cuda, InFlightStep};
use crate::ffi::nccl::Collective;
use crate::gemm::GemmInput;
use crate::kv_cache::Cache;
use crate::linear::Linear;
use crate::memory::{Region, Tensor};
use crate::params::{
    CopyRowsParams, EmbedParams, GateHeadsParams, MixStreamsParams, NormParams, ROW_THREADS, View,
};
use crate::queue::{Command, Section};
use crate::recurrent::Convolution;
use crate::sample::parse_outputs;

impl Cuda {
    fn flush(&mut self) {
        self.queue.flush();
        self.attention_metadata.clear();
        self.token_contexts.clear();
    }

    /// Call this before an operation stages data, since it must not flush half way.
    fn flush_if_needed(&mut self) {
        if self.queue.needs_flush() {
            self.flush();
        }
    }

    /// Runs `work` once the GPU has finished all recorded commands.
    fn when_idle(&mut self, work: impl FnOnce() -> Result<()>) {
        self.flush();
        self.after_submissions(work);
    }

    /// Runs `work` once the GPU has finished all flushed commands.
    fn after_submissions(&mut self, work: impl FnOnce() -> Result<()>) {
        self.queue.attempt(|queue| {
            queue
                .wait_for_submissions(queue.submitted)
                .and_then(|()| work())
        });
    }

    /// For what the plan refuses.
    fn fail_without_kernel(&mut self, operation: &str) {
        self.queue.fail(error!(
            "not-for-this-model",
            "there is no GPU kernel for {operation}; use --device cpu"
        ));
    }

    /// Copies `count` rows. A side that has no row indices is consecutive.
    fn copy_rows(
        &mut self,
        count: usize,
        mut params: CopyRowsParams,
        from_rows: Option<&[u32]>,
        to_rows: Option<&[u32]>,
    ) {
        self.flush_if_needed();
        if let Some(rows) = from_rows {
            params.from_rows = self.queue.stage(Section::Direct, rows);
        }
        if let Some(rows) = to_rows {
            params.to_rows = self.queue.stage(Section::Direct, rows);
        }
        params.rows_per_output = params.rows_per_output.max(1);
        self.queue
            .launch(self.kernels.copy_rows, [count, 1, 1], params);
    }
}

impl Backend for Cuda {
    const STEPS_IN_FLIGHT: usize = 2;

    fn upload(&mut self, values: &[f32], columns: usize, out: &mut Tensor) {
        let view = out.reshape(values.len() / columns, columns, false);
        let context = self.gpu.context;
        let mut padded = vec![0.0; out.rows * view.stride as usize];
        for (to, from) in padded
            .chunks_mut(view.stride as usize)
            .zip(values.chunks(columns))
        {
            to[..columns].copy_from_slice(from);
        }
        self.when_idle(|| context.write(view.values, cast_slice(&padded)));
    }

    fn download(&mut self, x: &Tensor, values: &mut Vec<f32>) {
        let view = x.view();
        let context = self.gpu.context;
        let float = if view.is_bf16 == 0 {
            Float::F32
        } else {
            Float::Bf16
        };
        let row_bytes = view.stride as usize * view.value_bytes();
        let mut bytes = vec![0; x.rows * row_bytes];
        self.when_idle(|| context.read(view.values, &mut bytes));
        for row in bytes.chunks(row_bytes) {
            values.extend(float.decode_all(&row[..x.columns * float.bytes()]));
        }
    }

    fn embed(&mut self, table: &Linear, ids: &[u32], scale: f32, out: &mut Tensor) {
        self.flush_if_needed();
        let out = out.reshape(ids.len(), table.inputs, false);
        let sampled_ids = self.scratch.sampled_ids.address;
        let is_sharded = self.rank().count > 1;
        // Only rank 0 has the tokens that the previous step sampled.
        let last_pending = ids.iter().filter_map(|id| id.checked_sub(PENDING)).max();
        if is_sharded && let Some(last) = last_pending {
            self.queue.push(Command::Collective(Collective::Broadcast {
                buffer: sampled_ids,
                bytes: 4 * (last as usize + 1),
            }));
        }
        let params = EmbedParams {
            out,
            table: table.address,
            ids: self.queue.stage(Section::Direct, ids),
            sampled_ids,
            scale,
            padding: 0,
        };
        self.queue
            .launch(table.passes[0].kernels.embed, [ids.len(), 1, 1], params);
        if is_sharded {
            self.queue.push(Command::Collective(Collective::AllReduce {
                buffer: out.values,
                count: ids.len() * out.stride as usize,
            }));
        }
    }

    fn select_rows(&mut self, x: &Tensor, rows: &[u32], out: &mut Tensor) {
        let to = out.reshape(rows.len(), x.columns, x.view().is_bf16 == 1);
        self.copy_rows(
            rows.len(),
            CopyRowsParams {
                from: x.view(),
                to,
                columns: x.columns as u32,
                ..CopyRowsParams::default()
            },
            Some(rows),
            None,
        );
    }

    fn select_columns(
        &mut self,
        x: &Tensor,
        rows: Option<&[u32]>,
        columns: Range<usize>,
        out: &mut Tensor,
    ) {
        let count = rows.map_or(x.rows, <[u32]>::len);
        let params = CopyRowsParams {
            from: x.view().skip_columns(columns.start),
            to: out.reshape(count, columns.len(), false),
            columns: columns.len() as u32,
            ..CopyRowsParams::default()
        };
        self.copy_rows(count, params, rows, None);
    }

    fn scatter_rows(&mut self, from: &Tensor, pairs: &[(u32, u32)], to: &mut Tensor) {
        let (sources, rows): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let row_count = rows
            .iter()
            .map(|&row| row as usize + 1)
            .fold(to.rows, usize::max);
        let to = to.reshape(row_count, from.columns, false);
        let params = CopyRowsParams {
            from: from.view(),
            to,
            columns: from.columns as u32,
            ..CopyRowsParams::default()
        };
        self.copy_rows(pairs.len(), params, Some(&sources), Some(&rows));
    }

    fn norm(&mut self, x: &Tensor, norm: &Norm<Self>, count: usize, out: &mut Tensor) {
        let to = out.reshape(x.rows / count, x.columns * count, false);
        let columns = x.columns as u32;
        let params = CopyRowsParams {
            from: x.view(),
            to,
            norm: NormParams::new(Some(norm)),
            columns,
            rows_per_output: count as u32,
            ..CopyRowsParams::default()
        };
        self.copy_rows(out.rows * count, params, None, None);
    }

    fn norm_columns(&mut self, x: &mut Tensor, norms: &[ColumnNorm<Self>]) {
        for part in norms {
            // `copy_rows` may work in place: a block synchronizes after it has read its row's
            // statistics, and each thread then rewrites only the values that it reads. Its loads
            // are scalar, so any column may come first.
            let view = x.view().skip_columns(part.columns.start);
            let params = CopyRowsParams {
                from: view,
                to: view,
                norm: NormParams::new(Some(part.norm)),
                columns: part.columns.len() as u32,
                ..CopyRowsParams::default()
            };
            self.copy_rows(x.rows, params, None, None);
        }
    }

    fn linear(
        &mut self,
        x: &Tensor,
        norm: Option<&Norm<Self>>,
        linear: &Linear,
        columns: usize,
        out: &mut Tensor,
    ) {
        self.run_linear(GemmInput::new(x, norm), linear, None, columns, out);
    }

    fn linear_with_addend(
        &mut self,
        x: &Tensor,
        norm: Option<&Norm<Self>>,
        linear: &Linear,
        addend: Addend<Tensor>,
        columns: usize,
        out: &mut Tensor,
    ) {
        self.flush_if_needed();
        self.run_linear(GemmInput::new(x, norm), linear, Some(addend), columns, out);
    }

    fn add(&mut self, x: &mut Tensor, update: &Tensor, norm: Option<&Norm<Self>>) {
        let params = CopyRowsParams {
            from: update.view(),
            to: x.view(),
            norm: NormParams::new(norm),
            columns: x.columns as u32,
            accumulates: 1,
            ..CopyRowsParams::default()
        };
        self.copy_rows(x.rows, params, None, None);
    }

    fn scale(&mut self, x: &mut Tensor, factor: &Region) {
        let params = CopyRowsParams {
            from: x.view(),
            to: x.view(),
            columns: x.columns as u32,
            factor: factor.address,
            ..CopyRowsParams::default()
        };
        self.copy_rows(x.rows, params, None, None);
    }

    fn rope_cos_sin(&mut self, rope: &Rope, batch: &Batch, out: &mut Tensor) {
        self.flush_if_needed();
        self.launch_rope_cos_sin(rope, batch, out);
    }

    fn rope_and_cache_kv(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        cos_sin: Option<&Tensor>,
        qkv: &mut Tensor,
        cache: &mut Cache,
    ) {
        self.flush_if_needed();
        self.launch_rope_and_cache_kv(attention, batch, cos_sin, qkv, cache);
    }

    fn attention(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        qkv: &Tensor,
        selection: Option<&Tensor>,
        cache: &Cache,
        out: &mut Tensor,
    ) {
        let heads = attention.heads;
        let view = out.reshape(qkv.rows, heads.query * heads.dim, true);
        self.launch_attention(attention, batch, qkv.view(), selection, cache, view);
        self.all_gather_heads(out, heads.query);
    }

    fn gated_delta_net(
        &mut self,
        layer: &GatedDeltaNet<Self>,
        batch: &Batch,
        projected: &Tensor,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        self.flush_if_needed();
        self.run_gated_delta_net(layer, batch, projected, cache, out);
    }

    fn mamba2(
        &mut self,
        layer: &Mamba2<Self>,
        batch: &Batch,
        projected: &Tensor,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        self.flush_if_needed();
        self.run_mamba2(layer, batch, projected, cache, out);
    }

    fn mamba(
        &mut self,
        layer: &Mamba<Self>,
        batch: &Batch,
        inputs: MambaInputs<Tensor>,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        self.flush_if_needed();
        self.run_mamba(layer, batch, inputs, cache, out);
    }

    fn causal_conv1d(
        &mut self,
        layer: &CausalConv1d<Self>,
        batch: &Batch,
        x: &Tensor,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        let conv = Convolution {
            cache_layer: layer.cache_layer,
            channels: layer.shape.channels,
            history: layer.shape.history(),
            weight: &layer.weight,
            bias: layer.bias.as_ref(),
        };
        self.flush_if_needed();
        self.run_conv1d(&conv, batch, x, cache, out);
    }

    fn short_conv(
        &mut self,
        layer: &ShortConv<Self>,
        batch: &Batch,
        projected: &Tensor,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        let conv = Convolution {
            cache_layer: layer.cache_layer,
            channels: layer.shape.channels,
            history: layer.shape.conv_kernel_size - 1,
            weight: &layer.conv_weight,
            bias: layer.conv_bias.as_ref(),
        };
        self.flush_if_needed();
        self.run_conv1d(&conv, batch, projected, cache, out);
    }

    fn embed_ngrams(
        &mut self,
        _table: &Linear,
        _hash: &NgramHash<Region>,
        _batch: &Batch,
        _cache: &mut Cache,
        _out: &mut Tensor,
    ) {
        self.fail_without_kernel("n-gram embeddings");
    }

    fn rowwise(&mut self, op: &RowwiseOp<Region>, other: Option<&Tensor>, x: &mut Tensor) {
        let (RowwiseOp::GateHeads, Some(gates)) = (op, other) else {
            self.fail_without_kernel("a row-wise operation of this model");
            return;
        };
        let params = GateHeadsParams {
            x: x.view(),
            gates: gates.view(),
            columns: x.columns as u32,
            head_dim: (x.columns / gates.columns) as u32,
        };
        let grid = [x.rows, x.columns.div_ceil(ROW_THREADS as usize), 1];
        self.queue.launch(self.kernels.gate_heads, grid, params);
    }

    fn mix_streams(
        &mut self,
        mix: &StreamMix<Region>,
        x: &Tensor,
        weights: Option<&Tensor>,
        out: &mut Tensor,
    ) {
        let width = x.columns / mix.inputs;
        let is_bf16 = mix.accumulates && out.view().is_bf16 == 1;
        let weights = match &mix.weights {
            MixWeights::Constant(weights) => View {
                values: weights.address,
                ..View::default()
            },
            MixWeights::PerToken { first_column } => {
                let weights = weights.expect("each token's weights are given");
                weights.view().skip_columns(*first_column)
            }
        };
        let params = MixStreamsParams {
            x: x.view(),
            weights,
            out: out.reshape(x.rows, width * mix.outputs, is_bf16),
            width: width as u32,
            inputs: mix.inputs as u32,
            outputs: mix.outputs as u32,
            accumulates: mix.accumulates.into(),
        };
        let grid = [x.rows, width.div_ceil(ROW_THREADS as usize), 1];
        self.queue.launch(self.kernels.mix_streams, grid, params);
    }

    fn rotate_heads(&mut self, rotation: HeadRotation, cos_sin: &Tensor, x: &mut Tensor) {
        self.launch_rotate_heads(rotation, x.columns / rotation.head_dim, cos_sin, x);
    }

    fn compress(
        &mut self,
        compressor: &Compressor<Self>,
        batch: &Batch,
        x: &Tensor,
        cache: &mut Cache,
    ) {
        self.flush_if_needed();
        self.launch_compress(compressor, batch, x, cache);
    }

    fn select_keys(
        &mut self,
        indexer: &Indexer,
        batch: &Batch,
        queries: &Tensor,
        weights: Option<&Tensor>,
        cache: &Cache,
        out: &mut Tensor,
    ) {
        self.flush_if_needed();
        self.launch_select_keys(indexer, batch, queries, weights, cache, out);
    }

    fn moe(
        &mut self,
        moe: &Moe<Self>,
        _tokens: &[u32],
        router_input: LinearInput<Self>,
        expert_input: LinearInput<Self>,
        workspace: MoeWorkspace<Tensor>,
        out: &mut Tensor,
    ) {
        self.fused_moe(moe, router_input, expert_input, workspace, out);
    }

    fn sample(&mut self, logits: &mut Tensor, metadata: &[SamplingMetadata]) {
        self.flush();
        self.launch_sampler(logits, metadata);
    }

    fn read_blocks(&mut self, cache: &Cache, blocks: &[u32]) -> Result<Vec<u8>> {
        let context = self.gpu.context;
        let block_bytes = cache.spec.block_bytes;
        let mut bytes = vec![0; blocks.len() * block_bytes];
        self.after_submissions(|| {
            for (&block, bytes) in blocks.iter().zip(bytes.chunks_mut(block_bytes)) {
                context.read(cache.block_address(block), bytes)?;
            }
            Ok(())
        });
        self.queue.status().map(|()| bytes)
    }

    fn write_blocks(&mut self, cache: &mut Cache, blocks: &[u32], bytes: &[u8]) -> Result<()> {
        let context = self.gpu.context;
        self.after_submissions(|| {
            for (&block, bytes) in blocks.iter().zip(bytes.chunks(cache.spec.block_bytes)) {
                context.write(cache.block_address(block), bytes)?;
            }
            Ok(())
        });
        self.queue.status()
    }

    fn submit(&mut self) -> Result<()> {
        self.flush();
        self.steps.push_back(InFlightStep {
            submitted: self.queue.submitted,
            sampler_launches: std::mem::take(&mut self.sampler_launches),
        });
        self.queue.status()
    }

    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        let step = self.steps.pop_front().unwrap_or_default();
        self.queue
            .attempt(|queue| queue.wait_for_submissions(step.submitted));
        self.queue.status()?;
        let readbacks = self.queue.readbacks.drain(..step.sampler_launches.len());
        let mut outputs = Vec::new();
        for (counts, readback) in step.sampler_launches.iter().zip(readbacks) {
            outputs.extend(parse_outputs(counts, &readback));
        }
        Ok(outputs)
    }
}
