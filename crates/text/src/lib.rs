//! Between text and tokens: the tokenizer, chat templates, grammars, and output as it streams.

mod as_transformers;
mod chat;
mod grammar;
mod guide;
mod jinja;
mod output;
mod passage;
mod renderer;
mod reply;
mod thinking;
mod tokenizer;
mod tools;
mod windows;

pub use chat::{Chat, ChatTemplate};
pub use grammar::{Advance, Constraint, Grammar, GrammarCompiler, JsonStyle};
pub use guide::Guide;
pub use output::OutputText;
pub use passage::{Cut, EncodeOptions, Passage};
pub use reply::{Piece, ReplyParser, is_json};
pub use thinking::{Reasoning, Thinking};
pub use tokenizer::Tokenizer;
pub use tools::{CallFormat, Tool, Tools};
use worker::Service;
pub use worker::set_program as set_worker_program;

/// If a command line is that of a worker process, does its work and returns true. The process must
/// then exit.
///
/// Call it before starting any thread.
pub fn run_if_worker(words: &[std::ffi::OsString]) -> bool {
    let outcome = match words {
        [_, subcommand, name] if subcommand == worker::SUBCOMMAND => match name.to_str() {
            Some(grammar::GrammarService::NAME) => worker::run_zygote::<grammar::GrammarService>(),
            Some(renderer::TemplateService::NAME) => {
                worker::run_zygote::<renderer::TemplateService>()
            }
            _ => return false,
        },
        _ => return false,
    };
    // Every worker ends with an error: that its socket has closed.
    drop(outcome);
    true
}
