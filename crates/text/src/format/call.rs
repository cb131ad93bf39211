//! How a model writes tool calls.

use serde::{Deserialize, Serialize};

use super::pattern::{Pattern, Piece, trim, trim_end};

/// Calls are written as `section_start`, then `call_start ARGUMENTS call_end` for each with a
/// `separator` between them, and then `section_end`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallFormat {
    pub(crate) section_start: Pattern,
    pub(crate) call_start: Pattern,
    pub(crate) arguments: Arguments,
    pub(crate) call_end: Pattern,
    /// `None` if the template takes only one call in a message.
    pub(crate) separator: Option<Pattern>,
    pub(crate) section_end: Pattern,
    /// What ends any message. The model's stop token is usually in it.
    pub(crate) turn_end: Pattern,
    /// Whether the template puts calls after text. It matters only for calls without a marker.
    pub(crate) follows_text: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arguments {
    /// `{"key": "value"}`
    Json,
    /// `(key="value")`
    Python,
    /// `{key:<|"|>value<|"|>}`, with this quote and no escapes.
    Quoted(String),
    /// `<parameter=key>value</parameter>`, for each.
    Tagged(Box<TaggedArguments>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaggedArguments {
    /// Up to a string value.
    pub string_start: Pattern,
    /// Up to any other value. It differs where a format declares types.
    pub other_start: Pattern,
    pub end: Pattern,
    pub separator: Pattern,
    /// Whether a string may be in an XML CDATA section.
    pub has_cdata: bool,
}

/// The JSON object that holds a call's name and arguments, in formats such as Hermes'.
#[derive(Clone, Debug)]
pub struct Wrapper {
    /// The index of its brace in `call_start`.
    pub start: usize,
    pub name_key: String,
    pub arguments_key: String,
}

impl CallFormat {
    /// All that comes before the first call's arguments.
    pub(crate) fn opener(&self) -> Pattern {
        Pattern::join(&[&self.section_start, &self.call_start])
    }

    /// The tag that calls begin with, if it comes before the name.
    pub(crate) fn marker(&self) -> Option<String> {
        let opener = self.opener();
        let mut fixed = opener.iter().take_while(|piece| !piece.is_placeholder());
        let tag = fixed.find(|piece| piece.is_tag())?;
        tag.text().map(String::from)
    }

    pub(crate) fn starts_like(&self, other: &Self) -> bool {
        self.marker() == other.marker()
    }

    pub(crate) fn wrapper(&self) -> Option<Wrapper> {
        if self.arguments != Arguments::Json {
            return None;
        }
        let start = self.call_start.iter().rposition(|piece| piece.is("{"))?;
        let head = &self.call_start[start..];
        let object = Pattern::join(&[head, &self.call_end]);
        let name = object.iter().position(|piece| *piece == Piece::Name)?;
        Some(Wrapper {
            start,
            name_key: last_key(object[..name].split_last()?.1)?,
            arguments_key: last_key(head)?,
        })
    }

    /// All that may follow a call's arguments, unless another call does.
    pub(crate) fn trailer(&self) -> Pattern {
        let separator = self.separator.as_deref().unwrap_or_default();
        Pattern::join(&[&self.call_end, separator, &self.section_end, &self.turn_end])
    }

    /// A text with every marker. The parser needs those even if special tokens are skipped.
    pub fn markers(&self) -> String {
        let arguments = match &self.arguments {
            Arguments::Json | Arguments::Python => String::new(),
            Arguments::Quoted(quote) => quote.clone(),
            Arguments::Tagged(tagged) => format!("{}{}", tagged.string_start, tagged.end),
        };
        format!("{}{arguments}{}", self.opener(), self.trailer())
    }

    /// An id for a call, in the form that the model expects to see again. `index` counts all calls
    /// of the conversation.
    pub fn call_id(&self, name: &str, index: usize, random: impl Fn(usize) -> String) -> String {
        match self.marker().as_deref() {
            // Mistral's templates reject any other form.
            Some("[TOOL_CALLS]") => random(9),
            // Kimi's write the id in place of the name.
            Some("<|tool_calls_section_begin|>") => format!("functions.{name}:{index}"),
            _ => format!("call_{}", random(24)),
        }
    }
}

impl TaggedArguments {
    /// The whitespace before and after each value, which is no part of it.
    pub fn padding(&self) -> (&str, &str) {
        fn space(piece: Option<&Piece>) -> &str {
            match piece {
                Some(Piece::Space(space)) => space,
                _ => "",
            }
        }
        (space(self.string_start.last()), space(self.end.first()))
    }

    /// `end` without whitespace around it, for one key.
    pub fn end_tag(&self, key: &str) -> String {
        let end = Pattern::from(trim(&self.end));
        end.to_string().replace("$key", key)
    }
}

/// The key in pieces that end with `"key":`.
fn last_key(pieces: &[Piece]) -> Option<String> {
    match trim_end(pieces) {
        [.., key, _quote, colon] if colon.is(":") => key.text().map(String::from),
        _ => None,
    }
}
