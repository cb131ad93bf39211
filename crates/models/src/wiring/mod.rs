//! Smoothing mappings for SmoothQuant and AWQ, derived from a layer's graph: which projections read
//! the same activations, and which weights those activations are proportional to.

mod recording;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ops::{Epilogue, KvSource, NormKind, Origin, Result, Role, RowwiseOp, Source, Stored};

use crate::Architecture;
use crate::graph::{
    Affine, Attention, Finder, Gemm, GemmWeights, Input, Moe, Node, Norm, NormWeights, Op, Vector,
};

#[derive(Default)]
pub struct Wiring {
    /// Whole modules, although a fused one loads in parts. Stacked experts are taken apart.
    pub matrices: BTreeMap<Arc<str>, Stored>,
    pub vectors: BTreeMap<Arc<str>, Stored>,
    pub groups: Vec<ReaderGroup>,
    /// The matrices that belong to routed experts.
    pub experts: BTreeSet<Arc<str>>,
    /// The checkpoint's tensors that hold several experts each.
    pub expert_stacks: BTreeSet<Arc<str>>,
    /// The matrices with a block for each head, which are in no group.
    pub block_diagonal: BTreeSet<Arc<str>>,
}

impl Wiring {
    /// The modules to quantize.
    pub fn targets(&self) -> impl Iterator<Item = &Arc<str>> {
        self.groups
            .iter()
            .flat_map(|group| &group.readers)
            .flatten()
    }

    /// Leaves the routed experts out of quantization and smoothing.
    pub fn ignore_experts(&mut self) {
        for group in &mut self.groups {
            let num_readers = group.readers.len();
            group
                .readers
                .retain(|modules| !self.experts.contains(&modules[0]));
            if group.readers.len() < num_readers {
                group.producer = None;
            }
        }
        self.groups.retain(|group| !group.readers.is_empty());
    }
}

/// Projections that read the same activations.
#[derive(Default)]
pub struct ReaderGroup {
    /// For each merged projection, its modules to quantize. A back end names it after the first.
    pub readers: Vec<Vec<Arc<str>>>,
    /// Modules that are smoothed but not quantized, such as routers.
    pub unquantized: Vec<Arc<str>>,
    /// Where to observe the activations, since each expert sees only some tokens.
    pub router: Option<Arc<str>>,
    pub producer: Option<Producer>,
}

/// Weights that the activations are proportional to, so that a scale can be folded into them.
pub enum Producer {
    /// Input `i` is proportional to `offset + weight[i]`, together with the bias.
    Norm {
        weight: Arc<str>,
        bias: Option<Arc<str>>,
        offset: f32,
    },
    /// Input `i` is proportional to row `rows[i]` of the module, together with its bias.
    Rows { module: Arc<str>, rows: Vec<usize> },
}

impl Architecture {
    pub fn wiring(&self, source: &dyn Source, layer: usize) -> Result<Wiring> {
        let mut tracer = Tracer {
            model: self,
            nodes: self.graph.layer_nodes(layer..layer + 1),
            finder: self.finder(source),
            wiring: Wiring::default(),
            inputs: Vec::new(),
        };
        for (index, node) in tracer.nodes.iter().enumerate() {
            match &node.op {
                Op::Linear(gemm) => tracer.trace_linear(index, gemm)?,
                Op::Moe(moe) => tracer.trace_moe(index, moe)?,
                _ => {}
            }
        }
        let mut wiring = tracer.wiring;
        wiring.groups.retain(|group| !group.readers.is_empty());
        recording::complete(
            &mut wiring,
            &self.part(false, layer..layer + 1, false),
            source,
        )?;
        Ok(wiring)
    }
}

struct Tracer<'a> {
    model: &'a Architecture,
    nodes: &'a [Node],
    finder: Finder<'a>,
    wiring: Wiring,
    /// The activations that each group reads, for those that other nodes may join.
    inputs: Vec<(Activations, usize)>,
}

/// Equal for inputs that hold the same numbers.
#[derive(PartialEq)]
struct Activations {
    value: usize,
    /// The last node to have written it.
    writer: Option<usize>,
    norm: Option<*const NormWeights>,
}

impl Tracer<'_> {
    fn trace_linear(&mut self, node: usize, gemm: &Gemm) -> Result<()> {
        if let GemmWeights::PerHead(per_head) = &gemm.weights {
            let name = self.finder.name(&per_head.weight.linear.module);
            self.wiring.block_diagonal.insert(name.into());
        }
        let group = self.group(node, &self.nodes[node].inputs[0])?;
        let mut quantized = Vec::new();
        for segment in gemm.segments() {
            let affine = self.finder.weight(&segment.weight)?;
            if segment.weight.linear.role == Role::Exact {
                self.wiring.groups[group]
                    .unquantized
                    .push(affine.weight.origin.name);
            } else {
                quantized.push(affine);
            }
        }
        self.add_reader(group, quantized);
        Ok(())
    }

    fn trace_moe(&mut self, node: usize, moe: &Moe) -> Result<()> {
        let inputs = &self.nodes[node].inputs;
        let router_group = self.group(node, &inputs[0])?;
        let router = self.finder.weight(&moe.router)?.weight.origin.name;
        self.wiring.groups[router_group]
            .unquantized
            .push(router.clone());
        self.wiring.groups[router_group].router = Some(router);

        let up_group = self.group(node, &inputs[1])?;
        for expert in moe.experts.weights(&self.finder)? {
            for part in expert.up.iter().chain([&expert.down]) {
                self.wiring.experts.insert(part.weight.origin.name.clone());
            }
            let producer = gate_producer(moe.experts.epilogue(), &expert.up);
            self.add_reader(up_group, expert.up);
            self.wiring.groups.push(ReaderGroup {
                producer,
                ..ReaderGroup::default()
            });
            self.add_reader(self.wiring.groups.len() - 1, vec![expert.down]);
        }
        Ok(())
    }

    fn add_reader(&mut self, group: usize, parts: Vec<Affine>) {
        let mut modules = Vec::new();
        for Affine { weight, .. } in parts {
            // A module that gives two parts, or two nodes, is quantized once.
            let name = weight.origin.name.clone();
            if self.wiring.matrices.insert(name.clone(), weight).is_none() {
                modules.push(name);
            }
        }
        if !modules.is_empty() {
            self.wiring.groups[group].readers.push(modules);
        }
    }

    /// The index of the group that reads this input, which is added if it is new.
    fn group(&mut self, node: usize, input: &Input) -> Result<usize> {
        let activations = self.activations(node, input);
        if let Some(&(_, group)) = self.inputs.iter().find(|(known, _)| *known == activations) {
            return Ok(group);
        }
        let producer = match &input.norm {
            Some(norm) => self.norm_producer(norm, &activations),
            None => self.rows_producer(node, input)?,
        };
        self.inputs.push((activations, self.wiring.groups.len()));
        self.wiring.groups.push(ReaderGroup {
            producer,
            ..ReaderGroup::default()
        });
        Ok(self.wiring.groups.len() - 1)
    }

    fn activations(&self, node: usize, input: &Input) -> Activations {
        Activations {
            value: input.value.id,
            writer: self.nodes[..node]
                .iter()
                .rposition(|earlier| earlier.output == input.value),
            norm: input.norm.as_ref().map(Arc::as_ptr),
        }
    }

    /// A norm can take a scale if only one group of projections reads through it.
    fn norm_producer(&self, norm: &Norm, activations: &Activations) -> Option<Producer> {
        for (index, node) in self.nodes.iter().enumerate() {
            let is_projection = match &node.op {
                Op::Linear(gemm) => !gemm.segments().is_empty(),
                op => matches!(op, Op::Moe(_)),
            };
            for input in &node.inputs {
                let read = self.activations(index, input);
                if read.norm == activations.norm && (!is_projection || read != *activations) {
                    return None;
                }
            }
        }
        let name = |vector: &Vector| match vector {
            Vector::Stored {
                name, view: None, ..
            } => Some(self.finder.name(name).into()),
            _ => None,
        };
        Some(Producer::Norm {
            weight: name(&norm.weight)?,
            bias: match &norm.bias {
                Some(bias) => Some(name(bias)?),
                None => None,
            },
            offset: if norm.kind == NormKind::GemmaRms {
                1.0
            } else {
                0.0
            },
        })
    }

    /// A gated MLP's output is proportional to `up_proj`, and attention's to `v_proj`.
    fn rows_producer(&self, reader: usize, input: &Input) -> Result<Option<Producer>> {
        let reads = |node: &&Node| node.inputs.iter().any(|other| other.value == input.value);
        let is_gate = |node: &Node| match &node.op {
            Op::Linear(gemm) => matches!(gemm.epilogue, Epilogue::Scale(_)),
            Op::Rowwise(op) => matches!(**op, RowwiseOp::GateHeads),
            _ => false,
        };
        let mut writers = self.nodes[..reader]
            .iter()
            .filter(|node| node.output == input.value);
        let Some(writer) = writers.next() else {
            return Ok(None);
        };
        // Multiplying by a gate keeps the proportion.
        if !writers.all(is_gate) || self.nodes.iter().filter(reads).count() > 1 {
            return Ok(None);
        }
        match &writer.op {
            Op::Linear(gemm) => Ok(gate_producer(gemm.epilogue, &self.segments(gemm)?)),
            Op::Attention { attention, cache } => self.value_producer(writer, attention, *cache),
            _ => Ok(None),
        }
    }

    fn value_producer(
        &self,
        node: &Node,
        attention: &Attention,
        cache: usize,
    ) -> Result<Option<Producer>> {
        let heads = attention.heads;
        let users = self
            .model
            .graph
            .nodes
            .iter()
            .filter(|node| node.op.caches().any(|used| used == cache));
        if attention.kv_source != KvSource::Own
            || attention.v_norm.is_some()
            || attention.options.v_head_dim.is_some()
            || users.count() > 1
        {
            return Ok(None);
        }
        let mut qkv = Vec::new();
        for writer in self
            .nodes
            .iter()
            .filter(|writer| writer.output == node.inputs[0].value)
        {
            match &writer.op {
                Op::Linear(gemm) if qkv.is_empty() => qkv = self.segments(gemm)?,
                Op::NormColumns(norms)
                    if norms
                        .iter()
                        .all(|(columns, _)| columns.end <= heads.value_column(0)) => {}
                _ => return Ok(None),
            }
        }
        let [_, k, v] = &qkv[..] else {
            return Ok(None);
        };
        let k = &k.weight.origin;
        let v = &v.weight.origin;
        if k.name == v.name && k.first_row == v.first_row {
            return Ok(None);
        }
        let value_row =
            |column| column / heads.dim / heads.queries_per_kv() * heads.dim + column % heads.dim;
        Ok(Some(rows_of(
            v,
            (0..heads.query * heads.dim).map(value_row),
        )))
    }

    fn segments(&self, gemm: &Gemm) -> Result<Vec<Affine>> {
        gemm.segments()
            .iter()
            .map(|segment| self.finder.weight(&segment.weight))
            .collect()
    }
}

fn gate_producer(epilogue: Epilogue, parts: &[Affine]) -> Option<Producer> {
    match (epilogue, parts) {
        (Epilogue::Gate(activation), _) if activation.clamps_up() => None,
        (Epilogue::Gate(_), [_, up]) => Some(rows_of(&up.weight.origin, 0..up.weight.spec.outputs)),
        _ => None,
    }
}

fn rows_of(origin: &Origin, rows: impl Iterator<Item = usize>) -> Producer {
    let stored_row = |row: usize| match &origin.gathered {
        Some(gathered) => gathered[origin.first_row + row],
        None => origin.first_row + row,
    };
    Producer::Rows {
        module: origin.name.clone(),
        rows: rows.map(stored_row).collect(),
    }
}
