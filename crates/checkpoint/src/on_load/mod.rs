//! Online quantization: quantizes or casts dense weights as they are loaded.

use std::sync::Arc;

use ops::{Common, Float, Form, Result, Role, Source, Stored, Weight, WeightSpec, bail};

use crate::formats::NF4;

/// Adding this to a small float leaves the nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

const GROUP_SIZE: usize = 64;
/// Fitted to bell-shaped weights with slightly heavy tails, by Lloyd's algorithm together with the
/// search in `to_int4`. A group's scale takes the sign of its largest weight, so only the positive
/// end must reach far. The levels are even, to fit the seven bits that AVX2 multiplies fastest.
const INT4_LEVELS: [i8; 16] = [
    -108, -82, -62, -46, -34, -22, -10, 0, 10, 20, 30, 42, 56, 72, 94, 126,
];
/// The levels to which the search tries to map a group's largest weight.
const INT4_PEAKS: [f32; 3] = [114.0, 126.0, 138.0];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    Int8,
    Int4,
    Fp8,
    Nf4,
}

impl Quantization {
    const ALL: [(&str, Self); 4] = [
        ("int8", Self::Int8),
        ("int4", Self::Int4),
        ("fp8", Self::Fp8),
        ("bitsandbytes", Self::Nf4),
    ];

    pub fn names() -> impl Iterator<Item = &'static str> {
        Self::ALL.into_iter().map(|(name, _)| name)
    }

    /// The method that `--quantization` asks for, if it can be applied on load.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|(known, _)| *known == name)
            .map(|(_, method)| method)
    }

    /// The method for a matrix with this role, or `None` if it stays dense.
    fn for_role(self, role: Role) -> Option<Self> {
        match (self, role) {
            (_, Role::Exact) | (Self::Fp8 | Self::Nf4, Role::Vocabulary) => None,
            (Self::Int4, Role::Sensitive { is_small: true } | Role::Vocabulary) => Some(Self::Int8),
            _ => Some(self),
        }
    }
}

/// A source whose dense weights are converted. Those that are already quantized stay as they are.
pub struct OnLoad<'a> {
    pub source: &'a dyn Source,
    pub quantization: Option<Quantization>,
    pub float: Option<Float>,
}

impl Source for OnLoad<'_> {
    fn contains(&self, name: &str) -> bool {
        self.source.contains(name)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        self.source.vector(name, len)
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored> {
        let mut stored = self.source.matrix(module, outputs, inputs, role)?;
        // bitsandbytes' levels do not fit 8 bits, and their rounding would add to that of the
        // activations.
        let precise = matches!(role, Role::Sensitive { .. });
        let Form::Dense(stored_float) = stored.spec.form else {
            stored.spec.precise = precise && stored.format.starts_with("bitsandbytes");
            return Ok(stored);
        };
        let per_channel = |form| WeightSpec::quantized(outputs, inputs, form, inputs, Float::F32);
        let per_group =
            |scale| WeightSpec::quantized(outputs, inputs, Form::Codebook, GROUP_SIZE, scale);
        let mut converter = Converter {
            module: module.into(),
            stored,
            levels: [0.0; 16],
        };
        let method = self.quantization.and_then(|method| method.for_role(role));
        Ok(match (method, self.float) {
            (Some(Quantization::Int8), _) => {
                converter.convert("int8 on load", per_channel(Form::symmetric(8)), to_int8)
            }
            (Some(Quantization::Fp8), _) => {
                converter.convert("fp8 on load", per_channel(Form::Fp8), to_fp8)
            }
            (Some(Quantization::Int4), _) => {
                converter.levels = INT4_LEVELS.map(|level| f32::from(level) / 126.0);
                converter.convert("int4 on load", per_group(Float::F16), to_int4)
            }
            (Some(Quantization::Nf4), _) => {
                converter.levels = NF4;
                let spec = WeightSpec {
                    precise,
                    ..per_group(Float::F32)
                };
                converter.convert("nf4 on load", spec, to_nf4)
            }
            (None, Some(float)) if float != stored_float => {
                let append = move |row: &[f32], _, weight: &mut Weight| {
                    weight.codes.extend(float.encode_all(row))
                };
                converter.convert(
                    float.name(),
                    WeightSpec::dense(outputs, inputs, float),
                    append,
                )
            }
            (None, _) => converter.stored,
        })
    }
}

struct Converter {
    module: String,
    stored: Stored,
    /// The target's codebook, if it has one.
    levels: [f32; 16],
}

impl Converter {
    /// `append` adds one row to the weight, given its values and their largest magnitude.
    fn convert(
        self,
        format: &'static str,
        spec: WeightSpec,
        append: impl Fn(&[f32], f32, &mut Weight) + Send + Sync + 'static,
    ) -> Stored {
        let common = Arc::new(Common {
            levels: self.levels,
            ..Common::default()
        });
        Stored::new(format, spec, move |rows, spec| {
            let dense = self.stored.read(rows)?;
            let mut values = vec![0.0; spec.inputs];
            let codes =
                Vec::with_capacity(spec.outputs * spec.inputs * spec.form.bits().div_ceil(8));
            let mut weight = Weight {
                common: common.clone(),
                ..Weight::new(spec, codes, Vec::new())
            };
            for row in 0..spec.outputs {
                dense.dequantize_row(row, &mut values);
                let absmax = abs_max(&values);
                if !absmax.is_finite() {
                    bail!(
                        "not-finite",
                        "{}.weight holds {absmax}, so the model's answers would be noise; \
                         download it again",
                        self.module
                    );
                }
                append(&values, absmax, &mut weight);
            }
            Ok(weight)
        })
    }
}

/// NaN if any value is: magnitudes order as their bits do, with NaN above all.
fn abs_max(values: &[f32]) -> f32 {
    f32::from_bits(
        values
            .iter()
            .map(|value| value.abs().to_bits() as i32)
            .fold(0, i32::max) as u32,
    )
}

fn to_int8(row: &[f32], absmax: f32, weight: &mut Weight) {
    let scale = absmax.max(1e-30) / 127.0;
    let factor = 1.0 / scale;
    weight.codes.extend(
        row.iter()
            .map(|value| (value * factor + (ROUNDER + 128.0)).to_bits() as u8),
    );
    weight.scales.push(scale);
}

fn to_fp8(row: &[f32], absmax: f32, weight: &mut Weight) {
    let scale = absmax.max(1e-30) / 448.0;
    weight.codes.extend(
        row.iter()
            .map(|value| Float::E4m3.encode(value / scale) as u8),
    );
    weight.scales.push(scale);
}

/// As bitsandbytes does it: each group's largest magnitude is its scale.
fn to_nf4(row: &[f32], _absmax: f32, weight: &mut Weight) {
    for group in row.chunks(GROUP_SIZE) {
        let scale = abs_max(group).max(1e-30);
        // Counting the midpoints below a value has no branches, so it vectorizes.
        let nearest_code = |value: f32| {
            (1..16)
                .map(|code| u8::from(2.0 * value > NF4[code - 1] + NF4[code]))
                .sum::<u8>()
        };
        weight
            .codes
            .extend(group.iter().map(|value| nearest_code(value / scale)));
        weight.scales.push(scale);
    }
}

/// The nearest int4 code and its level for each value from -256 to 256, indexed by the value's
/// floor plus 256.
struct NearestTable {
    codes: [u8; 512],
    levels: [f32; 512],
}

const NEAREST: NearestTable = {
    let mut codes = [0; 512];
    let mut levels = [0.0; 512];
    let mut index = 0;
    let mut code = 0;
    while index < 512 {
        let doubled_value = 2 * (index as i32 - 256) + 1;
        if code < 15 && doubled_value > INT4_LEVELS[code] as i32 + INT4_LEVELS[code + 1] as i32 {
            code += 1;
        }
        codes[index] = code as u8;
        levels[index] = INT4_LEVELS[code] as f32;
        index += 1;
    }
    NearestTable { codes, levels }
};

/// Tries each of `INT4_PEAKS` on a group, fits a least-squares scale to each, and keeps the one
/// with the least error.
fn to_int4(row: &[f32], _absmax: f32, weight: &mut Weight) {
    for group in row.chunks(GROUP_SIZE) {
        let mut values = [0.0; GROUP_SIZE];
        values[..group.len()].copy_from_slice(group);
        let absmax = abs_max(&values).max(1e-30);
        // A fold vectorizes, where `contains` would stop early.
        let is_positive = values
            .iter()
            .fold(false, |found, &value| found | (value == absmax));
        let signed_absmax = if is_positive { absmax } else { -absmax };
        let table_indices = |peak: f32| {
            values.map(|value| {
                ((value * (peak / signed_absmax) - 0.5) + (ROUNDER + 256.0)).to_bits() as u16 % 512
            })
        };
        let mut best_gain = 0.0;
        let mut best_scale = 0.0;
        let mut best_peak = INT4_PEAKS[0];
        for peak in INT4_PEAKS {
            let levels = table_indices(peak).map(|index| NEAREST.levels[usize::from(index % 512)]);
            let correlation = dot(&levels, &values);
            let squared_norm = dot(&levels, &levels);
            if correlation * correlation / squared_norm > best_gain {
                best_gain = correlation * correlation / squared_norm;
                best_scale = correlation / squared_norm;
                best_peak = peak;
            }
        }
        weight.codes.extend(
            table_indices(best_peak)[..group.len()]
                .iter()
                .map(|&index| NEAREST.codes[usize::from(index % 512)]),
        );
        weight
            .scales
            .push(Float::F16.round((best_scale * 126.0).clamp(-65504.0, 65504.0)));
    }
}

fn dot(a: &[f32; GROUP_SIZE], b: &[f32; GROUP_SIZE]) -> f32 {
    let mut sums = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    struct GaussianSource;

    impl Source for GaussianSource {
        fn contains(&self, _: &str) -> bool {
            false
        }

        fn vector(&self, name: &str, len: usize) -> Result<Stored> {
            self.matrix(name, len, 1, Role::Exact)
        }

        /// The first row is zero.
        fn matrix(&self, _: &str, outputs: usize, inputs: usize, _: Role) -> Result<Stored> {
            Ok(Stored::new(
                "f32",
                WeightSpec::dense(outputs, inputs, Float::F32),
                move |rows, spec| {
                    let mut random = fastrand::Rng::with_seed(1);
                    let bell = |index| {
                        let value = (0..12).map(|_| random.f32() - 0.5).sum::<f32>() / 50.0;
                        if index < inputs { 0.0 } else { value }
                    };
                    let values: Vec<f32> = (0..rows.len() * inputs).map(bell).collect();
                    Ok(Weight::new(
                        spec,
                        Float::F32.encode_all(&values),
                        Vec::new(),
                    ))
                },
            ))
        }
    }

    fn relative_error(method: Quantization, role: Role) -> f32 {
        let read = |quantization| {
            OnLoad {
                source: &GaussianSource,
                quantization,
                float: None,
            }
            .matrix("m", 60, 1000, role)?
            .values()
        };
        let exact = read(None).unwrap();
        let rounded = read(Some(method)).unwrap();
        let error: f32 = exact
            .iter()
            .zip(rounded)
            .map(|(exact, rounded)| (exact - rounded).powi(2))
            .sum();
        (error / exact.iter().map(|value| value * value).sum::<f32>()).sqrt()
    }

    #[test]
    fn each_method_rounds_as_finely_as_its_width_allows() {
        let methods = [
            Quantization::Int8,
            Quantization::Fp8,
            Quantization::Int4,
            Quantization::Nf4,
        ];
        let [int8, fp8, int4, nf4] = methods.map(|method| relative_error(method, Role::Projection));
        assert!(
            int8 < 0.009 && fp8 < 0.03 && nf4 < 0.095,
            "{int8} {fp8} {nf4}"
        );
        assert!(
            int4 < 0.93 * nf4,
            "the search must beat plain nf4: {int4} against {nf4}"
        );
        assert_eq!(
            relative_error(Quantization::Int4, Role::Sensitive { is_small: true }),
            int8
        );
        assert_eq!(relative_error(Quantization::Int4, Role::Exact), 0.0);
    }
}
