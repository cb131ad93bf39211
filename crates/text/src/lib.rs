//! Between text and tokens: the tokenizer, chat templates, grammars, and output as it streams.

mod as_transformers;
mod chat;
mod grammar;
mod guide;
mod jinja;
mod output;
mod reply;
mod thinking;
mod tokenizer;
mod tools;

pub use chat::{Chat, ChatTemplate};
pub use grammar::{Constraint, Grammars, JsonStyle};
pub use guide::Guide;
pub use output::OutputText;
pub use reply::{Piece, ReplyParser};
pub use thinking::{Reasoning, Thinking};
pub use tokenizer::{Cut, Passage, Tokenizer};
pub use tools::{CallFormat, Tool, Tools};
