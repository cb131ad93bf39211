//! Flags for pooling models: embeddings, classification and scores.

use checkpoint::Config;
use clap::Args;
use config::Runner;
use engine::{Error, Options, Result};

use super::values::json_object;

const TASKS: [&str; 6] = [
    "auto",
    "generate",
    "embed",
    "embedding",
    "classify",
    "score",
];

#[derive(Args)]
#[command(next_help_heading = "Embeddings and scores")]
pub struct PoolingFlags {
    /// Whether the model generates text or pools hidden states. auto decides by the model's
    /// architecture and its sentence-transformers files
    #[arg(long, default_value = "auto", value_parser = ["auto", "generate", "pooling"])]
    runner: String,
    /// Whether a pooling model returns embeddings or class scores
    #[arg(long, value_name = "KIND", default_value = "auto")]
    #[arg(value_parser = ["auto", "none", "embed", "classify"])]
    convert: String,
    /// The older flag for both --runner and --convert
    #[arg(long, default_value = "auto", value_parser = TASKS)]
    task: String,
    /// Overrides the model's pooler settings, as in {"pooling_type": "MEAN", "use_activation":
    /// false}
    #[arg(long, alias = "override-pooler-config", value_name = "JSON", value_parser = json_object)]
    pooler_config: Option<Config>,
}

impl PoolingFlags {
    pub fn apply(self, options: Options) -> Result<Options> {
        let mut runner = Runner::Auto;
        for value in [&self.runner, &self.convert, &self.task] {
            let requested = match value.as_str() {
                "generate" => Runner::Generate,
                "pooling" | "score" => Runner::Pooling,
                "embed" | "embedding" => Runner::Embed,
                "classify" => Runner::Classify,
                _ => continue,
            };
            runner = match (runner, requested) {
                (Runner::Auto, _) | (Runner::Pooling, Runner::Embed | Runner::Classify) => {
                    requested
                }
                (Runner::Embed | Runner::Classify, Runner::Pooling) => runner,
                _ if runner == requested => requested,
                _ => {
                    return Err(Error::new(
                        "bad-flag",
                        "--runner, --convert and --task contradict each other; keep one",
                    ));
                }
            };
        }
        Ok(Options {
            runner,
            pooler_config: self.pooler_config.unwrap_or_default(),
            ..options
        })
    }
}
