use std::path::PathBuf;

use clap::Args;
use engine::Engine;
use indicatif::{ProgressBar, ProgressStyle};
use server::{BatchFile, BatchSummary};

use crate::Outcome;
use crate::flags::{EngineFlags, ReplyFlags};

#[derive(Args)]
pub struct RunBatch {
    /// JSON Lines, each with a custom_id, a url and a body
    #[arg(long, short, value_name = "FILE")]
    input_file: PathBuf,
    /// Gets a line for each, in the same order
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
        let (settings, file) =
            (self.replies.settings(&options)?, BatchFile::open(&self.input_file, &self.output_file)?);
        let (engine, style) = (Engine::start(options)?, ProgressStyle::with_template("{pos} lines in {elapsed}")?);
        let bar = ProgressBar::no_length().with_style(style);
        let BatchSummary { lines, failed } = file.run(engine, settings, |done| bar.set_position(done as u64))?;
        bar.finish_and_clear();
        tracing::info!("wrote {lines} results to {}", self.output_file.display());
        if failed > 0 {
            tracing::warn!("{failed} of them are errors");
        }
        Ok(())
    }
}
