//! What a checkpoint really is, and everything that is wrong with it.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use checkpoint::Folder;
use config::{Options, machine};
use models::Task;
use ops::{Bytes, Error, Form, Result, WeightSpec, bail};
use serde_json::{Map, Value, json};

use crate::diagnostics::{Diagnostics, Severity};
use crate::generation_config::GenerationDefaults;
use crate::model::{Model, tokenizer_folder};
use crate::text_processor::TextProcessor;
use crate::{InventoryEntry, validation};

#[derive(Default)]
pub struct Check {
    /// What was learned, by name: for people, and for programs.
    facts: Vec<(&'static str, String)>,
    data: Map<String, Value>,
    groups: Vec<Group>,
    diagnostics: Diagnostics,
}

/// Modules that differ only in their layer's or expert's number, and are stored alike.
struct Group {
    modules: String,
    format: String,
    count: usize,
    weights: u64,
    bytes: u64,
}

impl Check {
    /// With `deep`, also reads every value.
    pub fn run(options: &Options, deep: bool) -> Self {
        let mut check = Self::default();
        check.examine(options, deep);
        check
    }

    fn examine(&mut self, options: &Options, deep: bool) -> Option<()> {
        let diagnostics = &mut self.diagnostics;
        let folder = diagnostics.attempt(Folder::open(&options.model, &options.hub))?;
        let other_folder = diagnostics.attempt(tokenizer_folder(options));
        let text_processor = match &other_folder {
            Some(other) if other.is_some() || folder.has("config.json") => {
                TextProcessor::load(other.as_ref().unwrap_or(&folder), options, diagnostics)
            }
            _ => None,
        };
        if let Some(TextProcessor {
            tokenizer: Some(tokenizer),
            template,
        }) = &text_processor
        {
            let template = match template {
                Ok(Some(_)) => "present",
                Ok(None) => "absent",
                Err(_) => "broken",
            };
            self.facts.extend([
                ("tokenizer", format!("{} tokens", tokenizer.id_limit())),
                ("chat template", template.into()),
            ]);
            self.data.extend([
                ("tokenizer_size".into(), tokenizer.id_limit().into()),
                ("chat_template".into(), template.into()),
            ]);
        }
        let mut model = Model::open(folder, options, true, diagnostics)?;
        let architecture = &model.architecture;
        text_processor.iter().for_each(|text_processor| {
            text_processor.compare(architecture.vocab_size, diagnostics)
        });
        diagnostics.attempt(GenerationDefaults::read(&model, None, options));
        let pooler = model.pooler.as_ref().zip(text_processor.as_ref()).and_then(
            |(files, text_processor)| {
                let folder = other_folder
                    .as_ref()
                    .and_then(Option::as_ref)
                    .unwrap_or(&model.folder);
                diagnostics.attempt(files.for_tokenizer(
                    text_processor.tokenizer.as_deref(),
                    folder,
                    options,
                ))
            },
        );
        validation::check(architecture, options, diagnostics);
        let context = format!(
            "{} tokens: {}",
            architecture.context.length, architecture.context.source
        );
        self.facts.splice(
            0..0,
            [
                ("architecture", architecture.to_string()),
                ("context", context),
            ],
        );
        self.facts.extend(
            model
                .pooler
                .iter()
                .map(|pooler| ("output", pooler.describe())),
        );
        let task = match architecture.task {
            Task::Generate => "generate",
            Task::Embed => "embed",
            Task::Classify => "classify",
        };
        let data = [
            ("model_type", json!(architecture.family)),
            ("task", json!(task)),
            ("max_model_len", json!(architecture.context.length)),
        ];
        self.data
            .extend(data.map(|(key, value)| (key.into(), value)));
        model
            .inventory
            .matrices()
            .for_each(|(entry, _)| Group::add(&mut self.groups, entry));
        if let Some(checkpoint) = model.checkpoint.as_ref().filter(|_| deep) {
            diagnostics.attempt(checkpoint.fetch())?;
            if let Some((files, unread)) = model.pooler.as_ref().zip(pooler) {
                diagnostics.attempt(files.fetch().and_then(|()| unread.read()));
            }
            diagnostics.add(
                Severity::Error,
                read_all(std::mem::take(&mut model.inventory.entries)),
            );
        }
        Some(())
    }

    pub fn is_ok(&self) -> bool {
        self.diagnostics.is_ok()
    }

    fn totals(&self) -> Option<(u64, u64)> {
        self.groups
            .iter()
            .map(|group| (group.weights, group.bytes))
            .reduce(|a, b| (a.0.saturating_add(b.0), a.1.saturating_add(b.1)))
    }

    pub fn json(&self) -> Value {
        let mut json = Value::from(self.data.clone());
        let group = |Group {
                         modules,
                         format,
                         count,
                         weights,
                         bytes,
                     }: &Group| json!({"modules": modules, "count": count, "format": format, "bits_per_weight": bits(*weights, *bytes)});
        json["groups"] = self.groups.iter().map(group).collect();
        json["bits_per_weight"] = json!(self.totals().map(|(weights, bytes)| bits(weights, bytes)));
        (json["ok"], json["findings"]) = (self.is_ok().into(), self.diagnostics.json());
        json
    }
}

fn bits(weights: u64, bytes: u64) -> f64 {
    (800.0 * bytes as f64 / weights as f64).round() / 100.0
}

impl Group {
    fn add(groups: &mut Vec<Self>, InventoryEntry { name, stored, .. }: &InventoryEntry) {
        let parts = name.split('.').map(|part| {
            if part.parse::<u32>().is_ok() {
                "*"
            } else {
                part
            }
        });
        let modules = parts.collect::<Vec<_>>().join(".");
        let format = describe(stored.format, &stored.spec);
        let at = groups
            .iter()
            .position(|group| group.modules == modules && group.format == format)
            .unwrap_or_else(|| {
                groups.push(Self {
                    modules,
                    format,
                    count: 0,
                    weights: 0,
                    bytes: 0,
                });
                groups.len() - 1
            });
        let group = &mut groups[at];
        group.count += 1;
        group.weights = group
            .weights
            .saturating_add((stored.spec.outputs * stored.spec.inputs) as u64);
        group.bytes = group.bytes.saturating_add(stored.spec.bytes());
    }
}

pub fn describe(format: &str, spec: &WeightSpec) -> String {
    let form = match spec.form {
        Form::Dense(_) => return format.into(),
        Form::Affine { bits, .. } => format!("int{bits}"),
        Form::Codebook => "4-bit codebook".into(),
        Form::Fp8 => "e4m3".into(),
    };
    let groups = if spec.groups() > 1 {
        format!("groups of {}", spec.group)
    } else {
        "one scale a row".into()
    };
    let extras = [
        (spec.form.has_zeros(), ", zeros"),
        (spec.form.has_offsets(), ", offsets"),
        (spec.permuted, ", input order"),
        (spec.input_scaled, ", input scales"),
    ];
    format!(
        "{format}: {form}, {groups}{}",
        extras
            .iter()
            .filter(|(has, _)| *has)
            .map(|(_, extra)| *extra)
            .collect::<String>()
    )
}

/// Reads every value on all cores, dropping each weight once it is read.
fn read_all(entries: Vec<InventoryEntry>) -> Vec<Error> {
    let read = |InventoryEntry { name, stored, .. }: InventoryEntry| -> Result<()> {
        for start in (0..stored.spec.outputs).step_by(64) {
            if !stored
                .rows(start..stored.spec.outputs.min(start + 64))
                .values()?
                .iter()
                .all(|value| value.is_finite())
            {
                bail!(
                    "not-finite",
                    "{name}.weight holds values that are not finite; download or quantize the \
                     model again"
                );
            }
        }
        Ok(())
    };
    let queue = Mutex::new(entries.into_iter().enumerate());
    let errors = Mutex::new(Vec::new());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    std::thread::scope(|scope| {
        for _ in 0..machine::threads().unwrap_or(1) {
            scope.spawn(|| {
                let failed: Vec<_> = std::iter::from_fn(next)
                    .filter_map(|(at, entry)| Some((at, read(entry).err()?)))
                    .collect();
                errors
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .extend(failed);
            });
        }
    });
    let mut errors = errors.into_inner().unwrap_or_else(PoisonError::into_inner);
    errors.sort_by_key(|&(at, _)| at);
    errors.into_iter().map(|(_, error)| error).collect()
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.facts
            .iter()
            .try_for_each(|(name, fact)| writeln!(f, "{name:15}{fact}"))?;
        if let Some((weights, bytes)) = self.totals() {
            writeln!(
                f,
                "{:15}{:.1} million, in {} of memory: {} bits a weight\n",
                "weights",
                weights as f64 / 1e6,
                Bytes(bytes),
                bits(weights, bytes)
            )?;
            let width = self
                .groups
                .iter()
                .map(|group| group.modules.len())
                .max()
                .unwrap_or(0);
            writeln!(f, "{:width$}  count   bits  format", "modules")?;
            for Group {
                modules,
                format,
                count,
                weights,
                bytes,
            } in &self.groups
            {
                writeln!(
                    f,
                    "{modules:width$}  {count:5}  {:5.2}  {format}",
                    bits(*weights, *bytes)
                )?;
            }
        }
        f.write_str(if self.facts.is_empty() { "" } else { "\n" })?;
        for (severity, Error { code, message }) in self.diagnostics.iter() {
            writeln!(
                f,
                "{} [{code}]: {}",
                severity.name(),
                message.replace(char::is_control, " ")
            )?;
        }
        writeln!(
            f,
            "{}",
            if self.is_ok() {
                "This checkpoint can run."
            } else {
                "This checkpoint cannot run."
            }
        )
    }
}
