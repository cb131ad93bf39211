//! `bench serve`: a load generator with the flags of `vllm bench serve`.

mod dataset;
mod load;
mod results;
mod server;

use std::time::Duration;

use clap::Args;
use dataset::DatasetFlags;
use lab::ServeBench;
use load::LoadFlags;
use output::Inputs;
use results::ResultFlags;
use server::ServerFlags;

use crate::{CommandResult, terminal};

#[derive(Args)]
pub struct BenchServeArgs {
    /// The random seed for prompts and arrival times
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Wait this long for the server to start
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    ready_check_timeout_sec: u32,
    /// LoRA adapters, one of which each request names in place of the model
    #[arg(long, value_name = "NAME", num_args = 1..)]
    lora_modules: Vec<String>,
    /// How requests get their adapters
    #[arg(long, value_name = "ORDER", default_value = "random")]
    #[arg(value_parser = ["random", "round-robin"])]
    lora_assignment: String,
    /// Show no progress bar
    #[arg(long)]
    disable_tqdm: bool,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    dataset: DatasetFlags,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    results: ResultFlags,
    #[command(flatten)]
    ignored: IgnoredFlags,
}

/// vLLM's flags that get a notice.
#[derive(Args)]
struct IgnoredFlags {
    #[arg(long, hide = true)]
    tokenizer: Option<String>,
    #[arg(long, hide = true)]
    tokenizer_mode: Option<String>,
    #[arg(long, hide = true)]
    trust_remote_code: bool,
    #[arg(long, hide = true)]
    skip_tokenizer_init: bool,
    #[arg(long, hide = true)]
    skip_chat_template: bool,
    #[arg(long, hide = true)]
    no_stream: bool,
    #[arg(long, hide = true)]
    profile: bool,
    #[arg(long, hide = true)]
    plot_timeline: bool,
    #[arg(long, hide = true)]
    timeline_itl_thresholds: Option<String>,
    #[arg(long, hide = true)]
    plot_dataset_stats: bool,
}

impl IgnoredFlags {
    fn log_notices(&self) {
        let counts = "the server counts the tokens";
        let plots = "nothing is plotted; --save-detailed saves the data";
        let flags = [
            ("tokenizer", self.tokenizer.is_some(), counts),
            ("tokenizer-mode", self.tokenizer_mode.is_some(), counts),
            ("trust-remote-code", self.trust_remote_code, counts),
            ("skip-tokenizer-init", self.skip_tokenizer_init, counts),
            (
                "skip-chat-template",
                self.skip_chat_template,
                "only the server applies a chat template",
            ),
            ("no-stream", self.no_stream, "a dataset is read whole"),
            ("profile", self.profile, "no profiler is started"),
            ("plot-timeline", self.plot_timeline, plots),
            (
                "timeline-itl-thresholds",
                self.timeline_itl_thresholds.is_some(),
                plots,
            ),
            ("plot-dataset-stats", self.plot_dataset_stats, plots),
        ];
        for (name, is_given, reason) in flags {
            if is_given {
                tracing::info!("notice: --{name} has no effect: {reason}");
            }
        }
    }
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().into(), value.trim().into()))
}

fn positive(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(number) if number >= 1e-4 => Ok(number),
        _ => Err("expected a number of at least 0.0001"),
    }
}

impl BenchServeArgs {
    pub fn run(self) -> CommandResult {
        self.ignored.log_notices();
        let dataset_path = self.dataset.dataset_path.clone();
        let api = self.server.api();
        let bench = ServeBench {
            client: self.server.client(dataset_path.is_none()),
            dataset: self.dataset.dataset(api)?,
            adapters: self.lora_modules,
            adapters_take_turns: self.lora_assignment == "round-robin",
            ready_timeout: Duration::from_secs(self.ready_check_timeout_sec.into()),
            num_warmups: self.load.num_warmups.into(),
            arrivals: self.load.arrivals(),
            max_concurrency: self.load.max_concurrency,
            seed: self.seed,
            metrics: self.results.metrics(api),
        };
        let date = jiff::Zoned::now().strftime("%Y%m%d-%H%M%S").to_string();
        let mut name_parts = vec![self.load.describe()];
        name_parts.extend(self.server.short_model_name().map(String::from));
        name_parts.push(date.clone());
        let backend = self.server.backend.as_str();
        let inputs = Inputs::default().with(dataset_path);
        let file = self
            .results
            .claim_file(backend, &name_parts.join("-"), &inputs)?;

        let report = if self.disable_tqdm {
            bench.run(&|_, _, _| {})?
        } else {
            bench.run(&terminal::show_progress)?
        };
        let mut json = report.json();
        json["date"] = date.into();
        json["backend"] = backend.into();
        json["endpoint_type"] = backend.into();
        self.load.add_ramp_up(&mut json);
        self.results.add_metadata(&mut json);
        file.write_and_print(&json, report)
    }
}
