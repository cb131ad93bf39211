//! The outcome of a self-test case, and its error measure.

use std::fmt;

pub struct CheckResult {
    pub name: String,
    /// The largest difference, relative to the expected value's magnitude plus its tensor's RMS.
    pub error: f32,
    pub limit: f32,
    /// Whether the case failed, and then passed with a fallback.
    pub has_fallback: bool,
}

impl CheckResult {
    pub fn is_pass(&self) -> bool {
        self.error <= self.limit
    }
}

impl fmt::Display for CheckResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: off by {:.4}, where {} is allowed",
            self.name, self.error, self.limit
        )
    }
}

pub fn max_error(actual: &[Vec<f32>], expected: &[Vec<f32>]) -> f32 {
    let mut max = 0f32;
    for (actual, expected) in actual.iter().zip(expected) {
        if actual.len() != expected.len() {
            return f32::INFINITY;
        }
        let squares: f32 = expected.iter().map(|value| value * value).sum();
        let rms = (squares / expected.len() as f32).sqrt().max(1e-9);
        for (a, b) in actual.iter().zip(expected) {
            let error = (a - b).abs() / (rms + b.abs());
            if error.is_nan() {
                return f32::INFINITY;
            }
            max = max.max(error);
        }
    }
    max
}
