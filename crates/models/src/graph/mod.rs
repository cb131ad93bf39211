//! A model's forward pass as a graph: a list of the back end's operations, in the order they run.
//!
//! A family records it with a [`Builder`], from the config alone. [`Program`] loads any part of it
//! onto a device and interprets it. There is no optimizer: a fusion is there because the family
//! asked for it. Activation buffers, KV cache specs, tensor-parallel shards, pipeline cuts and
//! calibration's wiring are all derived from the list.

mod buffers;
mod builder;
mod features;
mod finder;
mod hazards;
mod load;
mod lora;
mod module;
mod op;
mod parameter;
mod prune;
mod run;
mod sharding;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

pub use builder::{Builder, Compression, Layer, Mix, SelectedKeys, check_heads};
pub use finder::{Affine, Finder};
pub use load::{Interface, LoadOptions};
pub use lora::{FindLora, LoadLinear, LoraModule, LoraSlots};
pub use module::Module;
pub use op::*;
use ops::{LayerCacheSpec, Role, Rope};
pub use parameter::{Linear, Norm, NormConfig, NormWeight, NormWeights, Opaque, Vector, Weight};
pub use prune::prune;
pub use run::{ForwardContext, Program};
pub use sharding::HeadSplit;

#[derive(Debug)]
pub struct Graph {
    /// The token embeddings of a text model, or the pixel values of a vision encoder.
    pub input: Value,
    pub nodes: Vec<Node>,
    /// The last hidden states, with the final norm.
    pub output: Input,
    /// Each layer's nodes. Those before the first layer prepare its input.
    pub layers: Vec<Range<usize>>,
    /// The hidden states that each layer takes, and then those that the last gives.
    pub layer_inputs: Vec<Value>,
    /// What the layers keep between steps. Operations refer to these by index.
    pub caches: Vec<LayerCacheSpec>,
    /// Whether attention is bidirectional, so that no step reads what another has cached.
    pub is_encoder: bool,
    /// The name of the list of layers, which tells which prefix a checkpoint uses.
    pub layers_name: &'static str,
    /// Replaces the role of every projection.
    pub projection_role: Option<Role>,
    /// Values with this id or a higher one are free to be added.
    pub num_values: usize,
}

impl Graph {
    /// The first node of a layer or, for the number of layers, the first node after them.
    pub fn layer_start(&self, layer: usize) -> usize {
        match self.layers.get(layer) {
            Some(nodes) => nodes.start,
            None => self.layers.last().map_or(0, |nodes| nodes.end),
        }
    }

    pub fn layer_nodes(&self, layers: Range<usize>) -> &[Node] {
        &self.nodes[self.layer_start(layers.start)..self.layer_start(layers.end)]
    }

    /// The values that pass from before a layer to it or beyond: the hidden states, and anything
    /// else that a pipeline stage would have to send on.
    pub fn live_values(&self, layer: usize) -> Vec<Value> {
        let (before, after) = self.nodes.split_at(self.layer_start(layer));
        let needed = after
            .iter()
            .flat_map(Node::values)
            .chain([self.output.value]);
        let needed: BTreeSet<Value> = needed.collect();
        let written = before.iter().map(|node| node.output).chain([self.input]);
        let live: BTreeSet<Value> = written.filter(|value| needed.contains(value)).collect();
        live.into_iter().collect()
    }

    /// The indices of the caches that some layers use.
    pub fn caches_of(&self, layers: Range<usize>) -> Range<usize> {
        let indices = || {
            self.layer_nodes(layers.clone())
                .iter()
                .flat_map(|node| node.op.caches())
        };
        indices().min().unwrap_or(0)..indices().max().map_or(0, |last| last + 1)
    }

    /// Where the model can be cut so that no cache is used on both sides: the layers that can begin
    /// a pipeline stage, and then the number of layers.
    pub fn cuts(&self) -> Vec<usize> {
        let mut first_user = vec![usize::MAX; self.caches.len()];
        let mut is_cut = vec![true; self.layers.len() + 1];
        for layer in 0..self.layers.len() {
            for cache in self
                .layer_nodes(layer..layer + 1)
                .iter()
                .flat_map(|node| node.op.caches())
            {
                first_user[cache] = first_user[cache].min(layer);
                is_cut[first_user[cache] + 1..layer + 1].fill(false);
            }
        }
        (0..is_cut.len()).filter(|&layer| is_cut[layer]).collect()
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.nodes.iter().filter_map(|node| match &node.op {
            Op::Attention { attention, .. } => Some(&**attention),
            _ => None,
        })
    }

    pub fn ropes(&self) -> impl Iterator<Item = &Arc<Rope>> {
        self.attentions()
            .filter_map(|attention| attention.rope.as_ref())
    }
}
