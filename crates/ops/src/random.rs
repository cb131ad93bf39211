//! Random weights of any form, for dummy loads, benchmarks and tests.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;

use crate::{Common, Form, Stored, Weight, WeightSpec};

impl Stored {
    /// Values of about `1 / sqrt(inputs)`, which keep activations in range. A row does not depend
    /// on how it is read.
    pub fn random(format: &'static str, spec: WeightSpec, seed: u64) -> Self {
        let common = LazyLock::new(move || Arc::new(common(&spec, &mut Rng::with_seed(!seed))));
        Self::new(format, spec, move |rows, spec| {
            let mut weight = Weight {
                common: common.clone(),
                lead: spec.lead_after(0, rows.start),
                ..Weight::new(spec, Vec::new(), Vec::new())
            };
            for row in rows {
                append_row(&mut weight, &mut Rng::with_seed(seed ^ (row as u64) << 32));
            }
            Ok(weight)
        })
    }
}

fn common(spec: &WeightSpec, random: &mut Rng) -> Common {
    // Uneven, as real codebooks are, and whole multiples of one step. Like those, some need seven
    // bits and some eight.
    let max_level = if random.bool() { 61.0 } else { 122.0 };
    let level =
        |code: f32| (code * (8.0 + code.abs() * 0.9) * max_level / 121.6).round() / max_level;
    let levels = std::array::from_fn(|code| level(code as f32 - 7.0));
    let order = spec.permuted.then(|| {
        let mut order: Vec<u32> = (0..spec.inputs as u32).collect();
        random.shuffle(&mut order);
        order
    });
    Common {
        levels,
        order,
        input_scale: spec
            .input_scaled
            .then(|| (0..spec.inputs).map(|_| 0.5 + random.f32()).collect()),
    }
}

fn append_row(weight: &mut Weight, random: &mut Rng) {
    let spec = weight.spec;
    let start = weight.codes.len();
    let magnitude = (spec.inputs as f32).sqrt().recip();
    weight
        .codes
        .resize(start + spec.inputs * spec.form.bits().div_ceil(8), 0);
    let codes = &mut weight.codes[start..];
    let (mask, max_value) = match spec.form {
        Form::Dense(float) => {
            let values: Vec<f32> = (0..spec.inputs)
                .map(|_| f32::from(random.i16(..)) / 32768.0 * magnitude)
                .collect();
            return float.encode_into(&values, codes);
        }
        Form::Affine { bits: 8, .. } => (0xff, 128.0),
        Form::Affine { .. } => (0x0f, 8.0),
        Form::Codebook => (0x0f, 1.0),
        Form::Fp8 => (0xbf, 1.0),
    };
    random.fill(codes);
    for code in codes {
        *code &= mask;
    }
    for _ in 0..spec.groups() {
        let scale = magnitude / max_value * (0.5 + random.f32());
        weight.scales.push(spec.scale.round(scale));
        if spec.form.has_zeros() {
            weight.zeros.push(mask / 2 - 2 + random.u8(..6));
        }
        if spec.form.has_offsets() {
            let offset = magnitude * (random.f32() - 0.5);
            weight.offsets.push(spec.scale.round(offset));
        }
    }
}
