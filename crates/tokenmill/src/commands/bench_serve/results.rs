//! The flags of `bench serve` that say what to report, and where to save it.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use lab::{Api, GoodputSlo, LatencyMetric, ServeMetrics};
use output::Inputs;
use serde_json::Value;

use super::{name_and_value, positive};
use crate::result_file::ResultFile;

#[derive(Args)]
#[command(next_help_heading = "Results")]
pub struct ResultFlags {
    /// The latency metrics to report [default: ttft,tpot,itl, or e2el for embeddings and scores]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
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
    /// Add each request's lengths, times, text and error to the result file
    #[arg(long)]
    save_detailed: bool,
    /// Add the results to the file as one line of JSON, instead of replacing it
    #[arg(long)]
    append_result: bool,
    /// The folder for the result file
    #[arg(long, value_name = "DIR")]
    result_dir: Option<PathBuf>,
    /// The result file's name [default: from the label, the load and the time]
    #[arg(long, alias = "output-json", value_name = "FILE")]
    result_filename: Option<PathBuf>,
    /// Extra keys for the result file
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = name_and_value)]
    metadata: Vec<(String, String)>,
    /// A name for the run, in the result file and its name [default: --backend]
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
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

impl ResultFlags {
    pub fn metrics(&self, api: Api) -> ServeMetrics {
        let latencies = match &self.percentile_metrics[..] {
            [] if api.generates() => {
                &[LatencyMetric::Ttft, LatencyMetric::Tpot, LatencyMetric::Itl][..]
            }
            [] => &[LatencyMetric::E2el],
            given => given,
        };
        if self.save_detailed && !self.saves() {
            tracing::info!("notice: --save-detailed has no effect without --save-result");
        }
        ServeMetrics {
            latencies: latencies.to_vec(),
            percentiles: self.metric_percentiles.clone(),
            goodput_slos: self.goodput.clone(),
            is_detailed: self.save_detailed,
        }
    }

    fn saves(&self) -> bool {
        self.save_result
            || self.append_result
            || self.result_filename.is_some()
            || self.result_dir.is_some()
    }

    /// Creates `--result-dir`. By default the file's name is the label and then `details`.
    pub fn claim_file(
        &self,
        backend: &str,
        details: &str,
        inputs: &Inputs,
    ) -> engine::Result<ResultFile> {
        if !self.saves() {
            return ResultFile::claim(None, inputs);
        }
        let label = self.label.as_deref().unwrap_or(backend);
        let default_name = format!("{label}-{details}.json").replace('/', "-");
        let mut path = self.result_filename.clone().unwrap_or(default_name.into());
        if let Some(folder) = &self.result_dir {
            // If this fails, claiming the file reports the cause.
            std::fs::create_dir_all(folder).ok();
            path = folder.join(path);
        }
        if self.append_result {
            ResultFile::claim_to_append(&path, inputs)
        } else {
            ResultFile::claim(Some(path), inputs)
        }
    }

    pub fn add_metadata(self, json: &mut Value) {
        json["label"] = self.label.into();
        for (key, value) in self.metadata {
            json[key] = value.into();
        }
    }
}
