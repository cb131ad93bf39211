//! The tokenizer, chat templates, structured outputs, the detokenizer, and the reasoning and tool
//! call parsers.

mod chat;
mod detokenizer;
mod format;
mod grammar;
mod guide;
mod jinja;
mod messages;
mod mistral_chat;
mod passage;
mod reasoning_counter;
mod renderer;
mod reply;
mod schema_types;
mod tokenizer;
mod tokenizer_config;
mod tools;
mod windows;

pub use chat::{Chat, ChatTemplate};
pub use detokenizer::Detokenizer;
pub use format::{
    CallFormat, Formats, REASONING_PARSERS, ReplyFormat, TOOL_CALL_PARSERS, Thinking,
};
pub use grammar::{Constraint, Grammar, GrammarCompiler, JsonStyle, MaskUpdate, TagFormat};
pub use guide::{Guide, NoBranch};
pub use messages::ContentFormat;
pub use passage::{EncodeOptions, Passage, Truncation};
pub use reasoning_counter::ReasoningCounter;
pub use reply::{ReplyDelta, ReplyParser, is_json};
pub use tokenizer::Tokenizer;
pub use tools::{Tool, Tools};
use worker::Service;
pub use worker::set_program as set_worker_program;

/// If these are a worker process's arguments, runs the worker and returns true. The process must
/// then exit.
///
/// Call it before starting any thread.
pub fn run_if_worker(args: &[std::ffi::OsString]) -> bool {
    let outcome = match args {
        [_, subcommand, name] if subcommand == worker::SUBCOMMAND => match name.to_str() {
            Some(grammar::GrammarService::NAME) => worker::run_zygote::<grammar::GrammarService>(),
            Some(renderer::TemplateService::NAME) => {
                worker::run_zygote::<renderer::TemplateService>()
            }
            _ => return false,
        },
        _ => return false,
    };
    // A worker always ends with an error, when its socket closes.
    drop(outcome);
    true
}
