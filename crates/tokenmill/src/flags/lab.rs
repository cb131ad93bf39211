//! The flags that `quantize`, `eval` and `compare` share.

use std::path::PathBuf;

use clap::Args;
use engine::Options;
use lab::layerwise::Activations;
use lab::{Calibration, Eval, Recipe, Task, Tuning};

use super::hub::HubFlags;
use super::values::count;

#[derive(Args)]
pub struct SourceFlags {
    /// A folder, or a name on the Hugging Face Hub
    #[arg(value_name = "MODEL")]
    source: String,
    #[command(flatten, next_help_heading = "Hub")]
    hub: HubFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Recipes")]
pub struct TuningFlags {
    /// Text, JSON Lines, CSV or Parquet to calibrate on; without it, the model writes its own text
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Samples that are taken from all parts of the text [default: 64]
    #[arg(long, value_name = "N", value_parser = count::<4096>)]
    calibration_samples: Option<usize>,
    /// Tokens in each sample [default: 512]
    #[arg(long, value_name = "N", value_parser = count::<32768>)]
    calibration_length: Option<usize>,
    /// How much of the activations' unevenness SmoothQuant moves into the weights, from 0 to 1
    /// [default: 0.5]
    #[arg(long, value_name = "SHARE", value_parser = alpha, allow_negative_numbers = true)]
    alpha: Option<f32>,
    /// Weights that share an int4 scale [default: 128, or the largest power of two that divides the
    /// model's widths]
    #[arg(long, value_name = "N", value_parser = group_size)]
    group_size: Option<usize>,
}

#[derive(Args)]
#[command(next_help_heading = "Scoring")]
pub struct TaskFlags {
    /// wikitext, winogrande or both [default: those that --data names, or both]
    #[arg(long, value_name = "TASK,…", value_delimiter = ',')]
    tasks: Vec<Task>,
    /// Score only the first N documents or items of each task
    #[arg(long, value_name = "N", value_parser = count::<{ 1 << 30 }>)]
    limit: Option<usize>,
    /// Read a task's data from this file, and not from the Hub; once for each task
    #[arg(long, value_name = "TASK=FILE", value_parser = task_file)]
    data: Vec<Task>,
    /// Round activations as the checkpoint declares, like other engines, or as `tokenmill serve`
    /// does
    #[arg(long, value_name = "AS", default_value = "declared", value_parser = ["declared", "served"])]
    activations: String,
    /// Score in windows of this many tokens [default: the model's context]
    #[arg(long, value_name = "N", value_parser = count::<{ 1 << 24 }>)]
    pub max_model_len: Option<usize>,
}

fn alpha(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|alpha| (0.0..=1.0).contains(alpha))
        .ok_or("expected a number from 0 to 1")
}

fn group_size(text: &str) -> Result<usize, &'static str> {
    text.parse()
        .ok()
        .filter(|size: &usize| (8..=65536).contains(size) && size.is_multiple_of(8))
        .ok_or("expected a multiple of 8, such as 64")
}

fn task_file(text: &str) -> Result<Task, String> {
    let (name, file) = text
        .split_once('=')
        .ok_or("expected TASK=FILE, such as wikitext=articles.txt")?;
    let mut task: Task = name.parse().map_err(|error: engine::Error| error.message)?;
    task.file = Some(file.into());
    Ok(task)
}

impl SourceFlags {
    pub fn options(self) -> Options {
        self.hub.options(self.source)
    }
}

impl TuningFlags {
    /// Gives a notice for each flag that none of the recipes reads.
    pub fn tuning(self, recipes: &[Recipe]) -> Tuning {
        let calibrates = Recipe::is_calibrated as fn(Recipe) -> bool;
        for (flag, is_given, reads) in [
            ("calibration", self.calibration.is_some(), calibrates),
            (
                "calibration-samples",
                self.calibration_samples.is_some(),
                calibrates,
            ),
            (
                "calibration-length",
                self.calibration_length.is_some(),
                calibrates,
            ),
            ("alpha", self.alpha.is_some(), Recipe::takes_alpha),
            (
                "group-size",
                self.group_size.is_some(),
                Recipe::takes_group_size,
            ),
        ] {
            if is_given && !recipes.iter().copied().any(reads) {
                let readers: Vec<_> = Recipe::ALL
                    .into_iter()
                    .filter(|&recipe| reads(recipe))
                    .map(|recipe| recipe.name)
                    .collect();
                tracing::info!(
                    "notice: --{flag} has no effect: it is for {}",
                    readers.join(", ")
                );
            }
        }
        let calibration = Calibration {
            file: self.calibration,
            samples: self.calibration_samples.unwrap_or(Calibration::SAMPLES),
            length: self.calibration_length.unwrap_or(Calibration::LENGTH),
        };
        Tuning {
            calibration,
            alpha: self.alpha.unwrap_or(Tuning::ALPHA),
            group_size: self.group_size,
        }
    }
}

impl TaskFlags {
    pub fn eval(self) -> Result<Eval, String> {
        let named = [self.tasks, self.data.clone(), Task::all()]
            .into_iter()
            .find(|tasks| !tasks.is_empty());
        let mut tasks: Vec<Task> = Vec::new();
        for task in named.into_iter().flatten() {
            let name = task.name();
            let mut files = self.data.iter().filter(|data| data.name() == name);
            let task = files.next().cloned().unwrap_or(task);
            if files.next().is_some() {
                return Err(format!(
                    "--data gives {} two files; keep one, or join them",
                    task.name()
                ));
            }
            tasks.extend(
                tasks
                    .iter()
                    .all(|known| known.name() != task.name())
                    .then_some(task),
            );
        }
        for unused in self
            .data
            .iter()
            .filter(|data| tasks.iter().all(|task| task.name() != data.name()))
        {
            tracing::info!(
                "notice: --data for {} has no effect: --tasks leaves it out",
                unused.name()
            );
        }
        let activations = if self.activations == "served" {
            Activations::Served
        } else {
            Activations::Declared
        };
        Ok(Eval {
            tasks,
            limit: self.limit,
            activations,
        })
    }
}
