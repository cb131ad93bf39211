use checkpoint::Config;
use clap::Args;
use config::Runner;
use engine::{Error, Options, Result};

use super::values::object;

#[derive(Args)]
#[command(next_help_heading = "Embeddings and scores")]
pub struct PoolingFlags {
    /// Whether the model generates or gives vectors, where auto goes by its class and its
    /// sentence-transformers files
    #[arg(long, default_value = "auto", value_parser = ["auto", "generate", "pooling"])]
    runner: String,
    /// Which vectors it gives
    #[arg(long, value_name = "KIND", default_value = "auto", value_parser = ["auto", "none", "embed", "classify"])]
    convert: String,
    /// The older spelling of both
    #[arg(long, default_value = "auto", value_parser = ["auto", "generate", "embed", "embedding", "classify", "score"])]
    task: String,
    /// Replaces the model's pooling, as in {"pooling_type": "MEAN", "use_activation": false}
    #[arg(long, alias = "override-pooler-config", value_name = "JSON", value_parser = object)]
    pooler_config: Option<Config>,
}

impl PoolingFlags {
    pub fn apply(self, options: Options) -> Result<Options> {
        let mut runner = Runner::Auto;
        for word in [&self.runner, &self.convert, &self.task] {
            let wish = match word.as_str() {
                "generate" => Runner::Generate,
                "pooling" | "score" => Runner::Pooling,
                "embed" | "embedding" => Runner::Embed,
                "classify" => Runner::Classify,
                _ => continue,
            };
            runner = match (runner, wish) {
                (Runner::Auto, _) | (Runner::Pooling, Runner::Embed | Runner::Classify) => wish,
                (Runner::Embed | Runner::Classify, Runner::Pooling) => runner,
                _ if runner == wish => wish,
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
