//! Structured outputs: what a reply may be held to, and the token masks that hold it there.

mod calls;
mod compiled;
mod gbnf;
mod schema;
mod service;

use std::collections::HashMap;

pub use compiled::{Advance, Grammar, GrammarCompiler, Matcher};
pub use schema::JsonStyle;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use service::GrammarService;

use crate::Tools;

/// A bit for each token that may come next.
pub type Mask = Vec<u32>;
/// The id of each special token, by its text.
pub type SpecialIds = HashMap<String, u32>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Constraint {
    /// By a JSON schema.
    Json(Value, JsonStyle),
    Regex(String),
    Choice(Vec<String>),
    /// GBNF or Lark.
    Grammar(String),
    /// At least one call.
    Calls(Tools),
    /// Calls, or else any text, or JSON by this schema.
    CallsOr(Tools, Option<(Value, JsonStyle)>),
}

/// Lark's strings are JSON's.
fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
