//! Structured outputs (guided decoding): constraints, and the token bitmasks that enforce them.

mod compiled;
mod digits;
mod gbnf;
mod markup;
mod schema;
mod service;
mod structural_tag;
mod tool_arguments;
mod tool_calls;

use std::collections::HashMap;

pub use compiled::{Grammar, GrammarCompiler, MaskUpdate, Matcher};
pub use schema::JsonStyle;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use service::GrammarService;
pub use structural_tag::TagFormat;

use crate::Tools;

/// A bit for each token that may come next.
pub type Mask = Vec<u32>;
/// The id of each special token, by its text.
pub type SpecialIds = HashMap<String, u32>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Constraint {
    /// JSON that matches a schema.
    Json(Value, JsonStyle),
    Regex(String),
    Choice(Vec<String>),
    /// GBNF or Lark.
    Grammar(String),
    StructuralTag(TagFormat, JsonStyle),
    /// At least one call.
    Calls(Tools),
    /// Tool calls, or else an answer: any text, or JSON that matches this schema.
    CallsOr(Tools, Option<(Value, JsonStyle)>),
}

impl Constraint {
    fn has_schema(&self) -> bool {
        !matches!(self, Self::Regex(_) | Self::Choice(_) | Self::Grammar(_))
    }
}

/// A Lark string literal, which has JSON's syntax.
fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
