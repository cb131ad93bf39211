//! `quantize`, `eval` and `compare`.

use std::path::{Path, PathBuf};

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use engine::Options;
use lab::{Heat, Recipe, Subject};
use ops::Float;

use crate::Outcome;
use crate::flags::{SourceFlags, TaskFlags, TuningFlags};
use crate::result_file::ResultFile;
use crate::terminal::{self, show_progress};

#[derive(Args)]
pub struct Quantize {
    /// How to quantize it
    #[arg(long, value_parser = PossibleValuesParser::new(Recipe::ALL.map(|recipe| recipe.name)).try_map(|name| name.parse::<Recipe>()))]
    recipe: Recipe,
    /// The folder to write
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// Replace a model that is already there
    #[arg(long)]
    force: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    tuning: TuningFlags,
}

#[derive(Args)]
pub struct Eval {
    /// Also measure KL divergence from this model, and how often both find the same token likeliest
    #[arg(long, value_name = "MODEL")]
    baseline: Option<String>,
    /// Score the model as `serve --quantization` would quantize it on load
    #[arg(long, short, value_name = "METHOD", value_parser = PossibleValuesParser::new(config::quantization_methods()))]
    quantization: Option<String>,
    /// The type of the model's KV cache, where auto is bfloat16 or what the checkpoint declares
    #[arg(long, value_name = "TYPE", default_value = "auto", value_parser = ["auto", "fp8", "fp8_e4m3"])]
    kv_cache_dtype: String,
    /// A folder or Hub name to take the tokenizer from
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write the JSON to this file
    #[arg(long, value_name = "FILE")]
    output_json: Option<PathBuf>,
    /// Put each item's logprobs in the JSON
    #[arg(long)]
    log_samples: bool,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    tasks: TaskFlags,
}

#[derive(Args)]
pub struct Compare {
    /// The rows: none, recipes of `quantize`, and folders or Hub names of checkpoints [default:
    /// every recipe]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    recipes: Vec<Subject>,
    /// The folder for the reports and checkpoints; a second run goes on from what is there
    #[arg(long, short, value_name = "DIR", default_value = "comparison")]
    output: PathBuf,
    /// The prefill workload: requests at once, with the tokens in each prompt and reply
    #[arg(long, value_name = "NxIN:OUT", default_value = "8x1024:32")]
    prefill: Heat,
    /// The decode workload
    #[arg(long, value_name = "NxIN:OUT", default_value = "32x32:512")]
    decode: Heat,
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

fn is_data(eval: &lab::Eval, path: &Path) -> bool {
    let files = eval
        .tasks
        .iter()
        .filter_map(|task| task.file.as_ref()?.canonicalize().ok());
    path.canonicalize()
        .is_ok_and(|path| files.into_iter().any(|file| file == path))
}

impl Quantize {
    pub fn run(self) -> Outcome {
        let Self {
            recipe,
            output,
            force,
            ..
        } = self;
        let model = self.source.options();
        let tuning = self.tuning.tuning(&[recipe]);
        let report = lab::Quantize {
            model,
            recipe,
            tuning,
            output,
            force,
        }
        .run(&show_progress)?;
        terminal::print(if self.json {
            format!("{:#}\n", report.json())
        } else {
            report.to_string()
        });
        Ok(())
    }
}

impl Eval {
    pub fn run(self) -> Outcome {
        if self.log_samples && !self.json && self.output_json.is_none() {
            tracing::info!("notice: --log-samples has no effect without --json or --output-json");
        }
        let shared = Options {
            max_model_len: self.tasks.max_model_len,
            tokenizer: self.tokenizer,
            ..self.source.options()
        };
        let baseline = self.baseline.map(|model| {
            let mut options = Options {
                model,
                ..shared.clone()
            };
            options.hub.revision = if options.model == shared.model {
                options.hub.revision
            } else {
                "main".into()
            };
            options
        });
        let kv_cache_dtype = if self.kv_cache_dtype == "auto" {
            Float::Bf16
        } else {
            Float::E4m3
        };
        let model = Options {
            quantization: self.quantization,
            kv_cache_dtype,
            ..shared
        };
        let eval = self.tasks.eval()?;
        let inputs = eval
            .inputs()
            .with(baseline.iter().chain([&model]).flat_map(lab::model_files));
        let file = ResultFile::new(self.output_json, &inputs)?;
        let report = eval.run(&model, baseline.as_ref(), &show_progress)?;
        let json = report.json(self.log_samples);
        file.report(
            &json,
            if self.json {
                format!("{json:#}\n")
            } else {
                report.to_string()
            },
        )
    }
}

impl Compare {
    pub fn run(self) -> Outcome {
        let Self {
            output,
            prefill,
            decode,
            ..
        } = self;
        let subjects = if self.recipes.is_empty() {
            Recipe::ALL.map(Subject::Recipe).into()
        } else {
            self.recipes
        };
        let recipes = subjects.iter().filter_map(|subject| {
            if let Subject::Recipe(recipe) = subject {
                Some(*recipe)
            } else {
                None
            }
        });
        let tuning = self.tuning.tuning(&recipes.collect::<Vec<_>>());
        let model = Options {
            max_model_len: self.tasks.max_model_len,
            ..self.source.options()
        };
        let compare = lab::Compare {
            model,
            subjects,
            tuning,
            eval: self.tasks.eval()?,
            prefill,
            decode,
            output,
        };
        if compare
            .tuning
            .calibration
            .file
            .as_ref()
            .is_some_and(|file| is_data(&compare.eval, file))
        {
            tracing::warn!(
                "--calibration is the text that is scored, which flatters the calibrated recipes; \
                 give other text"
            );
        }
        let comparison = compare.run(&show_progress)?;
        terminal::print(if self.json {
            format!("{:#}\n", comparison.json())
        } else {
            comparison.to_string()
        });
        tracing::info!(
            "wrote results.json, report.md and report.html in {}",
            compare.output.display()
        );
        match comparison.failures() {
            0 => Ok(()),
            count => Err(format!(
                "{count} of the rows failed; the same command tries only those again"
            )
            .into()),
        }
    }
}
