//! A comparison's results, and their table as text, Markdown and JSON.

use std::fmt;

use ops::Error;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::columns::{COLUMNS, TableColumn};
use crate::{BatchShape, EvalResults};

const FORMAT_VERSION: u32 = 1;

pub struct Comparison {
    pub(super) model: String,
    pub(super) machine: String,
    pub(super) workloads: SpeedWorkloads,
    /// The first is the baseline: the unchanged model.
    pub(super) rows: Vec<CandidateResult>,
}

#[derive(Clone, Copy, Serialize)]
pub struct SpeedWorkloads {
    pub prefill: BatchShape,
    pub decode: BatchShape,
}

/// Both count prompt and output tokens.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Speed {
    pub prefill_tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
}

/// One row. A step that did not run, or failed, leaves its field `None`.
#[derive(Default)]
pub struct CandidateResult {
    pub name: String,
    pub checkpoint: Option<String>,
    pub quantize_seconds: Option<f64>,
    pub eval: Option<EvalResults>,
    pub speed: Option<Speed>,
    error: Option<Error>,
}

impl CandidateResult {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    pub fn fail(&mut self, error: Error) {
        tracing::error!("{}: {error}", self.name);
        self.error = Some(error);
    }

    /// From WikiText, which has far more tokens, or else from the first task that has the metric.
    pub fn metric(&self, name: &str) -> Option<f64> {
        let results = &self.eval.as_ref()?.results;
        let mut tasks = results.get("wikitext").into_iter().chain(results.values());
        tasks.find_map(|metrics| metrics[name].as_f64())
    }

    pub fn label(&self) -> String {
        let name = self.name.replace(char::is_control, " ");
        if self.error.is_some() {
            name + " (failed)"
        } else if self
            .eval
            .as_ref()
            .is_some_and(|eval| eval.weights.declared_but_plain)
        {
            name + " (NOT quantized)"
        } else {
            name
        }
    }
}

impl Comparison {
    pub fn num_failures(&self) -> usize {
        self.rows.iter().filter(|row| row.error.is_some()).count()
    }

    fn baseline(&self) -> &CandidateResult {
        &self.rows[0]
    }

    pub(super) fn value(&self, row: &CandidateResult, column: &TableColumn) -> Option<f64> {
        (column.value)(row, self.baseline())
    }

    /// The header and then each row. Columns that have no values are left out.
    pub(super) fn cells(&self) -> Vec<Vec<String>> {
        let columns: Vec<_> = COLUMNS
            .iter()
            .filter(|column| {
                self.rows
                    .iter()
                    .any(|row| self.value(row, column).is_some())
            })
            .collect();
        let mut header = vec!["Recipe".to_owned()];
        header.extend(columns.iter().map(|column| column.title.to_owned()));
        let mut table = vec![header];
        for row in &self.rows {
            let mut cells = vec![row.label()];
            for column in &columns {
                cells.push(column.format(self.value(row, column)));
            }
            table.push(cells);
        }
        table
    }

    /// How the results were measured, and what failed. An earlier `report.md` is recognized by how
    /// these begin.
    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes = match &self.baseline().eval {
            Some(eval) => eval_notes(eval),
            None => Vec::new(),
        };
        notes.push(
            "Size and bits per projection weight are read from each checkpoint's tensors.".into(),
        );
        notes.push(format!(
            "Speed counts prompt and output tokens, for prefill {} and decode {} (requests x \
             in:out), on {}.",
            self.workloads.prefill, self.workloads.decode, self.machine
        ));
        for row in &self.rows {
            if let Some(error) = &row.error {
                notes.push(format!("{}: {error}", row.label()));
            }
        }
        notes
    }

    /// The contents of `results.json`.
    pub fn json(&self) -> Value {
        let rows: Vec<_> = self.rows.iter().map(|row| self.row_json(row)).collect();
        json!({
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "machine": self.machine,
            "workloads": self.workloads,
            "rows": rows,
        })
    }

    fn row_json(&self, row: &CandidateResult) -> Value {
        let mut json = json!({"recipe": row.name, "checkpoint": row.checkpoint});
        for column in &COLUMNS {
            json[column.key] = self.value(row, column).into();
        }
        let eval = json!(row.eval);
        for key in ["weights", "activations", "results", "counts"] {
            json[key] = eval[key].clone();
        }
        json["quantize_seconds"] = row.quantize_seconds.into();
        json["error"] = match &row.error {
            Some(error) => json!({"code": error.code, "message": error.message}),
            None => Value::Null,
        };
        json
    }

    pub(super) fn markdown(&self) -> String {
        let mut page = format!("# {}\n\n", escape_markdown(&self.model));
        for (index, row) in self.cells().iter().enumerate() {
            let cells: Vec<_> = row.iter().map(|cell| escape_markdown(cell)).collect();
            page += &format!("| {} |\n", cells.join(" | "));
            if index == 0 {
                page += &format!("|---|{}\n", "--:|".repeat(cells.len() - 1));
            }
        }
        page.push('\n');
        for note in self.notes() {
            page += &format!("- {}\n", escape_markdown(&note));
        }
        page
    }
}

fn eval_notes(eval: &EvalResults) -> Vec<String> {
    let mut notes = Vec::new();
    for (task, counts) in &eval.counts {
        let items = &counts["items"];
        let tokens = &counts["tokens"];
        let acc_stderr = eval
            .results
            .get(task)
            .and_then(|metrics| metrics["acc_stderr"].as_f64());
        notes.push(match acc_stderr {
            Some(stderr) => format!(
                "Accuracy is on {items} items of {task}, with a standard error of {stderr:.3}."
            ),
            None if task == "wikitext" => {
                format!("Perplexity is per word, on {items} documents ({tokens} tokens) of {task}.")
            }
            None => format!("Accuracy is on {items} items of {task}."),
        });
    }
    notes.push(format!(
        "KL and top-1 agreement are per token, against none. Activations are rounded as {}.",
        eval.activations
    ));
    notes
}

/// Underscores are left as they are, since within a word they have no meaning.
fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.replace('\n', " ").chars() {
        if r"\`*[]<>|&#!~".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = self.cells();
        for row in &cells {
            for (column, cell) in row.iter().enumerate() {
                let widths = cells.iter().map(|row| row[column].chars().count());
                let width = widths.max().unwrap_or(0);
                if column == 0 {
                    write!(f, "{cell:<width$}")?;
                } else {
                    write!(f, "  {cell:>width$}")?;
                }
            }
            writeln!(f)?;
        }
        writeln!(f, "\n{}", self.notes().join("\n"))
    }
}
