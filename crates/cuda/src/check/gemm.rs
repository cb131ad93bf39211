//! The GEMM case for one weight format: every way that models use a linear layer, on odd shapes.

use ops::{
    Activation, Addend, Backend, Epilogue, Float, Mlp, NormKind, Part, Result, Stored, Superblock,
    WeightSpec,
};

use super::harness::{Harness, random_values};
use crate::format::Format;

const SWIGLU_OAI: Activation = Activation::SwigluOai {
    alpha: 1.7,
    limit: 0.5,
};

/// Makes random weights of one format.
pub struct Weights {
    format: Format,
    /// The reference multiplies the dequantized weights in f32.
    is_reference: bool,
    seed: u64,
}

impl Weights {
    /// A width of at least `min_inputs` at which a weight keeps this format.
    fn width(&self, min_inputs: usize) -> usize {
        let Format {
            group,
            runs_on,
            is_aligned,
            superblock,
            ..
        } = self.format;
        let width = min_inputs.max((2 * group).next_multiple_of(128));
        if superblock.is_some() {
            width.next_multiple_of(Superblock::INPUTS)
        } else if runs_on {
            width.next_multiple_of(8) + usize::from(!is_aligned) * 3
        } else {
            width
        }
    }

    fn part(&mut self, [outputs, inputs]: [usize; 2], column: usize, is_permuted: bool) -> Part {
        let Format {
            form,
            group,
            scale,
            superblock,
            runs_on,
            ..
        } = self.format;
        let spec = WeightSpec::quantized(
            outputs + 1,
            inputs,
            form,
            if group == 0 { inputs } else { group },
            scale,
        );
        self.seed += 1;
        // The first row is dropped, as in a tensor-parallel shard.
        let stored = Stored::random(
            "check",
            WeightSpec {
                superblock,
                runs_on,
                permuted: is_permuted,
                input_scaled: is_permuted,
                ..spec
            },
            self.seed,
        )
        .rows(1..outputs + 1);
        let weight = if self.is_reference {
            Stored::dense([outputs, inputs], Float::F32, move |rows| {
                stored.rows(rows).values()
            })
        } else {
            stored
        };
        Part {
            weight,
            bias: None,
            column,
            first_input: 0,
            scale: 1.0,
        }
    }

    pub fn mlp<B: Backend>(
        &mut self,
        harness: &mut Harness<B>,
        width: usize,
        is_permuted: bool,
        epilogue: Epilogue,
    ) -> Result<Mlp<B>> {
        let intermediate_size = self.width(256);
        let up = [(); 2].map(|()| self.part([intermediate_size, width], 0, is_permuted));
        Ok(Mlp {
            up: harness.linear(up, Epilogue::Gate(Activation::Silu))?,
            down: harness.linear(
                [self.part([width, intermediate_size], 0, is_permuted)],
                epilogue,
            )?,
            intermediate_size,
        })
    }
}

impl<B: Backend> Harness<'_, B> {
    pub fn gemm(&mut self, format: Format, rows: usize, is_reference: bool) -> Result<()> {
        let mut weights = Weights {
            format,
            is_reference,
            seed: 0,
        };
        let long = weights.width(1155);
        let short = weights.width(136);
        let mut out = self.backend.alloc_tensor(4 * rows, long)?;
        self.epilogues(&mut weights, rows, [long, short], &mut out)?;
        self.residual_mlp(&mut weights, rows, short, &mut out)?;
        self.moe(&mut weights, rows, short, &mut out)
    }

    /// `long` and `short` are input widths.
    fn epilogues(
        &mut self,
        weights: &mut Weights,
        rows: usize,
        [long, short]: [usize; 2],
        out: &mut B::Tensor,
    ) -> Result<()> {
        let x = self.random(rows, long)?;
        let addends = [self.random(2, 96)?, self.random(2, 2 * 45)?];
        let norm = self.norm(NormKind::Rms, long)?;
        let addend_rows = Vec::from_iter((0..rows as u32).map(|row| (row % 3).checked_sub(1)));
        let addend = |index: usize| Addend {
            values: &addends[index],
            rows: &addend_rows,
        };

        let mut parts = [(48, 0), (16, 48), (32, 64)]
            .map(|(outputs, column)| weights.part([outputs, long], column, false));
        parts[1].bias = Some(Stored::dense([16, 1], Float::F32, |rows| {
            Ok(random_values(16, 1)[rows].into())
        }));
        parts[1].scale = 0.5;
        let linear = self.linear(parts, Epilogue::Plain)?;
        self.backend
            .linear_with_addend(&x, Some(&norm), &linear, addend(0), 96, out);
        self.record(out);

        let narrow = self.random(rows, short)?;
        for activation in [
            Activation::SiluClamped { limit: 0.3 },
            Activation::SwigluStep { limit: 0.3 },
        ] {
            let parts = [1.5, 0.7].map(|scale| Part {
                scale,
                ..weights.part([8, short], 0, false)
            });
            let linear = self.linear(parts, Epilogue::Gate(activation))?;
            self.backend.linear(&narrow, None, &linear, 8, out);
            self.record(out);
        }

        for (activation, is_permuted) in [
            (Activation::GeluTanh, true),
            (Activation::Gelu, false),
            (Activation::ReluSquared, false),
            (SWIGLU_OAI, rows < 32),
        ] {
            let linear = self.linear(
                [(); 2].map(|()| weights.part([45, long], 0, is_permuted)),
                Epilogue::Gate(activation),
            )?;
            self.backend
                .linear_with_addend(&x, Some(&norm), &linear, addend(1), 45, out);
            self.record(out);
        }

        let windows = [(0, 5), (29, long - short)].map(|(column, first_input)| Part {
            first_input,
            ..weights.part([16, short], column, false)
        });
        let wide = self.random(rows, long + 5)?;
        let linear = self.linear(windows, Epilogue::Scale(Activation::Sigmoid))?;
        self.backend.linear(&wide, None, &linear, 45, out);
        self.record(out);
        let table = self.linear([weights.part([37, long], 0, true)], Epilogue::SoftCap(0.7))?;
        self.backend.linear(&x, None, &table, 37, out);
        self.record(out);
        self.backend.embed(&table, &[36, 0, 17], 3.0, out);
        self.record(out);

        Ok(())
    }

    fn residual_mlp(
        &mut self,
        weights: &mut Weights,
        rows: usize,
        width: usize,
        out: &mut B::Tensor,
    ) -> Result<()> {
        // The residual is small, so that an error in the update shows.
        let mut x = self.tensor_from(
            width,
            &Vec::from_iter(
                random_values(rows * width, 2)
                    .iter()
                    .map(|value| value / 8.0),
            ),
        )?;
        let norm = self.norm(NormKind::Layer, width)?;
        let mlp = weights.mlp(self, width, false, Epilogue::Add)?;
        self.backend
            .linear(&x, Some(&norm), &mlp.up, mlp.intermediate_size, out);
        self.backend.linear(out, None, &mlp.down, width, &mut x);
        self.record(&x);

        Ok(())
    }
}
