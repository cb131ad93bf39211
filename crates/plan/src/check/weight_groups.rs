//! The table of a checkpoint's weights, by module and storage format.

use std::fmt;

use ops::{Bytes, Form, WeightSpec};
use serde_json::{Value, json};

use crate::InventoryEntry;

#[derive(Default)]
pub struct WeightGroups(Vec<WeightGroup>);

/// Modules that differ only in their layer or expert index, and have the same format.
struct WeightGroup {
    modules: String,
    format: String,
    count: usize,
    size: WeightSize,
}

#[derive(Clone, Copy)]
struct WeightSize {
    parameters: u64,
    bytes: u64,
}

impl WeightSize {
    fn saturating_add(self, other: Self) -> Self {
        Self {
            parameters: self.parameters.saturating_add(other.parameters),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }

    /// Rounded to two decimals.
    fn bits_per_weight(self) -> f64 {
        (800.0 * self.bytes as f64 / self.parameters as f64).round() / 100.0
    }
}

impl WeightGroups {
    pub fn add(&mut self, entry: &InventoryEntry) {
        let spec = &entry.stored.spec;
        let modules = module_pattern(&entry.name);
        let format = describe(entry.stored.format, spec);
        let size = WeightSize {
            parameters: (spec.outputs * spec.inputs) as u64,
            bytes: spec.bytes(),
        };
        let mut groups = self.0.iter_mut();
        match groups.find(|group| group.modules == modules && group.format == format) {
            Some(group) => {
                group.count += 1;
                group.size = group.size.saturating_add(size);
            }
            None => self.0.push(WeightGroup {
                modules,
                format,
                count: 1,
                size,
            }),
        }
    }

    fn total(&self) -> Option<WeightSize> {
        self.0
            .iter()
            .map(|group| group.size)
            .reduce(WeightSize::saturating_add)
    }

    pub fn bits_per_weight(&self) -> Option<f64> {
        self.total().map(WeightSize::bits_per_weight)
    }

    pub fn json(&self) -> Value {
        let to_json = |group: &WeightGroup| {
            json!({
                "modules": group.modules,
                "count": group.count,
                "format": group.format,
                "bits_per_weight": group.size.bits_per_weight(),
            })
        };
        self.0.iter().map(to_json).collect()
    }
}

impl fmt::Display for WeightGroups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(total) = self.total() else {
            return Ok(());
        };
        writeln!(
            f,
            "{:15}{:.1} million, in {} of memory: {} bits a weight\n",
            "weights",
            total.parameters as f64 / 1e6,
            Bytes(total.bytes),
            total.bits_per_weight()
        )?;
        let widths = self.0.iter().map(|group| group.modules.len());
        let width = widths.max().unwrap_or(0);
        writeln!(f, "{:width$}  count   bits  format", "modules")?;
        for group in &self.0 {
            let WeightGroup {
                modules,
                format,
                count,
                size,
            } = group;
            let bits = size.bits_per_weight();
            writeln!(f, "{modules:width$}  {count:5}  {bits:5.2}  {format}")?;
        }
        Ok(())
    }
}

/// The name, with `*` for each layer or expert index.
fn module_pattern(name: &str) -> String {
    let parts: Vec<_> = name
        .split('.')
        .map(|part| {
            if part.parse::<u32>().is_ok() {
                "*"
            } else {
                part
            }
        })
        .collect();
    parts.join(".")
}

/// A weight's storage format, in words.
pub fn describe(format: &str, spec: &WeightSpec) -> String {
    let form = match spec.form {
        Form::Dense(_) => return format.into(),
        Form::Affine { bits, .. } => format!("int{bits}"),
        Form::Binary => "binary".into(),
        Form::Codebook => "4-bit codebook".into(),
        Form::Fp8 => "e4m3".into(),
    };
    let groups = if spec.groups() > 1 {
        format!("groups of {}", spec.group)
    } else {
        "one scale a row".into()
    };
    let mut description = format!("{format}: {form}, {groups}");
    if spec.form.has_zeros() {
        description += ", zeros";
    }
    if spec.form.has_offsets() {
        description += ", offsets";
    }
    if spec.permuted {
        description += ", input order";
    }
    if spec.input_scaled {
        description += ", input scales";
    }
    description
}
