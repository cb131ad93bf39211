//! The flags of `bench serve` that choose the prompts.

use std::path::PathBuf;

use clap::Args;
use lab::{Api, Dataset, DatasetFile, PromptPattern, SyntheticDataset};
use serde_json::Value;

use crate::commands::bench::MAX_COUNT;
use crate::flags::values::{count, range_ratio};

const DATASETS: [&str; 5] = [
    "random",
    "sharegpt",
    "custom",
    "prefix_repetition",
    "random-rerank",
];
const DEFAULT_OUTPUT_LEN: usize = 128;
/// Generated prompts are all in memory before the run starts.
const MAX_TOTAL_TOKENS: usize = 1 << 30;

#[derive(Args)]
#[command(next_help_heading = "Prompts")]
pub struct DatasetFlags {
    /// sharegpt and custom read --dataset-path, and the others generate prompts
    #[arg(long, value_name = "NAME", default_value = "random", value_parser = DATASETS)]
    dataset_name: String,
    /// ShareGPT's JSON, or JSON Lines or CSV with a prompt in each record
    #[arg(long, value_name = "FILE")]
    pub dataset_path: Option<PathBuf>,
    /// The number of prompts
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = count::<MAX_COUNT>)]
    num_prompts: usize,
    /// The maximum number of output tokens. -1 is the default: 128, or the dataset's
    #[arg(aliases = ["random-output-len", "sharegpt-output-len", "custom-output-len"])]
    #[arg(long, value_name = "N", value_parser = output_len, allow_negative_numbers = true)]
    output_len: Option<OutputLen>,
    /// Keep the order of the file's records, or of prefix_repetition's prefixes
    #[arg(long)]
    disable_shuffle: bool,
    /// Send fewer requests than --num-prompts rather than repeat the file's records
    #[arg(long)]
    no_oversample: bool,
    /// The number of tokens in each random prompt
    #[arg(long, alias = "input-len", value_name = "N", default_value_t = 1024)]
    #[arg(value_parser = count::<MAX_COUNT>)]
    random_input_len: usize,
    /// The length of a prefix that all random prompts share
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = length)]
    random_prefix_len: usize,
    /// Draw each length uniformly from length × (1 ± RATIO). One ratio, or two as in {"input": 0.3,
    /// "output": 0.5}
    #[arg(long, value_name = "RATIO", default_value = "0", value_parser = range_ratios)]
    random_range_ratio: [f64; 2],
    /// The number of random prompts in each embedding or rerank request
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<4096>)]
    random_batch_size: usize,
    /// For random-rerank with an embedding model, which reads the query apart from the documents
    #[arg(long)]
    no_reranker: bool,
    /// The number of prefixes in prefix_repetition
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = count::<MAX_COUNT>)]
    prefix_repetition_num_prefixes: usize,
    /// The number of tokens in each of those prefixes
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = length)]
    prefix_repetition_prefix_len: usize,
    /// The number of tokens that follow the prefix in each prompt
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = length)]
    prefix_repetition_suffix_len: usize,
    /// The number of output tokens in prefix_repetition [default: --output-len]
    #[arg(long, value_name = "N", value_parser = count::<MAX_COUNT>)]
    prefix_repetition_output_len: Option<usize>,
}

/// `None` for -1.
#[derive(Clone, Copy)]
struct OutputLen(Option<usize>);

fn output_len(text: &str) -> Result<OutputLen, String> {
    if text == "-1" {
        return Ok(OutputLen(None));
    }
    Ok(OutputLen(Some(count::<MAX_COUNT>(text)?)))
}

/// A count, or 0.
fn length(text: &str) -> Result<usize, String> {
    if text == "0" {
        return Ok(0);
    }
    count::<MAX_COUNT>(text)
}

/// The input's ratio and the output's.
fn range_ratios(text: &str) -> Result<[f64; 2], String> {
    let Ok(Value::Object(ratios)) = text.parse() else {
        return Ok([range_ratio(text)?; 2]);
    };
    let ratio = |key: &str| match ratios.get(key) {
        Some(ratio) => range_ratio(&ratio.to_string()),
        None => Err(format!("expected the key {key:?}")),
    };
    Ok([ratio("input")?, ratio("output")?])
}

impl DatasetFlags {
    pub fn dataset(&self, api: Api) -> Result<Dataset, &'static str> {
        self.check_api(api)?;
        let reads_file = matches!(self.dataset_name.as_str(), "sharegpt" | "custom");
        match &self.dataset_path {
            Some(_) if self.random_batch_size > 1 => {
                Err("--random-batch-size is for generated prompts; leave out --dataset-path")
            }
            Some(path) if reads_file => Ok(Dataset::File(DatasetFile {
                path: path.clone(),
                num_prompts: self.num_prompts,
                output_len: self.output_len(),
                shuffles: !self.disable_shuffle,
                oversamples: !self.no_oversample,
            })),
            Some(_) => Err("--dataset-path needs --dataset-name sharegpt or custom"),
            None if reads_file => Err("that --dataset-name needs --dataset-path"),
            None => Ok(Dataset::Synthetic(check_size(self.synthetic()?)?)),
        }
    }

    fn output_len(&self) -> Option<usize> {
        self.output_len?.0
    }

    fn check_api(&self, api: Api) -> Result<(), &'static str> {
        let has_query = self.dataset_name == "random-rerank";
        if api == Api::Rerank && !has_query {
            return Err("the rerank API needs --dataset-name random-rerank");
        }
        if !api.takes_batches() && (has_query || self.random_batch_size > 1) {
            return Err(
                "random-rerank and --random-batch-size need --backend openai-embeddings, \
                 vllm-pooling or vllm-rerank",
            );
        }
        Ok(())
    }

    fn synthetic(&self) -> Result<SyntheticDataset, &'static str> {
        let [input_range_ratio, output_range_ratio] = self.random_range_ratio;
        let random = SyntheticDataset {
            pattern: PromptPattern::Prefixes {
                count: 1,
                len: self.random_prefix_len,
            },
            num_prompts: self.num_prompts,
            batch_size: self.random_batch_size,
            input_len: self.random_input_len,
            output_len: self.output_len().unwrap_or(DEFAULT_OUTPUT_LEN),
            input_range_ratio,
            output_range_ratio,
            shuffles: !self.disable_shuffle,
        };
        match self.dataset_name.as_str() {
            "prefix_repetition" => self.prefix_repetition(random),
            "random-rerank"
                if self.no_reranker && self.random_batch_size.min(self.num_prompts) < 2 =>
            {
                Err("--no-reranker needs --random-batch-size and --num-prompts of at least 2")
            }
            "random-rerank" => Ok(SyntheticDataset {
                pattern: PromptPattern::Query {
                    is_cross_encoder: !self.no_reranker,
                },
                ..random
            }),
            _ => Ok(random),
        }
    }

    fn prefix_repetition(
        &self,
        random: SyntheticDataset,
    ) -> Result<SyntheticDataset, &'static str> {
        let count = self.prefix_repetition_num_prefixes;
        if self.num_prompts < count {
            return Err("--num-prompts must be at least --prefix-repetition-num-prefixes");
        }
        Ok(SyntheticDataset {
            pattern: PromptPattern::Prefixes {
                count,
                len: self.prefix_repetition_prefix_len,
            },
            // As in vLLM, each prefix gets the same number of prompts.
            num_prompts: self.num_prompts / count * count,
            input_len: self.prefix_repetition_suffix_len,
            output_len: self
                .prefix_repetition_output_len
                .unwrap_or(random.output_len),
            ..random
        })
    }
}

fn check_size(dataset: SyntheticDataset) -> Result<SyntheticDataset, &'static str> {
    let prefix_len = match dataset.pattern {
        PromptPattern::Prefixes { len, .. } => len,
        PromptPattern::Query { .. } => 0,
    };
    if dataset.num_prompts * (prefix_len + dataset.input_len) > MAX_TOTAL_TOKENS {
        return Err("the prompts would not fit in memory; lower --num-prompts or their length");
    }
    Ok(dataset)
}
