//! The order in which PyTorch packs 4-bit codes for a CPU. It depends on the instruction set of the
//! machine that packed them, which the file does not record, so it is told from the values.

use std::ops::Range;
use std::sync::OnceLock;

use ops::{Result, bail};

use super::quantized::{Rows, gather};
use crate::tensor::Tensor;

/// Outputs in a block, and whether a full block has its first half in the low nibbles, or
/// alternates.
const ORDERS: [(usize, bool); 3] = [(64, true), (32, true), (32, false)];
/// Rows that are looked at to tell the order.
const SAMPLE: usize = 256;

/// `codes` is `[outputs, inputs / 2]`, and `scales` and `offsets` read its groups of `group`
/// inputs.
pub fn codes(codes: Tensor, group: usize, scales: Rows<f32>, offsets: Rows<f32>) -> Rows<u8> {
    let order = OnceLock::new();
    Box::new(move |rows| {
        read(
            &codes,
            order
                .get_or_init(|| detect(&codes, group, &scales, &offsets))
                .clone()?,
            rows,
        )
    })
}

fn read(codes: &Tensor, (block, halves): (usize, bool), rows: &Range<usize>) -> Result<Vec<u8>> {
    let outputs = codes.shape[0];
    let inputs = 2 * codes.shape[1];
    let first = rows.start / block * block;
    let bytes = codes.rows(
        &(first..rows.end.next_multiple_of(block).min(outputs)),
        inputs / 2,
    )?;
    Ok(gather(rows, inputs, |row, input| {
        let start = row / block * block;
        let lane = row % block;
        let half = block.min(outputs - start) / 2;
        let (byte, nibble) = if halves && 2 * half == block {
            (lane % half, lane / half)
        } else {
            (lane / 2, lane % 2)
        };
        bytes[(start - first) * inputs / 2 + input * half + byte] >> (4 * nibble) & 15
    }))
}

/// A group's offset is the middle of its range, and its weights average about zero. So with the
/// right order a group's codes cancel its offset, and with any other they are another group's and
/// do not.
fn detect(
    codes: &Tensor,
    group: usize,
    scales: &Rows<f32>,
    offsets: &Rows<f32>,
) -> Result<(usize, bool)> {
    let sample = 0..codes.shape[0].min(SAMPLE);
    let inputs = 2 * codes.shape[1];
    let scales = scales(&sample)?;
    let offsets = offsets(&sample)?;
    let mut readings = Vec::new();
    for order in ORDERS {
        let values = read(codes, order, &sample)?;
        let groups = values
            .chunks(inputs)
            .flat_map(|row| row.chunks(group))
            .zip(scales.iter().zip(&offsets));
        let mean = |codes: &[u8]| {
            codes.iter().map(|&code| f32::from(code) - 8.0).sum::<f32>() / codes.len() as f32
        };
        let leftover: f32 = groups
            .map(|(codes, (scale, offset))| (mean(codes) + offset / scale).abs().min(8.0))
            .sum();
        readings.push((leftover, order, values));
    }
    readings.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (least, order, values) = &readings[0];
    if readings[1..]
        .iter()
        .any(|(leftover, _, other)| other != values && *least >= 0.85 * leftover)
    {
        bail!(
            "unknown-format",
            "{codes} is packed for a kind of CPU that cannot be told from its values; quantize \
             the model with torchao's IntxWeightOnlyConfig"
        );
    }
    Ok(*order)
}
