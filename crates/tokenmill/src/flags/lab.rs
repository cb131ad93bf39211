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
    /// Calibration data, as text, JSON Lines, CSV or Parquet [default: text that the model
    /// generates]
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// The number of calibration samples, spread over the whole text [default: 64]
    #[arg(long, value_name = "N", value_parser = count::<4096>)]
    calibration_samples: Option<usize>,
    /// The number of tokens in each calibration sample [default: 512]
    #[arg(long, value_name = "N", value_parser = count::<32768>)]
    calibration_length: Option<usize>,
    /// SmoothQuant's migration strength, from 0 to 1
    /// [default: 0.5]
    #[arg(long, value_name = "ALPHA", value_parser = alpha, allow_negative_numbers = true)]
    alpha: Option<f32>,
    /// The number of weights that share an int4 scale [default: 128, or the largest power of two
    /// that divides the model's widths]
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
    /// Read a task's data from this file instead of the Hub. May be given once for each task
    #[arg(long, value_name = "TASK=FILE", value_parser = task_file)]
    data: Vec<Task>,
    /// How activations are quantized: as the checkpoint declares, which other engines follow, or as
    /// `tokenmill serve` does
    #[arg(long, value_name = "AS", default_value = "declared")]
    #[arg(value_parser = ["declared", "served"])]
    activations: String,
    /// Score in windows of this many tokens [default: the model's context length]
    #[arg(long, value_name = "N", value_parser = count::<{ 1 << 24 }>)]
    pub max_model_len: Option<usize>,
}

fn alpha(text: &str) -> Result<f32, &'static str> {
    match text.parse() {
        Ok(alpha) if (0.0..=1.0).contains(&alpha) => Ok(alpha),
        _ => Err("expected a number from 0 to 1"),
    }
}

fn group_size(text: &str) -> Result<usize, &'static str> {
    match text.parse::<usize>() {
        Ok(size) if (8..=65536).contains(&size) && size.is_multiple_of(8) => Ok(size),
        _ => Err("expected a multiple of 8, such as 64"),
    }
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
        let notice_if_unused = |flag: &str, is_given: bool, uses_flag: fn(Recipe) -> bool| {
            if is_given && !recipes.iter().copied().any(uses_flag) {
                let users = Recipe::ALL.into_iter().filter(|&recipe| uses_flag(recipe));
                let names: Vec<_> = users.map(|recipe| recipe.name).collect();
                let names = names.join(", ");
                tracing::info!("notice: --{flag} has no effect: it is for {names}");
            }
        };
        for (flag, is_given) in [
            ("calibration", self.calibration.is_some()),
            ("calibration-samples", self.calibration_samples.is_some()),
            ("calibration-length", self.calibration_length.is_some()),
        ] {
            notice_if_unused(flag, is_given, Recipe::is_calibrated);
        }
        notice_if_unused("alpha", self.alpha.is_some(), Recipe::takes_alpha);
        notice_if_unused(
            "group-size",
            self.group_size.is_some(),
            Recipe::takes_group_size,
        );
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
        let requested = if !self.tasks.is_empty() {
            self.tasks
        } else if !self.data.is_empty() {
            self.data.clone()
        } else {
            Task::all()
        };
        let mut tasks: Vec<Task> = Vec::new();
        for task in requested {
            let name = task.name();
            if tasks.iter().any(|known| known.name() == name) {
                continue;
            }
            let mut with_file = self.data.iter().filter(|data| data.name() == name);
            tasks.push(with_file.next().cloned().unwrap_or(task));
            if with_file.next().is_some() {
                return Err(format!(
                    "--data gives {name} two files; keep one, or join them"
                ));
            }
        }
        for name in self.data.iter().map(Task::name) {
            if tasks.iter().all(|task| task.name() != name) {
                tracing::info!("notice: --data for {name} has no effect: --tasks leaves it out");
            }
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
