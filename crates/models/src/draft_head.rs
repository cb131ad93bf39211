//! A draft head for speculative decoding: a small second graph that reads the model's hidden states
//! at one position and the token at the next, and predicts the token after that.
//!
//! It is loaded into the model's own program, so they share the embedding and the LM head, and its
//! KV cache is more layers of the model's.

use std::ops::Range;
use std::sync::Arc;

use ops::{Backend, Batch, Epilogue};
use serde::{Deserialize, Serialize};

use crate::decoder::{append, logit_nodes};
use crate::graph::{
    ForwardContext, Gemm, Graph, Ids, Input, Module, Node, Op, Program, Value, Weight, prune,
};

#[derive(Debug)]
pub struct DraftHead {
    /// Its input is the token embeddings, and its values and caches are numbered after the model's.
    /// The nodes before its layer make `hidden_states` from `target_states`.
    pub(crate) graph: Graph,
    /// Nodes to insert among the model's, in order. They fill `tapped` for every row.
    pub(crate) taps: Vec<Tap>,
    pub(crate) tapped: Value,
    /// The rows of `tapped` that a pass reads.
    pub(crate) target_states: Value,
    pub(crate) hidden_states: Value,
    /// What takes the place of `hidden_states` for the next draft token.
    pub(crate) recycled: Value,
    /// Each is absent where it uses the model's.
    pub(crate) embedding: Option<Weight>,
    pub(crate) lm_head: Option<Weight>,
    /// A module that a checkpoint has only if it has the head.
    pub(crate) marker: Module,
}

#[derive(Debug)]
pub(crate) struct Tap {
    /// The index of the model's node that it runs before.
    pub before: usize,
    pub node: Node,
}

/// One pass of a draft head. The row at position `i` has the token at `i + 1`.
#[derive(Default, Serialize, Deserialize)]
pub struct DraftPass {
    pub batch: Batch,
    /// For each row, where its hidden states are.
    pub source_rows: Vec<u32>,
    /// Whether those count the `logit_rows` of the head's last pass. Otherwise they are rows of the
    /// model's last step.
    pub is_recycled: bool,
    /// In rising order. With none, the pass only fills the head's KV cache.
    pub logit_rows: Vec<u32>,
}

/// A draft head's nodes within its model's program.
pub(crate) struct DraftSections {
    from_target: Range<usize>,
    /// These end with the last write to the cache.
    all_rows: Range<usize>,
    select_wanted: Range<usize>,
    wanted_rows: Range<usize>,
    logits: Range<usize>,
    recycle: Range<usize>,
    result: Value,
}

impl DraftHead {
    /// The model's layers with the taps among them, and how many nodes that makes up to the last
    /// tap.
    pub(crate) fn tap(&self, model: &Graph) -> (Vec<Node>, usize) {
        let mut nodes = Vec::new();
        let mut next = model.layer_start(0);
        for tap in &self.taps {
            nodes.extend_from_slice(&model.nodes[next..tap.before]);
            nodes.push(tap.node.clone());
            next = tap.before;
        }
        let num_tapped = nodes.len();
        nodes.extend_from_slice(&model.nodes[next..]);
        (nodes, num_tapped)
    }

    /// Adds its nodes after the model's, whose tables these are.
    pub(crate) fn append_to(
        &self,
        nodes: &mut Vec<Node>,
        embedding: Arc<Gemm>,
        lm_head: Arc<Gemm>,
        num_values: &mut usize,
    ) -> DraftSections {
        let graph = &self.graph;
        let table = |own: &Option<Weight>, shared| match own {
            Some(weight) => Arc::new(Gemm::column_parallel(vec![weight.clone()], Epilogue::Plain)),
            None => shared,
        };
        let select = |from: Value, to| Node::new(Op::SelectRows, vec![from.into()], to);
        let (combine, layers) = graph.nodes.split_at(graph.layer_start(0));

        let mut from_target = vec![select(self.tapped, self.target_states)];
        from_target.extend_from_slice(combine);
        let embed = Op::Embed {
            table: table(&self.embedding, embedding),
            ids: Ids::Tokens,
            scale: 1.0,
        };
        let mut body = vec![Node::new(embed, Vec::new(), graph.input)];
        body.extend_from_slice(layers);
        let pruned = prune(&body, &[self.hidden_states], self.recycled, 0, num_values);
        let last_write = body.iter().rposition(|node| node.op.writes_cache());
        let (all_rows, select_wanted) = pruned.all_rows.split_at(last_write.map_or(0, |at| at + 1));
        let output = Input {
            value: pruned.output,
            norm: graph.output.norm.clone(),
        };
        let logits = logit_nodes(table(&self.lm_head, lm_head), &output, num_values);
        DraftSections {
            result: logits[1].output,
            from_target: append(nodes, from_target),
            all_rows: append(nodes, all_rows.to_vec()),
            select_wanted: append(nodes, select_wanted.to_vec()),
            wanted_rows: append(nodes, pruned.wanted_rows),
            logits: append(nodes, logits),
            recycle: append(nodes, [select(pruned.output, self.hidden_states)]),
        }
    }
}

impl DraftSections {
    /// Gives the logits, if the pass asks for any.
    pub fn run<'p, B: Backend>(
        &self,
        program: &'p mut Program<B>,
        backend: &mut B,
        pass: &DraftPass,
        cache: &mut B::Cache,
    ) -> Option<&'p mut B::Tensor> {
        let mut run = |nodes: Range<usize>, batch, selected_rows, stops_after_kv_write| {
            let context = ForwardContext {
                cache: Some(&mut *cache),
                selected_rows,
                stops_after_kv_write,
                ..ForwardContext::new(batch)
            };
            program.run(backend, nodes, context);
        };
        let batch = &pass.batch;
        let input = if pass.is_recycled {
            &self.recycle
        } else {
            &self.from_target
        };
        run(input.clone(), batch, &pass.source_rows, false);
        let wanted = &pass.logit_rows;
        let last_write = self.all_rows.end - 1;
        run(self.all_rows.start..last_write, batch, &[], false);
        run(last_write..self.all_rows.end, batch, &[], wanted.is_empty());
        if wanted.is_empty() {
            return None;
        }
        run(self.select_wanted.clone(), batch, wanted, false);
        let narrowed = batch.select_rows(wanted);
        run(self.wanted_rows.clone(), &narrowed, wanted, false);
        let every_row = Vec::from_iter(0..wanted.len() as u32);
        run(self.logits.clone(), &narrowed, &every_row, false);
        Some(program.tensor(self.result))
    }
}
