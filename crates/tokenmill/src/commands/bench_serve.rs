use std::path::PathBuf;

use checkpoint::Config;
use clap::Args;
use lab::{Client, LATENCIES, Load, Prompts, Workload};
use output::Inputs;
use serde_json::json;

use super::bench::ratio;
use crate::flags::values::{count, object};
use crate::result_file::ResultFile;
use crate::{Outcome, terminal};

const MOST: u64 = 1 << 20;

#[derive(Args)]
pub struct BenchServe {
    /// The protocol: completions, or chat completions
    #[arg(long, alias = "endpoint-type", default_value = "openai", value_parser = ["openai", "vllm", "tokenmill", "openai-chat"])]
    backend: String,
    /// The server, in place of --host and --port
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The route, by default the backend's own
    #[arg(long, value_name = "PATH")]
    endpoint: Option<String>,
    /// Headers for each request. OPENAI_API_KEY is sent as the key
    #[arg(long, value_name = "NAME=VALUE", num_args = 1.., value_parser = pair)]
    header: Vec<(String, String)>,
    /// The model that requests name, by default the server's first
    #[arg(long)]
    model: Option<String>,
    /// The same, where it differs from --model
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Random words, or the file of --dataset-path
    #[arg(long, value_name = "NAME", default_value = "random", value_parser = ["random", "sharegpt", "custom"])]
    dataset_name: String,
    /// ShareGPT's JSON, or JSON Lines or CSV with a prompt in each record
    #[arg(long, value_name = "FILE")]
    dataset_path: Option<PathBuf>,
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = count::<MOST>)]
    num_prompts: usize,
    /// Tokens in each random prompt
    #[arg(long, alias = "input-len", value_name = "N", default_value_t = 1024, value_parser = count::<MOST>)]
    random_input_len: usize,
    /// The most tokens in each reply [default: 128, or the file's]
    #[arg(long, aliases = ["random-output-len", "sharegpt-output-len", "custom-output-len"], value_name = "N", value_parser = count::<MOST>)]
    output_len: Option<usize>,
    /// Tokens that all random prompts begin with
    #[arg(long, value_name = "N", default_value_t = 0)]
    random_prefix_len: u16,
    /// Draw each length from within this share of itself
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = ratio)]
    random_range_ratio: f64,
    /// Requests a second; inf sends all at once
    #[arg(long, value_name = "RATE", default_value_t = f64::INFINITY, value_parser = positive)]
    request_rate: f64,
    /// 1 spaces requests as a Poisson process; less is burstier, and more is more even
    #[arg(long, value_name = "SHAPE", default_value_t = 1.0, value_parser = positive)]
    burstiness: f64,
    /// The most requests that are open at once
    #[arg(long, value_name = "N", value_parser = count::<4096>)]
    max_concurrency: Option<usize>,
    /// Requests to run before the timed ones
    #[arg(long, value_name = "N", default_value_t = 0)]
    num_warmups: u16,
    /// Go on past the end of sequence, as random prompts always do
    #[arg(long)]
    ignore_eos: bool,
    #[arg(long)]
    temperature: Option<f64>,
    #[arg(long)]
    top_p: Option<f64>,
    #[arg(long, allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// More fields for each request
    #[arg(long, value_name = "JSON", value_parser = object)]
    extra_body: Option<Config>,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The latencies to report
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', default_value = "ttft,tpot,itl", value_parser = LATENCIES.map(|(name, _)| name))]
    percentile_metrics: Vec<String>,
    #[arg(long, value_name = "PERCENT,…", value_delimiter = ',', default_value = "99", value_parser = percent)]
    metric_percentiles: Vec<f64>,
    /// Also count the requests within these milliseconds, as in ttft:500 tpot:50
    #[arg(long, value_name = "NAME:MS", num_args = 1.., value_parser = goal)]
    goodput: Vec<(String, f64)>,
    /// Write the figures to a JSON file
    #[arg(long)]
    save_result: bool,
    #[arg(long, value_name = "DIR")]
    result_dir: Option<PathBuf>,
    /// The file's name, by default one with the time
    #[arg(long, alias = "output-json", value_name = "FILE")]
    result_filename: Option<PathBuf>,
    /// More to write into that file
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// Show no progress
    #[arg(long)]
    disable_tqdm: bool,
    #[arg(long, hide = true)]
    tokenizer: Option<String>,
    #[arg(long, hide = true)]
    trust_remote_code: bool,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.trim().into(), value.trim().into()))
        .ok_or("expected NAME=VALUE")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&number: &f64| number >= 1e-4)
        .ok_or("expected a number of at least 0.0001")
}

fn percent(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|percent| (0.0..=100.0).contains(percent))
        .ok_or("expected a number from 0 to 100")
}

fn goal(text: &str) -> Result<(String, f64), &'static str> {
    let (name, most) = text
        .split_once(':')
        .filter(|(name, _)| ["ttft", "tpot", "e2el"].contains(name))
        .ok_or("expected ttft, tpot or e2el, a colon and milliseconds")?;
    Ok((name.into(), positive(most)?))
}

impl BenchServe {
    fn client(&self) -> Client {
        let mut fields = self
            .extra_body
            .clone()
            .unwrap_or_default()
            .entries()
            .clone();
        let ignore_eos = (self.ignore_eos || self.dataset_path.is_none()).then_some(true);
        let own = json!({
            "model": self.served_model_name.as_ref().or(self.model.as_ref()),
            "ignore_eos": ignore_eos, "temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k,
        });
        for (key, value) in own
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
        {
            fields.entry(key).or_insert(value.clone());
        }
        let host = if self.host.contains(':') {
            format!("[{}]", self.host.trim_matches(['[', ']']))
        } else {
            self.host.clone()
        };
        let url = self
            .base_url
            .clone()
            .unwrap_or(format!("http://{host}:{}", self.port));
        let route = if self.backend == "openai-chat" {
            "/v1/chat/completions"
        } else {
            "/v1/completions"
        };
        let has_key = self
            .header
            .iter()
            .any(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        let key = std::env::var("OPENAI_API_KEY")
            .ok()
            .filter(|_| !has_key)
            .map(|key| ("Authorization".into(), format!("Bearer {}", key.trim())));
        Client::new(
            &url,
            self.endpoint.clone().unwrap_or(route.into()),
            key.into_iter().chain(self.header.clone()).collect(),
            fields,
        )
    }

    fn prompts(&self) -> Result<Prompts, &'static str> {
        match (self.dataset_name == "random", self.dataset_path.clone()) {
            (true, Some(_)) => Err("--dataset-path needs --dataset-name sharegpt or custom"),
            (false, None) => Err("that --dataset-name needs --dataset-path"),
            (false, Some(path)) => Ok(Prompts::File {
                path,
                count: self.num_prompts,
                output_len: self.output_len,
            }),
            (true, None) => Ok(Prompts::Random(Workload {
                prompts: self.num_prompts,
                prefix_len: self.random_prefix_len.into(),
                input_len: self.random_input_len,
                output_len: self.output_len.unwrap_or(128),
                range_ratio: self.random_range_ratio,
                n: 1,
            })),
        }
    }

    pub fn run(self) -> Outcome {
        if self.tokenizer.is_some() || self.trust_remote_code {
            tracing::info!(
                "notice: --tokenizer and --trust-remote-code have no effect: the server counts \
                 the tokens"
            );
        }
        let client = self.client();
        let prompts = self.prompts()?;
        let date = jiff::Zoned::now().strftime("%Y%m%d-%H%M%S").to_string();
        let is_saved =
            self.save_result || self.result_filename.is_some() || self.result_dir.is_some();
        let name = self
            .result_filename
            .unwrap_or(format!("{}-{date}.json", self.backend).into());
        // If this fails, so does the file, with the cause.
        self.result_dir
            .iter()
            .for_each(|folder| drop(std::fs::create_dir_all(folder)));
        let path = is_saved.then(|| self.result_dir.unwrap_or_default().join(name));
        let file = ResultFile::new(path, &Inputs::default().with(self.dataset_path))?;
        let Self {
            request_rate: rate,
            max_concurrency,
            seed,
            ..
        } = self;
        let load = Load {
            client,
            prompts,
            warm_ups: self.num_warmups.into(),
            rate,
            burstiness: self.burstiness.min(1e6),
            max_concurrency,
            seed,
        };
        let mut report = load.run(if self.disable_tqdm {
            &|_, _, _| {}
        } else {
            &terminal::show_progress
        })?;
        report.latencies = self.percentile_metrics;
        report.percentiles = self.metric_percentiles;
        report.goals = self.goodput;
        let mut json = report.json();
        json["date"] = date.into();
        json["backend"] = self.backend.into();
        self.metadata
            .into_iter()
            .for_each(|(key, value)| json[key] = value.into());
        file.report(&json, report.table())
    }
}
