//! Mistakes in a family's code that would give wrong numbers in silence. They panic as the graph is
//! built, and no config can cause one.

use std::collections::HashSet;
use std::sync::Arc;

use super::{Node, Norm, Op, Value};

#[derive(Default)]
pub struct Hazards {
    normed_reads: Vec<NormedRead>,
    /// Attention applies RoPE to its input in place.
    consumed: HashSet<Value>,
}

struct NormedRead {
    value: Value,
    norm: Norm,
    is_stale: bool,
}

impl Hazards {
    pub fn check(&mut self, node: &Node) {
        for input in &node.inputs {
            assert_ne!(
                input.value, node.output,
                "an operation reads its own output"
            );
            assert!(
                !self.consumed.contains(&input.value),
                "qkv is read after attention"
            );
            let Some(norm) = &input.norm else {
                assert!(
                    !matches!(node.op, Op::Norm { .. }),
                    "a norm node has no norm"
                );
                continue;
            };
            let is_same =
                |read: &&NormedRead| read.value == input.value && Arc::ptr_eq(&read.norm, norm);
            match self.normed_reads.iter().find(is_same) {
                Some(read) => assert!(
                    !read.is_stale,
                    "norm(x) is read again after x has been updated"
                ),
                None => self.normed_reads.push(NormedRead {
                    value: input.value,
                    norm: norm.clone(),
                    is_stale: false,
                }),
            }
        }
        for read in &mut self.normed_reads {
            read.is_stale |= read.value == node.output;
        }
        match node.op {
            Op::Attention { .. } => self.consumed.extend([node.inputs[0].value]),
            Op::Add => assert_eq!(
                node.inputs[0].width(),
                node.output.width,
                "a sum of two widths"
            ),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::graph::{Builder, Module, NormConfig};

    #[test]
    #[should_panic(expected = "after x has been updated")]
    fn a_parallel_block_cannot_add_to_x_between_its_two_branches() {
        let mut b = Builder::decoder(8);
        let x = b.input();
        let layer = Module::model();
        let h = NormConfig::rms(1e-6).apply(layer.at("norm"), x);
        let first = b.linear(layer.linear("first"), &h, 8);
        b.add(first, x);
        b.linear(layer.linear("second"), &h, 8);
    }
}
