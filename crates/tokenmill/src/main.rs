//! The `tokenmill` command.

mod commands;
mod flags;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::commands::{bench, chat, complete, serve};

/// An LLM inference and serving engine that takes vLLM's flags and speaks its protocol.
#[derive(Parser)]
#[command(version, infer_long_args = true, args_override_self = true, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over OpenAI's HTTP protocol
    Serve(serve::Serve),
    /// Continue a prompt
    Complete(complete::Complete),
    /// Talk to a model in the terminal
    Chat(chat::Chat),
    /// Measure speed
    #[command(subcommand)]
    Bench(bench::Bench),
    /// List the instruction sets that this CPU runs, best first; TOKENMILL_CPU_LEVEL chooses one
    Levels,
}

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn run() -> Outcome {
    match flags::parse::<Cli>(std::env::args_os().collect())?.command {
        Command::Serve(command) => command.run(),
        Command::Complete(command) => command.run(),
        Command::Chat(command) => command.run(),
        Command::Bench(command) => command.run(),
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
        Err(error) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
    }
}
