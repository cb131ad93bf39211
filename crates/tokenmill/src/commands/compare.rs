//! `compare`: the size, quality and speed of a model under several quantization recipes.

use std::path::{Path, PathBuf};

use clap::Args;
use engine::Options;
use lab::{BatchShape, Candidate, Compare, Eval, Recipe};

use crate::flags::{SourceFlags, TaskFlags, TuningFlags};
use crate::{CommandResult, terminal};

#[derive(Args)]
pub struct CompareArgs {
    /// What to compare: none (the unchanged model), recipes of `quantize`, and checkpoints' folders
    /// or Hub names [default: every recipe]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    recipes: Vec<Candidate>,
    /// The folder for the reports and checkpoints. A second run resumes from it
    #[arg(long, short, value_name = "DIR", default_value = "comparison")]
    output: PathBuf,
    /// The prefill workload: N concurrent requests with IN prompt tokens and OUT output tokens
    #[arg(long, value_name = "NxIN:OUT", default_value = "8x1024:32")]
    prefill: BatchShape,
    /// The decode workload, in the same form
    #[arg(long, value_name = "NxIN:OUT", default_value = "32x32:512")]
    decode: BatchShape,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    tuning: TuningFlags,
    #[command(flatten)]
    tasks: TaskFlags,
}

impl CompareArgs {
    pub fn run(self) -> CommandResult {
        let candidates = if self.recipes.is_empty() {
            Recipe::ALL.map(Candidate::Recipe).into()
        } else {
            self.recipes
        };
        let recipes: Vec<_> = candidates.iter().filter_map(Candidate::recipe).collect();
        let tuning = self.tuning.tuning(&recipes);
        let model = Options {
            max_model_len: self.tasks.max_model_len,
            ..self.source.options()
        };
        let eval = self.tasks.eval()?;
        if let Some(file) = &tuning.calibration.file
            && is_eval_data(file, &eval)
        {
            tracing::warn!(
                "--calibration is the text that is scored, which flatters the calibrated recipes; \
                 give other text"
            );
        }
        let compare = Compare {
            model,
            candidates,
            tuning,
            eval,
            prefill: self.prefill,
            decode: self.decode,
            output: self.output,
        };
        let comparison = compare.run(&terminal::show_progress)?;
        if self.json {
            terminal::print_json(&comparison.json());
        } else {
            terminal::print(&comparison);
        }
        tracing::info!(
            "wrote results.json, report.md and report.html in {}",
            compare.output.display()
        );
        let failures = comparison.num_failures();
        if failures > 0 {
            let message =
                format!("{failures} of the rows failed; the same command tries only those again");
            return Err(message.into());
        }
        Ok(())
    }
}

fn is_eval_data(path: &Path, eval: &Eval) -> bool {
    let Ok(path) = path.canonicalize() else {
        return false;
    };
    eval.tasks
        .iter()
        .filter_map(|task| task.file.as_ref()?.canonicalize().ok())
        .any(|file| file == path)
}
