//! How a model writes reasoning, content and tool calls, as data. A format is derived from the chat
//! template, and drives both the parser in `reply` and the grammar in `grammar`.

mod call;
mod derive;
mod example;
mod known;
pub(crate) mod pattern;
mod sections;
mod write;

pub use call::CallFormat;
pub(crate) use call::{Arguments, TaggedArguments, Wrapper};
pub(crate) use derive::derive;
pub use known::{REASONING_PARSERS, TOOL_CALL_PARSERS};
pub(crate) use sections::Section;
pub use sections::{ReplyFormat, Thinking};

use std::sync::Arc;

/// All that is known of how a model writes its replies.
#[derive(Clone, Debug)]
pub struct Formats {
    pub reply: Arc<ReplyFormat>,
    /// The parser reads each of these, and a grammar has the model write the first. There is none
    /// if the template asks for calls in a format that is not known.
    pub calls: Arc<[CallFormat]>,
}

impl Default for Formats {
    /// For a model without a chat template.
    fn default() -> Self {
        Self {
            reply: Arc::default(),
            calls: [CallFormat::hermes()].into(),
        }
    }
}

impl Formats {
    /// Applies `--tool-call-parser`. The template's own formats are still read.
    pub fn with_tool_call_parser(self, name: &str) -> Self {
        let mut calls = known::call_formats(name);
        // One name may stand for several versions of a format. The template knows which it has.
        let own = self.calls.first();
        if let Some(own) = own.filter(|own| calls.iter().any(|named| named.starts_like(own))) {
            calls.insert(0, own.clone());
        }
        calls.extend(self.calls.iter().cloned());
        Self {
            calls: without_repeats(calls),
            ..self
        }
    }

    /// Applies `--reasoning-parser`, which matters only if the template shows no reasoning.
    pub fn with_reasoning_parser(self, name: &str) -> Self {
        let reply = match name {
            "none" => ReplyFormat::default(),
            _ if self.reply.has_reasoning() => return self,
            _ => known::reply_format(name),
        };
        Self {
            reply: Arc::new(reply),
            ..self
        }
    }
}

fn without_repeats(formats: Vec<CallFormat>) -> Arc<[CallFormat]> {
    let mut distinct = Vec::new();
    for format in formats {
        if !distinct.contains(&format) {
            distinct.push(format);
        }
    }
    distinct.into()
}
