//! Rotary position embeddings (RoPE), including M-RoPE: their tables, and RoPE by itself.

use ops::{Batch, HeadRotation, Rope, RopeScaling, Slice};

use crate::Cuda;
use crate::memory::Tensor;
use crate::params::{RopeParams, RopePosition, RopeTable, RotateHeadsParams};
use crate::queue::Section;

impl Cuda {
    /// `rows` gives each one's slice, and its time, height and width.
    pub(crate) fn stage_rope<'a>(
        &mut self,
        rope: &Rope,
        rows: impl Iterator<Item = (&'a Slice, [u32; 3])>,
    ) -> RopeTable {
        let long_frequencies = match &rope.scaling {
            RopeScaling::Switch { long, .. } => &long[..],
            _ => &[],
        };
        let mut positions = Vec::new();
        for (slice, coordinates) in rows {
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
        RopeTable {
            positions: self.queue.stage(Section::Direct, &positions),
            frequencies: self.queue.stage(Section::Direct, &frequencies),
            axes: self.queue.stage(Section::Direct, &axes),
            pairs: pairs as u32,
            magnitude: rope.attention_factor,
        }
    }

    pub(crate) fn launch_rope_cos_sin(&mut self, rope: &Rope, batch: &Batch, out: &mut Tensor) {
        let rows = batch.rows().enumerate().map(|(row, (slice, position))| {
            let coordinates = batch.mrope_positions.get(row).copied();
            (slice, coordinates.unwrap_or([position as u32; 3]))
        });
        let params = RopeParams {
            out: out.reshape(batch.row_count(), 2 * rope.inv_freq.len(), false),
            rope: self.stage_rope(rope, rows),
        };
        self.queue
            .launch(self.kernels.rope_cos_sin, [out.rows, 1, 1], params);
    }

    /// Rotates the first `heads` heads of each row.
    pub(crate) fn launch_rotate_heads(
        &mut self,
        rotation: HeadRotation,
        heads: usize,
        cos_sin: &Tensor,
        x: &Tensor,
    ) {
        let params = RotateHeadsParams {
            x: x.view(),
            cos_sin: cos_sin.view(),
            heads: heads as u32,
            head_dim: rotation.head_dim as u32,
            pairs: cos_sin.columns as u32 / 2,
            direction: if rotation.is_inverse { -1.0 } else { 1.0 },
        };
        self.queue
            .launch(self.kernels.rotate_heads, [x.rows, 1, 1], params);
    }
}
