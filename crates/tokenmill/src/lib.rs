//! The `tokenmill` command.

mod commands;
mod examples;
mod flags;
mod log;
mod result_file;
mod terminal;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{batch, bench, cache, chat, complete, doctor, inspect, lab, serve};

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
    /// Answer the requests in one of OpenAI's batch files
    RunBatch(batch::RunBatch),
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
    /// Describe this machine, and check and time the kernels on its GPUs
    Doctor(doctor::Doctor),
    /// Manage the cache of packed weights
    #[command(subcommand)]
    Cache(cache::Cache),
    /// Show what becomes of each of vLLM's flags and variables
    Flags,
    /// List the instruction sets that this CPU runs, best first; TOKENMILL_CPU_LEVEL chooses one
    Levels,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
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

fn dispatch(words: Vec<OsString>) -> Outcome {
    let parsed = flags::parse::<Cli>(examples::add(Cli::command(), ""), words.iter().cloned());
    let command = parsed
        .inspect_err(|error| inspect::refuse_flags(&words, &**error))?
        .command;
    if cluster::launched() > 1
        && !matches!(
            command,
            Command::Serve(_) | Command::Doctor(_) | Command::Check(_)
        )
    {
        return match cluster::is_follower() {
            true => Ok(()),
            false => Err(
                "under mpirun each process would do all of this; only serve shares the work".into(),
            ),
        };
    }
    match command {
        Command::RunBatch(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Complete(command) => command.run(),
        Command::Chat(command) => command.run(),
        Command::Quantize(command) => command.run(),
        Command::Eval(command) => command.run(),
        Command::Compare(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Plan(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Cache(command) => command.run(),
        Command::Flags => {
            Cli::command()
                .find_subcommand("serve")
                .map(flags::document)
                .into_iter()
                .for_each(terminal::print);
            Ok(())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tokenmill", &mut script);
            terminal::print(String::from_utf8_lossy(&script));
            Ok(())
        }
        Command::Levels => {
            cpu::Level::available()
                .iter()
                .for_each(|level| terminal::print(format_args!("{}\n", level.name())));
            Ok(())
        }
    }
}

/// Runs a command line, whose first word is the program's name, and returns its exit status.
pub fn run(words: impl Iterator<Item = OsString>) -> u8 {
    let words: Vec<OsString> = words.collect();
    if text::run_if_worker(&words) {
        return 0;
    }
    log::start();
    let _flush = log::FlushOnDrop;
    let Err(error) = dispatch(words) else {
        return 0;
    };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        usage.print().ok();
        return usage.exit_code() as u8;
    }
    if !error.is::<Reported>() {
        tracing::error!("{error}");
    }
    1
}

/// A model to call from within the process.
#[derive(Parser)]
#[command(name = "LLM", args_override_self = true, disable_help_flag = true)]
struct Embedded {
    #[command(flatten)]
    engine: flags::EngineFlags,
    #[command(flatten)]
    replies: flags::ReplyFlags,
}

/// Starts a model from `serve`'s flags, apart from those of its network side.
#[doc(hidden)]
pub fn embed(flags: Vec<String>) -> Result<server::Local, String> {
    log::start();
    let words = ["LLM".into()].into_iter().chain(flags).map(OsString::from);
    let Embedded { engine, replies } =
        flags::parse(Embedded::command(), words).map_err(|error| flags::cause(&*error))?;
    let options = engine.options().map_err(|error| error.message)?;
    let settings = replies.settings(&options)?;
    Ok(server::Local::new(
        engine::Engine::start(options).map_err(|error| error.message)?,
        settings,
    ))
}
