//! Random weights of any form, for dummy loads, benchmarks and tests.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;

use crate::{Common, Form, SIGN_BIT, Signs, Stored, Superblock, Weight, WeightSpec};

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
                let random = &mut Rng::with_seed(seed ^ (row as u64) << 32);
                match spec.superblock {
                    Some(superblock) => append_superblocks(&mut weight, superblock, random),
                    None => append_row(&mut weight, random),
                }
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
    let levels = match spec.superblock {
        Some(superblock) => superblock.levels(),
        None => std::array::from_fn(|code| level(code as f32 - 7.0)),
    };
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
        Form::Affine { bits, .. } => (u8::MAX >> (8 - bits), f32::from(1u8 << (bits - 1))),
        Form::Binary => (0x01, 1.0),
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
            weight
                .zeros
                .push((mask / 2 + random.u8(..6)).saturating_sub(2).min(mask));
        }
        if spec.form.has_offsets() {
            let offset = magnitude * (random.f32() - 0.5);
            weight.offsets.push(spec.scale.round(offset));
        }
    }
}

fn append_superblocks(weight: &mut Weight, superblock: Superblock, random: &mut Rng) {
    let spec = weight.spec;
    let start = weight.codes.len();
    weight.codes.resize(start + spec.inputs, 0);
    fill_codes(&mut weight.codes[start..], superblock, random);
    let is_odd = superblock.grid().is_some();
    for _ in 0..spec.groups() {
        let scale = random.i8(superblock.scales()) | i8::from(is_odd);
        weight.scales.push(scale.into());
        if spec.form.has_offsets() {
            weight.offsets.push(random.i8(superblock.scales()).into());
        }
    }
    let max_value = match spec.form {
        Form::Codebook => superblock.levels().into_iter().fold(0.0, f32::max),
        form => f32::from(1u8 << (form.bits() - 1)),
    };
    let magnitude = (spec.inputs as f32).sqrt().recip() / f32::from(*superblock.scales().end());
    for _ in 0..spec.superblocks() {
        let scale = magnitude / max_value * (0.5 + random.f32());
        weight.super_scales.push(spec.scale.round(scale));
        if spec.form.has_offsets() {
            let offset = -magnitude * (0.5 + random.f32());
            weight.super_offsets.push(spec.scale.round(offset));
        }
    }
}

/// Only such codes as the type can store.
fn fill_codes(codes: &mut [u8], superblock: Superblock, random: &mut Rng) {
    random.fill(codes);
    let Some((grid, signs)) = superblock.grid() else {
        let mask = u8::MAX >> (8 - superblock.form().bits());
        let max_code = if superblock == Superblock::Tq1 {
            2
        } else {
            mask
        };
        for code in codes {
            *code = (*code & mask).min(max_code);
        }
        return;
    };
    for point in codes.chunks_mut(grid.inputs) {
        let index = random.usize(..grid.points.len());
        for (input, code) in point.iter_mut().enumerate() {
            *code = *code & SIGN_BIT | grid.code(index, input);
        }
    }
    match signs {
        Signs::Free => {}
        Signs::Even => {
            for run in codes.chunks_mut(8) {
                run[0] ^= run.iter().fold(0, |parity, code| parity ^ code) & SIGN_BIT;
            }
        }
        Signs::Shared(inputs) => {
            for run in codes.chunks_mut(inputs) {
                let sign = run[0] & SIGN_BIT;
                for code in run {
                    *code = *code & !SIGN_BIT | sign;
                }
            }
        }
    }
}
