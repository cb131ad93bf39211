//! Inputs and results of a self-test case, on any back end.

use ops::{
    Backend, Epilogue, Float, Norm, NormKind, Part, Projection, Result, Rope, RopeScaling, Stored,
};

/// Uniform between -1 and 1.
pub fn random_values(count: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

pub fn dense_weight([outputs, inputs]: [usize; 2], values: Vec<f32>) -> Stored {
    Stored::dense([outputs, inputs], Float::F32, move |rows| {
        Ok(values[rows.start * inputs..rows.end * inputs].into())
    })
}

/// The only part of a layer, with no bias.
pub fn whole_part(weight: Stored) -> Part {
    Part {
        weight,
        bias: None,
        column: 0,
        first_input: 0,
        scale: 1.0,
    }
}

pub fn rope(pairs: usize) -> Rope {
    let frequencies = (0..pairs)
        .map(|pair| 100f32.powf(-(pair as f32) / pairs as f32))
        .collect();
    Rope {
        inv_freq: frequencies,
        axes: Vec::new(),
        attention_factor: 1.1,
        scaling: RopeScaling::Fixed,
    }
}

pub struct Harness<'a, B> {
    pub backend: &'a mut B,
    pub results: Vec<Vec<f32>>,
    seed: u64,
}

impl<'a, B: Backend> Harness<'a, B> {
    pub fn new(backend: &'a mut B) -> Self {
        Self {
            backend,
            results: Vec::new(),
            seed: 100,
        }
    }

    /// Adds a tensor to the results. This waits for the GPU, so the inputs may then be dropped.
    pub fn record(&mut self, tensor: &B::Tensor) {
        let mut values = Vec::new();
        self.backend.download(tensor, &mut values);
        self.results.push(values);
    }

    pub fn tensor_from(&mut self, columns: usize, values: &[f32]) -> Result<B::Tensor> {
        let mut tensor = self.backend.alloc_tensor(values.len() / columns, columns)?;
        self.backend.upload(values, columns, &mut tensor);
        Ok(tensor)
    }

    pub fn random(&mut self, rows: usize, columns: usize) -> Result<B::Tensor> {
        self.seed += 1;
        self.tensor_from(columns, &random_values(rows * columns, self.seed))
    }

    pub fn vector(&mut self, len: usize, mean: f32) -> Result<B::Vector> {
        self.seed += 1;
        self.backend.load_vector(&dense_weight(
            [len, 1],
            random_values(len, self.seed)
                .iter()
                .map(|value| mean + value / 3.0)
                .collect(),
        ))
    }

    pub fn norm(&mut self, kind: NormKind, len: usize) -> Result<Norm<B>> {
        let bias = if kind == NormKind::Layer {
            Some(self.vector(len, 0.0)?)
        } else {
            None
        };
        let mean = if kind == NormKind::GemmaRms { 0.0 } else { 1.0 };
        Ok(Norm {
            kind,
            epsilon: 1e-3,
            weight: self.vector(len, mean)?,
            bias,
        })
    }

    pub fn linear(&mut self, parts: impl Into<Vec<Part>>, epilogue: Epilogue) -> Result<B::Linear> {
        self.backend.load_linear(Projection {
            parts: parts.into(),
            epilogue,
            gather_output: false,
            max_rows: 256,
        })
    }
}
