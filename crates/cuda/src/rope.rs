//! The cosine and sine tables of rotary position embeddings (RoPE), including M-RoPE.

use ops::{Batch, Rope, RopeScaling};

use crate::Cuda;
use crate::memory::Tensor;
use crate::params::{RopeParams, RopePosition};
use crate::queue::Section;

impl Cuda {
    pub(crate) fn launch_rope_cos_sin(&mut self, rope: &Rope, batch: &Batch, out: &mut Tensor) {
        let long_frequencies = match &rope.scaling {
            RopeScaling::Switch { long, .. } => &long[..],
            _ => &[],
        };
        let mut positions = Vec::new();
        for (row, (slice, position)) in batch.rows().enumerate() {
            let coordinates = batch
                .mrope_positions
                .get(row)
                .copied()
                .unwrap_or([position as u32; 3]);
            let stretch = rope.stretch(coordinates[0], slice.rope_length);
            positions.push(RopePosition {
                coordinates,
                stretch: stretch.unwrap_or(1.0) as f32,
                is_long: (!long_frequencies.is_empty() && slice.rope_length > 0).into(),
            });
        }
        let pairs = rope.inv_freq.len();
        let frequencies = [&rope.inv_freq, long_frequencies].concat();
        let axes: Vec<u32> = (0..pairs)
            .map(|pair| rope.axes.get(pair).map_or(0, |&axis| axis.into()))
            .collect();
        let params = RopeParams {
            out: out.reshape(positions.len(), 2 * pairs, false),
            positions: self.queue.stage(Section::Direct, &positions),
            frequencies: self.queue.stage(Section::Direct, &frequencies),
            axes: self.queue.stage(Section::Direct, &axes),
            pairs: pairs as u32,
            magnitude: rope.attention_factor,
        };
        self.queue
            .launch(self.kernels.rope_cos_sin, [positions.len(), 1, 1], params);
    }
}
