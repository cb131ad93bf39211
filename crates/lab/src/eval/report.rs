//! The results of `eval`, as a table and as JSON.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::metric::Metric;
use super::task::LoggedSample;
use crate::layerwise::{Activations, Storage};

const FORMAT_VERSION: u32 = 1;

pub struct EvalReport {
    pub(super) model: String,
    pub(super) storage: Storage,
    pub(super) activations: Activations,
    pub(super) baseline: Option<String>,
    pub(super) max_model_len: usize,
    pub(super) tasks: Vec<TaskReport>,
}

pub struct TaskReport {
    pub name: &'static str,
    pub scored_tokens: usize,
    pub metrics: Vec<Metric>,
    /// One for each item.
    pub samples: Vec<LoggedSample>,
}

/// The JSON of an [`EvalReport`], which `compare` also stores in its journal. An earlier report is
/// recognized by the order of these keys.
#[derive(Serialize, Deserialize)]
pub struct EvalResults {
    format_version: u32,
    model: String,
    baseline: Option<String>,
    pub(crate) weights: WeightsSummary,
    pub(crate) activations: String,
    max_model_len: usize,
    /// For each task, each metric as `NAME` and `NAME_stderr`.
    pub(crate) results: Map<String, Value>,
    /// For each task, its `items` and its scored `tokens`.
    pub(crate) counts: Map<String, Value>,
    /// For each task, a list with an entry for each item.
    #[serde(skip_serializing_if = "Option::is_none")]
    samples: Option<Map<String, Value>>,
}

#[derive(Serialize, Deserialize)]
pub struct WeightsSummary {
    format: String,
    quantized: bool,
    /// The config declares a quantization that the tensors do not have.
    pub declared_but_plain: bool,
    pub bits_per_weight: f64,
    pub bytes: u64,
}

impl EvalReport {
    /// The format that the tensors have, whatever the config declares.
    fn weight_format(&self) -> String {
        let Storage {
            format,
            quantized,
            projections,
            is_only_declared,
            ..
        } = &self.storage;
        if *is_only_declared {
            format!("{format}, NOT quantized as its config says")
        } else if *quantized > 0 && quantized < projections {
            format!("{format}, in {quantized} of {projections} projections")
        } else {
            format.clone()
        }
    }

    fn activations(&self) -> &'static str {
        if self.activations == Activations::Declared {
            "declared"
        } else {
            "served"
        }
    }

    fn by_task(&self, value: impl Fn(&TaskReport) -> Value) -> Map<String, Value> {
        self.tasks
            .iter()
            .map(|task| (task.name.to_owned(), value(task)))
            .collect()
    }

    /// `log_samples` adds each item's logprobs.
    pub fn results(&self, log_samples: bool) -> EvalResults {
        EvalResults {
            format_version: FORMAT_VERSION,
            model: self.model.clone(),
            baseline: self.baseline.clone(),
            weights: WeightsSummary {
                format: self.weight_format(),
                quantized: self.storage.quantized > 0,
                declared_but_plain: self.storage.is_only_declared,
                bits_per_weight: self.storage.bits_per_weight,
                bytes: self.storage.file_bytes,
            },
            activations: self.activations().into(),
            max_model_len: self.max_model_len,
            results: self.by_task(TaskReport::metrics_json),
            counts: self.by_task(TaskReport::counts_json),
            samples: log_samples.then(|| self.by_task(|task| json!(task.samples))),
        }
    }
}

impl TaskReport {
    fn metrics_json(&self) -> Value {
        let mut json = json!({});
        for metric in &self.metrics {
            json[metric.name] = metric.value.into();
            json[format!("{}_stderr", metric.name)] = metric.stderr.into();
        }
        json
    }

    fn counts_json(&self) -> Value {
        json!({"items": self.samples.len(), "tokens": self.scored_tokens})
    }
}

fn format_number(number: f64) -> String {
    if number < 1e6 {
        format!("{number:.4}")
    } else {
        format!("{number:.3e}")
    }
}

impl fmt::Display for EvalReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Model        {}", self.model)?;
        writeln!(
            f,
            "Weights      {}; {:.2} bits per projection weight",
            self.weight_format(),
            self.storage.bits_per_weight
        )?;
        writeln!(
            f,
            "Activations  as {}, in windows of up to {} tokens",
            self.activations(),
            self.max_model_len
        )?;
        if let Some(baseline) = &self.baseline {
            writeln!(f, "Baseline     {baseline}")?;
        }
        writeln!(
            f,
            "\n{:<12}{:>7}  {:<17}{:>12}{:>12}",
            "Task", "Items", "Metric", "Value", "Stderr"
        )?;
        for task in &self.tasks {
            for metric in &task.metrics {
                writeln!(
                    f,
                    "{:<12}{:>7}  {:<17}{:>12}{:>12}",
                    task.name,
                    task.samples.len(),
                    metric.name,
                    format_number(metric.value),
                    metric.stderr.map_or("-".into(), format_number)
                )?;
            }
        }
        Ok(())
    }
}
