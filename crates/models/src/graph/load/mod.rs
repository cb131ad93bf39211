//! Loads nodes onto a device: this rank's shard of each weight, and the activation buffers.

mod layers;

use std::collections::HashMap;
use std::sync::Arc;

use checkpoint::Adapter;
use ops::{Device, Indexer, MixWeights, NgramHash, Part, Projection, Result, Rope, StreamMix};

use super::buffers::BufferPlan;
use super::lora::{
    LinearWithLora, LoraSlots, LoraTarget, LoraWidths, LoraWorkspace, reserve_kernels,
};
use super::run::{Instruction, Kernel, Operand, Program, RopeCache};
use super::{Affine, Finder, Gemm, GemmWeights, Node, Norm, NormWeights, Op, Rows, Value, Vector};
use crate::StepSize;

/// The values that a program's caller writes and reads.
#[derive(Default)]
pub struct Interface {
    pub inputs: Vec<Value>,
    /// An input that ranks never all-gather, and that gets a buffer to itself.
    pub local_input: Option<Value>,
    pub outputs: Vec<Value>,
}

pub struct LoadOptions<'a> {
    pub step: StepSize,
    /// The graph's index for the first layer of the cache that the program is given.
    pub first_cache: usize,
    pub family: &'a str,
    pub adapters: &'a [Arc<Adapter>],
    pub lora_slots: LoraSlots,
    /// The nodes that adapters may apply to.
    pub adaptable: std::ops::Range<usize>,
}

struct Loader<'a, D: Device> {
    device: &'a mut D,
    finder: &'a Finder<'a>,
    options: &'a LoadOptions<'a>,
    linears: Vec<LinearWithLora<D>>,
    norms: Vec<ops::Norm<D>>,
    ropes: Vec<Arc<Rope>>,
    /// What is loaded already, since nodes may share a parameter.
    linear_indices: HashMap<*const Gemm, usize>,
    norm_indices: HashMap<*const NormWeights, usize>,
    lora_widths: LoraWidths,
}

impl StepSize {
    fn max_rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.rows,
            Rows::Merged(count) => self.rows / count,
            Rows::Logits => self.logit_rows,
        }
    }
}

impl<D: Device> Program<D> {
    pub fn load(
        device: &mut D,
        finder: &Finder,
        nodes: &[Node],
        interface: &Interface,
        options: &LoadOptions,
    ) -> Result<Self> {
        let plan = BufferPlan::new(nodes, interface);
        let mut loader = Loader {
            device,
            finder,
            options,
            linears: Vec::new(),
            norms: Vec::new(),
            ropes: Vec::new(),
            linear_indices: HashMap::new(),
            norm_indices: HashMap::new(),
            lora_widths: LoraWidths::default(),
        };
        let mut instructions = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let mut inputs = Vec::new();
            for input in &node.inputs {
                let norm = input
                    .norm
                    .as_ref()
                    .map(|norm| loader.shared_norm(norm))
                    .transpose()?;
                inputs.push(Operand {
                    buffer: plan.buffer_of[&input.value],
                    norm,
                });
            }
            instructions.push(Instruction {
                kernel: loader.kernel(node, options.adaptable.contains(&index))?,
                inputs,
                output: plan.buffer_of[&node.output],
                workspace: node
                    .workspace
                    .iter()
                    .map(|value| plan.buffer_of[value])
                    .collect(),
            });
        }

        let Loader {
            device,
            linears,
            norms,
            ropes,
            lora_widths,
            ..
        } = loader;
        let step = options.step;
        if options.lora_slots.count > 0 {
            reserve_kernels(device, step.rows, lora_widths)?;
        }
        let mut buffers = Vec::new();
        for buffer in &plan.buffers {
            let rows = step.max_rows(buffer.rows);
            buffers.push(Some(if buffer.is_local {
                device.alloc_local_tensor(rows, buffer.width)?
            } else {
                device.alloc_tensor(rows, buffer.width)?
            }));
        }
        let mut rope_caches = Vec::new();
        for rope in ropes {
            let cos_sin = device.alloc_tensor(step.rows, 2 * rope.inv_freq.len())?;
            rope_caches.push(RopeCache {
                rope,
                cos_sin,
                is_current: false,
            });
        }
        Ok(Self {
            instructions,
            linears,
            norms,
            ropes: rope_caches,
            buffers,
            buffer_of: plan.buffer_of,
            lora_workspace: LoraWorkspace::new(device, step.rows, lora_widths)?,
            first_lora_slot: options.adapters.len(),
        })
    }
}

impl<D: Device> Loader<'_, D> {
    fn kernel(&mut self, node: &Node, is_adaptable: bool) -> Result<Kernel<D>> {
        let rows = node
            .inputs
            .first()
            .map_or(Rows::Tokens, |input| input.value.rows);
        let max_rows = self.options.step.max_rows(rows);
        Ok(match &node.op {
            Op::Embed { table, ids, scale } => Kernel::Embed {
                table: self.linear(table, max_rows, false)?,
                ids: *ids,
                scale: *scale,
            },
            Op::EmbedNgrams { table, hash } => Kernel::EmbedNgrams {
                table: self.linear(table, max_rows, false)?,
                hash: NgramHash {
                    cache_layer: self.cache_layer(hash.cache_layer),
                    ngram_size: hash.ngram_size,
                    head_sizes: hash.head_sizes.clone(),
                    multipliers: self.vector(&hash.multipliers)?,
                    eos_token_id: hash.eos_token_id,
                },
            },
            Op::ScatterMmEmbeddings => Kernel::ScatterMmEmbeddings,
            Op::Linear(gemm) => Kernel::Linear(self.linear(gemm, max_rows, is_adaptable)?),
            Op::Norm { merge } => Kernel::Norm { merge: *merge },
            Op::NormColumns(norms) => {
                let mut loaded = Vec::new();
                for (columns, norm) in norms {
                    loaded.push((columns.clone(), self.shared_norm(norm)?));
                }
                Kernel::NormColumns(loaded)
            }
            Op::Add => Kernel::Add,
            Op::Scale(factor) => Kernel::Scale(self.vector(factor)?),
            Op::Rowwise(op) => Kernel::Rowwise(op.map(|vector| self.vector(vector))?),
            Op::MixStreams(mix) => Kernel::MixStreams(StreamMix {
                inputs: mix.inputs,
                outputs: mix.outputs,
                accumulates: mix.accumulates,
                weights: match mix.weights {
                    MixWeights::Constant(ref weights) => {
                        MixWeights::Constant(self.vector(weights)?)
                    }
                    MixWeights::PerToken { first_column } => MixWeights::PerToken { first_column },
                },
            }),
            Op::RotateHeads { rope, rotation } => Kernel::RotateHeads {
                rope: self.rope(rope),
                rotation: *rotation,
            },
            Op::Compress(compressor) => Kernel::Compress(self.compressor(compressor)?),
            Op::SelectKeys(indexer) => Kernel::SelectKeys(Indexer {
                cache_layer: self.cache_layer(indexer.cache_layer),
                ..*indexer
            }),
            Op::SelectRows => Kernel::SelectRows,
            Op::SelectColumns {
                columns,
                selects_rows,
            } => Kernel::SelectColumns {
                columns: columns.clone(),
                selects_rows: *selects_rows,
            },
            Op::Attention { attention, cache } => Kernel::Attention {
                attention: self.attention(attention, self.cache_layer(*cache))?,
                rope: attention.rope.as_ref().map(|rope| self.rope(rope)),
            },
            Op::Recurrent { mixer, cache } => self.recurrent(mixer, self.cache_layer(*cache))?,
            Op::Moe(moe) => Kernel::Moe(self.moe(moe, max_rows)?),
        })
    }

    /// The index of one of the graph's caches among those that the program is given.
    fn cache_layer(&self, cache: usize) -> usize {
        cache - self.options.first_cache
    }

    fn vector(&mut self, vector: &Vector) -> Result<D::Vector> {
        self.device.load_vector(&self.finder.vector(vector)?)
    }

    fn optional_vector(&mut self, vector: &Option<Vector>) -> Result<Option<D::Vector>> {
        vector
            .as_ref()
            .map(|vector| self.vector(vector))
            .transpose()
    }

    fn norm(&mut self, norm: &Norm) -> Result<ops::Norm<D>> {
        Ok(ops::Norm {
            kind: norm.kind,
            epsilon: norm.epsilon,
            weight: self.vector(&norm.weight)?,
            bias: self.optional_vector(&norm.bias)?,
        })
    }

    fn optional_norm(&mut self, norm: &Option<Norm>) -> Result<Option<ops::Norm<D>>> {
        norm.as_ref().map(|norm| self.norm(norm)).transpose()
    }

    fn shared_norm(&mut self, norm: &Norm) -> Result<usize> {
        if let Some(&index) = self.norm_indices.get(&Arc::as_ptr(norm)) {
            return Ok(index);
        }
        let loaded = self.norm(norm)?;
        self.norm_indices
            .insert(Arc::as_ptr(norm), self.norms.len());
        self.norms.push(loaded);
        Ok(self.norms.len() - 1)
    }

    fn rope(&mut self, rope: &Arc<Rope>) -> usize {
        self.ropes
            .iter()
            .position(|known| known == rope)
            .unwrap_or_else(|| {
                self.ropes.push(rope.clone());
                self.ropes.len() - 1
            })
    }

    fn linear(&mut self, gemm: &Arc<Gemm>, max_rows: usize, is_adaptable: bool) -> Result<usize> {
        if let Some(&index) = self.linear_indices.get(&Arc::as_ptr(gemm)) {
            return Ok(index);
        }
        let (parts, stored_outputs) = self.parts(gemm)?;
        let projection = Projection {
            parts,
            epilogue: gemm.epilogue,
            gather_output: gemm.gather_output,
            max_rows,
        };
        let uses_lora = !self.options.adapters.is_empty() || self.options.lora_slots.count > 0;
        let target = (uses_lora && is_adaptable && !gemm.segments().is_empty())
            .then(|| LoraTarget::new(&projection, gemm.width, &stored_outputs, self.finder));
        let linear = LinearWithLora::load(
            self.device,
            projection,
            gemm.width,
            target,
            self.options,
            &mut self.lora_widths,
        )?;
        self.linear_indices
            .insert(Arc::as_ptr(gemm), self.linears.len());
        self.linears.push(linear);
        Ok(self.linears.len() - 1)
    }

    /// This rank's parts of a GEMM, and the number of rows in the module of each.
    fn parts(&self, gemm: &Gemm) -> Result<(Vec<Part>, Vec<usize>)> {
        // The parts of a fused module share what has been read of it.
        let mut modules: HashMap<String, Affine> = HashMap::new();
        let mut parts = Vec::new();
        let mut stored_outputs = Vec::new();
        for shard in gemm.shards(self.device.rank()) {
            let weight = match &gemm.weights {
                GemmWeights::Merged(segments) => &segments[shard.index].weight,
                GemmWeights::PerHead(per_head) => &per_head.weight,
            };
            let name = self.finder.name(&weight.linear.module);
            if !modules.contains_key(&name) {
                modules.insert(name.clone(), self.finder.module(weight)?);
            }
            let mut affine = weight.view_of(modules[&name].clone());
            let mut first_input = 0;
            if let GemmWeights::PerHead(per_head) = &gemm.weights {
                affine = (per_head.block.0)(&affine, shard.index);
                first_input = per_head.first_input + shard.index * per_head.input_stride;
            }
            let Affine {
                weight: stored,
                bias,
            } = affine.rows(shard.rows);
            parts.push(Part {
                weight: stored,
                bias,
                column: shard.column,
                first_input,
                scale: weight.linear.scale,
            });
            stored_outputs.push(weight.stored_outputs);
        }
        Ok((parts, stored_outputs))
    }
}
