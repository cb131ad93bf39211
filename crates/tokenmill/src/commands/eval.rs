//! `eval`: perplexity and accuracy, and KL divergence from a baseline.

use std::path::PathBuf;

use clap::Args;
use clap::builder::PossibleValuesParser;
use engine::Options;

use crate::flags::{SourceFlags, TaskFlags, kv_cache_dtype};
use crate::result_file::ResultFile;
use crate::{CommandResult, terminal};

#[derive(Args)]
pub struct EvalArgs {
    /// Also measure KL divergence and top-1 agreement against this model
    #[arg(long, value_name = "MODEL")]
    baseline: Option<String>,
    /// Score the model as `serve --quantization` would quantize it on load
    #[arg(long, short, value_name = "METHOD")]
    #[arg(value_parser = PossibleValuesParser::new(config::quantization_methods()))]
    quantization: Option<String>,
    /// The data type of the KV cache. auto is what the checkpoint declares, or else 16 bits
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    #[arg(value_parser = ["auto", "bfloat16", "fp8", "fp8_e4m3", "int8_per_token_head"])]
    kv_cache_dtype: String,
    /// A folder or Hub name to load the tokenizer from
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write the JSON to this file
    #[arg(long, value_name = "FILE")]
    output_json: Option<PathBuf>,
    /// Include each item's logprobs in the JSON
    #[arg(long)]
    log_samples: bool,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    tasks: TaskFlags,
}

impl EvalArgs {
    pub fn run(self) -> CommandResult {
        if self.log_samples && !self.json && self.output_json.is_none() {
            tracing::info!("notice: --log-samples has no effect without --json or --output-json");
        }
        let shared = Options {
            max_model_len: self.tasks.max_model_len,
            tokenizer: self.tokenizer,
            ..self.source.options()
        };
        let baseline = self.baseline.map(|name| baseline_options(name, &shared));
        let model = Options {
            quantization: self.quantization,
            kv_cache_dtype: kv_cache_dtype(&self.kv_cache_dtype),
            ..shared
        };
        let eval = self.tasks.eval()?;
        let model_files = baseline.iter().chain([&model]).flat_map(lab::model_files);
        let file = ResultFile::claim(self.output_json, &eval.inputs().with(model_files))?;

        let report = eval.run(&model, baseline.as_ref(), &terminal::show_progress)?;
        let results = report.results(self.log_samples);
        let text = if self.json {
            serde_json::to_string_pretty(&results)? + "\n"
        } else {
            report.to_string()
        };
        file.write_and_print(&results, text)
    }
}

fn baseline_options(name: String, shared: &Options) -> Options {
    let mut options = shared.clone();
    // --revision belongs to the scored model.
    if name != shared.model {
        options.hub.revision = "main".into();
    }
    options.model = name;
    options
}
