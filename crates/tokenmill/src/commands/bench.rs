use std::fmt::Display;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use engine::{Engine, Options};
use lab::KernelBench;
use lab::{Contender, GapBench, Heat, Workload};
use output::Inputs;
use serde_json::Value;

use super::bench_serve::BenchServe;
use crate::flags::EngineFlags;
use crate::flags::values::count;
use crate::result_file::ResultFile;
use crate::{Outcome, terminal};

const MOST: u64 = 1 << 20;

#[derive(Subcommand)]
pub enum Bench {
    /// Tokens a second over many requests
    Throughput(Throughput),
    /// The time that one batch takes
    Latency(Latency),
    /// Throughput and latency percentiles of a running server
    Serve(BenchServe),
    /// The time between streams' tokens while long prompts arrive
    Gaps(Gaps),
    /// Each form's projection kernel, as a share of what this CPU can read and multiply
    Kernels(Kernels),
    /// Servers of OpenAI's protocol against each other, in turns
    Race(Race),
}

#[derive(Args)]
struct Shared {
    #[command(flatten)]
    engine: EngineFlags,
    /// Samples of each prompt
    #[arg(long, default_value_t = 1, value_parser = count::<1024>)]
    n: usize,
    /// Also write the figures to this file
    #[arg(long, value_name = "FILE")]
    output_json: Option<PathBuf>,
    /// Leave the output as tokens
    #[arg(long)]
    disable_detokenize: bool,
}

#[derive(Args)]
pub struct Throughput {
    #[command(flatten)]
    shared: Shared,
    /// Requests, all submitted at once
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = count::<MOST>)]
    num_prompts: usize,
    /// Tokens in each prompt
    #[arg(long, alias = "random-input-len", value_name = "N", default_value_t = 1024, value_parser = count::<MOST>)]
    input_len: usize,
    /// Tokens generated for each
    #[arg(long, alias = "random-output-len", value_name = "N", default_value_t = 128, value_parser = count::<MOST>)]
    output_len: usize,
    /// Tokens that all prompts begin with, before their own
    #[arg(
        long,
        alias = "random-prefix-len",
        value_name = "N",
        default_value_t = 0
    )]
    prefix_len: u32,
    /// Draw each length from within this share of itself
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = ratio)]
    random_range_ratio: f64,
    /// Requests to run before the timed ones
    #[arg(long, value_name = "N", default_value_t = 0)]
    num_warmups: u16,
    /// Prompts are random tokens
    #[arg(long, value_name = "NAME", value_parser = ["random"])]
    dataset_name: Option<String>,
    /// The engine that is measured: this one, under either name
    #[arg(long, value_name = "NAME", value_parser = ["tokenmill", "vllm"])]
    backend: Option<String>,
}

#[derive(Args)]
pub struct Latency {
    #[command(flatten)]
    shared: Shared,
    /// Requests in the batch
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count::<MOST>)]
    batch_size: usize,
    /// Tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count::<MOST>)]
    input_len: usize,
    /// Tokens generated for each
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count::<MOST>)]
    output_len: usize,
    /// Runs before the timed ones
    #[arg(long, value_name = "N", default_value_t = 10)]
    num_iters_warmup: u16,
    /// Timed runs
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = count::<MOST>)]
    num_iters: usize,
}

#[derive(Args)]
pub struct Gaps {
    #[command(flatten)]
    engine: EngineFlags,
    /// Streams that are generating
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count::<1024>)]
    streams: usize,
    /// Prompts that arrive, one after another
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count::<MOST>)]
    num_prompts: usize,
    /// Tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = count::<MOST>)]
    input_len: usize,
}

#[derive(Args)]
pub struct Kernels {
    /// Rows in each product
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "1,32,576", value_parser = count::<8192>)]
    rows: Vec<usize>,
    /// Outputs of each weight
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = count::<65536>)]
    outputs: usize,
    /// Inputs of each weight
    #[arg(long, value_name = "N", default_value_t = 2048, value_parser = count::<65536>)]
    inputs: usize,
    /// Only the forms whose names contain one of these
    #[arg(long, value_name = "TEXT,…", value_delimiter = ',')]
    forms: Vec<String>,
    /// Turns that each measurement gets; the best counts
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = count::<1000>)]
    rounds: usize,
}

#[derive(Args)]
pub struct Race {
    /// Each server, as in 'ours=tokenmill serve MODEL --port {port}'. The ratio is the first's to
    /// the best other's
    #[arg(value_name = "NAME=COMMAND", required = true)]
    servers: Vec<Contender>,
    /// Requests at once, with the tokens in each prompt and reply
    #[arg(
        long,
        value_name = "NxIN:OUT,…",
        value_delimiter = ',',
        default_value = "8x1024:32,32x32:512,1x8:256"
    )]
    workloads: Vec<Heat>,
    /// Turns that each server gets; the median counts
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count::<1000>)]
    rounds: usize,
    /// Draw prompts from the token ids below this
    #[arg(long, value_name = "N", default_value_t = 30_000, value_parser = count::<MOST>)]
    vocabulary: usize,
    /// Also write the figures to this file
    #[arg(long, value_name = "FILE")]
    output_json: Option<PathBuf>,
}

pub fn ratio(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|ratio| (0.0..1.0).contains(ratio))
        .ok_or("expected a number from 0 to below 1")
}

impl Bench {
    pub fn run(self) -> Outcome {
        match self {
            Self::Serve(flags) => flags.run(),
            Self::Gaps(Gaps {
                engine,
                streams,
                num_prompts: prompts,
                input_len,
            }) => {
                let engine = Engine::start(Options {
                    tokenizer_optional: true,
                    ..engine.options()?
                })?;
                terminal::print(
                    GapBench {
                        streams,
                        prompts,
                        input_len,
                    }
                    .run(&engine)?,
                );
                Ok(())
            }
            Self::Kernels(Kernels {
                rows,
                outputs,
                inputs,
                forms,
                rounds,
            }) => {
                terminal::print(
                    KernelBench {
                        rows,
                        outputs,
                        inputs,
                        forms,
                        rounds,
                    }
                    .run()?,
                );
                Ok(())
            }
            Self::Race(Race {
                servers: contenders,
                workloads: heats,
                rounds,
                vocabulary,
                output_json,
            }) => {
                let file = ResultFile::new(output_json, &Inputs::default())?;
                let report = lab::Race {
                    contenders,
                    heats,
                    rounds,
                    vocabulary: vocabulary as u32,
                }
                .run()?;
                file.report(&report.json(), &report)
            }
            Self::Throughput(flags) => {
                let Throughput {
                    shared,
                    num_prompts: prompts,
                    input_len,
                    output_len,
                    random_range_ratio: range_ratio,
                    ..
                } = flags;
                let workload = Workload {
                    prompts,
                    prefix_len: flags.prefix_len as usize,
                    input_len,
                    output_len,
                    range_ratio,
                    n: shared.n,
                };
                shared.measure(&workload, |engine| {
                    Workload {
                        prompts: flags.num_warmups.into(),
                        ..workload
                    }
                    .throughput(engine, 1)?;
                    workload
                        .throughput(engine, 0)
                        .map(|result| (result.json(), result))
                })
            }
            Self::Latency(Latency {
                shared,
                batch_size: prompts,
                input_len,
                output_len,
                num_iters_warmup,
                num_iters,
            }) => {
                let workload = Workload {
                    prompts,
                    prefix_len: 0,
                    input_len,
                    output_len,
                    range_ratio: 0.0,
                    n: shared.n,
                };
                shared.measure(&workload, |engine| {
                    workload
                        .latency(engine, num_iters_warmup.into(), num_iters)
                        .map(|result| (result.json(), result))
                })
            }
        }
    }
}

impl Shared {
    fn measure<R: Display>(
        self,
        workload: &Workload,
        run: impl FnOnce(&Engine) -> engine::Result<(Value, R)>,
    ) -> Outcome {
        let mut options = Options {
            tokenizer_optional: true,
            ..self.engine.options()?
        };
        options.skip_tokenizer_init |= self.disable_detokenize;
        let file = ResultFile::new(
            self.output_json,
            &Inputs::default().with(lab::model_files(&options)),
        )?;
        let fits = |limit: usize| match workload.longest() {
            needed if needed > limit => Err(format!(
                "a request has {needed} tokens, but the context is {limit}; lower --input-len or \
                 --output-len, or raise --max-model-len"
            )),
            _ => Ok(()),
        };
        options.max_model_len.map_or(Ok(()), fits)?;
        let model = options.model.clone();
        let engine = Engine::start(options)?;
        fits(engine.max_model_len())?;
        let (mut json, report) = run(&engine)?;
        json["model_id"] = model.into();
        file.report(&json, report)
    }
}
