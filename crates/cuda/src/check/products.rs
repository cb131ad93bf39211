//! The case for one format of weights: each way in which models use a projection, on odd shapes.

use ops::{
    Activation, Addend, Backend, Epilogue, Float, LinearInput, Mlp, Moe, MoeWorkspace, NormKind,
    Part, Projection, Result, Scoring, Stored, WeightSpec,
};

use super::cases::{Bench, stored, values};
use crate::layout::Format;

const CLAMPED: Activation = Activation::SwigluOai {
    alpha: 1.7,
    limit: 0.5,
};

struct Weights {
    format: Format,
    /// The reference multiplies what the codes stand for, in f32.
    is_reference: bool,
    seed: u64,
}

impl Weights {
    /// About `wanted` inputs, with which a weight keeps its format.
    fn width(&self, wanted: usize) -> usize {
        let Format {
            group,
            runs_on,
            is_aligned,
            ..
        } = self.format;
        let width = wanted.max((2 * group).next_multiple_of(128));
        if runs_on {
            width.next_multiple_of(8) + usize::from(!is_aligned) * 3
        } else {
            width
        }
    }

    fn part(&mut self, [outputs, inputs]: [usize; 2], column: usize, is_shuffled: bool) -> Part {
        let Format {
            form,
            group,
            scale,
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
        // Without its first row, as a shard is.
        let stored = Stored::random(
            "check",
            WeightSpec {
                runs_on,
                permuted: is_shuffled,
                input_scaled: is_shuffled,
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
        }
    }

    fn mlp<B: Backend>(
        &mut self,
        bench: &mut Bench<B>,
        width: usize,
        is_shuffled: bool,
        combine: Epilogue,
    ) -> Result<Mlp<B>> {
        let inner = self.width(256);
        let up = [(); 2].map(|()| self.part([inner, width], 0, is_shuffled));
        Ok(Mlp {
            up: bench.linear(up, Epilogue::Gate(Activation::Silu))?,
            down: bench.linear([self.part([width, inner], 0, is_shuffled)], combine)?,
            intermediate_size: inner,
        })
    }
}

impl<B: Backend> Bench<'_, B> {
    pub fn linear(&mut self, parts: impl Into<Vec<Part>>, combine: Epilogue) -> Result<B::Linear> {
        self.backend.load_linear(Projection {
            parts: parts.into(),
            epilogue: combine,
            gather_output: false,
            max_rows: 256,
        })
    }

    pub fn products(&mut self, format: Format, rows: usize, is_reference: bool) -> Result<()> {
        let mut weights = Weights {
            format,
            is_reference,
            seed: 0,
        };
        let long = weights.width(1155);
        let short = weights.width(136);
        let x = self.random(rows, long)?;
        let addends = [self.random(2, 96)?, self.random(2, 2 * 45)?];
        let mut out = self.backend.alloc_tensor(4 * rows, long)?;
        let norm = self.norm(NormKind::Rms, long)?;
        let places = Vec::from_iter((0..rows as u32).map(|row| (row % 3).checked_sub(1)));
        let addend = |at: usize| Addend {
            values: &addends[at],
            rows: &places,
        };

        let mut parts = [(48, 0), (16, 48), (32, 64)]
            .map(|(outputs, column)| weights.part([outputs, long], column, false));
        parts[1].bias = Some(Stored::dense([16, 1], Float::F32, |rows| {
            Ok(values(16, 1)[rows].into())
        }));
        let linear = self.linear(parts, Epilogue::Plain)?;
        self.backend
            .linear_with_addend(&x, Some(&norm), &linear, addend(0), 96, &mut out);
        self.keep(&out);

        for (activation, is_shuffled) in [
            (Activation::GeluTanh, true),
            (Activation::Gelu, false),
            (Activation::ReluSquared, false),
            (CLAMPED, rows < 32),
        ] {
            let linear = self.linear(
                [(); 2].map(|()| weights.part([45, long], 0, is_shuffled)),
                Epilogue::Gate(activation),
            )?;
            self.backend
                .linear_with_addend(&x, Some(&norm), &linear, addend(1), 45, &mut out);
            self.keep(&out);
        }

        let windows = [(0, 5), (29, long - short)].map(|(column, first_input)| Part {
            first_input,
            ..weights.part([16, short], column, false)
        });
        let wide = self.random(rows, long + 5)?;
        let linear = self.linear(windows, Epilogue::Scale(Activation::Sigmoid))?;
        self.backend.linear(&wide, None, &linear, 45, &mut out);
        self.keep(&out);
        let table = self.linear([weights.part([37, long], 0, true)], Epilogue::SoftCap(0.7))?;
        self.backend.linear(&x, None, &table, 37, &mut out);
        self.keep(&out);
        self.backend.embed(&table, &[36, 0, 17], 3.0, &mut out);
        self.keep(&out);

        // The stream is small, so that what is added to it counts.
        let mut x = self.filled(
            short,
            &Vec::from_iter(values(rows * short, 2).iter().map(|value| value / 8.0)),
        )?;
        let norm = self.norm(NormKind::Layer, short)?;
        let mlp = weights.mlp(self, short, false, Epilogue::Add)?;
        self.backend
            .linear(&x, Some(&norm), &mlp.up, mlp.intermediate_size, &mut out);
        self.backend.linear(&out, None, &mlp.down, short, &mut x);
        self.keep(&x);

        // The router reads the first inputs, which lie too far apart for rounding to change its
        // choice.
        let count = 4;
        let mut inputs = values(rows * short, 3);
        inputs
            .chunks_mut(short)
            .enumerate()
            .for_each(|(row, inputs)| {
                (0..count).for_each(|at| inputs[(at + row / 2) % count] = at as f32 * 0.75 - 1.0)
            });
        let identity = move |rows: std::ops::Range<usize>| {
            Ok(rows
                .flat_map(|row| (0..short).map(move |at| f32::from(at == row)))
                .collect())
        };
        let router = self.linear(
            [Part {
                weight: Stored::dense([count, short], Float::F32, identity),
                bias: None,
                column: 0,
                first_input: 0,
            }],
            Epilogue::Plain,
        )?;
        let experts = (0..count)
            .map(|index| weights.mlp(self, short, index == 1, Epilogue::Plain))
            .collect::<Result<_>>()?;
        let normalize = rows.is_multiple_of(2);
        let mut experts = Moe {
            router,
            scoring: Scoring::Softmax,
            experts,
            top_k: 2,
            norm_topk_prob: normalize,
            expert_scales: None,
        };
        let norm = self.norm(NormKind::Rms, short)?;
        let x = self.filled(short, &inputs)?;
        let mut inner = self.backend.alloc_tensor(rows, mlp.intermediate_size)?;
        let mut results = self.backend.alloc_tensor(rows, short)?;
        let input = |norm| LinearInput {
            x: &x,
            norm: Some(norm),
        };
        let workspace = MoeWorkspace {
            intermediate: &mut inner,
            expert_outputs: &mut results,
        };
        self.backend
            .moe(&experts, input(&norm), input(&norm), workspace, &mut out);
        self.keep(&out);
        let bias = self
            .backend
            .load_vector(&stored([count, 1], vec![0.0, 0.0, 0.3, 0.0]))?;
        let weight = self
            .backend
            .load_vector(&stored([short, 1], vec![0.6; short]))?;
        experts.scoring = Scoring::Sigmoid {
            correction_bias: bias,
            n_group: 2,
            topk_group: 1,
        };
        experts.expert_scales = Some(self.vector(count, 1.0)?);
        let router_norm = ops::Norm {
            kind: NormKind::Rms,
            epsilon: 1e-3,
            weight,
            bias: None,
        };
        let workspace = MoeWorkspace {
            intermediate: &mut inner,
            expert_outputs: &mut results,
        };
        self.backend.moe(
            &experts,
            input(&router_norm),
            input(&norm),
            workspace,
            &mut out,
        );
        self.keep(&out);
        Ok(())
    }
}
