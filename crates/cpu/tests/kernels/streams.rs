//! Mixing residual streams.

use ops::{Backend, MixWeights, StreamMix};
use proptest::prelude::*;
use tokenmill_cpu::Level;

use crate::{assert_close, cases, cpu, download, exact_values, random_values, tensor, widen};

const ROWS: usize = 3;

fn check(mix: &StreamMix<Vec<f32>>, dim: usize, seed: u64) {
    let StreamMix {
        inputs, outputs, ..
    } = *mix;
    let weights_width = inputs * outputs + 5;
    let values = random_values(ROWS * inputs * dim, seed);
    let token_weights = exact_values(ROWS * weights_width, seed ^ 1);
    let earlier = random_values(ROWS * outputs * dim, seed ^ 2);
    let mut expected = widen(&earlier);
    for (index, sum) in expected.iter_mut().enumerate() {
        let row = index / (outputs * dim);
        let output = index / dim % outputs;
        let weights = match &mix.weights {
            MixWeights::Constant(weights) => weights,
            MixWeights::PerToken { first_column } => {
                &token_weights[row * weights_width + first_column..]
            }
        };
        if !mix.accumulates {
            *sum = 0.0;
        }
        for input in 0..inputs {
            let value = values[(row * inputs + input) * dim + index % dim];
            *sum += f64::from(weights[output * inputs + input]) * f64::from(value);
        }
    }
    for level in Level::available() {
        let cpu = &mut cpu(level, 2);
        let x = tensor(cpu, inputs * dim, &values);
        let weights = tensor(cpu, weights_width, &token_weights);
        let mut out = tensor(cpu, outputs * dim, &earlier);
        cpu.mix_streams(mix, &x, Some(&weights), &mut out);
        assert_close(level, &download(cpu, &out), &expected, 1e-5);
    }
}

proptest! {
    #![proptest_config(cases(30))]

    #[test]
    fn mix_streams_matches_its_definition(
        inputs in 1..6usize,
        outputs in 1..6usize,
        dim in 1..70usize,
        accumulates: bool,
        first_column in prop::option::weighted(0.5, 0..6usize),
        seed: u64,
    ) {
        let weights = match first_column {
            Some(first_column) => MixWeights::PerToken { first_column },
            None => MixWeights::Constant(exact_values(inputs * outputs, !seed)),
        };
        check(&StreamMix { inputs, outputs, accumulates, weights }, dim, seed);
    }
}
