//! Row pruning. Of a prompt, only the last token needs logits, so the other rows are dropped as
//! soon as all their keys, values and states are cached.

use std::collections::{BTreeSet, HashMap};

use super::{Node, Op, Value};

pub struct Pruned {
    /// These run on every row, and end by selecting the wanted ones.
    pub all_rows: Vec<Node>,
    pub wanted_rows: Vec<Node>,
    pub output: Value,
}

/// `inputs` are the values that `nodes` begin with, and the first `num_kept` nodes need every row in
/// any case. New values take ids from `num_values` on.
pub fn prune(
    nodes: &[Node],
    inputs: &[Value],
    output: Value,
    num_kept: usize,
    num_values: &mut usize,
) -> Pruned {
    let last_write = nodes.iter().rposition(|node| node.op.writes_cache());
    let (before, after) = nodes.split_at(last_write.map_or(0, |index| index + 1).max(num_kept));
    let mut earlier: BTreeSet<Value> = before.iter().map(|node| node.output).collect();
    earlier.extend(inputs);

    // A wide value that is only ever sliced is not copied. Each slice selects the rows for itself.
    let mut wanted_rows = after.to_vec();
    let mut copied = BTreeSet::from([output]);
    for node in after {
        if !matches!(node.op, Op::SelectColumns { .. }) {
            copied.extend(node.values());
        }
    }
    for node in &mut wanted_rows {
        if let Op::SelectColumns { selects_rows, .. } = &mut node.op {
            let source = &node.inputs[0].value;
            *selects_rows = earlier.contains(source) && !copied.contains(source);
        }
    }

    // The newest goes first, which frees its buffer for the copy of the residual stream.
    let mut all_rows = before.to_vec();
    let mut copies = HashMap::new();
    for &value in earlier.iter().rev().filter(|value| copied.contains(value)) {
        let copy = Value {
            id: *num_values,
            ..value
        };
        *num_values += 1;
        all_rows.push(Node::new(Op::SelectRows, vec![value.into()], copy));
        copies.insert(value, copy);
    }
    let copy_of = |value: Value| copies.get(&value).copied().unwrap_or(value);
    for node in &mut wanted_rows {
        node.output = copy_of(node.output);
        for input in &mut node.inputs {
            input.value = copy_of(input.value);
        }
    }
    Pruned {
        all_rows,
        wanted_rows,
        output: copy_of(output),
    }
}
