//! `tokenmill check`: describes a checkpoint, and lists everything that is wrong with it.

mod values;
mod weight_groups;

use std::fmt;

use checkpoint::Folder;
use config::Options;
use models::Task;
use ops::Error;
use serde_json::{Map, Value, json};
use weight_groups::WeightGroups;
pub use weight_groups::describe;

use crate::diagnostics::{Diagnostics, Severity};
use crate::generation_config::GenerationDefaults;
use crate::model::{Model, tokenizer_folder};
use crate::text_processor::TextProcessor;
use crate::{expert_parallel, validation};

#[derive(Default)]
pub struct Check {
    /// The text report's lines, by label.
    facts: Vec<(&'static str, String)>,
    /// The JSON report's fields.
    data: Map<String, Value>,
    weights: WeightGroups,
    diagnostics: Diagnostics,
}

impl Check {
    /// With `deep`, also reads every value.
    pub fn run(options: &Options, deep: bool) -> Self {
        let mut check = Self::default();
        check.examine(options, deep);
        check
    }

    /// Returns `None` at an error that leaves nothing more to check.
    fn examine(&mut self, options: &Options, deep: bool) -> Option<()> {
        let folder = self.diagnostics.attempt(options.model_folder())?;
        let tokenizer_folder = self.diagnostics.attempt(tokenizer_folder(options));
        let text_processor = match &tokenizer_folder {
            Some(Some(other)) => self.check_tokenizer(other, options),
            Some(None) if folder.has_model_config() => self.check_tokenizer(&folder, options),
            _ => None,
        };
        let mut model = Model::open(folder, options, true, &mut self.diagnostics)?;
        self.record_model(&model);

        let diagnostics = &mut self.diagnostics;
        if let Some(text_processor) = &text_processor {
            text_processor.check_vocab_size(model.architecture.vocab_size, diagnostics);
        }
        diagnostics.attempt(GenerationDefaults::read(&model, None, options));
        let mut pooler = None;
        if let Some(files) = &model.pooler
            && let Some(text_processor) = &text_processor
        {
            let tokenizer = text_processor.tokenizer.as_deref();
            let tokenizer_folder = tokenizer_folder.flatten();
            let folder = tokenizer_folder.as_ref().unwrap_or(&model.folder);
            pooler = diagnostics.attempt(files.for_tokenizer(tokenizer, folder, options));
        }
        let mut options = options.clone();
        expert_parallel::merge_replicas(&model.architecture, &mut options, diagnostics);
        validation::check(&model.architecture, &options, diagnostics);

        if deep && let Some(checkpoint) = &model.checkpoint {
            diagnostics.attempt(checkpoint.fetch())?;
            if let Some(files) = &model.pooler
                && let Some(pooler) = pooler
            {
                diagnostics.attempt(files.fetch().and_then(|()| pooler.read()));
            }
            let entries = std::mem::take(&mut model.inventory.entries);
            diagnostics.add(Severity::Error, values::check_all(entries));
        }
        Some(())
    }

    fn check_tokenizer(&mut self, folder: &Folder, options: &Options) -> Option<TextProcessor> {
        let text_processor = TextProcessor::load(folder, options, &mut self.diagnostics)?;
        if let Some(tokenizer) = &text_processor.tokenizer {
            let size = tokenizer.id_limit();
            let template = match text_processor.template {
                Ok(Some(_)) => "present",
                Ok(None) => "absent",
                Err(_) => "broken",
            };
            self.facts.push(("tokenizer", format!("{size} tokens")));
            self.facts.push(("chat template", template.into()));
            self.data.insert("tokenizer_size".into(), size.into());
            self.data.insert("chat_template".into(), template.into());
        }
        Some(text_processor)
    }

    fn record_model(&mut self, model: &Model) {
        let architecture = &model.architecture;
        let length = architecture.context.length;
        let context = format!("{length} tokens: {}", architecture.context.source);
        self.facts
            .insert(0, ("architecture", architecture.to_string()));
        self.facts.insert(1, ("context", context));
        if let Some(pooler) = &model.pooler {
            self.facts.push(("output", pooler.describe()));
        }
        let task = match architecture.task {
            Task::Generate => "generate",
            Task::Embed => "embed",
            Task::Classify => "classify",
        };
        self.data
            .insert("model_type".into(), json!(architecture.family));
        self.data.insert("task".into(), json!(task));
        self.data.insert("max_model_len".into(), json!(length));
        for (entry, _) in model.inventory.matrices() {
            self.weights.add(entry);
        }
    }

    pub fn is_ok(&self) -> bool {
        self.diagnostics.is_ok()
    }

    pub fn json(&self) -> Value {
        let mut json = Value::from(self.data.clone());
        json["groups"] = self.weights.json();
        json["bits_per_weight"] = json!(self.weights.bits_per_weight());
        json["ok"] = self.is_ok().into();
        json["findings"] = self.diagnostics.json();
        json
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, fact) in &self.facts {
            writeln!(f, "{label:15}{fact}")?;
        }
        write!(f, "{}", self.weights)?;
        if !self.facts.is_empty() {
            writeln!(f)?;
        }
        for (severity, Error { code, message }) in self.diagnostics.iter() {
            let message = message.replace(char::is_control, " ");
            writeln!(f, "{} [{code}]: {message}", severity.name())?;
        }
        if self.is_ok() {
            writeln!(f, "This checkpoint can run.")
        } else {
            writeln!(f, "This checkpoint cannot run.")
        }
    }
}
