//! Between text and tokens: the tokenizer, chat templates, and output as it streams.

mod as_transformers;
mod chat;
mod jinja;
mod output;
mod tokenizer;

pub use chat::{Chat, ChatTemplate};
pub use output::OutputText;
pub use tokenizer::Tokenizer;
