//! Records a family's forward pass.

mod draft;
mod sparse;
mod streams;

use std::collections::HashMap;
use std::ops::{Deref, Range};
use std::sync::Arc;

use ops::{
    Activation, AttentionSpec, Epilogue, Heads, KvSource, LayerCacheSpec, MAX_HEAD_DIM, Result,
    Role, RowwiseOp, bail,
};
pub use sparse::{Compression, SelectedKeys};
pub use streams::Mix;

use super::hazards::Hazards;
use super::{
    Attention, Gemm, GemmWeights, Graph, Ids, Input, Linear, Module, Moe, Node, Norm, Op,
    Recurrent, Rows, Value, Vector, Weight,
};

const MAX_HEADS: usize = 4096;

pub struct Builder {
    graph: Graph,
    /// The values of which a rank holds only its own heads' columns, with the node that wrote each.
    sharded: HashMap<Value, usize>,
    hazards: Hazards,
}

/// The module of one layer, such as `model.layers.3`.
pub struct Layer {
    module: Module,
    pub index: usize,
}

impl Layer {
    /// One outside the model's list of layers, with the settings of the layer at `index`.
    pub fn new(module: Module, index: usize) -> Self {
        Self { module, index }
    }
}

impl Deref for Layer {
    type Target = Module;

    fn deref(&self) -> &Module {
        &self.module
    }
}

impl Builder {
    /// A causal model, whose input has this width.
    pub fn decoder(width: usize) -> Self {
        let input = Value {
            id: 0,
            width,
            rows: Rows::Tokens,
        };
        let graph = Graph {
            input,
            nodes: Vec::new(),
            output: input.into(),
            layers: Vec::new(),
            layer_inputs: Vec::new(),
            caches: Vec::new(),
            is_encoder: false,
            layers_name: "",
            projection_role: None,
            num_values: 1,
        };
        Self {
            graph,
            sharded: HashMap::new(),
            hazards: Hazards::default(),
        }
    }

    /// A model with bidirectional attention.
    pub fn encoder(width: usize) -> Self {
        let mut builder = Self::decoder(width);
        builder.graph.is_encoder = true;
        builder
    }

    pub fn with_projection_role(mut self, role: Role) -> Self {
        self.graph.projection_role = Some(role);
        self
    }

    pub fn input(&self) -> Value {
        self.graph.input
    }

    /// Records the layers `name.0`, `name.1` and so on. Each takes the hidden states and gives
    /// them.
    pub fn layers(
        &mut self,
        name: &'static str,
        count: usize,
        mut x: Value,
        mut record: impl FnMut(&mut Self, &Layer, Value) -> Result<Value>,
    ) -> Result<Value> {
        self.graph.layers_name = name;
        let list = Module::model().at(name);
        for index in 0..count {
            let start = self.graph.nodes.len();
            self.hazards = Hazards::default();
            self.graph.layer_inputs.push(x);
            x = record(
                self,
                &Layer {
                    module: list.at(index),
                    index,
                },
                x,
            )?;
            mark_small_weights(&mut self.graph.nodes[start..]);
            self.graph.layers.push(start..self.graph.nodes.len());
        }
        self.graph.layer_inputs.push(x);
        Ok(x)
    }

    pub fn finish(mut self, output: impl Into<Input>) -> Graph {
        self.graph.output = output.into();
        self.graph
    }

    /// `scale * table[ids]`.
    pub fn embed(&mut self, table: Weight, ids: Ids, scale: f32) -> Value {
        let output = self.value(table.inputs, Rows::Tokens);
        let table = Arc::new(Gemm::column_parallel(vec![table], Epilogue::Plain));
        self.push(Node::new(
            Op::Embed { table, ids, scale },
            Vec::new(),
            output,
        ))
    }

    pub fn linear(&mut self, linear: Linear, input: impl Into<Input>, outputs: usize) -> Value {
        let input = input.into();
        let weight = linear.weight(outputs, input.width());
        self.gemm(Gemm::column_parallel(vec![weight], Epilogue::Plain), input)
    }

    /// `x += linear(input)`: a residual connection, fused into the GEMM.
    pub fn linear_add(&mut self, linear: Linear, input: impl Into<Input>, x: Value) -> Value {
        let input = input.into();
        let weight = linear.weight(x.width, input.width());
        self.gemm_into(Gemm::column_parallel(vec![weight], Epilogue::Add), input, x)
    }

    /// `x *= activation(weight · input)`.
    pub fn gate(
        &mut self,
        weight: Weight,
        activation: Activation,
        input: impl Into<Input>,
        x: Value,
    ) -> Value {
        self.gemm_into(
            Gemm::column_parallel(vec![weight], Epilogue::Scale(activation)),
            input,
            x,
        )
    }

    pub fn gemm(&mut self, gemm: Gemm, input: impl Into<Input>) -> Value {
        let input = input.into();
        let output = self.value(gemm.width, input.value.rows);
        if !gemm.gather_output {
            self.sharded.insert(output, self.graph.nodes.len());
        }
        self.gemm_into(gemm, input, output)
    }

    /// A GEMM that updates an earlier value, or fills more of its columns.
    pub fn gemm_into(&mut self, gemm: Gemm, input: impl Into<Input>, output: Value) -> Value {
        self.push(Node::new(
            Op::Linear(Arc::new(gemm)),
            vec![input.into()],
            output,
        ))
    }

    /// Computes a norm by itself, where there is no operation to fuse it into.
    pub fn norm(&mut self, input: Input) -> Value {
        let output = self.value(input.width(), input.value.rows);
        self.push(Node::new(Op::Norm { merge: 1 }, vec![input], output))
    }

    /// Norms each patch, and concatenates every `count` of them into one token.
    pub fn merge_patches(&mut self, input: Input, count: usize) -> Value {
        let output = self.value(input.width() * count, Rows::Merged(count));
        self.push(Node::new(Op::Norm { merge: count }, vec![input], output))
    }

    /// Norms runs of columns, in place.
    pub fn norm_columns(&mut self, norms: Vec<(Range<usize>, Norm)>, x: Value) -> Value {
        self.push(Node::new(Op::NormColumns(norms), Vec::new(), x))
    }

    /// `x += update`.
    pub fn add(&mut self, update: impl Into<Input>, x: Value) -> Value {
        self.push(Node::new(Op::Add, vec![update.into()], x))
    }

    /// `x *= factor[0]`.
    pub fn scale(&mut self, factor: Vector, x: Value) -> Value {
        self.push(Node::new(Op::Scale(factor), Vec::new(), x))
    }

    /// Changes `x` in place, for some operations with the help of `other`.
    pub fn rowwise(&mut self, op: RowwiseOp<Vector>, other: Option<Value>, x: Value) -> Value {
        let inputs = other.into_iter().map(Input::from).collect();
        self.push(Node::new(Op::Rowwise(Arc::new(op)), inputs, x))
    }

    /// Multiplies each head of `x` by one number, `activation(weight · input)`. `weight` has a row
    /// for each head.
    pub fn gate_heads(
        &mut self,
        weight: Weight,
        activation: Activation,
        input: impl Into<Input>,
        x: Value,
    ) -> Value {
        let gates = self.gemm(
            Gemm::column_parallel(vec![weight], Epilogue::Activate(activation)),
            input,
        );
        self.rowwise(RowwiseOp::GateHeads, Some(gates), x)
    }

    pub fn copy(&mut self, x: Value) -> Value {
        self.select_columns(x, 0..x.width)
    }

    pub fn select_columns(&mut self, x: Value, columns: Range<usize>) -> Value {
        let output = self.value(columns.len(), x.rows);
        let op = Op::SelectColumns {
            columns,
            selects_rows: false,
        };
        self.push(Node::new(op, vec![x.into()], output))
    }

    /// Applies RoPE, writes keys and values to a cache of this layer's own, and attends.
    pub fn attention(&mut self, attention: Attention, qkv: Value) -> Result<Value> {
        self.sparse_attention(attention, qkv, None)
    }

    /// The same, but only to the keys that an indexer has selected, if there is one.
    pub fn sparse_attention(
        &mut self,
        mut attention: Attention,
        qkv: Value,
        selected: Option<SelectedKeys>,
    ) -> Result<Value> {
        attention.options.selection = selected.map(|selected| selected.shape);
        let window = attention.sliding_window.or(attention.options.chunk_size);
        let spec = LayerCacheSpec::Attention(AttentionSpec {
            heads: attention.heads,
            // An encoder's windows are slices of its batch.
            window: window.filter(|_| !self.graph.is_encoder),
            is_mla: attention.kv_source == KvSource::Mla,
        });
        // An encoder is done with one layer's keys and values before it writes the next one's.
        let reusable = self
            .graph
            .caches
            .iter()
            .position(|cache| self.graph.is_encoder && *cache == spec);
        let cache = reusable.unwrap_or_else(|| self.cache(spec));
        let mut inputs = vec![qkv];
        inputs.extend(selected.map(|selected| selected.indices));
        self.attend(attention, cache, &inputs)
    }

    /// KV sharing: attends to the keys and values of an earlier layer.
    pub fn attention_to_layer(
        &mut self,
        mut attention: Attention,
        layer: usize,
        q: Value,
    ) -> Result<Value> {
        for node in self.graph.layer_nodes(layer..layer + 1) {
            if let Op::Attention {
                attention: target,
                cache,
            } = &node.op
            {
                attention.kv_source = KvSource::Shared;
                // FP8 scales belong to the cache, and so to the layer that writes it.
                attention.module = target.module.clone();
                return self.attend(attention, *cache, &[q]);
            }
        }
        unreachable!("only an attention layer shares its KV cache");
    }

    fn attend(&mut self, attention: Attention, cache: usize, inputs: &[Value]) -> Result<Value> {
        let heads = attention.heads;
        check_heads(
            heads,
            "num_attention_heads",
            "num_key_value_heads",
            MAX_HEAD_DIM,
        )?;
        let v_head_dim = attention.options.v_head_dim.unwrap_or(heads.dim);
        let output = self.value(heads.query * v_head_dim, inputs[0].rows);
        let op = Op::Attention {
            attention: Arc::new(attention),
            cache,
        };
        Ok(self.push(Node::new(op, plain(inputs), output)))
    }

    /// Advances this layer's recurrent state, and gives `width` outputs for each token.
    pub fn recurrent(&mut self, mixer: Recurrent, inputs: &[Value], width: usize) -> Value {
        let cache = self.cache(LayerCacheSpec::State(mixer.state()));
        let output = self.value(width, inputs[0].rows);
        let op = Op::Recurrent {
            mixer: Arc::new(mixer),
            cache,
        };
        self.push(Node::new(op, plain(inputs), output))
    }

    /// The weighted sum of each token's routed experts.
    pub fn moe(
        &mut self,
        moe: Moe,
        router_input: impl Into<Input>,
        expert_input: impl Into<Input>,
    ) -> Value {
        let experts = &moe.experts;
        // The wider the workspace, the more experts run in one launch.
        let intermediate = experts
            .intermediate_size
            .max(experts.count)
            .max(experts.hidden_size);
        let workspace = vec![
            self.value(intermediate, Rows::Tokens),
            self.value(experts.hidden_size, Rows::Tokens),
        ];
        let output = self.value(experts.hidden_size, Rows::Tokens);
        let inputs = vec![router_input.into(), expert_input.into()];
        self.push(Node {
            op: Op::Moe(Arc::new(moe)),
            inputs,
            output,
            workspace,
        })
    }

    fn value(&mut self, width: usize, rows: Rows) -> Value {
        let id = self.graph.num_values;
        self.graph.num_values += 1;
        Value { id, width, rows }
    }

    fn cache(&mut self, spec: LayerCacheSpec) -> usize {
        self.graph.caches.push(spec);
        self.graph.caches.len() - 1
    }

    fn push(&mut self, node: Node) -> Value {
        self.hazards.check(&node);
        let (reads_shards, writes_shard) = match &node.op {
            Op::Linear(gemm) => {
                let is_per_head = matches!(gemm.weights, GemmWeights::PerHead(_));
                (is_per_head && !gemm.gather_output, !gemm.gather_output)
            }
            op => (op.heads().is_some(), false),
        };
        if !reads_shards {
            for input in &node.inputs {
                self.replicate(input.value);
            }
        }
        if !writes_shard {
            self.replicate(node.output);
        }
        let output = node.output;
        self.graph.nodes.push(node);
        output
    }

    /// Gives every rank all of a value, by having the GEMM that wrote it all-gather.
    fn replicate(&mut self, value: Value) {
        let Some(writer) = self.sharded.remove(&value) else {
            return;
        };
        let (writer, later) = self.graph.nodes[writer..].split_at_mut(1);
        assert!(
            later.iter().all(|node| node.output != value),
            "an all-gather follows one GEMM"
        );
        if let Op::Linear(gemm) = &mut writer[0].op {
            Arc::make_mut(gemm).gather_output = true;
        }
    }
}

fn plain(values: &[Value]) -> Vec<Input> {
    values.iter().map(|&value| value.into()).collect()
}

/// Refuses heads that the kernels do not take. The keys are the config's for the two counts.
pub fn check_heads(heads: Heads, query_key: &str, kv_key: &str, max_dim: usize) -> Result<()> {
    let Heads { query, kv, dim } = heads;
    if query % kv != 0 {
        bail!(
            "bad-config",
            "config.json: {query_key} ({query}) must be a multiple of {kv_key} ({kv})"
        );
    }
    if query > MAX_HEADS || !(1..=max_dim).contains(&dim) {
        bail!(
            "bad-config",
            "config.json gives {query} heads ({query_key}) of width {dim}; there may be \
             {MAX_HEADS}, and the width must be from 1 to {max_dim}"
        );
    }
    Ok(())
}

/// Settles [`Weight::small_from_layer_size`], now that the size of the layer is known.
fn mark_small_weights(layer: &mut [Node]) {
    let layer_size = layer.iter().map(num_weights).fold(0, usize::saturating_add);
    for node in layer {
        if let Op::Linear(gemm) = &mut node.op
            && let GemmWeights::Merged(segments) = &mut Arc::make_mut(gemm).weights
        {
            for weight in segments.iter_mut().map(|segment| &mut segment.weight) {
                if let Some(size) = weight.small_from_layer_size {
                    weight.linear.role = Role::Sensitive {
                        is_small: size <= layer_size,
                    };
                }
            }
        }
    }
}

fn num_weights(node: &Node) -> usize {
    match &node.op {
        Op::Linear(gemm) => {
            let weights = gemm.segments().iter().map(|segment| &segment.weight);
            let sizes = weights.map(|weight| weight.outputs.saturating_mul(weight.inputs));
            sizes.fold(0, usize::saturating_add)
        }
        Op::Moe(moe) => {
            let experts = &moe.experts;
            let matrices = if experts.is_gated { 3 } else { 2 };
            matrices * experts.count * experts.hidden_size * experts.intermediate_size
        }
        _ => 0,
    }
}
