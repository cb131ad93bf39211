//! Writes earlier tool calls as the model did, for a template that leaves them out.

use serde_json::Value;

use super::pattern::{Pattern, Piece};
use super::{Arguments, CallFormat};

impl CallFormat {
    /// `calls` are a message's `tool_calls`.
    pub(crate) fn write(&self, calls: &[Value]) -> String {
        let written: Vec<String> = calls.iter().map(|call| self.write_call(call)).collect();
        let separator = self.separator.as_ref().map(Pattern::to_string);
        let calls = written.join(&separator.unwrap_or_default());
        format!("{}{calls}{}", self.section_start, self.section_end)
    }

    fn write_call(&self, call: &Value) -> String {
        let name = call["function"]["name"].as_str().unwrap_or_default();
        let arguments = self.arguments.write(&call["function"]["arguments"]);
        fill(&self.call_start, name) + &arguments + &fill(&self.call_end, name)
    }
}

impl Arguments {
    fn write(&self, arguments: &Value) -> String {
        let members = arguments.as_object().into_iter().flatten();
        let members = members.map(|(key, value)| self.write_member(key, value));
        let members: Vec<String> = members.collect();
        match self {
            Self::Json => format!("{{{}}}", members.join(", ")),
            Self::Python => format!("({})", members.join(", ")),
            Self::Quoted(_) => format!("{{{}}}", members.join(",")),
            Self::Tagged(tagged) => members.join(&tagged.separator.to_string()),
        }
    }

    fn write_member(&self, key: &str, value: &Value) -> String {
        match (self, value) {
            (Self::Json, _) => format!("{}: {value}", Value::from(key)),
            (Self::Python, _) => format!("{key}={value}"),
            (Self::Quoted(quote), Value::String(text)) => format!("{key}:{quote}{text}{quote}"),
            (Self::Quoted(_), _) => format!("{key}:{value}"),
            (Self::Tagged(tagged), Value::String(text)) => {
                fill(&tagged.string_start, key) + text + &fill(&tagged.end, key)
            }
            (Self::Tagged(tagged), _) => {
                fill(&tagged.other_start, key) + &value.to_string() + &fill(&tagged.end, key)
            }
        }
    }
}

/// The pattern's text, with `name` for the tool's or the parameter's name.
fn fill(pattern: &Pattern, name: &str) -> String {
    let texts = pattern.iter().map(|piece| match piece {
        Piece::Text(text) | Piece::Space(text) => text,
        Piece::Name | Piece::Key => name,
        Piece::Id | Piece::Index => "0",
        Piece::Value | Piece::Any => "",
    });
    texts.collect()
}
