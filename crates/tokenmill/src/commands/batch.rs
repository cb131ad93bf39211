//! `run-batch`: offline inference on an OpenAI batch file.

use std::path::PathBuf;

use clap::Args;
use engine::{Engine, Options};
use indicatif::{ProgressBar, ProgressStyle};
use output::Inputs;
use server::{BatchFile, BatchSummary, Settings};

use crate::CommandResult;
use crate::flags::{EngineFlags, FrontendFlags};

#[derive(Args)]
pub struct RunBatchArgs {
    /// The requests, as JSON Lines with a custom_id, a url and a body each
    #[arg(long, short, value_name = "FILE")]
    input_file: PathBuf,
    /// The results, one line for each request, in the same order. An interrupted run resumes from
    /// this file
    #[arg(long, short, value_name = "FILE")]
    output_file: PathBuf,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    frontend: FrontendFlags,
}

impl RunBatchArgs {
    pub fn run(self) -> CommandResult {
        let options = self.engine.options()?;
        let settings = self.frontend.settings(&options)?;
        let inputs = Inputs::default().with(lab::model_files(&options));
        let file = BatchFile::open(&self.input_file, &self.output_file, inputs)?;
        let engine = Engine::start(options.clone())?;
        // A Hub model's files exist only once the engine has downloaded them.
        let fingerprint = fingerprint(&options, &settings);
        let bar = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{pos} lines in {elapsed}")?);
        let outcome = file.run(engine, settings, &fingerprint, |done| {
            bar.set_position(done as u64)
        });
        bar.finish_and_clear();
        let BatchSummary { lines, failed } = outcome?;
        tracing::info!("wrote {lines} results to {}", self.output_file.display());
        if failed > 0 {
            tracing::warn!("{failed} of them are errors");
        }
        Ok(())
    }
}

/// Every setting that affects a result. A run resumes only if this is unchanged, so flags for
/// memory and speed are left out.
fn fingerprint(options: &Options, settings: &Settings) -> String {
    let files = lab::model_files(options).into_iter().map(|path| {
        let stamp = path
            .metadata()
            .ok()
            .map(|file| (file.len(), file.modified().ok()));
        (path.file_name().map(ToOwned::to_owned), stamp)
    });
    let parts: &[&dyn std::fmt::Debug] = &[
        &Vec::from_iter(files),
        &options.hub.revision,
        &options.tokenizer,
        &options.tokenizer_revision,
        &options.skip_tokenizer_init,
        &options.chat_template,
        &options.chat_template_content_format,
        &options.generation_config,
        options.override_generation_config.entries(),
        options.hf_overrides.entries(),
        &options.runner,
        options.pooler_config.entries(),
        &options.images,
        &options.adapters,
        &options.dummy_weights,
        &options.dtype,
        &options.quantization,
        &options.kv_cache_dtype,
        &options.max_model_len,
        &options.max_logprobs,
        &options.seed,
        &settings.served_model_names,
        &settings.chat_template_kwargs,
        &settings.tool_call_parser,
        &settings.reasoning_parser,
        &settings.max_body_bytes,
    ];
    format!("{parts:?}")
}
