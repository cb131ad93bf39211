use std::path::PathBuf;

use clap::Args;
use engine::{Engine, Options};
use indicatif::{ProgressBar, ProgressStyle};
use output::Inputs;
use server::{BatchFile, BatchSummary, Settings};

use crate::Outcome;
use crate::flags::{EngineFlags, ReplyFlags};

#[derive(Args)]
pub struct RunBatch {
    /// JSON Lines, each with a custom_id, a url and a body
    #[arg(long, short, value_name = "FILE")]
    input_file: PathBuf,
    /// Gets a line for each, in the same order; an interrupted run goes on from those that are
    /// there
    #[arg(long, short, value_name = "FILE")]
    output_file: PathBuf,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    replies: ReplyFlags,
}

impl RunBatch {
    pub fn run(self) -> Outcome {
        let options = self.engine.options()?;
        let settings = self.replies.settings(&options)?;
        let file = BatchFile::open(
            &self.input_file,
            &self.output_file,
            Inputs::default().with(lab::model_files(&options)),
        )?;
        let engine = Engine::start(options.clone())?;
        // Only now is a model from the Hub on the disk.
        let setup = describe(&options, &settings);
        let bar = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{pos} lines in {elapsed}")?);
        let outcome = file.run(engine, settings, &setup, |done| {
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

/// All that shapes an answer, apart from its request. Flags for memory and speed may change between
/// a run and its rest.
fn describe(options: &Options, settings: &Settings) -> String {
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
        &settings.names,
        &settings.chat_template_kwargs,
        &settings.call_format,
        &settings.splits_reasoning,
        &settings.max_body_bytes,
    ];
    format!("{parts:?}")
}
