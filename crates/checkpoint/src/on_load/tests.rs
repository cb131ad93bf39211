use super::*;

/// Every matrix has the same values, of which the first row is zero.
struct Values(fn(&mut fastrand::Rng, usize) -> f32);

const GAUSSIAN: Values =
    Values(|random, _| (0..12).map(|_| random.f32() - 0.5).sum::<f32>() / 50.0);
const NARROW: [Quantization; 4] = [
    Quantization::Int6,
    Quantization::Int5,
    Quantization::Int3,
    Quantization::Int2,
];

impl Source for Values {
    fn contains(&self, _: &str) -> bool {
        false
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        self.matrix(name, len, 1, Role::Exact)
    }

    fn matrix(&self, _: &str, outputs: usize, inputs: usize, _: Role) -> Result<Stored> {
        let value = self.0;
        Ok(Stored::dense([outputs, inputs], Float::F32, move |rows| {
            let mut random = fastrand::Rng::with_seed(1);
            let mut values = vec![0.0; inputs];
            values.extend((inputs..rows.len() * inputs).map(|index| value(&mut random, index)));
            Ok(values)
        }))
    }
}

impl Values {
    fn read(&self, quantization: Option<Quantization>, role: Role, inputs: usize) -> Weight {
        let source = OnLoad {
            source: self,
            quantization,
            float: None,
        };
        let stored = source.matrix("m", 60, inputs, role).unwrap();
        stored.read(0..60).unwrap()
    }

    fn relative_error(&self, method: Quantization, role: Role, inputs: usize) -> f32 {
        let exact = self.read(None, role, inputs).dequantize();
        let rounded = self.read(Some(method), role, inputs).dequantize();
        assert_eq!(exact.len(), rounded.len());
        let error: f32 = exact
            .iter()
            .zip(rounded)
            .map(|(exact, rounded)| (exact - rounded).powi(2))
            .sum();
        (error / exact.iter().map(|value| value * value).sum::<f32>()).sqrt()
    }
}

#[test]
fn each_method_rounds_as_finely_as_its_width_allows() {
    let error = |method, role| GAUSSIAN.relative_error(method, role, 1000);
    let methods = [
        Quantization::Int8,
        Quantization::Fp8,
        Quantization::Int4,
        Quantization::Nf4,
    ];
    let [int8, fp8, int4, nf4] = methods.map(|method| error(method, Role::Projection));
    assert!(
        int8 < 0.009 && fp8 < 0.03 && nf4 < 0.095,
        "{int8} {fp8} {nf4}"
    );
    assert!(
        int4 < 0.93 * nf4,
        "the search must beat plain nf4: {int4} against {nf4}"
    );
    assert_eq!(
        error(Quantization::Int4, Role::Sensitive { is_small: true }),
        int8
    );
    assert_eq!(error(Quantization::Int4, Role::Exact), 0.0);
}

#[test]
fn narrow_integers_round_as_finely_as_their_width_allows() {
    let superblocks = (512, [0.0175, 0.036, 0.149, 0.27]);
    let plain_groups = (300, [0.0205, 0.041, 0.168, 0.31]);
    for (inputs, limits) in [superblocks, plain_groups] {
        for (method, limit) in NARROW.into_iter().zip(limits) {
            let error = GAUSSIAN.relative_error(method, Role::Projection, inputs);
            assert!(error < limit, "{method:?} of {inputs} inputs: {error}");
        }
    }
}

#[test]
fn a_constant_group_keeps_its_value() {
    for values in [Values(|_, _| 0.5), Values(|_, _| -0.5)] {
        for method in NARROW {
            for inputs in [1, 33, 256] {
                let error = values.relative_error(method, Role::Projection, inputs);
                assert!(error < 0.002, "{method:?} of {inputs} inputs: {error}");
            }
        }
    }
}

/// Devices keep codes and scales at the widths in the spec.
#[test]
fn any_values_give_codes_and_scales_that_their_storage_holds() {
    let wild = Values(|random, index| {
        let magnitude = [0.0, 1e-42, 1e-20, 1e-6, 1.0, 1e6, 3e38][index / 100 % 7];
        magnitude * (random.f32() - [0.0, 0.5, 1.0][index / 16 % 3])
    });
    for method in NARROW {
        for inputs in [7, 100, 256] {
            let weight = wild.read(Some(method), Role::Projection, inputs);
            let spec = weight.spec;
            assert!(
                weight
                    .codes
                    .iter()
                    .all(|code| code >> spec.form.bits() == 0)
            );
            assert_eq!(weight.scales.len(), spec.outputs * spec.groups());
            let is_f16 = |value: &f32| value.is_finite() && Float::F16.round(*value) == *value;
            let mut lower = weight.scales.iter().chain(&weight.offsets);
            let mut upper = weight.super_scales.iter().chain(&weight.super_offsets);
            assert!(upper.all(is_f16));
            assert!(lower.all(|value| match spec.superblock {
                Some(superblock) => superblock.scales().any(|held| f32::from(held) == *value),
                None => is_f16(value),
            }));
        }
    }
}
