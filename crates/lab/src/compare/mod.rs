//! Quantizes a model in several ways, and measures the size, quality and speed of each.

mod html;
mod journal;
mod plot;
mod reports;
mod table;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use engine::{Engine, Options};
use journal::Journal;
use ops::{Error, Result, bail, error};
use output::Inputs;
use reports::Reports;
use serde_json::{Value, json};
pub use table::Comparison;
use table::Row;

use crate::eval::{Baseline, Suite};
use crate::files::{files_of, model_files};
use crate::layerwise::{Activations, Layerwise};
use crate::quantize::Replace;
use crate::{Eval, Heat, Progress, Quantize, Recipe, Tuning, Workload};

/// What a row of the table measures.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The model as it is.
    None,
    Recipe(Recipe),
    /// A folder or a Hub name.
    Checkpoint(String),
}

pub struct Compare {
    pub model: Options,
    /// The model itself is always the first row.
    pub subjects: Vec<Subject>,
    pub tuning: Tuning,
    pub eval: Eval,
    pub prefill: Heat,
    pub decode: Heat,
    /// Gets the reports, and a checkpoint for each recipe.
    pub output: PathBuf,
}

/// What the rows of one comparison share.
struct Run<'a> {
    compare: &'a Compare,
    model: &'a Layerwise,
    suite: Suite,
    baseline: Baseline<'a>,
    journal: Journal,
    inputs: Inputs,
    calibration: Option<Vec<Vec<u32>>>,
    progress: Progress<'a>,
}

impl FromStr for Subject {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match (name.trim(), name.trim().parse()) {
            ("none", _) => Ok(Self::None),
            (_, Ok(recipe)) => Ok(Self::Recipe(recipe)),
            _ if name.contains('/') || Path::new(name).is_dir() => {
                Ok(Self::Checkpoint(name.into()))
            }
            (_, Err(error)) => bail!(
                "bad-flag",
                "{error}; or give none, or a checkpoint's folder or Hub name"
            ),
        }
    }
}

impl Subject {
    fn name(&self) -> &str {
        match self {
            Self::None => "none",
            Self::Recipe(recipe) => recipe.name,
            Self::Checkpoint(name) => name,
        }
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Text that differs for a model that could give other results.
fn identity(model: &Layerwise) -> Result<String> {
    model.fetch()?;
    let (folder, config, checkpoint) = model.files()?;
    let tokenizer = hash((folder.text("tokenizer.json")?, model.tokenizer().opening()));
    Ok(format!(
        "{} {:?} {:?} {tokenizer}",
        env!("CARGO_PKG_VERSION"),
        checkpoint.identity(),
        config.entries()
    ))
}

impl Compare {
    /// A row that fails is reported as failed, and the others go on.
    pub fn run(&self, progress: Progress) -> Result<Comparison> {
        let model = Layerwise::open(&self.model, self.eval.activations)?;
        let mut subjects = vec![&Subject::None];
        for subject in &self.subjects {
            subjects.extend((!subjects.contains(&subject)).then_some(subject));
        }
        if subjects
            .iter()
            .any(|subject| matches!(subject, Subject::Recipe(recipe) if recipe.is_calibrated()))
        {
            self.tuning.calibration.text()?;
        }
        let heats = [self.prefill, self.decode]
            .map(|heat| fitted(heat, model.architecture().context.length));
        let suite = self.eval.suite(&self.model)?;
        let inputs = self.inputs();
        let journal = Journal::open(&self.output, &inputs)?;
        let reports = Reports::claim(&self.output, &inputs)?;
        let baseline = Baseline::new(&model, Some(&self.output));
        let mut run = Run {
            compare: self,
            model: &model,
            suite,
            baseline,
            journal,
            inputs,
            calibration: None,
            progress,
        };
        let mut rows = Vec::new();
        let mut scored = Vec::new();
        for subject in &subjects {
            let mut row = Row {
                name: subject.name().into(),
                ..Row::default()
            };
            let outcome = run.score(subject, &mut row);
            scored.push(row.attempt(outcome));
            rows.push(row);
        }
        // All timings come last and close together, so that a machine whose speed drifts treats
        // them alike.
        for (row, scored) in rows.iter_mut().zip(scored) {
            let outcome =
                scored.map(|(options, identity)| run.time(row, &options, &identity, heats));
            outcome.and_then(|outcome| row.attempt(outcome));
        }
        let comparison = Comparison {
            model: self.model.model.clone(),
            machine: machine(&model)?,
            heats,
            rows,
        };
        reports.write(&comparison)?;
        Ok(comparison)
    }

    fn inputs(&self) -> Inputs {
        let mut inputs = self
            .eval
            .inputs()
            .with(model_files(&self.model))
            .with(self.tuning.calibration.file.clone());
        for subject in &self.subjects {
            if let Subject::Checkpoint(name) = subject {
                inputs = inputs.with(files_of(name, &self.model.hub));
            }
        }
        inputs
    }
}

/// Shortens a workload that the model's context cannot hold.
fn fitted(heat: Heat, context: usize) -> Heat {
    let excess = (heat.input_len + heat.output_len).saturating_sub(context);
    let output_len = if heat.output_len > heat.input_len {
        heat.output_len.saturating_sub(excess)
    } else {
        heat.output_len
    };
    let output_len = output_len.min(context.saturating_sub(1)).max(1);
    Heat {
        input_len: heat
            .input_len
            .min(context.saturating_sub(output_len))
            .max(1),
        output_len,
        ..heat
    }
}

fn machine(model: &Layerwise) -> Result<String> {
    let device = plan::plan(model.options()).map(|plan| plan.summary()[1].to_owned());
    if let Some((gpus, _)) = device
        .as_ref()
        .ok()
        .filter(|device| !device.starts_with("cpu"))
        .and_then(|device| device.split_once(", since"))
    {
        return Ok(gpus.into());
    }
    let described = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = described
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
        .map_or("a CPU", |(_, name)| name);
    Ok(format!(
        "{} threads of {name} ({})",
        model.threads(),
        cpu::Level::chosen()?.name()
    ))
}

impl Run<'_> {
    /// Returns how to run the row's checkpoint, and its identity.
    fn score(&mut self, subject: &Subject, row: &mut Row) -> Result<(Options, String)> {
        let Compare {
            model: own, eval, ..
        } = self.compare;
        let mut options = own.clone();
        match subject {
            Subject::None => {}
            Subject::Recipe(recipe) => (options.model, row.quantize) = self.quantize(*recipe)?,
            Subject::Checkpoint(name) => {
                (options.model, options.hub.revision) = (name.clone(), "main".into())
            }
        }
        row.checkpoint = Some(options.model.clone());
        let other = (*subject != Subject::None)
            .then(|| Layerwise::open(&options, eval.activations))
            .transpose()?;
        let model = other.as_ref().unwrap_or(self.model);
        let progress = self.progress;
        let own = identity(model)?;
        let data = self
            .suite
            .0
            .iter()
            .map(|(task, items)| (task.name(), hash(items)));
        let inputs = format!(
            "eval {own} {} {:?} {:?} {}",
            identity(self.model)?,
            Vec::from_iter(data),
            eval.activations,
            model.max_model_len()
        );
        row.eval = self
            .journal
            .step(&format!("{}: scores", row.name), &inputs, || {
                let progress =
                    |task: &str, done, all| progress(&format!("{}: {task}", row.name), done, all);
                Ok(self
                    .suite
                    .run(model, Some(&mut self.baseline), &progress)?
                    .json(false))
            })?;
        Ok((options, own))
    }

    /// Returns the checkpoint's folder, and the report of its making. One that is still as it was
    /// made is kept.
    fn quantize(&mut self, recipe: Recipe) -> Result<(String, Value)> {
        let Compare {
            model,
            tuning,
            output,
            ..
        } = self.compare;
        let output = output.join(recipe.name);
        let calibration = &tuning.calibration;
        let folder = output
            .to_str()
            .ok_or_else(|| error!("bad-flag", "--output is not UTF-8"))?
            .to_owned();
        let settings = (
            recipe.takes_alpha().then_some(tuning.alpha),
            tuning.group_size.filter(|_| recipe.takes_group_size()),
            if recipe.is_calibrated() {
                Some((
                    hash(calibration.text()?),
                    calibration.samples,
                    calibration.length,
                ))
            } else {
                None
            },
        );
        let source = identity(self.model)?;
        let inputs = || -> Result<String> {
            let made = Layerwise::open(
                &Options {
                    model: folder.clone(),
                    ..model.clone()
                },
                Activations::Served,
            )?;
            Ok(format!(
                "quantize {source} {recipe} {settings:?} {}",
                identity(&made)?
            ))
        };
        if let Some(report) = output
            .is_dir()
            .then(&inputs)
            .and_then(|inputs| self.journal.get(&inputs.ok()?))
        {
            tracing::info!("{recipe}: checkpoint: kept from the last run");
            return Ok((folder.clone(), report.clone()));
        }
        let model = Options {
            max_model_len: None,
            ..model.clone()
        };
        let progress = self.progress;
        let source = Layerwise::open(&model, Activations::Served)?;
        let job = Quantize {
            model,
            recipe,
            tuning: tuning.clone(),
            output,
            force: true,
        };
        let report = job
            .run_on(
                &source,
                &self.inputs,
                Replace::ChangedWeightsToo,
                &mut self.calibration,
                &|step, done, all| progress(&format!("{recipe}: {step}"), done, all),
            )?
            .json();
        self.journal.set(&inputs()?, report.clone())?;
        Ok((folder.clone(), report))
    }

    fn time(
        &mut self,
        row: &mut Row,
        options: &Options,
        identity: &str,
        heats: [Heat; 2],
    ) -> Result<()> {
        let label = format!("{}: timing", row.name);
        let progress = self.progress;
        row.speed =
            self.journal.step(&label, &format!("time {identity} {heats:?} {}", machine(self.model)?), || {
                let workloads = heats.map(|Heat { requests, input_len, output_len }| Workload {
                    prompts: requests,
                    prefix_len: 0,
                    input_len,
                    output_len,
                    range_ratio: 0.0,
                    n: 1,
                });
                let mut options = Options {
                    max_model_len: workloads.iter().map(Workload::longest).max(),
                    skip_tokenizer_init: true,
                    ..options.clone()
                };
                options.images.per_prompt = Some(0);
                let engine = Engine::start(options)?;
                let mut rates = Vec::new();
                // This touches the memory that the timed runs will use.
                Workload { prompts: 1, output_len: workloads[0].output_len.min(4), ..workloads[0] }
                    .throughput(&engine, 2)?;
                for (seed, workload) in workloads.iter().enumerate() {
                    progress(&label, seed, 2);
                    rates.push(workload.throughput(&engine, seed as u64)?.tokens_per_second());
                }
                progress(&label, 2, 2);
                Ok(json!({"prefill_tokens_per_second": rates[0], "decode_tokens_per_second": rates[1]}))
            })?;
        Ok(())
    }
}
