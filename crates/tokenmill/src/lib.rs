//! The `tokenmill` command.

mod commands;
mod examples;
mod flags;
mod log;
mod result_file;
mod terminal;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    batch, bench, cache, chat, compare, complete, doctor, eval, inspect, quantize, serve,
};

/// An LLM inference and serving engine that takes vLLM's flags and serves its API.
#[derive(Parser)]
#[command(version, args_override_self = true, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start an OpenAI-compatible HTTP server
    Serve(serve::ServeArgs),
    /// Run the requests in an OpenAI batch file
    RunBatch(batch::RunBatchArgs),
    /// Show what fits in memory, without reading the weights
    Plan(inspect::PlanArgs),
    /// Describe a checkpoint, and list all of its problems
    Check(inspect::CheckArgs),
    /// Complete a prompt
    Complete(complete::CompleteArgs),
    /// Chat with a model in the terminal
    Chat(chat::ChatArgs),
    /// Write a quantized copy of a model
    Quantize(quantize::QuantizeArgs),
    /// Score a model on WikiText and WinoGrande
    Eval(eval::EvalArgs),
    /// Quantize a model in several ways, and tabulate the size, quality and speed of each
    Compare(compare::CompareArgs),
    /// Run a benchmark
    #[command(subcommand)]
    Bench(bench::BenchCommand),
    /// Describe this machine, and check and time the kernels on its GPUs
    Doctor(doctor::DoctorArgs),
    /// Manage the cache of packed weights
    #[command(subcommand)]
    Cache(cache::CacheCommand),
    /// List the model families that run
    Families,
    /// Show how each of vLLM's flags and environment variables is treated
    Flags,
    /// List the instruction sets that this CPU supports, best first. TOKENMILL_CPU_LEVEL selects
    /// one
    Levels,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

type CommandResult = Result<(), Box<dyn std::error::Error>>;

/// A failure whose explanation has been printed, so that only the exit status is left to set.
#[derive(Debug)]
struct AlreadyReported;

impl std::fmt::Display for AlreadyReported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("see above")
    }
}

impl std::error::Error for AlreadyReported {}

fn dispatch(args: Vec<OsString>) -> CommandResult {
    let cli = examples::add_to_help(Cli::command(), "");
    let Cli { command } = flags::parse(cli, args.iter().cloned())
        .inspect_err(|error| inspect::print_flag_error_as_json(&args, &**error))?;
    let runs_under_mpi = matches!(
        command,
        Command::Serve(_) | Command::Doctor(_) | Command::Check(_)
    );
    if cluster::launched() > 1 && !runs_under_mpi {
        // Only the first rank reports the error.
        if cluster::is_follower() {
            return Ok(());
        }
        return Err(
            "under mpirun each process would do all of this; only serve shares the work".into(),
        );
    }
    match command {
        Command::Serve(command) => command.run(),
        Command::RunBatch(command) => command.run(),
        Command::Plan(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Complete(command) => command.run(),
        Command::Chat(command) => command.run(),
        Command::Quantize(command) => command.run(),
        Command::Eval(command) => command.run(),
        Command::Compare(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Cache(command) => command.run(),
        Command::Families => {
            terminal::print(models::families_table());
            Ok(())
        }
        Command::Flags => {
            if let Some(serve) = Cli::command().find_subcommand("serve") {
                terminal::print(flags::docs_page(serve));
            }
            Ok(())
        }
        Command::Levels => {
            for level in cpu::Level::available() {
                terminal::print(format_args!("{}\n", level.name()));
            }
            Ok(())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tokenmill", &mut script);
            terminal::print(String::from_utf8_lossy(&script));
            Ok(())
        }
    }
}

/// Runs a command line that starts with the program's name, and returns its exit status.
pub fn run(args: impl Iterator<Item = OsString>) -> u8 {
    let args: Vec<OsString> = args.collect();
    if text::run_if_worker(&args) {
        return 0;
    }
    log::start();
    let _flush = log::FlushOnDrop;
    let Err(error) = dispatch(args) else {
        return 0;
    };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        usage.print().ok();
        return usage.exit_code() as u8;
    }
    if !error.is::<AlreadyReported>() {
        tracing::error!("{error}");
    }
    1
}

/// The arguments of the Python API's `LLM`.
#[derive(Parser)]
#[command(name = "LLM", args_override_self = true, disable_help_flag = true)]
struct LlmArgs {
    #[command(flatten)]
    engine: flags::EngineFlags,
    #[command(flatten)]
    frontend: flags::FrontendFlags,
}

/// Starts an in-process engine from `serve`'s flags, except those of the HTTP server.
#[doc(hidden)]
pub fn embed(flags: Vec<String>) -> Result<server::OfflineEngine, String> {
    log::start();
    let args = ["LLM".into()].into_iter().chain(flags).map(OsString::from);
    let LlmArgs {
        mut engine,
        frontend,
    } = flags::parse(LlmArgs::command(), args).map_err(|error| flags::error_message(&*error))?;
    engine.lora.is_in_process = true;
    let options = engine.options().map_err(|error| error.message)?;
    let settings = frontend.settings(&options)?;
    let engine = engine::Engine::start(options).map_err(|error| error.message)?;
    Ok(server::OfflineEngine::new(engine, settings))
}

/// The parser of [`embed`]'s flags, with those of vLLM's that it ignores or refuses.
#[doc(hidden)]
pub fn embed_command() -> clap::Command {
    let mut command = flags::with_vllm_flags(LlmArgs::command());
    command.build();
    command
}
