//! Lark rules for tool calls, in the model's own format.

use ops::Result;
use serde_json::Value;

use super::markup::{ANY_TEXT, Markup};
use super::tool_arguments::ArgumentRules;
use super::{JsonStyle, SpecialIds, literal};
use crate::Tools;
use crate::format::CallFormat;
use crate::format::pattern::{Pattern, Piece, trim_end, trim_start};

/// What a model puts between its reasoning and its calls.
const LEADING_SPACE: &str = r"/[ \n]{1,4}/?";

pub struct CallRules<'a> {
    tools: &'a Tools,
    format: &'a CallFormat,
    markup: Markup<'a>,
}

impl<'a> CallRules<'a> {
    pub fn new(tools: &'a Tools, special_ids: &'a SpecialIds, eos_token_ids: &'a [u32]) -> Self {
        let format = tools.format();
        let markers = format.markers() + &tools.answer_prefix;
        Self {
            tools,
            format,
            markup: Markup::new(special_ids).for_format(&markers, eos_token_ids),
        }
    }

    /// Defines the rule `calls`, and `opened` for what follows the format's marker.
    pub fn rules(&self, json: &dyn Fn(&Value, &JsonStyle) -> Result<String>) -> Result<String> {
        let format = self.format;
        let opener = format.opener();
        let marker_len = self.marker_len();
        let mut rules = String::new();
        let mut firsts = Vec::new();
        let mut laters = Vec::new();
        for (index, tool) in self.tools.list.iter().enumerate() {
            let name = format!("arguments_{index}");
            rules +=
                &ArgumentRules::new(&name, tool, &self.markup, json).define(&format.arguments)?;
            let end = self.markup.lark(&format.call_end, &tool.name);
            let call =
                |start: &[Piece]| format!("{} {name} {end}", self.markup.lark(start, &tool.name));
            firsts.push(call(&opener[marker_len..]));
            laters.push(call(&format.call_start));
        }
        let more = match &format.separator {
            Some(separator) if self.tools.parallel => {
                rules += &format!("later: {}\n", laters.join(" | "));
                format!("({} later)*", self.markup.lark(separator, ""))
            }
            _ => String::new(),
        };
        let marker = self.markup.lark(&opener[..marker_len], "");
        let section_end = self.markup.lark(trim_end(&format.section_end), "");
        Ok(format!(
            "calls: {LEADING_SPACE} {marker} opened\nopened: first {more} {section_end}\n\
             first: {}\n{rules}",
            firsts.join(" | ")
        ))
    }

    /// How many pieces of the opener make its marker: up to the first tag, or else all fixed text
    /// if that has a word.
    fn marker_len(&self) -> usize {
        let opener = self.format.opener();
        let fixed = opener.iter().take_while(|piece| !piece.is_placeholder());
        let fixed = Pattern(fixed.cloned().collect());
        let first_word = || {
            let mut before_object = fixed.iter().take_while(|piece| !piece.is("{"));
            before_object.position(Piece::is_word)
        };
        let last = fixed.iter().position(Piece::is_tag).or_else(first_word);
        self.markup
            .whole_tokens_len(&fixed, last.map_or(0, |index| index + 1))
    }

    /// What an answer without calls begins with.
    pub fn answer_prefix(&self) -> String {
        self.markup
            .lark(&Pattern::new(&self.tools.answer_prefix), "")
    }

    /// The start rule for `tool_choice: auto`: any text, in which a marker must begin valid calls.
    pub fn auto_start_rule(&self) -> String {
        if !self.tools.answer_prefix.is_empty() {
            return format!("start: calls | {} {ANY_TEXT}", self.answer_prefix());
        }
        let opener = self.format.opener();
        let marker = Pattern::from(&opener[..self.marker_len()]).to_string();
        if marker.is_empty() {
            let first = trim_start(&opener).first().and_then(Piece::text);
            let first = literal(first.unwrap_or("{"));
            return format!(
                "start: calls | TEXT\nTEXT: /(?s:.+)/ & ~(/\\s*/ ({first} {ANY_TEXT})?)"
            );
        }
        let lead = self.markup.text_through("lead", &marker);
        // Text that follows calls could not be told from the separator before another.
        let has_section = !self.format.section_start.is_empty();
        if self.tools.parallel && !has_section {
            format!("start: (lead first)* {ANY_TEXT}\n{lead}")
        } else {
            format!("start: lead opened | {ANY_TEXT}\n{lead}")
        }
    }
}
