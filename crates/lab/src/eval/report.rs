use std::fmt;

use serde_json::{Value, json};

use super::task::Metric;
use crate::layerwise::{Activations, Storage};

pub struct EvalReport {
    pub(super) model: String,
    pub(super) storage: Storage,
    pub(super) activations: Activations,
    pub(super) baseline: Option<String>,
    pub(super) length: usize,
    pub(super) tasks: Vec<TaskReport>,
}

pub struct TaskReport {
    pub name: &'static str,
    /// Those that were scored.
    pub tokens: usize,
    pub metrics: Vec<Metric>,
    pub samples: Vec<Value>,
}

impl EvalReport {
    /// What the tensors hold, which is what was scored.
    fn format(&self) -> String {
        let Storage {
            format,
            quantized,
            projections,
            is_only_declared,
            ..
        } = &self.storage;
        match () {
            () if *is_only_declared => format!("{format}, NOT quantized as its config says"),
            () if *quantized > 0 && quantized < projections => {
                format!("{format}, in {quantized} of {projections} projections")
            }
            () => format.clone(),
        }
    }

    fn activations(&self) -> &'static str {
        if self.activations == Activations::Declared {
            "declared"
        } else {
            "served"
        }
    }

    /// `with_samples` adds each item's logprobs.
    pub fn json(&self, with_samples: bool) -> Value {
        let by_task = |of: &dyn Fn(&TaskReport) -> Value| {
            self.tasks
                .iter()
                .map(|task| (task.name, of(task)))
                .collect::<Value>()
        };
        let metric = |Metric {
                          name,
                          value,
                          stderr,
                      }: &Metric| {
            [
                (name.to_string(), json!(value)),
                (format!("{name}_stderr"), json!(stderr)),
            ]
        };
        let mut json = json!({
            "format_version": 1,
            "model": self.model,
            "baseline": self.baseline,
            "weights": {
                "format": self.format(),
                "quantized": self.storage.quantized > 0,
                "declared_but_plain": self.storage.is_only_declared,
                "bits_per_weight": self.storage.bits_per_weight,
                "bytes": self.storage.file_bytes,
            },
            "activations": self.activations(),
            "max_model_len": self.length,
            "results": by_task(&|task| task.metrics.iter().flat_map(metric).collect()),
            "counts": by_task(&|task| json!({"items": task.samples.len(), "tokens": task.tokens})),
        });
        if with_samples {
            json["samples"] = by_task(&|task| task.samples.clone().into());
        }
        json
    }
}

impl fmt::Display for EvalReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Model        {}", self.model)?;
        writeln!(
            f,
            "Weights      {}; {:.2} bits a projection weight",
            self.format(),
            self.storage.bits_per_weight
        )?;
        writeln!(
            f,
            "Activations  as {}, in windows of up to {} tokens",
            self.activations(),
            self.length
        )?;
        self.baseline
            .iter()
            .try_for_each(|baseline| writeln!(f, "Baseline     {baseline}"))?;
        writeln!(
            f,
            "\n{:<12}{:>7}  {:<17}{:>12}{:>12}",
            "Task", "Items", "Metric", "Value", "Stderr"
        )?;
        for task in &self.tasks {
            for Metric {
                name,
                value,
                stderr,
            } in &task.metrics
            {
                let shown = |number: f64| {
                    if number < 1e6 {
                        format!("{number:.4}")
                    } else {
                        format!("{number:.3e}")
                    }
                };
                writeln!(
                    f,
                    "{:<12}{:>7}  {name:<17}{:>12}{:>12}",
                    task.name,
                    task.samples.len(),
                    shown(*value),
                    stderr.map_or("-".into(), shown)
                )?;
            }
        }
        Ok(())
    }
}
