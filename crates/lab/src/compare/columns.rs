//! The numeric columns of a comparison.

use super::table::CandidateResult;

pub struct TableColumn {
    pub title: &'static str,
    /// Its key in `results.json`.
    pub key: &'static str,
    decimals: usize,
    suffix: &'static str,
    pub value: fn(row: &CandidateResult, baseline: &CandidateResult) -> Option<f64>,
}

pub const COLUMNS: [TableColumn; 10] = [
    SIZE,
    BITS,
    PERPLEXITY,
    ACCURACY,
    KL_DIVERGENCE,
    TOP1_AGREEMENT,
    PREFILL,
    PREFILL_SPEEDUP,
    DECODE,
    DECODE_SPEEDUP,
];

pub const SIZE: TableColumn = TableColumn {
    title: "Size (GB)",
    key: "size_gb",
    decimals: 3,
    suffix: "",
    value: |row, _| Some(row.eval.as_ref()?.weights.bytes as f64 / 1e9),
};
const BITS: TableColumn = TableColumn {
    title: "Bits",
    key: "bits_per_weight",
    decimals: 2,
    suffix: "",
    value: |row, _| Some(row.eval.as_ref()?.weights.bits_per_weight),
};
pub const PERPLEXITY: TableColumn = TableColumn {
    title: "Perplexity",
    key: "word_perplexity",
    decimals: 2,
    suffix: "",
    value: |row, _| row.metric("word_perplexity"),
};
const ACCURACY: TableColumn = TableColumn {
    title: "Accuracy",
    key: "acc",
    decimals: 3,
    suffix: "",
    value: |row, _| row.metric("acc"),
};
pub const KL_DIVERGENCE: TableColumn = TableColumn {
    title: "KL",
    key: "kl_divergence",
    decimals: 4,
    suffix: "",
    value: |row, _| row.metric("kl_divergence"),
};
const TOP1_AGREEMENT: TableColumn = TableColumn {
    title: "Top-1",
    key: "top1_agreement",
    decimals: 3,
    suffix: "",
    value: |row, _| row.metric("top1_agreement"),
};
pub const PREFILL: TableColumn = TableColumn {
    title: "Prefill tok/s",
    key: "prefill_tokens_per_second",
    decimals: 0,
    suffix: "",
    value: |row, _| Some(row.speed?.prefill_tokens_per_second),
};
const PREFILL_SPEEDUP: TableColumn = TableColumn {
    title: "Speed-up",
    key: "prefill_speedup",
    decimals: 2,
    suffix: "×",
    value: |row, baseline| {
        Some(row.speed?.prefill_tokens_per_second / baseline.speed?.prefill_tokens_per_second)
    },
};
pub const DECODE: TableColumn = TableColumn {
    title: "Decode tok/s",
    key: "decode_tokens_per_second",
    decimals: 0,
    suffix: "",
    value: |row, _| Some(row.speed?.decode_tokens_per_second),
};
const DECODE_SPEEDUP: TableColumn = TableColumn {
    title: "Speed-up",
    key: "decode_speedup",
    decimals: 2,
    suffix: "×",
    value: |row, baseline| {
        Some(row.speed?.decode_tokens_per_second / baseline.speed?.decode_tokens_per_second)
    },
};

impl TableColumn {
    pub fn format(&self, value: Option<f64>) -> String {
        match value {
            Some(value) if value < 1e7 => format!("{value:.*}{}", self.decimals, self.suffix),
            Some(value) => format!("{value:.2e}"),
            None => "-".into(),
        }
    }
}
