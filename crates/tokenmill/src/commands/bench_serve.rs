//! `bench serve`: a load generator with the flags of `vllm bench serve`.

use std::path::PathBuf;

use checkpoint::Config;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use lab::{BenchClient, Dataset, GoodputSlo, LatencyMetric, ServeBench, ServeMetrics, Workload};
use output::Inputs;
use serde_json::{Map, Value, json};

use super::bench::MAX_COUNT;
use crate::flags::values::{count, json_object, range_ratio};
use crate::result_file::ResultFile;
use crate::{CommandResult, terminal};

const DEFAULT_OUTPUT_LEN: usize = 128;
/// Arrivals are evenly spaced long before this, and infinity would make the intervals NaN.
const MAX_BURSTINESS: f64 = 1e6;

#[derive(Args)]
pub struct BenchServeArgs {
    /// openai-chat uses the chat completions API, and the others use the completions API
    #[arg(long, alias = "endpoint-type", default_value = "openai")]
    #[arg(value_parser = ["openai", "vllm", "tokenmill", "openai-chat"])]
    backend: String,
    /// The server's URL, instead of --host and --port
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// The server's host
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The server's port
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The route [default: that of --backend]
    #[arg(long, value_name = "PATH")]
    endpoint: Option<String>,
    /// Headers for each request. OPENAI_API_KEY is sent as the API key
    #[arg(long, value_name = "NAME=VALUE", num_args = 1.., value_parser = name_and_value)]
    header: Vec<(String, String)>,
    /// The model name in requests [default: the server's first model]
    #[arg(long)]
    model: Option<String>,
    /// The model name in requests, which overrides --model
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// random generates prompts, and the others read --dataset-path
    #[arg(long, value_name = "NAME", default_value = "random")]
    #[arg(value_parser = ["random", "sharegpt", "custom"])]
    dataset_name: String,
    /// ShareGPT's JSON, or JSON Lines or CSV with a prompt in each record
    #[arg(long, value_name = "FILE")]
    dataset_path: Option<PathBuf>,
    /// The number of requests
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = count::<MAX_COUNT>)]
    num_prompts: usize,
    /// The number of tokens in each random prompt
    #[arg(long, alias = "input-len", value_name = "N", default_value_t = 1024)]
    #[arg(value_parser = count::<MAX_COUNT>)]
    random_input_len: usize,
    /// The maximum number of output tokens [default: 128, or the dataset's]
    #[arg(aliases = ["random-output-len", "sharegpt-output-len", "custom-output-len"])]
    #[arg(long, value_name = "N", value_parser = count::<MAX_COUNT>)]
    output_len: Option<usize>,
    /// The length of a prefix that all random prompts share
    #[arg(long, value_name = "N", default_value_t = 0)]
    random_prefix_len: u16,
    /// Draw each length uniformly from length × (1 ± RATIO)
    #[arg(long, value_name = "RATIO", default_value_t = 0.0, value_parser = range_ratio)]
    random_range_ratio: f64,
    /// Requests per second. inf sends all at once
    #[arg(long, value_name = "RATE", default_value_t = f64::INFINITY, value_parser = positive)]
    request_rate: f64,
    /// The shape of the gamma distribution of request intervals. 1 is a Poisson process, lower is
    /// burstier, and higher is more even
    #[arg(long, value_name = "SHAPE", default_value_t = 1.0, value_parser = positive)]
    burstiness: f64,
    /// The maximum number of concurrent requests
    #[arg(long, value_name = "N", value_parser = count::<4096>)]
    max_concurrency: Option<usize>,
    /// The number of untimed warmup requests
    #[arg(long, value_name = "N", default_value_t = 0)]
    num_warmups: u16,
    /// Keep generating after the EOS token. Always on for random prompts
    #[arg(long)]
    ignore_eos: bool,
    /// The temperature in each request
    #[arg(long)]
    temperature: Option<f64>,
    /// The top_p in each request
    #[arg(long)]
    top_p: Option<f64>,
    /// The top_k in each request
    #[arg(long, allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// Extra fields for each request body
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    extra_body: Option<Config>,
    /// The random seed for prompts and arrival times
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The latency metrics to report
    #[arg(
        long,
        value_name = "NAME,…",
        value_delimiter = ',',
        default_value = "ttft,tpot,itl"
    )]
    #[arg(value_parser = latency_metric_parser())]
    percentile_metrics: Vec<LatencyMetric>,
    /// The percentiles to report
    #[arg(
        long,
        value_name = "PERCENT,…",
        value_delimiter = ',',
        default_value = "99"
    )]
    #[arg(value_parser = percent)]
    metric_percentiles: Vec<f64>,
    /// Also report goodput: the rate of requests that meet these SLOs in milliseconds, as in
    /// ttft:500 tpot:50
    #[arg(long, value_name = "NAME:MS", num_args = 1.., value_parser = goodput_slo)]
    goodput: Vec<GoodputSlo>,
    /// Write the results to a JSON file
    #[arg(long)]
    save_result: bool,
    /// The folder for the result file
    #[arg(long, value_name = "DIR")]
    result_dir: Option<PathBuf>,
    /// The result file's name [default: the backend and the time]
    #[arg(long, alias = "output-json", value_name = "FILE")]
    result_filename: Option<PathBuf>,
    /// Extra keys for the result file
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = name_and_value)]
    metadata: Vec<(String, String)>,
    /// Show no progress bar
    #[arg(long)]
    disable_tqdm: bool,
    #[arg(long, hide = true)]
    tokenizer: Option<String>,
    #[arg(long, hide = true)]
    trust_remote_code: bool,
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

fn percent(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(percent) if (0.0..=100.0).contains(&percent) => Ok(percent),
        _ => Err("expected a number from 0 to 100"),
    }
}

fn latency_metric_parser() -> impl TypedValueParser<Value = LatencyMetric> {
    PossibleValuesParser::new(LatencyMetric::ALL.map(LatencyMetric::name))
        .try_map(|name| LatencyMetric::from_name(&name).ok_or("not a latency metric"))
}

fn goodput_slo(text: &str) -> Result<GoodputSlo, &'static str> {
    const EXPECTED: &str = "expected ttft, tpot or e2el, a colon and milliseconds";
    let (name, max_ms) = text.split_once(':').ok_or(EXPECTED)?;
    match LatencyMetric::from_name(name) {
        None | Some(LatencyMetric::Itl) => Err(EXPECTED),
        Some(metric) => Ok(GoodputSlo {
            metric,
            max_ms: positive(max_ms)?,
        }),
    }
}

impl BenchServeArgs {
    pub fn run(self) -> CommandResult {
        if self.tokenizer.is_some() || self.trust_remote_code {
            tracing::info!(
                "notice: --tokenizer and --trust-remote-code have no effect: the server counts \
                 the tokens"
            );
        }
        let client = BenchClient::new(
            &self.url(),
            self.route(),
            self.headers(),
            self.body_fields(),
        );
        let dataset = self.dataset()?;
        let date = jiff::Zoned::now().strftime("%Y%m%d-%H%M%S").to_string();
        let path = self.result_path(&date);
        let file = ResultFile::claim(path, &Inputs::default().with(self.dataset_path))?;
        let bench = ServeBench {
            client,
            dataset,
            num_warmups: self.num_warmups.into(),
            request_rate: self.request_rate,
            burstiness: self.burstiness.min(MAX_BURSTINESS),
            max_concurrency: self.max_concurrency,
            seed: self.seed,
            metrics: ServeMetrics {
                latencies: self.percentile_metrics,
                percentiles: self.metric_percentiles,
                goodput_slos: self.goodput,
            },
        };
        let report = if self.disable_tqdm {
            bench.run(&|_, _, _| {})?
        } else {
            bench.run(&terminal::show_progress)?
        };
        let mut json = report.json();
        json["date"] = date.into();
        json["backend"] = self.backend.into();
        for (key, value) in self.metadata {
            json[key] = value.into();
        }
        file.write_and_print(&json, report)
    }

    fn url(&self) -> String {
        if let Some(url) = &self.base_url {
            return url.clone();
        }
        let is_ipv6 = self.host.contains(':');
        if is_ipv6 {
            let address = self.host.trim_matches(['[', ']']);
            format!("http://[{address}]:{}", self.port)
        } else {
            format!("http://{}:{}", self.host, self.port)
        }
    }

    fn route(&self) -> String {
        match &self.endpoint {
            Some(endpoint) => endpoint.clone(),
            None if self.backend == "openai-chat" => "/v1/chat/completions".into(),
            None => "/v1/completions".into(),
        }
    }

    fn headers(&self) -> Vec<(String, String)> {
        let mut headers = self.header.clone();
        let has_key = headers
            .iter()
            .any(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        if !has_key && let Ok(key) = std::env::var("OPENAI_API_KEY") {
            headers.insert(
                0,
                ("Authorization".into(), format!("Bearer {}", key.trim())),
            );
        }
        headers
    }

    /// The fields of every request. `--extra-body` overrides the other flags.
    fn body_fields(&self) -> Map<String, Value> {
        let extra_body = self.extra_body.clone().unwrap_or_default();
        let mut fields = extra_body.entries().clone();
        let mut set_default = |key: &str, value: Value| {
            if !value.is_null() {
                fields.entry(key).or_insert(value);
            }
        };
        let model = self.served_model_name.as_ref().or(self.model.as_ref());
        set_default("model", json!(model));
        if self.ignore_eos || self.dataset_path.is_none() {
            set_default("ignore_eos", json!(true));
        }
        set_default("temperature", json!(self.temperature));
        set_default("top_p", json!(self.top_p));
        set_default("top_k", json!(self.top_k));
        fields
    }

    fn dataset(&self) -> Result<Dataset, &'static str> {
        match (self.dataset_name.as_str(), &self.dataset_path) {
            ("random", None) => Ok(Dataset::Random(Workload {
                num_prompts: self.num_prompts,
                prefix_len: self.random_prefix_len.into(),
                input_len: self.random_input_len,
                output_len: self.output_len.unwrap_or(DEFAULT_OUTPUT_LEN),
                range_ratio: self.random_range_ratio,
                n: 1,
            })),
            ("random", Some(_)) => Err("--dataset-path needs --dataset-name sharegpt or custom"),
            (_, None) => Err("that --dataset-name needs --dataset-path"),
            (_, Some(path)) => Ok(Dataset::File {
                path: path.clone(),
                num_prompts: self.num_prompts,
                output_len: self.output_len,
            }),
        }
    }

    /// Where the results go, if any flag asks to save them. Creates `--result-dir`.
    fn result_path(&self, date: &str) -> Option<PathBuf> {
        if !self.save_result && self.result_filename.is_none() && self.result_dir.is_none() {
            return None;
        }
        let default_name = format!("{}-{date}.json", self.backend);
        let name = self.result_filename.clone().unwrap_or(default_name.into());
        let Some(folder) = &self.result_dir else {
            return Some(name);
        };
        // If this fails, claiming the file reports the cause.
        std::fs::create_dir_all(folder).ok();
        Some(folder.join(name))
    }
}
