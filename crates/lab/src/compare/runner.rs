//! The steps for one candidate: quantize, score and time. Each result is stored in the journal
//! under a key that covers all of its inputs. The keys' text is part of the journal's format.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use engine::{Engine, Options};
use ops::{Result, error};
use output::Inputs;
use serde_json::Value;

use super::journal::Journal;
use super::table::{CandidateResult, Speed, SpeedWorkloads};
use super::{Candidate, Compare};
use crate::eval::{Baseline, Suite};
use crate::layerwise::{Activations, Layerwise};
use crate::quantize::Replace;
use crate::{BatchShape, Progress, Quantize, Recipe, Workload};

pub struct CandidateRunner<'a> {
    pub compare: &'a Compare,
    /// The unchanged model.
    pub model: &'a Layerwise,
    pub suite: Suite,
    pub baseline: Baseline<'a>,
    pub journal: Journal,
    pub inputs: Inputs,
    /// Made by the first calibrated recipe, and reused by the others.
    pub calibration_tokens: Option<Vec<Vec<u32>>>,
    pub progress: Progress<'a>,
}

pub struct ScoredCheckpoint {
    options: Options,
    fingerprint: String,
}

impl CandidateRunner<'_> {
    /// Quantizes the model if the candidate is a recipe, and evaluates the checkpoint.
    pub fn score(
        &mut self,
        candidate: &Candidate,
        row: &mut CandidateResult,
    ) -> Result<ScoredCheckpoint> {
        let activations = self.compare.eval.activations;
        let mut options = self.compare.model.clone();
        match candidate {
            Candidate::Unchanged => {}
            Candidate::Recipe(recipe) => {
                let folder = self.compare.output.join(recipe.name);
                let folder = folder
                    .to_str()
                    .ok_or_else(|| error!("bad-flag", "--output is not UTF-8"))?;
                let report = self.quantize(*recipe, folder)?;
                row.quantize_seconds = report["seconds"].as_f64();
                options.model = folder.into();
            }
            Candidate::Checkpoint(name) => {
                options.model = name.clone();
                options.hub.revision = "main".into();
            }
        }
        row.checkpoint = Some(options.model.clone());
        let model = match candidate {
            Candidate::Unchanged => self.model,
            _ => &Layerwise::open(&options, activations)?,
        };

        let model_fingerprint = fingerprint(model)?;
        let baseline_fingerprint = fingerprint(self.model)?;
        let tasks = self.suite.tasks.iter();
        let data: Vec<_> = tasks
            .map(|task| (task.task.name(), hash(&task.items)))
            .collect();
        let key = format!(
            "eval {model_fingerprint} {baseline_fingerprint} {data:?} {activations:?} {}",
            model.max_model_len()
        );
        let name = &row.name;
        let progress =
            |task: &str, done, total| (self.progress)(&format!("{name}: {task}"), done, total);
        let results = self
            .journal
            .get_or_run(&format!("{name}: scores"), &key, || {
                let report = self.suite.run(model, Some(&mut self.baseline), &progress)?;
                Ok(report.results(false))
            })?;
        row.eval = Some(results);
        Ok(ScoredCheckpoint {
            options,
            fingerprint: model_fingerprint,
        })
    }

    /// Writes a recipe's checkpoint to `folder`, unless the one from an earlier run is there
    /// unmodified. Returns the JSON report of `quantize`.
    fn quantize(&mut self, recipe: Recipe, folder: &str) -> Result<Value> {
        let compare = self.compare;
        let settings = self.recipe_settings(recipe)?;
        let source_fingerprint = fingerprint(self.model)?;
        // The key covers the output too, so a modified checkpoint is quantized again.
        let key = || -> Result<String> {
            let options = Options {
                model: folder.into(),
                ..compare.model.clone()
            };
            let output = fingerprint(&Layerwise::open(&options, Activations::Served)?)?;
            Ok(format!(
                "quantize {source_fingerprint} {recipe} {settings} {output}"
            ))
        };
        if Path::new(folder).is_dir()
            && let Ok(key) = key()
            && let Some(report) = self.journal.get(&key)
        {
            tracing::info!("{recipe}: checkpoint: kept from the last run");
            return Ok(report);
        }

        let model = Options {
            max_model_len: None,
            ..compare.model.clone()
        };
        let source = Layerwise::open(&model, Activations::Served)?;
        let job = Quantize {
            model,
            recipe,
            tuning: compare.tuning.clone(),
            output: folder.into(),
            force: true,
        };
        let progress =
            |step: &str, done, total| (self.progress)(&format!("{recipe}: {step}"), done, total);
        let report = job.run_on(
            &source,
            &self.inputs,
            Replace::ChangedWeightsToo,
            &mut self.calibration_tokens,
            &progress,
        )?;
        let report = report.json();
        self.journal.insert(&key()?, &report)?;
        Ok(report)
    }

    /// The settings that `recipe` reads, as part of a key.
    fn recipe_settings(&self, recipe: Recipe) -> Result<String> {
        let tuning = &self.compare.tuning;
        let alpha = recipe.takes_alpha().then_some(tuning.alpha);
        let group_size = tuning.group_size.filter(|_| recipe.takes_group_size());
        let calibration = if recipe.is_calibrated() {
            let data = &tuning.calibration;
            Some((hash(data.text()?), data.samples, data.length))
        } else {
            None
        };
        Ok(format!("({alpha:?}, {group_size:?}, {calibration:?})"))
    }

    pub fn time(
        &mut self,
        name: &str,
        checkpoint: &ScoredCheckpoint,
        workloads: SpeedWorkloads,
        machine: &str,
    ) -> Result<Speed> {
        let label = format!("{name}: timing");
        let key = format!(
            "time {} [{}, {}] {machine}",
            checkpoint.fingerprint,
            shape_key(workloads.prefill),
            shape_key(workloads.decode)
        );
        let progress = |done, total| (self.progress)(&label, done, total);
        self.journal.get_or_run(&label, &key, || {
            measure_speed(&checkpoint.options, workloads, &progress)
        })
    }
}

fn measure_speed(
    options: &Options,
    workloads: SpeedWorkloads,
    progress: &dyn Fn(usize, usize),
) -> Result<Speed> {
    let prefill = workloads.prefill.workload();
    let decode = workloads.decode.workload();
    let mut options = Options {
        max_model_len: Some(prefill.max_request_len().max(decode.max_request_len())),
        skip_tokenizer_init: true,
        ..options.clone()
    };
    options.images.per_prompt = Some(0);
    let engine = Engine::start(options)?;
    // The warmup pages in the memory that the timed runs use.
    let warmup = Workload {
        num_prompts: 1,
        output_len: prefill.output_len.min(4),
        ..prefill
    };
    warmup.throughput(&engine, 2)?;
    progress(0, 2);
    let prefill_tokens_per_second = prefill.throughput(&engine, 0)?.tokens_per_second;
    progress(1, 2);
    let decode_tokens_per_second = decode.throughput(&engine, 1)?.tokens_per_second;
    progress(2, 2);
    Ok(Speed {
        prefill_tokens_per_second,
        decode_tokens_per_second,
    })
}

/// A workload, as the keys of format version 1 spell it.
fn shape_key(shape: BatchShape) -> String {
    format!(
        "Heat {{ requests: {}, input_len: {}, output_len: {} }}",
        shape.num_requests, shape.input_len, shape.output_len
    )
}

/// Differs between any two models that could give different results.
fn fingerprint(model: &Layerwise) -> Result<String> {
    model.fetch()?;
    let (folder, config, checkpoint) = model.files()?;
    let tokenizer = hash((
        folder.tokenizer().ok().map(|source| source.json),
        model.tokenizer().bos_or_eos_id(),
    ));
    Ok(format!(
        "{} {:?} {:?} {tokenizer}",
        env!("CARGO_PKG_VERSION"),
        checkpoint.identity(),
        config.entries()
    ))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
