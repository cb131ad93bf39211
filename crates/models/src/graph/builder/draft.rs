//! Records a draft head, whose graph continues the numbering of its model's values and caches.

use ops::{MixWeights, Result, StreamMix};

use super::{Builder, mark_small_weights};
use crate::graph::{Graph, Input, Node, Op, Rows, Value, Vector};

impl Builder {
    /// A head for `model`, whose input has this width.
    pub fn draft_head(model: &Graph, width: usize) -> Self {
        let mut builder = Self::decoder(width);
        builder.graph.num_values = model.num_values;
        builder.graph.caches.clone_from(&model.caches);
        builder.graph.input = builder.external(width);
        builder
    }

    /// A value that is written outside this graph.
    pub fn external(&mut self, width: usize) -> Value {
        self.value(width, Rows::Tokens)
    }

    /// Records all that runs for each draft token.
    pub fn draft_layers(
        &mut self,
        record: impl FnOnce(&mut Self) -> Result<Input>,
    ) -> Result<Input> {
        let start = self.graph.nodes.len();
        let output = record(self)?;
        mark_small_weights(&mut self.graph.nodes[start..]);
        self.graph.layers.push(start..self.graph.nodes.len());
        Ok(output)
    }

    /// Values of one width, side by side.
    pub fn concat(&mut self, parts: &[Value]) -> Value {
        let output = self.value(parts.len() * parts[0].width, parts[0].rows);
        for (index, &part) in parts.iter().enumerate() {
            self.push(Self::concat_node(part, index, output));
        }
        output
    }

    /// Makes `part` the run of columns at `index` in `output`. The one at 0 must run first.
    pub fn concat_node(part: Value, index: usize, output: Value) -> Node {
        let outputs = output.width / part.width;
        let mut weights = vec![0.0; outputs];
        weights[index] = 1.0;
        let mix = StreamMix {
            inputs: 1,
            outputs,
            accumulates: index > 0,
            weights: MixWeights::Constant(Vector::Computed(weights)),
        };
        Node::new(Op::MixStreams(mix), vec![part.into()], output)
    }
}
