use ops::{
    Activation, Backend, Device, Epilogue, Float, Form, Norm, NormKind, Part, Projection, Stored,
    WeightSpec, Zero,
};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::{Cpu, Level};

use crate::{cases, cpu, random_values, tensor};

fn specs() -> impl Strategy<Value = WeightSpec> {
    let wide = || select(vec![Float::F32, Float::F16, Float::Bf16]);
    let affine = (
        select(vec![4u8, 8]),
        select(vec![Zero::PerGroup, Zero::Fixed(8), Zero::Fixed(3)]),
        any::<bool>(),
    );
    let form = prop_oneof![
        2 => wide().prop_map(Form::Dense),
        3 => affine.prop_map(|(bits, zero, offset)| Form::Affine { bits, zero, offset }),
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
                let scale = if form == Form::Codebook && extras > 4 {
                    Float::E4m3
                } else {
                    scale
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

/// Those that many rows multiply in panels, and their near misses.
fn panel_specs() -> impl Strategy<Value = WeightSpec> {
    let far_zero = Form::Affine {
        bits: 4,
        zero: Zero::Fixed(200),
        offset: false,
    };
    let form = select(vec![
        Form::symmetric(8),
        Form::symmetric(4),
        Form::with_zeros(4),
        Form::Codebook,
        far_zero,
    ]);
    (
        1..300usize,
        select(vec![64, 120, 448, 1408]),
        form,
        select(vec![64, 128, 192, usize::MAX]),
    )
        .prop_map(|(outputs, inputs, form, group)| {
            WeightSpec::quantized(outputs, inputs, form, group, Float::F16)
        })
}

fn rows() -> impl Strategy<Value = usize> {
    prop_oneof![4 => 1..8usize, 3 => 8..40usize, 1 => Just(199)]
}

fn load(cpu: &mut Cpu, weights: &[&Stored], combine: Epilogue) -> <Cpu as Device>::Linear {
    let parts = weights
        .iter()
        .map(|&weight| Part {
            weight: weight.clone(),
            bias: None,
            column: 0,
            first_input: 0,
        })
        .collect();
    cpu.load_linear(Projection {
        parts,
        epilogue: combine,
        gather_output: true,
        max_rows: crate::MAX_ROWS,
    })
    .unwrap()
}

fn apply(
    cpu: &mut Cpu,
    linear: &<Cpu as Device>::Linear,
    norm: Option<&Norm<Cpu>>,
    spec: &WeightSpec,
    x: &[f32],
) -> Vec<f32> {
    let input = tensor(cpu, spec.inputs, x);
    let mut out = tensor(cpu, spec.outputs, &[]);
    cpu.linear(&input, norm, linear, spec.outputs, &mut out);
    (0..x.len() / spec.inputs)
        .flat_map(|row| out.row(row).to_vec())
        .collect()
}

fn identity(size: usize) -> Stored {
    Stored::new(
        "test",
        WeightSpec::dense(size, size, Float::F32),
        move |rows, spec| {
            let values: Vec<f32> = rows
                .flat_map(|row| (0..size).map(move |column| f32::from(row == column)))
                .collect();
            Ok(ops::Weight::new(
                spec,
                Float::F32.encode_all(&values),
                Vec::new(),
            ))
        },
    )
}

proptest! {
    #![proptest_config(cases(300))]

    /// Inputs of -1, 0 and 1 survive every rounding, so all that is left is the error of summing in
    /// `f32`.
    #[test]
    fn products_are_exact_on_exact_inputs(spec in specs(), rows in rows(), seed: u64) {
        let stored = Stored::random("test", spec, seed);
        let weights = stored.values().unwrap();
let common = stored.read(0..1).unwrap().common;
        let undo_scale = |at: usize| common.input_scale.as_ref().map_or(1.0, |scales| scales[at % spec.inputs]);
        let x = random_values(rows * spec.inputs, seed).into_iter().enumerate();
        let x: Vec<f32> = x.map(|(at, x)| (x * 1.4).round() / undo_scale(at)).collect();
        let terms = |at: usize| {
            let x = &x[at / spec.outputs * spec.inputs..][..spec.inputs];
let weights = &weights[at % spec.outputs * spec.inputs..];
            x.iter().zip(weights).map(|(&x, &weight)| f64::from(x) * f64::from(weight))
        };
        let expected: Vec<f64> = (0..rows * spec.outputs).map(|at| terms(at).sum()).collect();
        for level in Level::available() {
            let cpu = &mut cpu(level, 2);
            let linear = load(cpu, &[&stored], Epilogue::Plain);
            for (got, expected) in apply(cpu, &linear, None, &spec, &x).into_iter().zip(&expected) {
                prop_assert!((f64::from(got) - expected).abs() < 3e-5, "{level:?}: {got}, expected {expected}");
            }
        }
    }

    #[test]
    fn products_stay_within_the_rounding_of_their_inputs(spec in specs(), seed: u64) {
        let stored = Stored::random("test", spec, seed);
let x = random_values(spec.inputs, seed);
        let weights = stored.values().unwrap();
        for level in Level::available() {
            let cpu = &mut cpu(level, 1);
            let linear = load(cpu, &[&stored], Epilogue::Plain);
            for (got, row) in apply(cpu, &linear, None, &spec, &x).into_iter().zip(weights.chunks(spec.inputs)) {
                let expected: f32 = row.iter().zip(&x).map(|(weight, x)| weight * x).sum();
                // Each input is off by at most half a step, 1/254 of the largest, and those errors
                // add as squares do.
                let limit = 4.0 / 254.0 * row.iter().map(|weight| weight * weight).sum::<f32>().sqrt() + 1e-6;
                prop_assert!((got - expected).abs() <= limit, "{level:?}: {got}, expected {expected}");
            }
        }
    }

    #[test]
    fn a_row_gets_the_same_bits_in_any_batch_on_any_threads(spec in prop_oneof![specs(), panel_specs()], rows in rows(), threads in 1..6usize, seed: u64) {
        let stored = Stored::random("test", spec, seed);
let x = random_values(rows * spec.inputs, seed);
        for level in Level::available() {
            let many = &mut cpu(level, threads);
let one = &mut cpu(level, 1);
            let linears = [load(many, &[&stored], Epilogue::Plain), load(one, &[&stored], Epilogue::Plain)];
            let together = apply(many, &linears[0], None, &spec, &x);
            for row in [0, rows / 2, rows - 1] {
                let alone = apply(one, &linears[1], None, &spec, &x[row * spec.inputs..][..spec.inputs]);
                prop_assert_eq!(&together[row * spec.outputs..][..spec.outputs], alone, "{:?}", level);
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
        let cpu = &mut cpu(Level::available()[0], 2);
let before = random_values(rows * spec.outputs, !seed);
        let [plain, adding] = [Epilogue::Plain, Epilogue::Add].map(|combine| load(cpu, &[&stored], combine));
        let input = tensor(cpu, spec.inputs, &x);
let mut out = tensor(cpu, spec.outputs, &before);
        cpu.linear(&input, None, &adding, spec.outputs, &mut out);
        let expected = apply(cpu, &plain, None, &spec, &x).into_iter().zip(before).map(|(a, b)| a + b);
        prop_assert!((0..rows).flat_map(|row| out.row(row).to_vec()).eq(expected));
    }

    #[test]
    fn a_gate_may_mix_forms(gate in specs(), up in specs(), rows in 1..40usize, seed: u64) {
        let up = WeightSpec { outputs: gate.outputs, inputs: gate.inputs, group: up.group.min(gate.inputs), runs_on: false, ..up };
        let weights = [gate, up].map(|spec| Stored::random("test", spec, seed));
let x = random_values(rows * gate.inputs, seed);
        let cpu = &mut cpu(Level::available()[0], 2);
        let mut run = |weights: &[&Stored], combine| {
            let linear = load(cpu, weights, combine);
            apply(cpu, &linear, None, &gate, &x)
        };
        let first = run(&[&weights[0]], Epilogue::Activate(Activation::Silu));
let second = run(&[&weights[1]], Epilogue::Plain);
        let expected: Vec<f32> = first.iter().zip(second).map(|(first, second)| first * second).collect();
        prop_assert_eq!(run(&[&weights[0], &weights[1]], Epilogue::Gate(Activation::Silu)), expected);
    }
}

#[test]
fn activations_match_their_definitions() {
    let normal = |x: f64| {
        0.5 + (0..4000)
            .map(|step| (-(x * (f64::from(step) + 0.5) / 4000.0).powi(2) / 2.0).exp())
            .sum::<f64>()
            * x
            / 4000.0
            / std::f64::consts::TAU.sqrt()
    };
    let definitions: [(Epilogue, &dyn Fn(f64) -> f64); 5] = [
        (Epilogue::Activate(Activation::Silu), &|x| {
            x / (1.0 + (-x).exp())
        }),
        (Epilogue::Activate(Activation::Gelu), &|x| x * normal(x)),
        (Epilogue::Activate(Activation::GeluTanh), &|x| {
            x / 2.0 * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x.powi(3))).tanh())
        }),
        (Epilogue::Activate(Activation::Relu), &|x| x.max(0.0)),
        (Epilogue::SoftCap(15.0), &|x| 15.0 * (x / 15.0).tanh()),
    ];
    let x: Vec<f32> = (-49..50)
        .map(|step| step as f32 / 7.0)
        .chain([-300.0, -40.0, 40.0, 300.0])
        .collect();
    let identity = identity(x.len());
    for level in Level::available() {
        for (combine, definition) in definitions {
            let cpu = &mut cpu(level, 1);
            let linear = load(cpu, &[&identity], combine);
            for (&x, got) in x.iter().zip(apply(cpu, &linear, None, &identity.spec, &x)) {
                assert!(
                    (f64::from(got) - definition(x.into())).abs() < 1e-5,
                    "{level:?} {combine:?} of {x} is {got}"
                );
            }
        }
    }
}

#[test]
fn norms_match_their_definitions() {
    let identity = identity(37);
    let [x, weight, bias] = [1, 2, 3].map(|seed| random_values(37, seed));
    for level in Level::available() {
        for kind in [NormKind::Rms, NormKind::GemmaRms, NormKind::Layer] {
            let cpu = &mut cpu(level, 1);
            let is_layer = f32::from(kind == NormKind::Layer);
            let norm = Norm {
                kind,
                epsilon: 0.01,
                weight: weight.clone(),
                bias: (kind == NormKind::Layer).then(|| bias.clone()),
            };
            let mean = is_layer * x.iter().sum::<f32>() / 37.0;
            let spread = (x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / 37.0 + 0.01).sqrt();
            let linear = load(cpu, &[&identity], Epilogue::Plain);
            for (at, got) in apply(cpu, &linear, Some(&norm), &identity.spec, &x)
                .into_iter()
                .enumerate()
            {
                let expected = (x[at] - mean) / spread
                    * (weight[at] + f32::from(kind == NormKind::GemmaRms))
                    + is_layer * bias[at];
                assert!(
                    (got - expected).abs() < 1e-5,
                    "{level:?} {kind:?}: {got}, expected {expected}"
                );
            }
        }
    }
}
