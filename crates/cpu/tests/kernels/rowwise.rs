//! Operations on one row at a time.

use std::sync::Arc;

use ops::{
    Activation, Backend, Batch, ColumnNorm, HeadRotation, NormKind, RopeStyle, RowwiseOp, Slice,
};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::Level;

use crate::{
    assert_close, cases, cpu, dot, download, random_norm, random_values, reference_norm,
    reference_rope, rope, sigmoid, silu, softmax, softplus, tensor, widen,
};

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn norm_columns_norms_only_its_columns_with_the_bits_of_norm(
        rows in 1..11usize,
        gap in 0..20usize,
        widths in [1..70usize, 1..70usize],
        kind in select(vec![NormKind::Rms, NormKind::GemmaRms, NormKind::Layer]),
        seed: u64,
    ) {
        check_norm_columns(rows, gap, widths, kind, seed);
    }

    #[test]
    fn rowwise_ops_match_their_definitions(
        streams in 1..6usize, dim in 1..40usize, iterations in 1..21usize, seed: u64,
    ) {
        check_rowwise_ops(streams, dim, iterations, seed);
    }
}

fn check_rowwise_ops(streams: usize, dim: usize, iterations: usize, seed: u64) {
    let width = streams * dim;
    let vector = |len: usize, salt: u64| random_values(len, seed ^ salt);
    let xielu = RowwiseOp::Xielu {
        alpha_p: vector(1, 1),
        alpha_n: vector(1, 2),
        beta: vector(1, 3),
        eps: vec![-0.1],
    };
    let gaussian_topk = RowwiseOp::GaussianTopk {
        std_multiplier: 0.5,
        activation: Activation::Silu,
    };
    check_op(&RowwiseOp::GateHeads, width, streams, seed);
    check_op(&RowwiseOp::ScaleColumns(vector(width, 1)), width, 1, seed);
    check_op(&RowwiseOp::Clamp(0.6), width, 1, seed);
    check_op(&xielu, width, 1, seed);
    check_op(&gaussian_topk, width, 1, seed);
    check_op(&RowwiseOp::MatchRms, width, dim, seed);
    check_op(&RowwiseOp::StreamAgreement { streams }, width, width, seed);
    for width in [streams, (2 + streams) * streams] {
        let op = RowwiseOp::HyperConnection {
            streams,
            scale: vec![0.5, 1.5, 3.0],
            base: vector(width, 1),
            iterations,
            eps: 0.01,
        };
        check_op(&op, width, 1, seed);
    }
}

fn check_op(op: &RowwiseOp<Vec<f32>>, width: usize, other_width: usize, seed: u64) {
    const ROWS: usize = 3;
    let values = random_values(ROWS * width, seed);
    let others = random_values(ROWS * other_width, !seed);
    let rows = values.chunks(width).zip(others.chunks(other_width));
    let expected: Vec<f64> = rows
        .flat_map(|(x, other)| reference_op(op, &widen(x), &widen(other)))
        .collect();
    for level in Level::available() {
        let cpu = &mut cpu(level, 2);
        let mut x = tensor(cpu, width, &values);
        let other = tensor(cpu, other_width, &others);
        cpu.rowwise(op, Some(&other), &mut x);
        assert_close(level, &download(cpu, &x), &expected, 1e-5);
    }
}

fn reference_op(op: &RowwiseOp<Vec<f32>>, x: &[f64], other: &[f64]) -> Vec<f64> {
    let map = |f: &dyn Fn(usize, f64) -> f64| {
        x.iter()
            .enumerate()
            .map(|(index, &x)| f(index, x))
            .collect::<Vec<f64>>()
    };
    let mean_square = |x: &[f64]| dot(x, x) / x.len() as f64;
    match op {
        RowwiseOp::GateHeads => map(&|index, value| value * other[index * other.len() / x.len()]),
        RowwiseOp::ScaleColumns(factors) => map(&|index, x| x * f64::from(factors[index])),
        &RowwiseOp::Clamp(limit) => map(&|_, x| x.clamp((-limit).into(), limit.into())),
        RowwiseOp::Xielu {
            alpha_p,
            alpha_n,
            beta,
            eps,
        } => {
            let [alpha_p, alpha_n, beta, eps] =
                [alpha_p, alpha_n, beta, eps].map(|vector| f64::from(vector[0]));
            map(&|_, x| {
                if x > 0.0 {
                    softplus(alpha_p) * x * x + beta * x
                } else {
                    (beta + softplus(alpha_n)) * (x.min(eps).exp_m1() - x) + beta * x
                }
            })
        }
        &RowwiseOp::GaussianTopk { std_multiplier, .. } => {
            let mean = x.iter().sum::<f64>() / x.len() as f64;
            let deviation = mean_square(&map(&|_, x| x - mean)).sqrt();
            map(&|_, x| silu((x - mean - f64::from(std_multiplier) * deviation).max(0.0)))
        }
        RowwiseOp::MatchRms => {
            let factor = (mean_square(other) / mean_square(x).max(1e-5)).sqrt();
            map(&|_, x| factor * x)
        }
        RowwiseOp::HyperConnection {
            streams,
            scale,
            base,
            iterations,
            eps,
        } => {
            let eps = f64::from(*eps);
            let logits =
                |part: usize| map(&|index, x| x * f64::from(scale[part]) + f64::from(base[index]));
            let mut out: Vec<f64> = logits(0)[..*streams]
                .iter()
                .map(|&x| sigmoid(x) + eps)
                .collect();
            if x.len() > *streams {
                out.extend(
                    logits(1)[*streams..2 * streams]
                        .iter()
                        .map(|&x| 2.0 * sigmoid(x)),
                );
                out.extend(sinkhorn(
                    &logits(2)[2 * streams..],
                    *streams,
                    *iterations,
                    eps,
                ));
            }
            out
        }
        &RowwiseOp::StreamAgreement { streams } => {
            let width = x.len() / streams;
            let mut out = x.to_vec();
            for (stream, (key, query)) in x.chunks(width).zip(other.chunks(width)).enumerate() {
                let agreement = dot(key, query) / (width as f64).sqrt();
                out[stream] = sigmoid(agreement.signum() * agreement.abs().sqrt());
            }
            out
        }
    }
}

/// The doubly stochastic matrix, a column after another.
fn sinkhorn(logits: &[f64], size: usize, iterations: usize, eps: f64) -> Vec<f64> {
    let mut matrix: Vec<f64> = logits
        .chunks(size)
        .flat_map(softmax)
        .map(|weight| weight + eps)
        .collect();
    let mut normalize = |line_of: &dyn Fn(usize) -> usize| {
        let mut sums = vec![eps; size];
        for (index, weight) in matrix.iter().enumerate() {
            sums[line_of(index)] += weight;
        }
        for (index, weight) in matrix.iter_mut().enumerate() {
            *weight /= sums[line_of(index)];
        }
    };
    let row = |index: usize| index / size;
    let column = |index: usize| index % size;
    normalize(&column);
    for _ in 1..iterations {
        normalize(&row);
        normalize(&column);
    }
    (0..size * size)
        .map(|index| matrix[column(index) * size + row(index)])
        .collect()
}

#[test]
fn rotate_heads_rotates_either_way_in_either_style() {
    const HEAD_DIM: usize = 11;
    const PAIRS: usize = 3;
    let positions = 40..45;
    let batch = Batch {
        slices: vec![Slice::causal(
            positions.start,
            positions.len(),
            Arc::default(),
        )],
        ..Batch::default()
    };
    let values = random_values(positions.len() * 2 * HEAD_DIM, 1);
    for style in [RopeStyle::Neox, RopeStyle::TrailingInterleaved] {
        for (is_inverse, direction) in [(false, 1.0), (true, -1.0)] {
            let mut expected = widen(&values);
            for (index, head) in expected.chunks_mut(HEAD_DIM).enumerate() {
                let position = (positions.start + index / 2) as f64;
                reference_rope(head, PAIRS, style, direction * position);
            }
            for level in Level::available() {
                let cpu = &mut cpu(level, 2);
                let mut cos_sin = tensor(cpu, 2 * PAIRS, &[]);
                let mut x = tensor(cpu, 2 * HEAD_DIM, &values);
                cpu.rope_cos_sin(&rope(PAIRS), &batch, &mut cos_sin);
                cpu.rotate_heads(
                    HeadRotation {
                        head_dim: HEAD_DIM,
                        style,
                        is_inverse,
                    },
                    &cos_sin,
                    &mut x,
                );
                assert_close(level, &download(cpu, &x), &expected, 1e-5);
            }
        }
    }
}

fn check_norm_columns(rows: usize, gap: usize, widths: [usize; 2], kind: NormKind, seed: u64) {
    let norms = widths.map(|width| random_norm(kind, width, seed ^ 1));
    let mut parts = Vec::new();
    let mut width = gap;
    for norm in &norms {
        parts.push(ColumnNorm {
            columns: width..width + norm.weight.len(),
            norm,
        });
        width += norm.weight.len() + gap;
    }
    let values = random_values(rows * width, seed);
    let mut expected = widen(&values);
    for row in expected.chunks_mut(width) {
        for part in &parts {
            let normed = reference_norm(part.norm, &row[part.columns.clone()]);
            row[part.columns.clone()].copy_from_slice(&normed);
        }
    }
    for level in Level::available() {
        let cpu = &mut cpu(level, 2);
        let original = tensor(cpu, width, &values);
        let mut x = tensor(cpu, width, &values);
        cpu.norm_columns(&mut x, &parts);
        assert_close(level, &download(cpu, &x), &expected, 1e-5);

        let mut selected = tensor(cpu, width, &[]);
        let mut normed = tensor(cpu, width, &[]);
        for part in &parts {
            cpu.select_columns(&original, None, part.columns.clone(), &mut selected);
            cpu.norm(&selected, part.norm, 1, &mut normed);
            cpu.select_columns(&x, None, part.columns.clone(), &mut selected);
            assert_eq!(
                download(cpu, &selected),
                download(cpu, &normed),
                "{level:?}"
            );
        }
    }
}

#[test]
fn select_columns_takes_the_given_rows_or_all() {
    let cpu = &mut cpu(Level::available()[0], 1);
    let values: Vec<f32> = (0..12u8).map(f32::from).collect();
    let x = tensor(cpu, 4, &values);
    let mut out = tensor(cpu, 4, &[]);
    cpu.select_columns(&x, None, 1..3, &mut out);
    assert_eq!(download(cpu, &out), [1.0, 2.0, 5.0, 6.0, 9.0, 10.0]);
    cpu.select_columns(&x, Some(&[2, 0, 2, 2]), 3..4, &mut out);
    assert_eq!(download(cpu, &out), [11.0, 3.0, 11.0, 11.0]);
    cpu.select_columns(&x, Some(&[]), 0..2, &mut out);
    assert!(download(cpu, &out).is_empty());
}
