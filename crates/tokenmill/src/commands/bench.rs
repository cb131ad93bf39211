//! `bench`: the benchmarks.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use engine::{Engine, Options};
use lab::{
    BatchShape, GapBench, KernelBench, Race, RaceWorkload, ScalingBench, ServerCommand, Workload,
};
use output::Inputs;
use serde::Serialize;

use super::bench_serve::BenchServeArgs;
use crate::flags::EngineFlags;
use crate::flags::values::{count, positive, range_ratio};
use crate::result_file::ResultFile;
use crate::{CommandResult, terminal};

/// The limit on the benchmarks' counts and lengths.
pub const MAX_COUNT: u64 = 1 << 20;

#[derive(Subcommand)]
pub enum BenchCommand {
    /// Offline throughput over many requests
    Throughput(ThroughputArgs),
    /// The end-to-end latency of one batch
    Latency(LatencyArgs),
    /// Throughput and latency percentiles of a running server
    Serve(BenchServeArgs),
    /// Inter-token latency while long prompts are prefilled
    Gaps(GapsArgs),
    /// The GEMM kernel of each weight format, against this CPU's roofline
    Kernels(KernelsArgs),
    /// Simulate a CPU with many cores, by replaying tasks recorded on this one
    Scaling(ScalingArgs),
    /// Compare OpenAI-compatible servers on the same workloads
    Race(RaceArgs),
}

#[derive(Args)]
struct OfflineFlags {
    #[command(flatten)]
    engine: EngineFlags,
    /// The number of sequences to generate for each prompt
    #[arg(long, default_value_t = 1, value_parser = count::<1024>)]
    n: usize,
    /// Also write the results to this JSON file
    #[arg(long, value_name = "FILE")]
    output_json: Option<PathBuf>,
    /// Do not detokenize the output
    #[arg(long)]
    disable_detokenize: bool,
}

#[derive(Args)]
pub struct ThroughputArgs {
    #[command(flatten)]
    offline: OfflineFlags,
    /// The number of requests, which are all submitted at once
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = count::<MAX_COUNT>)]
    num_prompts: usize,
    /// The number of tokens in each prompt
    #[arg(
        long,
        alias = "random-input-len",
        value_name = "N",
        default_value_t = 1024
    )]
    #[arg(value_parser = count::<MAX_COUNT>)]
    input_len: usize,
    /// The number of tokens to generate for each request
    #[arg(
        long,
        alias = "random-output-len",
        value_name = "N",
        default_value_t = 128
    )]
    #[arg(value_parser = count::<MAX_COUNT>)]
    output_len: usize,
    /// The length of a prefix that all prompts share, in addition to --input-len
    #[arg(
        long,
        alias = "random-prefix-len",
        value_name = "N",
        default_value_t = 0
    )]
    prefix_len: u32,
    /// Draw each length uniformly from length × (1 ± RATIO)
    #[arg(long, value_name = "RATIO", default_value_t = 0.0, value_parser = range_ratio)]
    random_range_ratio: f64,
    /// The number of untimed warmup requests
    #[arg(long, value_name = "N", default_value_t = 0)]
    num_warmups: u16,
    /// The source of prompts. Only random tokens are supported
    #[arg(long, value_name = "NAME", value_parser = ["random"])]
    dataset_name: Option<String>,
    /// Both values measure tokenmill
    #[arg(long, value_name = "NAME", value_parser = ["tokenmill", "vllm"])]
    backend: Option<String>,
}

#[derive(Args)]
pub struct LatencyArgs {
    #[command(flatten)]
    offline: OfflineFlags,
    /// The number of requests in the batch
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count::<MAX_COUNT>)]
    batch_size: usize,
    /// The number of tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count::<MAX_COUNT>)]
    input_len: usize,
    /// The number of tokens to generate for each request
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count::<MAX_COUNT>)]
    output_len: usize,
    /// The number of untimed warmup iterations
    #[arg(long, value_name = "N", default_value_t = 10)]
    num_iters_warmup: u16,
    /// The number of timed iterations
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = count::<MAX_COUNT>)]
    num_iters: usize,
}

#[derive(Args)]
pub struct GapsArgs {
    #[command(flatten)]
    engine: EngineFlags,
    /// The number of requests that are decoding
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count::<1024>)]
    streams: usize,
    /// The number of long prompts, which arrive one after another
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count::<MAX_COUNT>)]
    num_prompts: usize,
    /// The number of tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = count::<MAX_COUNT>)]
    input_len: usize,
}

#[derive(Args)]
pub struct KernelsArgs {
    /// The batch sizes, in tokens
    #[arg(
        long,
        value_name = "N,…",
        value_delimiter = ',',
        default_value = "1,32,576"
    )]
    #[arg(value_parser = count::<8192>)]
    rows: Vec<usize>,
    /// The output features of each weight
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = count::<65536>)]
    outputs: usize,
    /// The input features of each weight
    #[arg(long, value_name = "N", default_value_t = 2048, value_parser = count::<65536>)]
    inputs: usize,
    /// Only the weight formats whose names contain one of these. The rarer GGUF types, such as IQ1_S,
    /// are timed only if they are named
    #[arg(long, value_name = "TEXT,…", value_delimiter = ',')]
    forms: Vec<String>,
    /// How often each measurement is repeated. The best time is reported
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = count::<1000>)]
    rounds: usize,
}

#[derive(Args)]
pub struct ScalingArgs {
    #[command(flatten)]
    engine: EngineFlags,
    /// The workloads, each N concurrent requests with IN prompt tokens and OUT output tokens
    #[arg(
        long,
        value_name = "NxIN:OUT,…",
        value_delimiter = ',',
        default_value = "1x512:1,16x1:4,1x1:8"
    )]
    workloads: Vec<BatchShape>,
    /// The numbers of cores to simulate
    #[arg(
        long,
        value_name = "N,…",
        value_delimiter = ',',
        default_value = "16,64,192"
    )]
    #[arg(value_parser = count::<1024>)]
    cores: Vec<usize>,
    /// The simulated memory bandwidth per core, in GB/s. All cores share the total
    #[arg(long, value_name = "GB/S", default_value_t = 5.0, value_parser = positive)]
    memory_bandwidth: f64,
    /// How fast a simulated core reads what other cores have written, in GB/s
    #[arg(long, value_name = "GB/S", default_value_t = 20.0, value_parser = positive)]
    cache_bandwidth: f64,
    /// The simulated cost of starting and joining one parallel loop, in microseconds
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 4.0, value_parser = positive)]
    barrier_us: f64,
    /// How often each workload is recorded. Each task's median time is replayed
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count::<1000>)]
    rounds: usize,
}

#[derive(Args)]
pub struct RaceArgs {
    /// Each server, as in 'ours=tokenmill serve MODEL --port {port}'. The reported ratio is the
    /// first server's throughput over the best of the others
    #[arg(value_name = "NAME=COMMAND", required = true)]
    servers: Vec<ServerCommand>,
    /// The workloads, each N concurrent requests with IN prompt tokens and OUT output tokens. In
    /// NxPREFIX+IN:OUT, each prompt follows a prefix that is sent before the clock starts
    #[arg(
        long,
        value_name = "NxIN:OUT,…",
        value_delimiter = ',',
        default_value = "8x1024:32,32x32:512,1x8:256"
    )]
    workloads: Vec<RaceWorkload>,
    /// How often each server runs each workload. The median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count::<1000>)]
    rounds: usize,
    /// Draw prompts from the token ids below this
    #[arg(long, value_name = "N", default_value_t = 30_000, value_parser = count::<MAX_COUNT>)]
    vocabulary: usize,
    /// Also write the results to this JSON file
    #[arg(long, value_name = "FILE")]
    output_json: Option<PathBuf>,
}

impl BenchCommand {
    pub fn run(self) -> CommandResult {
        match self {
            Self::Throughput(args) => args.run(),
            Self::Latency(args) => args.run(),
            Self::Serve(args) => args.run(),
            Self::Gaps(args) => args.run(),
            Self::Kernels(args) => args.run(),
            Self::Scaling(args) => args.run(),
            Self::Race(args) => args.run(),
        }
    }
}

impl ThroughputArgs {
    fn run(self) -> CommandResult {
        let workload = Workload {
            num_prompts: self.num_prompts,
            prefix_len: self.prefix_len as usize,
            input_len: self.input_len,
            output_len: self.output_len,
            range_ratio: self.random_range_ratio,
            n: self.offline.n,
        };
        let warmup = Workload {
            num_prompts: self.num_warmups.into(),
            ..workload
        };
        self.offline.measure(&workload, |engine| {
            warmup.throughput(engine, 1)?;
            workload.throughput(engine, 0)
        })
    }
}

impl LatencyArgs {
    fn run(self) -> CommandResult {
        let workload = Workload {
            num_prompts: self.batch_size,
            prefix_len: 0,
            input_len: self.input_len,
            output_len: self.output_len,
            range_ratio: 0.0,
            n: self.offline.n,
        };
        self.offline.measure(&workload, |engine| {
            workload.latency(engine, self.num_iters_warmup.into(), self.num_iters)
        })
    }
}

impl GapsArgs {
    fn run(self) -> CommandResult {
        let options = Options {
            tokenizer_optional: true,
            ..self.engine.options()?
        };
        let engine = Engine::start(options)?;
        let bench = GapBench {
            num_streams: self.streams,
            num_prompts: self.num_prompts,
            input_len: self.input_len,
        };
        terminal::print(bench.run(&engine)?);
        Ok(())
    }
}

impl KernelsArgs {
    fn run(self) -> CommandResult {
        let bench = KernelBench {
            rows: self.rows,
            outputs: self.outputs,
            inputs: self.inputs,
            forms: self.forms,
            rounds: self.rounds,
        };
        terminal::print(bench.run()?);
        Ok(())
    }
}

impl ScalingArgs {
    fn run(self) -> CommandResult {
        let options = Options {
            tokenizer_optional: true,
            ..self.engine.options()?
        };
        let bench = ScalingBench {
            workloads: self.workloads,
            cores: self.cores,
            memory_bandwidth: self.memory_bandwidth * 1e9,
            cache_bandwidth: self.cache_bandwidth * 1e9,
            barrier_seconds: self.barrier_us / 1e6,
            rounds: self.rounds,
        };
        terminal::print(bench.run(options)?);
        Ok(())
    }
}

impl RaceArgs {
    fn run(self) -> CommandResult {
        let file = ResultFile::claim(self.output_json, &Inputs::default())?;
        let race = Race {
            servers: self.servers,
            workloads: self.workloads,
            rounds: self.rounds,
            vocab_size: self.vocabulary as u32,
        };
        let report = race.run()?;
        file.write_and_print(&report, &report)
    }
}

#[derive(Serialize)]
struct OfflineReport<R> {
    #[serde(flatten)]
    report: R,
    model_id: String,
}

impl OfflineFlags {
    /// Starts the engine, runs a benchmark on it, and reports the result.
    fn measure<R: Serialize + std::fmt::Display>(
        self,
        workload: &Workload,
        run: impl FnOnce(&Engine) -> engine::Result<R>,
    ) -> CommandResult {
        let mut options = Options {
            tokenizer_optional: true,
            ..self.engine.options()?
        };
        options.skip_tokenizer_init |= self.disable_detokenize;
        let inputs = Inputs::default().with(lab::model_files(&options));
        let file = ResultFile::claim(self.output_json, &inputs)?;
        // Checked before the load too, if the context length is already known.
        if let Some(max_model_len) = options.max_model_len {
            check_fits(workload, max_model_len)?;
        }
        let model_id = options.model.clone();
        let engine = Engine::start(options)?;
        check_fits(workload, engine.max_model_len())?;
        let report = run(&engine)?;
        let text = report.to_string();
        file.write_and_print(&OfflineReport { report, model_id }, text)
    }
}

fn check_fits(workload: &Workload, max_model_len: usize) -> Result<(), String> {
    let needed = workload.max_request_len();
    if needed > max_model_len {
        return Err(format!(
            "a request has {needed} tokens, but the context is {max_model_len}; lower --input-len \
             or --output-len, or raise --max-model-len"
        ));
    }
    Ok(())
}
