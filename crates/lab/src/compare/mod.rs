//! `compare`: quantizes a model with several recipes, and measures the size, quality and speed of
//! each.

mod columns;
mod files;
mod html;
mod journal;
mod plot;
mod runner;
mod table;

use std::path::{Path, PathBuf};
use std::str::FromStr;

use config::Device;
use engine::Options;
use files::ReportFiles;
use journal::Journal;
use ops::{Error, Result, bail};
use output::Inputs;
use runner::CandidateRunner;
pub use table::Comparison;
use table::{CandidateResult, SpeedWorkloads};

use crate::eval::Baseline;
use crate::files::{files_of, model_files};
use crate::layerwise::Layerwise;
use crate::{BatchShape, Eval, Progress, Recipe, Tuning};

/// What one row of the comparison measures.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Candidate {
    /// The model as it is, which users call `none`.
    Unchanged,
    Recipe(Recipe),
    /// A folder or a Hub name.
    Checkpoint(String),
}

pub struct Compare {
    pub model: Options,
    /// The unchanged model is always the first row, whether or not it is listed.
    pub candidates: Vec<Candidate>,
    pub tuning: Tuning,
    pub eval: Eval,
    pub prefill: BatchShape,
    pub decode: BatchShape,
    /// The folder for the journal, the reports, and a checkpoint for each recipe.
    pub output: PathBuf,
}

impl FromStr for Candidate {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name.trim() == "none" {
            return Ok(Self::Unchanged);
        }
        match name.trim().parse() {
            Ok(recipe) => Ok(Self::Recipe(recipe)),
            Err(_) if name.contains('/') || Path::new(name).is_dir() => {
                Ok(Self::Checkpoint(name.into()))
            }
            Err(error) => bail!(
                "bad-flag",
                "{error}; or give none, or a checkpoint's folder or Hub name"
            ),
        }
    }
}

impl Candidate {
    pub fn recipe(&self) -> Option<Recipe> {
        match self {
            Self::Recipe(recipe) => Some(*recipe),
            Self::Unchanged | Self::Checkpoint(_) => None,
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Unchanged => "none",
            Self::Recipe(recipe) => recipe.name,
            Self::Checkpoint(name) => name,
        }
    }
}

impl Compare {
    /// A candidate that fails is reported as failed, and the others still run.
    pub fn run(&self, progress: Progress) -> Result<Comparison> {
        let model = Layerwise::open(&self.model, self.eval.activations)?;
        let candidates = self.distinct_candidates();
        let mut recipes = self.candidates.iter().filter_map(Candidate::recipe);
        if recipes.any(Recipe::is_calibrated) {
            // Fail on bad calibration data before any work is done.
            self.tuning.calibration.text()?;
        }
        let max_model_len = model.architecture().context.length;
        let workloads = SpeedWorkloads {
            prefill: self.prefill.fit_to(max_model_len),
            decode: self.decode.fit_to(max_model_len),
        };
        let suite = self.eval.load_suite(&self.model)?;
        let inputs = self.inputs();
        let journal = Journal::open(&self.output, &inputs)?;
        let report_files = ReportFiles::claim(&self.output, &inputs)?;
        let mut runner = CandidateRunner {
            compare: self,
            model: &model,
            suite,
            baseline: Baseline::new(&model, Some(&self.output)),
            journal,
            inputs,
            calibration_tokens: None,
            progress,
        };

        let mut rows = Vec::new();
        let mut checkpoints = Vec::new();
        for candidate in candidates {
            let mut row = CandidateResult::new(candidate.name());
            match runner.score(candidate, &mut row) {
                Ok(checkpoint) => checkpoints.push((rows.len(), checkpoint)),
                Err(error) => row.fail(error),
            }
            rows.push(row);
        }
        // All timings run back to back, so that a drift in machine speed affects them equally.
        let machine = describe_machine(&model)?;
        for (index, checkpoint) in checkpoints {
            let row = &mut rows[index];
            match runner.time(&row.name, &checkpoint, workloads, &machine) {
                Ok(speed) => row.speed = Some(speed),
                Err(error) => row.fail(error),
            }
        }
        let comparison = Comparison {
            model: self.model.model.clone(),
            machine,
            workloads,
            rows,
        };
        report_files.write(&comparison)?;
        Ok(comparison)
    }

    fn distinct_candidates(&self) -> Vec<&Candidate> {
        let mut candidates = vec![&Candidate::Unchanged];
        for candidate in &self.candidates {
            if !candidates.contains(&candidate) {
                candidates.push(candidate);
            }
        }
        candidates
    }

    fn inputs(&self) -> Inputs {
        let mut inputs = self
            .eval
            .inputs()
            .with(model_files(&self.model))
            .with(self.tuning.calibration.file.clone());
        for candidate in &self.candidates {
            if let Candidate::Checkpoint(name) = candidate {
                inputs = inputs.with(files_of(name, &self.model.hub));
            }
        }
        inputs
    }
}

/// The device that the timings run on.
fn describe_machine(model: &Layerwise) -> Result<String> {
    if let Ok(plan) = plan::plan(model.options())
        && matches!(plan.options().device, Device::Cuda { .. })
    {
        return Ok("cuda".into());
    }
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
        .map_or("a CPU", |(_, name)| name);
    let level = cpu::Level::chosen()?.name();
    Ok(format!("{} threads of {name} ({level})", model.threads()))
}
