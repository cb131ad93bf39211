//! PyTorch's packed int4 layouts for CPUs. The layout depends on the instruction set of the machine
//! that packed it. The file does not record that, so it is detected from the values.

use std::ops::Range;
use std::sync::OnceLock;

use ops::{Result, bail};

use super::quantized::{RowReader, gather};
use crate::tensor::Tensor;

#[derive(Clone, Copy)]
struct Packing {
    /// Outputs in a block.
    block: usize,
    /// Whether a full block has its first half in the low nibbles. Otherwise outputs alternate.
    splits_halves: bool,
}

const PACKINGS: [Packing; 3] = [
    Packing {
        block: 64,
        splits_halves: true,
    },
    Packing {
        block: 32,
        splits_halves: true,
    },
    Packing {
        block: 32,
        splits_halves: false,
    },
];
/// How many rows detection reads.
const SAMPLE_ROWS: usize = 256;

/// The sample as one packing reads it.
struct PackingCandidate {
    packing: Packing,
    codes: Vec<u8>,
    residual: f32,
}

/// `codes` is `[outputs, inputs / 2]`, and `scales` and `offsets` read its groups of `group`
/// inputs.
pub fn codes(
    codes: Tensor,
    group: usize,
    scales: RowReader<f32>,
    offsets: RowReader<f32>,
) -> RowReader<u8> {
    let detected = OnceLock::new();
    Box::new(move |rows| {
        let packing = detected.get_or_init(|| detect(&codes, group, &scales, &offsets));
        read(&codes, packing.clone()?, rows)
    })
}

fn read(codes: &Tensor, packing: Packing, rows: &Range<usize>) -> Result<Vec<u8>> {
    let Packing {
        block,
        splits_halves,
    } = packing;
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
        let (byte, nibble) = if splits_halves && 2 * half == block {
            (lane % half, lane / half)
        } else {
            (lane / 2, lane % 2)
        };
        bytes[(start - first) * inputs / 2 + input * half + byte] >> (4 * nibble) & 15
    }))
}

/// A group's offset is the middle of its range, and its weights average about zero. So the mean
/// code cancels the offset only under the right packing: any other mixes in another group's codes.
fn detect(
    codes: &Tensor,
    group: usize,
    scales: &RowReader<f32>,
    offsets: &RowReader<f32>,
) -> Result<Packing> {
    let sample = 0..codes.shape[0].min(SAMPLE_ROWS);
    let inputs = 2 * codes.shape[1];
    let scales = scales(&sample)?;
    let offsets = offsets(&sample)?;
    let mut candidates = Vec::new();
    for packing in PACKINGS {
        let values = read(codes, packing, &sample)?;
        let groups = values
            .chunks(inputs)
            .flat_map(|row| row.chunks(group))
            .zip(scales.iter().zip(&offsets));
        let mean = |codes: &[u8]| {
            codes.iter().map(|&code| f32::from(code) - 8.0).sum::<f32>() / codes.len() as f32
        };
        let residual: f32 = groups
            .map(|(codes, (scale, offset))| (mean(codes) + offset / scale).abs().min(8.0))
            .sum();
        candidates.push(PackingCandidate {
            packing,
            codes: values,
            residual,
        });
    }
    candidates.sort_by(|a, b| a.residual.total_cmp(&b.residual));
    let best = &candidates[0];
    let is_ambiguous = candidates[1..]
        .iter()
        .any(|other| other.codes != best.codes && best.residual >= 0.85 * other.residual);
    if is_ambiguous {
        bail!(
            "unknown-format",
            "{codes} is packed for a kind of CPU that cannot be told from its values; quantize \
             the model with torchao's IntxWeightOnlyConfig"
        );
    }
    Ok(best.packing)
}
