//! A comparison's results, and their table as text, Markdown and JSON.

use std::fmt;

use ops::{Error, Result};
use serde_json::{Value, json};

use crate::Heat;

pub struct Comparison {
    pub(super) model: String,
    pub(super) machine: String,
    /// Prefill and decode.
    pub(super) heats: [Heat; 2],
    /// The unchanged model comes first.
    pub(super) rows: Vec<Row>,
}

/// What is null was not reached.
#[derive(Default)]
pub struct Row {
    pub name: String,
    pub checkpoint: Option<String>,
    pub quantize: Value,
    pub eval: Value,
    pub speed: Value,
    pub error: Option<Error>,
}

pub struct Column {
    pub title: &'static str,
    key: &'static str,
    digits: usize,
    unit: &'static str,
    /// Given a row, and the first.
    pub value: fn(&Row, &Row) -> Option<f64>,
}

const fn column(
    title: &'static str,
    key: &'static str,
    digits: usize,
    unit: &'static str,
    value: fn(&Row, &Row) -> Option<f64>,
) -> Column {
    Column {
        title,
        key,
        digits,
        unit,
        value,
    }
}

pub const SIZE: Column = column("Size (GB)", "size_gb", 3, "", |row, _| {
    Some(row.eval["weights"]["bytes"].as_f64()? / 1e9)
});
pub const PERPLEXITY: Column = column("Perplexity", "word_perplexity", 2, "", |row, _| {
    row.metric("word_perplexity")
});
pub const DIVERGENCE: Column = column("KL", "kl_divergence", 4, "", |row, _| {
    row.metric("kl_divergence")
});
pub const PREFILL: Column = column(
    "Prefill tok/s",
    "prefill_tokens_per_second",
    0,
    "",
    |row, _| row.rate("prefill"),
);
pub const DECODE: Column = column(
    "Decode tok/s",
    "decode_tokens_per_second",
    0,
    "",
    |row, _| row.rate("decode"),
);
const COLUMNS: [Column; 10] = [
    SIZE,
    column("Bits", "bits_per_weight", 2, "", |row, _| {
        row.eval["weights"]["bits_per_weight"].as_f64()
    }),
    PERPLEXITY,
    column("Accuracy", "acc", 3, "", |row, _| row.metric("acc")),
    DIVERGENCE,
    column("Top-1", "top1_agreement", 3, "", |row, _| {
        row.metric("top1_agreement")
    }),
    PREFILL,
    column("Speed-up", "prefill_speedup", 2, "×", |row, first| {
        Some(row.rate("prefill")? / first.rate("prefill")?)
    }),
    DECODE,
    column("Speed-up", "decode_speedup", 2, "×", |row, first| {
        Some(row.rate("decode")? / first.rate("decode")?)
    }),
];

impl Row {
    /// Keeps the error, if there is one.
    pub fn attempt<T>(&mut self, outcome: Result<T>) -> Option<T> {
        self.error = outcome.as_ref().err().cloned();
        self.error
            .iter()
            .for_each(|error| tracing::error!("{}: {error}", self.name));
        outcome.ok()
    }

    /// From WikiText, which has far more tokens, or else from the first task that has it.
    fn metric(&self, name: &str) -> Option<f64> {
        let results = self.eval["results"].as_object()?;
        results
            .get("wikitext")
            .into_iter()
            .chain(results.values())
            .find_map(|metrics| metrics[name].as_f64())
    }

    fn rate(&self, workload: &str) -> Option<f64> {
        self.speed[format!("{workload}_tokens_per_second")].as_f64()
    }

    pub fn label(&self) -> String {
        let name: String = self
            .name
            .chars()
            .map(|letter| if letter.is_control() { ' ' } else { letter })
            .collect();
        match () {
            () if self.error.is_some() => name + " (failed)",
            () if self.eval["weights"]["declared_but_plain"] == true => name + " (NOT quantized)",
            () => name,
        }
    }
}

impl Column {
    pub fn show(&self, value: Option<f64>) -> String {
        match value {
            Some(value) if value < 1e7 => format!("{value:.*}{}", self.digits, self.unit),
            Some(value) => format!("{value:.2e}"),
            None => "-".into(),
        }
    }
}

impl Comparison {
    pub fn failures(&self) -> usize {
        self.rows.iter().filter(|row| row.error.is_some()).count()
    }

    /// The titles and then each row, without the columns that no row has.
    pub(super) fn cells(&self) -> Vec<Vec<String>> {
        let value = |column: &Column, row| (column.value)(row, &self.rows[0]);
        let columns: Vec<_> = COLUMNS
            .iter()
            .filter(|column| self.rows.iter().any(|row| value(column, row).is_some()))
            .collect();
        let titles = ["Recipe"]
            .into_iter()
            .chain(columns.iter().map(|column| column.title))
            .map(String::from)
            .collect();
        let rows = self.rows.iter().map(|row| {
            [row.label()]
                .into_iter()
                .chain(columns.iter().map(|column| column.show(value(column, row))))
                .collect()
        });
        [titles].into_iter().chain(rows).collect()
    }

    /// How the figures were measured, and what failed.
    pub(super) fn notes(&self) -> Vec<String> {
        let eval = &self.rows[0].eval;
        let [prefill, decode] = self.heats;
        let mut notes = Vec::new();
        for (task, count) in eval["counts"].as_object().into_iter().flatten() {
            let items = &count["items"];
            let tokens = &count["tokens"];
            notes.push(match eval["results"][task]["acc_stderr"].as_f64() {
                Some(stderr) => {
                    format!(
                        "Accuracy is on {items} items of {task}, with a standard error of \
                         {stderr:.3}."
                    )
                }
                None if task == "wikitext" => {
                    format!(
                        "Perplexity is per word, on {items} documents ({tokens} tokens) of {task}."
                    )
                }
                None => format!("Accuracy is on {items} items of {task}."),
            });
        }
        if let Some(activations) = eval["activations"].as_str() {
            notes.push(format!(
                "KL and top-1 agreement are per token, against none. Activations are rounded as \
                 {activations}."
            ));
        }
        notes.push(
            "Size and bits a projection weight are read from each checkpoint's tensors.".into(),
        );
        notes.push(format!(
            "Speed counts prompt and output tokens, for prefill {prefill} and decode {decode} \
             (requests x in:out), on {}.",
            self.machine
        ));
        notes.extend(
            self.rows
                .iter()
                .filter_map(|row| Some(format!("{}: {}", row.label(), row.error.as_ref()?))),
        );
        notes
    }

    pub fn json(&self) -> Value {
        let rows = self.rows.iter().map(|row| {
            let mut json = json!({"recipe": row.name, "checkpoint": row.checkpoint});
            COLUMNS
                .iter()
                .for_each(|column| json[column.key] = json!((column.value)(row, &self.rows[0])));
            for key in ["weights", "activations", "results", "counts"] {
                json[key] = row.eval[key].clone();
            }
            json["quantize_seconds"] = row.quantize["seconds"].clone();
            json["error"] = json!(
                row.error
                    .as_ref()
                    .map(|Error { code, message }| json!({"code": code, "message": message}))
            );
            json
        });
        let workloads =
            json!({"prefill": self.heats[0].to_string(), "decode": self.heats[1].to_string()});
        json!({"format_version": 1, "model": self.model, "machine": self.machine, "workloads": workloads, "rows": rows.collect::<Value>()})
    }

    pub(super) fn markdown(&self) -> String {
        let escape = |text: &str| {
            // An underscore within a word means nothing.
            let text = text.replace('\n', " ");
            text.chars()
                .flat_map(|letter| {
                    r"\`*[]<>|&#!~"
                        .contains(letter)
                        .then_some('\\')
                        .into_iter()
                        .chain([letter])
                })
                .collect::<String>()
        };
        let cells = self.cells();
        let mut lines: Vec<String> = cells
            .iter()
            .map(|row| {
                format!(
                    "| {} |",
                    row.iter()
                        .map(|cell| escape(cell))
                        .collect::<Vec<_>>()
                        .join(" | ")
                )
            })
            .collect();
        lines.insert(1, format!("|---|{}", "--:|".repeat(cells[0].len() - 1)));
        let notes: String = self
            .notes()
            .iter()
            .map(|note| format!("- {}\n", escape(note)))
            .collect();
        format!(
            "# {}\n\n{}\n\n{notes}",
            escape(&self.model),
            lines.join("\n")
        )
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = self.cells();
        let width = |column: usize| {
            cells
                .iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        };
        for row in &cells {
            write!(f, "{:<1$}", row[0], width(0))?;
            (1..row.len())
                .try_for_each(|column| write!(f, "  {:>1$}", row[column], width(column)))?;
            writeln!(f)?;
        }
        writeln!(f, "\n{}", self.notes().join("\n"))
    }
}
