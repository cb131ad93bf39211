//! The `tokenmill` command.

mod commands;
mod flags;
mod result_file;
mod terminal;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{bench, cache, chat, complete, inspect, lab, serve};

/// An LLM inference and serving engine that takes vLLM's flags and speaks its protocol.
#[derive(Parser)]
#[command(version, args_override_self = true, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over OpenAI's HTTP protocol
    Serve(serve::Serve),
    /// Show what fits in memory, from the headers alone
    Plan(inspect::Plan),
    /// Say what a checkpoint is, and all that is wrong with it
    Check(inspect::Check),
    /// Continue a prompt
    Complete(complete::Complete),
    /// Talk to a model in the terminal
    Chat(chat::Chat),
    /// Write a quantized copy of a model
    Quantize(lab::Quantize),
    /// Score a model on WikiText and WinoGrande
    Eval(lab::Eval),
    /// Quantize a model in several ways, and tabulate the size, quality and speed of each
    Compare(lab::Compare),
    /// Measure speed
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Manage the cache of packed weights
    #[command(subcommand)]
    Cache(cache::Cache),
    /// Show what becomes of each of vLLM's flags and variables
    Flags,
    /// List the instruction sets that this CPU runs, best first; TOKENMILL_CPU_LEVEL chooses one
    Levels,
}

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// A failure that the command has already explained.
#[derive(Debug)]
struct Reported;

impl std::fmt::Display for Reported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("see above")
    }
}

impl std::error::Error for Reported {}

fn run() -> Outcome {
    match flags::parse::<Cli>()?.command {
        Command::Serve(command) => command.run(),
        Command::Complete(command) => command.run(),
        Command::Chat(command) => command.run(),
        Command::Quantize(command) => command.run(),
        Command::Eval(command) => command.run(),
        Command::Compare(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Plan(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Cache(command) => command.run(),
        Command::Flags => {
            Cli::command().find_subcommand("serve").map(flags::document).into_iter().for_each(terminal::print);
            Ok(())
        }
        Command::Levels => {
            engine::Level::available().iter().for_each(|level| terminal::print(format_args!("{}\n", level.name())));
            Ok(())
        }
    }
}

fn main() -> ExitCode {
    terminal::start_log();
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<Reported>() => ExitCode::FAILURE,
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}
