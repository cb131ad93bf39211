//! What `quantize` prints when it has finished.

use std::fmt;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::Recipe;
use crate::layerwise::Storage;

pub struct QuantizeReport {
    pub(super) recipe: Recipe,
    pub(super) output: PathBuf,
    pub(super) before: Storage,
    pub(super) after: Storage,
    pub(super) calibration_tokens: usize,
    pub(super) seconds: f64,
}

impl QuantizeReport {
    pub fn json(&self) -> Value {
        json!({
            "recipe": self.recipe.name,
            "output": self.output.display().to_string(),
            "format": self.after.format,
            "projections": self.after.quantized,
            "bits_per_weight": self.after.bits_per_weight,
            "bytes": self.after.file_bytes,
            "source_bytes": self.before.file_bytes,
            "calibration_tokens": self.calibration_tokens,
            "seconds": self.seconds,
        })
    }
}

impl fmt::Display for QuantizeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            recipe,
            output,
            before,
            after,
            calibration_tokens,
            seconds,
        } = self;
        let calibrated = if recipe.is_calibrated() {
            format!(", calibrated on {calibration_tokens} tokens")
        } else {
            String::new()
        };
        writeln!(
            f,
            "Wrote {} in {seconds:.1} s: {recipe}{calibrated}",
            output.display()
        )?;
        writeln!(
            f,
            "Read back {} projections at {:.2} bits a weight ({})",
            after.quantized, after.bits_per_weight, after.format
        )?;
        writeln!(
            f,
            "{} of weights, from {}",
            ops::Bytes(after.file_bytes),
            ops::Bytes(before.file_bytes)
        )
    }
}
