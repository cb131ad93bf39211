//! The interpreter: runs loaded nodes, one call of the back end each.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use ops::{Backend, Batch, ColumnNorm, Device, LinearInput, MambaInputs, MoeWorkspace, Rope};

use super::lora::{LinearWithLora, LoraWorkspace};
use super::{Ids, Value};

/// Nodes on a device, with all the memory that running them takes.
pub struct Program<D: Device> {
    pub(super) instructions: Vec<Instruction<D>>,
    pub(super) linears: Vec<LinearWithLora<D>>,
    pub(super) norms: Vec<ops::Norm<D>>,
    pub(super) ropes: Vec<RopeCache<D>>,
    /// A buffer is taken out while an instruction writes it.
    pub(super) buffers: Vec<Option<D::Tensor>>,
    pub(super) buffer_of: HashMap<Value, usize>,
    pub(super) lora_workspace: Option<LoraWorkspace<D>>,
    /// The index by which a batch names the first slot.
    pub(super) first_lora_slot: usize,
}

/// A loaded [`super::Node`], which refers to the program's lists by index.
pub(super) struct Instruction<D: Device> {
    pub kernel: Kernel<D>,
    pub inputs: Vec<Operand>,
    pub output: usize,
    pub workspace: Vec<usize>,
}

pub(super) struct Operand {
    pub buffer: usize,
    pub norm: Option<usize>,
}

/// A loaded [`super::Op`].
pub(super) enum Kernel<D: Device> {
    Embed {
        table: usize,
        ids: Ids,
        scale: f32,
    },
    EmbedNgrams {
        table: usize,
        hash: ops::NgramHash<D::Vector>,
    },
    ScatterMmEmbeddings,
    Linear(usize),
    Norm {
        merge: usize,
    },
    NormColumns(Vec<(Range<usize>, usize)>),
    Add,
    Scale(D::Vector),
    Rowwise(ops::RowwiseOp<D::Vector>),
    MixStreams(ops::StreamMix<D::Vector>),
    RotateHeads {
        rope: usize,
        rotation: ops::HeadRotation,
    },
    Compress(ops::Compressor<D>),
    SelectKeys(ops::Indexer),
    SelectRows,
    SelectColumns {
        columns: Range<usize>,
        selects_rows: bool,
    },
    Attention {
        attention: ops::Attention<D>,
        rope: Option<usize>,
    },
    GatedDeltaNet(ops::GatedDeltaNet<D>),
    Mamba(ops::Mamba<D>),
    Mamba2(ops::Mamba2<D>),
    CausalConv1d(ops::CausalConv1d<D>),
    ShortConv(ops::ShortConv<D>),
    Moe(ops::Moe<D>),
}

pub(super) struct RopeCache<D: Device> {
    pub rope: Arc<Rope>,
    pub cos_sin: D::Tensor,
    /// Whether `cos_sin` is that of the batch being run.
    pub is_current: bool,
}

/// What operations read besides their input values.
pub struct ForwardContext<'a, D: Device> {
    pub batch: &'a Batch,
    pub cache: Option<&'a mut D::Cache>,
    /// The rows that [`super::Op::SelectRows`] keeps.
    pub selected_rows: &'a [u32],
    pub mm_embeddings: Option<&'a D::Tensor>,
    pub patch_positions: &'a [u32],
    /// Whether to stop as soon as keys and values are cached.
    pub stops_after_kv_write: bool,
}

impl<'a, D: Device> ForwardContext<'a, D> {
    pub fn new(batch: &'a Batch) -> Self {
        Self {
            batch,
            cache: None,
            selected_rows: &[],
            mm_embeddings: None,
            patch_positions: &[],
            stops_after_kv_write: false,
        }
    }

    fn cache(&mut self) -> &mut D::Cache {
        self.cache.as_deref_mut().expect("layers run with a cache")
    }

    fn ids(&self, ids: Ids) -> Vec<u32> {
        let rows = self.batch.rows();
        match ids {
            Ids::Tokens => self.batch.tokens.clone(),
            Ids::TokensBelow { count } => {
                let in_table = |&token: &u32| if (token as usize) < count { token } else { 0 };
                self.batch.tokens.iter().map(in_table).collect()
            }
            Ids::Positions { offset } => rows
                .map(|(_, position)| (offset + position) as u32)
                .collect(),
            Ids::TokenTypes { count } => {
                let token_type = |(slice, position): (&ops::Slice, usize)| {
                    let is_second = slice.second_text.is_some_and(|start| start <= position);
                    if is_second && count > 1 { 1 } else { 0 }
                };
                rows.map(token_type).collect()
            }
            Ids::PatchPositions => self.patch_positions.into(),
        }
    }

    /// Each row's LoRA adapter, or nothing if no row has one.
    fn row_adapters(&self) -> Vec<Option<usize>> {
        if self
            .batch
            .slices
            .iter()
            .all(|slice| slice.adapter.is_none())
        {
            return Vec::new();
        }
        self.batch.rows().map(|(slice, _)| slice.adapter).collect()
    }
}

const DISTINCT: &str = "a node's inputs, output and workspace have buffers of their own";

impl<B: Backend> Program<B> {
    /// The buffer that holds a value while it is live.
    pub fn tensor(&mut self, value: Value) -> &mut B::Tensor {
        self.buffers[self.buffer_of[&value]]
            .as_mut()
            .expect(DISTINCT)
    }

    pub fn run(&mut self, backend: &mut B, nodes: Range<usize>, mut context: ForwardContext<B>) {
        let row_adapters = context.row_adapters();
        for rope in &mut self.ropes {
            rope.is_current = false;
        }
        for index in nodes {
            let output = self.instructions[index].output;
            let mut out = self.buffers[output].take().expect(DISTINCT);
            self.execute(backend, index, &mut context, &row_adapters, &mut out);
            self.buffers[output] = Some(out);
            if context.stops_after_kv_write
                && matches!(self.instructions[index].kernel, Kernel::Attention { .. })
            {
                return;
            }
        }
    }

    fn execute(
        &mut self,
        backend: &mut B,
        index: usize,
        context: &mut ForwardContext<B>,
        row_adapters: &[Option<usize>],
        out: &mut B::Tensor,
    ) {
        let Self {
            instructions,
            linears,
            norms,
            ropes,
            buffers,
            lora_workspace,
            ..
        } = self;
        let Instruction {
            kernel,
            inputs,
            workspace,
            ..
        } = &instructions[index];
        let input = |index: usize| read(buffers, norms, &inputs[index]);
        let optional = |index: usize| (index < inputs.len()).then(|| input(index).x);
        let batch = context.batch;
        match kernel {
            Kernel::Embed { table, ids, scale } => {
                backend.embed(&linears[*table].base, &context.ids(*ids), *scale, out);
            }
            Kernel::EmbedNgrams { table, hash } => {
                backend.embed_ngrams(&linears[*table].base, hash, batch, context.cache(), out);
            }
            Kernel::ScatterMmEmbeddings => {
                if let Some(embeddings) = context.mm_embeddings
                    && !batch.mm_embedding_rows.is_empty()
                {
                    backend.scatter_rows(embeddings, &batch.mm_embedding_rows, out);
                }
            }
            Kernel::Linear(linear) => {
                linears[*linear].forward(
                    backend,
                    input(0),
                    row_adapters,
                    lora_workspace.as_mut(),
                    out,
                );
            }
            Kernel::Norm { merge } => {
                let LinearInput { x, norm } = input(0);
                backend.norm(
                    x,
                    norm.expect("a norm node's input has a norm"),
                    *merge,
                    out,
                );
            }
            Kernel::NormColumns(groups) => {
                let column_norm = |(columns, norm): &(Range<usize>, usize)| ColumnNorm {
                    columns: columns.clone(),
                    norm: &norms[*norm],
                };
                backend.norm_columns(out, &Vec::from_iter(groups.iter().map(column_norm)));
            }
            Kernel::Add => backend.add(out, input(0).x, input(0).norm),
            Kernel::Scale(factor) => backend.scale(out, factor),
            Kernel::Rowwise(op) => backend.rowwise(op, optional(0), out),
            Kernel::MixStreams(mix) => backend.mix_streams(mix, input(0).x, optional(1), out),
            Kernel::RotateHeads { rope, rotation } => {
                let cos_sin = ropes[*rope].cos_sin(backend, batch);
                backend.rotate_heads(*rotation, cos_sin, out);
            }
            Kernel::Compress(compressor) => {
                backend.compress(compressor, batch, out, context.cache())
            }
            Kernel::SelectKeys(indexer) => {
                backend.select_keys(
                    indexer,
                    batch,
                    input(0).x,
                    optional(1),
                    context.cache(),
                    out,
                );
            }
            Kernel::SelectRows => backend.select_rows(input(0).x, context.selected_rows, out),
            Kernel::SelectColumns {
                columns,
                selects_rows,
            } => {
                let rows = selects_rows.then_some(context.selected_rows);
                backend.select_columns(input(0).x, rows, columns.clone(), out);
            }
            Kernel::Attention { attention, rope } => {
                let cos_sin = rope.map(|rope| ropes[rope].cos_sin(backend, batch));
                let qkv = buffers[inputs[0].buffer].as_mut().expect(DISTINCT);
                backend.rope_and_cache_kv(attention, batch, cos_sin, qkv, context.cache());
                if !context.stops_after_kv_write {
                    let qkv = read(buffers, norms, &inputs[0]).x;
                    let selection = inputs.get(1).map(|input| read(buffers, norms, input).x);
                    backend.attention(attention, batch, qkv, selection, context.cache(), out);
                }
            }
            Kernel::GatedDeltaNet(mixer) => {
                backend.gated_delta_net(mixer, batch, input(0).x, context.cache(), out);
            }
            Kernel::Mamba2(mixer) => backend.mamba2(mixer, batch, input(0).x, context.cache(), out),
            Kernel::Mamba(mixer) => {
                let inputs = MambaInputs {
                    x: input(0).x,
                    dt: input(1).x,
                    bc: input(2).x,
                };
                backend.mamba(mixer, batch, inputs, context.cache(), out);
            }
            Kernel::CausalConv1d(mixer) => {
                backend.causal_conv1d(mixer, batch, input(0).x, context.cache(), out);
            }
            Kernel::ShortConv(mixer) => {
                backend.short_conv(mixer, batch, input(0).x, context.cache(), out)
            }
            Kernel::Moe(moe) => {
                let mut intermediate = buffers[workspace[0]].take().expect(DISTINCT);
                let mut expert_outputs = buffers[workspace[1]].take().expect(DISTINCT);
                backend.moe(
                    moe,
                    &batch.tokens,
                    read(buffers, norms, &inputs[0]),
                    read(buffers, norms, &inputs[1]),
                    MoeWorkspace {
                        intermediate: &mut intermediate,
                        expert_outputs: &mut expert_outputs,
                    },
                    out,
                );
                buffers[workspace[0]] = Some(intermediate);
                buffers[workspace[1]] = Some(expert_outputs);
            }
        }
    }
}

fn read<'a, D: Device>(
    buffers: &'a [Option<D::Tensor>],
    norms: &'a [ops::Norm<D>],
    operand: &Operand,
) -> LinearInput<'a, D> {
    LinearInput {
        x: buffers[operand.buffer].as_ref().expect(DISTINCT),
        norm: operand.norm.map(|norm| &norms[norm]),
    }
}

impl<B: Backend> RopeCache<B> {
    fn cos_sin(&mut self, backend: &mut B, batch: &Batch) -> &B::Tensor {
        if !self.is_current {
            backend.rope_cos_sin(&self.rope, batch, &mut self.cos_sin);
            self.is_current = true;
        }
        &self.cos_sin
    }
}
