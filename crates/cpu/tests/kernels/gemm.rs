//! Linear layers: every form of weight, and every epilogue.

use ops::{
    Activation, Backend, Device, Epilogue, Float, Footprint, Form, Norm, NormKind, Part,
    Projection, Stored, Superblock, WeightSpec, ZeroPoint,
};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::{Cpu, CpuFootprint, Level};

use crate::{
    Linear, MAX_ROWS, assert_close, cases, cpu, dot, download, random_norm, random_values,
    reference_norm, sigmoid, silu, softplus, tensor, widen,
};

fn specs() -> impl Strategy<Value = WeightSpec> {
    prop_oneof![2 => one_level_specs(), 1 => superblock_specs()]
}

fn superblock_specs() -> impl Strategy<Value = WeightSpec> {
    let kinds = select(Superblock::ALL.to_vec());
    (1..300usize, 1..4usize, kinds, 0..8u8).prop_map(|(outputs, count, kind, extras)| WeightSpec {
        permuted: extras == 0,
        ..WeightSpec::in_superblocks(outputs, count * Superblock::INPUTS, kind)
    })
}

fn one_level_specs() -> impl Strategy<Value = WeightSpec> {
    let wide = || select(vec![Float::F32, Float::F16, Float::Bf16]);
    let affine = (
        select(vec![2u8, 3, 4, 4, 5, 6, 8, 8]),
        select(vec![
            ZeroPoint::PerGroup,
            ZeroPoint::Fixed(8),
            ZeroPoint::Fixed(3),
        ]),
        any::<bool>(),
    );
    let form = prop_oneof![
        2 => wide().prop_map(Form::Dense),
        1 => Just(Form::Binary),
        5 => affine.prop_map(|(bits, zero, offset)| Form::Affine { bits, zero, offset }),
        1 => Just(Form::symmetric(8)),
        2 => Just(Form::Codebook),
        1 => Just(Form::Fp8),
    ];
    let inputs = prop_oneof![1..300usize, select(vec![64, 256, 1100, 2304])];
    let group = select(vec![4, 16, 20, 32, 48, 64, 100, 128, 320, usize::MAX]);
    (1..300usize, inputs, form, group, wide(), 0..8u8).prop_map(
        |(outputs, inputs, form, group, scale, extras)| match form {
            Form::Dense(float) => WeightSpec::dense(outputs, inputs, float),
            Form::Codebook if inputs > 64 && extras % 2 == 1 => WeightSpec {
                runs_on: true,
                ..WeightSpec::quantized(outputs, inputs, form, 64, scale)
            },
            _ => {
                let has_fp8_scales = form == Form::Codebook && extras > 4;
                let scale = match extras {
                    _ if has_fp8_scales => Float::E4m3,
                    4 => Float::E8m0,
                    _ => scale,
                };
                WeightSpec {
                    precise: outputs % 2 == 0,
                    permuted: extras == 0,
                    input_scaled: extras < 2,
                    ..WeightSpec::quantized(outputs, inputs, form, group, scale)
                }
            }
        },
    )
}

/// The weights that take the panel kernel, and their near misses.
fn panel_specs() -> impl Strategy<Value = WeightSpec> {
    let far_zero = Form::Affine {
        bits: 4,
        zero: ZeroPoint::Fixed(200),
        offset: false,
    };
    let form = select(vec![
        Form::symmetric(8),
        Form::symmetric(4),
        Form::with_zeros(4),
        Form::Codebook,
        Form::Binary,
        Form::with_zeros(2),
        Form::symmetric(3),
        Form::symmetric(5),
        Form::with_zeros(6),
        Form::with_offsets(4),
        Form::with_offsets(5),
        Form::with_offsets(8),
        far_zero,
    ]);
    let inputs = select(vec![64, 120, 448, 1408]);
    let group = select(vec![16, 32, 64, 128, 192, usize::MAX]);
    (1..300usize, inputs, form, group).prop_map(|(outputs, inputs, form, group)| {
        WeightSpec::quantized(outputs, inputs, form, group, Float::F16)
    })
}

fn rows() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 1..8usize, 3 => 8..40usize, 1 => Just(199)]
}

pub fn load(cpu: &mut Cpu, weights: &[&Stored], epilogue: Epilogue) -> Linear {
    let parts = weights
        .iter()
        .map(|&weight| Part {
            weight: weight.clone(),
            bias: None,
            column: 0,
            first_input: 0,
            scale: 1.0,
        })
        .collect();
    cpu.load_linear(Projection {
        parts,
        epilogue,
        gather_output: true,
        max_rows: MAX_ROWS,
    })
    .unwrap()
}

fn apply(
    cpu: &mut Cpu,
    linear: &Linear,
    norm: Option<&Norm<Cpu>>,
    spec: &WeightSpec,
    x: &[f32],
) -> Vec<f32> {
    let input = tensor(cpu, spec.inputs, x);
    let mut out = tensor(cpu, spec.outputs, &[]);
    cpu.linear(&input, norm, linear, spec.outputs, &mut out);
    download(cpu, &out)
}

/// Loads weights of one shape as a linear layer, and applies it to `x`.
fn gemm(cpu: &mut Cpu, weights: &[&Stored], epilogue: Epilogue, x: &[f32]) -> Vec<f32> {
    let linear = load(cpu, weights, epilogue);
    apply(cpu, &linear, None, &weights[0].spec, x)
}

fn identity(size: usize) -> Stored {
    Stored::dense([size, size], Float::F32, move |rows| {
        let mut values = vec![0.0; rows.len() * size];
        for (row, values) in rows.zip(values.chunks_mut(size)) {
            values[row] = 1.0;
        }
        Ok(values)
    })
}

proptest! {
    #![proptest_config(cases(300))]

    /// Inputs of -1, 0 and 1 survive every rounding, so all that is left is the error of summing in
    /// `f32`.
    #[test]
    fn products_are_exact_on_exact_inputs(spec in specs(), rows in rows(), seed: u64) {
        let stored = Stored::random("test", spec, seed);
        let weights = widen(&stored.values().unwrap());
        let common = stored.read(0..1).unwrap().common;
        let mut x = random_values(rows * spec.inputs, seed);
        for (index, x) in x.iter_mut().enumerate() {
            *x = (*x * 1.4).round();
            if let Some(scales) = &common.input_scale {
                *x /= scales[index % spec.inputs];
            }
        }
        let mut expected = Vec::new();
        for x in widen(&x).chunks(spec.inputs) {
            expected.extend(weights.chunks(spec.inputs).map(|weights| dot(x, weights)));
        }
        for level in Level::available() {
            let got = gemm(&mut cpu(level, 2), &[&stored], Epilogue::Plain, &x);
            assert_close(level, &got, &expected, 3e-5);
        }
    }

    #[test]
    fn products_stay_within_the_rounding_of_their_inputs(spec in specs(), seed: u64) {
        let stored = Stored::random("test", spec, seed);
        let x = random_values(spec.inputs, seed);
        let weights = stored.values().unwrap();
        for level in Level::available() {
            let got = gemm(&mut cpu(level, 1), &[&stored], Epilogue::Plain, &x);
            for (got, row) in got.into_iter().zip(weights.chunks(spec.inputs)) {
                let expected: f32 = row.iter().zip(&x).map(|(weight, x)| weight * x).sum();
                // Each input is off by at most half a step, 1/254 of the largest, and those errors
                // add as squares do.
                let length = row.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
                let limit = 4.0 / 254.0 * length + 1e-6;
                let error = (got - expected).abs();
                prop_assert!(error <= limit, "{level:?}: {got}, expected {expected}");
            }
        }
    }

    #[test]
    fn a_row_gets_the_same_bits_in_any_batch_on_any_threads(
        spec in prop_oneof![specs(), panel_specs()],
        rows in rows(),
        threads in 1..6usize,
        seed: u64,
    ) {
        let stored = Stored::random("test", spec, seed);
        let x = random_values(rows * spec.inputs, seed);
        for level in Level::available() {
            let together = gemm(&mut cpu(level, threads), &[&stored], Epilogue::Plain, &x);
            let single = &mut cpu(level, 1);
            let linear = load(single, &[&stored], Epilogue::Plain);
            for row in [0, rows / 2, rows - 1] {
                let input = &x[row * spec.inputs..][..spec.inputs];
                let alone = apply(single, &linear, None, &spec, input);
                let batched = &together[row * spec.outputs..][..spec.outputs];
                prop_assert_eq!(batched, alone, "{:?}", level);
            }
        }
    }

    #[test]
    fn an_embedding_is_gathered_from_the_packed_head_without_loss(spec in specs(), seed: u64) {
        let stored = Stored::random("test", spec, seed);
        for level in Level::available() {
            let cpu = &mut cpu(level, 1);
            let ids = [0, spec.outputs / 2, spec.outputs - 1];
            let table = load(cpu, &[&stored], Epilogue::Plain);
            let mut out = tensor(cpu, spec.inputs, &[]);
            cpu.embed(&table, &ids.map(|id| id as u32), 1.0, &mut out);
            for (row, id) in ids.into_iter().enumerate() {
                prop_assert_eq!(out.row(row), stored.rows(id..id + 1).values().unwrap());
            }
        }
    }

    #[test]
    fn a_product_may_be_added_to_its_result(spec in specs(), rows in rows(), seed: u64) {
        let stored = Stored::random("test", spec, seed);
        let x = random_values(rows * spec.inputs, seed);
        let residual = random_values(rows * spec.outputs, !seed);
        let cpu = &mut cpu(Level::available()[0], 2);
        let adding = load(cpu, &[&stored], Epilogue::Add);
        let input = tensor(cpu, spec.inputs, &x);
        let mut out = tensor(cpu, spec.outputs, &residual);
        cpu.linear(&input, None, &adding, spec.outputs, &mut out);
        let plain = gemm(cpu, &[&stored], Epilogue::Plain, &x);
        let expected: Vec<f32> = plain.iter().zip(residual).map(|(a, b)| a + b).collect();
        prop_assert!(download(cpu, &out) == expected);
    }

    #[test]
    fn a_gate_may_mix_forms(gate in specs(), up in specs(), rows in 1..40usize, seed: u64) {
        let up = WeightSpec {
            outputs: gate.outputs,
            inputs: gate.inputs,
            group: up.group.min(gate.inputs),
            superblock: up.superblock.filter(|_| gate.inputs % Superblock::INPUTS == 0),
            runs_on: false,
            ..up
        };
        let x = random_values(rows * gate.inputs, seed);
        let gate = Stored::random("test", gate, seed);
        let up = Stored::random("test", up, seed);
        let cpu = &mut cpu(Level::available()[0], 2);
        let gates = gemm(cpu, &[&gate], Epilogue::Activate(Activation::Silu), &x);
        let ups = gemm(cpu, &[&up], Epilogue::Plain, &x);
        let expected: Vec<f32> = gates.iter().zip(ups).map(|(gate, up)| gate * up).collect();
        prop_assert_eq!(gemm(cpu, &[&gate, &up], Epilogue::Gate(Activation::Silu), &x), expected);
    }
}

/// Random codes and inputs are far from the limits of sums in 16 bits.
#[test]
fn the_largest_products_do_not_overflow() {
    let forms = [2, 3, 4, 5, 6, 8]
        .map(Form::with_offsets)
        .into_iter()
        .chain([4, 5, 6].map(Form::symmetric));
    let one_level = forms.map(|form| WeightSpec::quantized(64, 256, form, 64, Float::F16));
    let two_levels = Superblock::ALL.map(|kind| WeightSpec::in_superblocks(64, 256, kind));
    for spec in one_level.chain(two_levels) {
        let random = Stored::random("test", spec, 1);
        let stored = Stored::new("test", spec, move |rows, _| {
            let mut weight = random.read(rows)?;
            match spec.superblock.and_then(Superblock::grid) {
                Some((grid, _)) => {
                    let sum = |&index: &usize| {
                        (0..grid.inputs)
                            .map(|input| grid.code(index, input))
                            .sum::<u8>()
                    };
                    let largest = (0..grid.points.len()).max_by_key(sum).unwrap();
                    for (input, code) in weight.codes.iter_mut().enumerate() {
                        *code = grid.code(largest, input % grid.inputs);
                    }
                }
                None if spec.superblock == Some(Superblock::Tq1) => weight.codes.fill(2),
                None => weight.codes.fill(u8::MAX >> (8 - spec.form.bits())),
            }
            Ok(weight)
        });
        let weights = widen(&stored.values().unwrap());
        let sums = Vec::from_iter(weights.chunks(256).map(|row| row.iter().sum::<f64>()));
        for level in Level::available() {
            for rows in [1, 3, 12] {
                let got = gemm(
                    &mut cpu(level, 1),
                    &[&stored],
                    Epilogue::Plain,
                    &vec![1.0; rows * 256],
                );
                assert_close(level, &got, &sums.repeat(rows), 3e-5);
            }
        }
    }
}

#[test]
fn a_weight_keeps_its_stored_size() {
    let forms = [2, 3, 4, 5, 6, 8]
        .map(Form::symmetric)
        .into_iter()
        .chain([Form::Binary, Form::Codebook]);
    let one_level = forms.map(|form| WeightSpec::quantized(64, 256, form, 32, Float::F16));
    let two_levels = Superblock::ALL.map(|kind| WeightSpec::in_superblocks(64, 256, kind));
    for spec in one_level.chain(two_levels) {
        for level in Level::available() {
            let footprint = CpuFootprint {
                level,
                threads: 1,
                ranks: 1,
            };
            let levels = 16 * size_of::<f32>() as u64;
            assert_eq!(footprint.weight(&spec), spec.bytes() + levels, "{spec:?}");
        }
    }
}

/// By the midpoint rule.
fn normal_cdf(x: f64) -> f64 {
    let step = x / 4000.0;
    let density = |index: u32| (-(step * (f64::from(index) + 0.5)).powi(2) / 2.0).exp();
    0.5 + (0..4000).map(density).sum::<f64>() * step / std::f64::consts::TAU.sqrt()
}

#[test]
fn activations_match_their_definitions() {
    let definitions: [(Epilogue, &dyn Fn(f64) -> f64); 8] = [
        (Epilogue::Activate(Activation::Sigmoid), &sigmoid),
        (Epilogue::Activate(Activation::Softplus), &softplus),
        (Epilogue::Activate(Activation::Silu), &silu),
        (Epilogue::Activate(Activation::Gelu), &|x| x * normal_cdf(x)),
        (Epilogue::Activate(Activation::GeluTanh), &|x| {
            x / 2.0 * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x.powi(3))).tanh())
        }),
        (Epilogue::Activate(Activation::Relu), &|x| x.max(0.0)),
        (Epilogue::Activate(Activation::ReluSquared), &|x| {
            x.max(0.0).powi(2)
        }),
        (Epilogue::SoftCap(15.0), &|x| 15.0 * (x / 15.0).tanh()),
    ];
    let x: Vec<f32> = (-49..50)
        .map(|step| step as f32 / 7.0)
        .chain([-300.0, -40.0, 40.0, 300.0])
        .collect();
    let identity = identity(x.len());
    for level in Level::available() {
        for (epilogue, definition) in definitions {
            let got = gemm(&mut cpu(level, 1), &[&identity], epilogue, &x);
            for (&x, got) in x.iter().zip(got) {
                let error = (f64::from(got) - definition(x.into())).abs();
                assert!(error < 1e-5, "{level:?} {epilogue:?} of {x} is {got}");
            }
        }
    }
}

#[test]
fn clamped_gates_match_their_definitions() {
    let limit = 1.5;
    let up = |x: f64| x.clamp(-1.5, 1.5);
    let definitions: [(Activation, &dyn Fn(f64) -> f64); 2] = [
        (Activation::SiluClamped { limit }, &|x| {
            silu(x.min(1.5)) * up(x)
        }),
        (Activation::SwigluStep { limit }, &|x| {
            silu(x).min(1.5) * up(x)
        }),
    ];
    let x: Vec<f32> = (-20..21).map(|step| step as f32 / 7.0).collect();
    let identity = identity(x.len());
    for level in Level::available() {
        for (activation, definition) in definitions {
            let got = gemm(
                &mut cpu(level, 1),
                &[&identity; 2],
                Epilogue::Gate(activation),
                &x,
            );
            let expected: Vec<f64> = widen(&x).into_iter().map(definition).collect();
            assert_close(level, &got, &expected, 1e-5);
        }
    }
}

#[test]
fn norms_match_their_definitions() {
    let identity = identity(37);
    let x = random_values(37, 1);
    for level in Level::available() {
        for kind in [NormKind::Rms, NormKind::GemmaRms, NormKind::Layer] {
            let cpu = &mut cpu(level, 1);
            let norm = random_norm(kind, 37, 2);
            let linear = load(cpu, &[&identity], Epilogue::Plain);
            let got = apply(cpu, &linear, Some(&norm), &identity.spec, &x);
            assert_close(level, &got, &reference_norm(&norm, &widen(&x)), 1e-5);
        }
    }
}
