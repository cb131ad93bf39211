//! The cases for row and column operations, and for RoPE's tables.

use std::sync::Arc;

use ops::{
    Backend, Batch, ColumnNorm, HeadRotation, MixWeights, NormKind, Result, Rope, RopeScaling,
    RopeStyle, RowwiseOp, Slice, StreamMix,
};

use super::harness::{Harness, random_values, rope};

impl<B: Backend> Harness<'_, B> {
    pub fn row_operations(&mut self) -> Result<()> {
        let mut x = self.random(6, 301)?;
        let update = self.random(6, 301)?;
        let mut out = self.backend.alloc_tensor(6, 903)?;
        let layer = self.norm(NormKind::Layer, 301)?;
        let gemma = self.norm(NormKind::GemmaRms, 301)?;
        self.backend.add(&mut x, &update, Some(&gemma));
        self.backend.select_rows(&x, &[4, 0, 4], &mut out);
        self.backend
            .scatter_rows(&update, &[(5, 1), (2, 3)], &mut out);
        self.record(&out);
        let factor = self.vector(1, 2.0)?;
        self.backend.select_columns(&x, None, 17..290, &mut out);
        self.backend.scale(&mut out, &factor);
        self.record(&out);
        self.backend.norm(&x, &layer, 3, &mut out);
        self.record(&out);
        self.rope_tables(&mut out);
        Ok(())
    }

    /// Column ranges that start at odd offsets, with gaps that must stay as they are.
    pub fn column_operations(&mut self) -> Result<()> {
        let x = self.random(6, 701)?;
        let mut out = self.backend.alloc_tensor(6, 701)?;
        self.backend
            .select_columns(&x, Some(&[5, 1, 1]), 3..650, &mut out);
        self.record(&out);
        let narrow = self.norm(NormKind::Layer, 41)?;
        // Wider than a block, so that each thread rewrites several values in place.
        let wide = self.norm(NormKind::Rms, 531)?;
        let norms = [
            ColumnNorm {
                columns: 5..46,
                norm: &narrow,
            },
            ColumnNorm {
                columns: 51..92,
                norm: &narrow,
            },
            ColumnNorm {
                columns: 92..623,
                norm: &wide,
            },
        ];
        self.backend.norm_columns(&mut out, &norms);
        self.record(&out);
        Ok(())
    }

    pub fn heads_and_streams(&mut self) -> Result<()> {
        let width = 270;
        let mut x = self.random(2, 3 * width)?;
        let gates = self.random(2, 9)?;
        self.backend
            .rowwise(&RowwiseOp::GateHeads, Some(&gates), &mut x);
        let cos_sin = self.random(2, 60)?;
        let rotation = HeadRotation {
            head_dim: 81,
            style: RopeStyle::Neox,
            is_inverse: true,
        };
        self.backend.rotate_heads(rotation, &cos_sin, &mut x);
        self.record(&x);

        let mut out = self.backend.alloc_tensor(2, 2 * width)?;
        let constant = StreamMix {
            inputs: 3,
            outputs: 2,
            accumulates: false,
            weights: MixWeights::Constant(self.vector(6, 0.0)?),
        };
        self.backend.mix_streams(&constant, &x, None, &mut out);
        let per_token = StreamMix {
            accumulates: true,
            weights: MixWeights::PerToken { first_column: 3 },
            ..constant
        };
        self.backend
            .mix_streams(&per_token, &x, Some(&gates), &mut out);
        self.record(&out);
        Ok(())
    }

    fn rope_tables(&mut self, out: &mut B::Tensor) {
        let slice = |start, rope_length| Slice {
            rope_length,
            ..Slice::causal(start, 2, Arc::default())
        };
        let mut batch = Batch {
            slices: vec![slice(7, 0), slice(300, 400)],
            ..Batch::default()
        };
        for rule in [
            RopeScaling::Dynamic {
                original: 8,
                factor: 2.0,
            },
            RopeScaling::Switch {
                original: 64,
                long: random_values(70, 1),
            },
        ] {
            self.backend.rope_cos_sin(
                &Rope {
                    scaling: rule,
                    ..rope(70)
                },
                &batch,
                out,
            );
            self.record(out);
        }
        batch.mrope_positions = (0..4).map(|row| [row, 9 * row, 50 - row]).collect();
        self.backend.rope_cos_sin(
            &Rope {
                axes: vec![0, 1, 1, 2, 2],
                ..rope(6)
            },
            &batch,
            out,
        );
        self.record(out);
    }
}
