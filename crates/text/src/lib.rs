//! Between text and tokens: the tokenizer, chat templates, grammars, and output as it streams.

mod as_transformers;
mod chat;
mod grammar;
mod guide;
mod jinja;
mod output;
mod reply;
mod tokenizer;
mod tools;

pub use chat::{Chat, ChatTemplate};
pub use grammar::{Constraint, Grammars, JsonStyle};
pub use guide::{Guide, THINK, Thinking};
pub use output::OutputText;
pub use reply::{Piece, ReplyParser};
pub use tokenizer::Tokenizer;
pub use tools::{CallFormat, Tool, Tools};
