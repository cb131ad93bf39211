//! Activation memory. Values whose lifetimes do not overlap share a buffer.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::{Interface, Node, Rows, Value};

pub struct Buffer {
    pub rows: Rows,
    pub width: usize,
    /// Whether it holds only the interface's local input.
    pub is_local: bool,
    /// The first and the last node of each value in it.
    lifetimes: BTreeMap<usize, usize>,
}

#[derive(Default)]
pub struct BufferPlan {
    pub buffers: Vec<Buffer>,
    pub buffer_of: HashMap<Value, usize>,
}

#[derive(Clone, Copy)]
struct Lifetime {
    first: usize,
    last: usize,
}

impl Buffer {
    fn is_free(&self, lifetime: Lifetime) -> bool {
        let latest = self.lifetimes.range(..=lifetime.last).next_back();
        latest.is_none_or(|(_, &last)| last < lifetime.first)
    }
}

impl BufferPlan {
    /// Greedy by size (Pisarchyk and Lee, arXiv:2001.03288): from the widest value on, each takes
    /// the first buffer that is free for all its life.
    pub fn new(nodes: &[Node], interface: &Interface) -> Self {
        let mut values = Vec::from_iter(lifetimes(nodes, interface));
        values.sort_by_key(|(value, lifetime)| (Reverse(value.width), lifetime.first, value.id));
        let mut plan = Self::default();
        for (value, lifetime) in values {
            let is_local = interface.local_input == Some(value);
            let suits = |buffer: &Buffer| {
                buffer.rows == value.rows && buffer.is_local == is_local && buffer.is_free(lifetime)
            };
            let index = plan.buffers.iter().position(suits).unwrap_or_else(|| {
                plan.buffers.push(Buffer {
                    rows: value.rows,
                    width: value.width,
                    is_local,
                    lifetimes: BTreeMap::new(),
                });
                plan.buffers.len() - 1
            });
            plan.buffers[index]
                .lifetimes
                .insert(lifetime.first, lifetime.last);
            plan.buffer_of.insert(value, index);
        }
        plan
    }
}

fn lifetimes(nodes: &[Node], interface: &Interface) -> HashMap<Value, Lifetime> {
    let mut lifetimes = HashMap::new();
    let mut mention = |value: Value, node: usize| {
        let lifetime = lifetimes.entry(value).or_insert(Lifetime {
            first: node,
            last: node,
        });
        lifetime.last = node;
    };
    for &value in interface.inputs.iter().chain(&interface.local_input) {
        mention(value, 0);
    }
    for (index, node) in nodes.iter().enumerate() {
        for value in node.values() {
            mention(value, index);
        }
    }
    for &value in &interface.outputs {
        mention(value, nodes.len());
    }
    lifetimes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::Op;

    #[test]
    fn a_buffer_is_reused_once_its_value_is_dead_and_not_before() {
        let value = |id, width| Value {
            id,
            width,
            rows: Rows::Tokens,
        };
        let x = value(0, 8);
        let qkv = value(1, 24);
        let attention = value(2, 8);
        let mlp = value(3, 32);
        let node = |input: Value, output| Node::new(Op::Add, vec![input.into()], output);
        let nodes = [
            node(x, qkv),
            node(qkv, attention),
            node(attention, x),
            node(x, mlp),
            node(mlp, x),
        ];
        let interface = Interface {
            inputs: vec![x],
            outputs: vec![x],
            local_input: None,
        };

        let plan = BufferPlan::new(&nodes, &interface);

        assert_eq!(
            Vec::from_iter(plan.buffers.iter().map(|buffer| buffer.width)),
            [32, 8, 8]
        );
        assert_eq!(
            [mlp, qkv, x, attention].map(|value| plan.buffer_of[&value]),
            [0, 0, 1, 2]
        );
    }
}
