//! Structural tags: xgrammar's way to describe text with tagged parts, as a Lark grammar.

use ops::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::markup::{ANY_TEXT, Markup, lacking, literal_or_nothing};
use super::{JsonStyle, SpecialIds, gbnf, literal};

/// The `format` of a structural tag.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum TagFormat {
    ConstString {
        value: String,
    },
    JsonSchema {
        json_schema: Value,
        style: Option<String>,
        any_order: Option<bool>,
        max_whitespace_cnt: Option<u16>,
        #[serde(default)]
        excludes: Vec<String>,
    },
    AnyText {
        #[serde(default)]
        excludes: Vec<String>,
        max_chars: Option<u32>,
        max_tokens: Option<u32>,
    },
    Regex {
        pattern: String,
    },
    Grammar {
        grammar: String,
    },
    Sequence {
        elements: Vec<Self>,
    },
    Or {
        elements: Vec<Self>,
    },
    Optional {
        content: Box<Self>,
    },
    Plus {
        content: Box<Self>,
    },
    Star {
        content: Box<Self>,
    },
    /// A `max` of -1 is no limit.
    Repeat {
        min: u32,
        max: i32,
        content: Box<Self>,
    },
    Tag(Tag),
    TriggeredTags {
        triggers: Vec<String>,
        #[serde(default)]
        excludes: Vec<String>,
        #[serde(flatten)]
        list: TagList,
    },
    TagsWithSeparator {
        separator: String,
        #[serde(flatten)]
        list: TagList,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tag {
    begin: String,
    content: Box<TagFormat>,
    end: Ends,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "a tag's end must be a string or a list of strings"
)]
enum Ends {
    One(String),
    Any(Vec<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TagList {
    tags: Vec<Tag>,
    #[serde(default)]
    at_least_one: bool,
    #[serde(default)]
    stop_after_first: bool,
}

/// What comes after a format. llguidance's lexer is greedy, so free text ends only if its lexeme
/// includes the text that ends it.
#[derive(Clone, Copy)]
enum Next<'a> {
    End,
    /// One of these, which the format's rule must include.
    Marker(&'a [String]),
    Unknown,
}

struct Writer<'a> {
    markup: Markup<'a>,
    style: &'a JsonStyle,
    json: &'a dyn Fn(&Value, &JsonStyle) -> Result<String>,
    definitions: Vec<String>,
}

pub fn to_lark(
    format: &TagFormat,
    style: &JsonStyle,
    special_ids: &SpecialIds,
    json: &dyn Fn(&Value, &JsonStyle) -> Result<String>,
) -> Result<String> {
    let mut writer = Writer {
        markup: Markup::new(special_ids),
        style,
        json,
        definitions: Vec::new(),
    };
    let start = writer.format(format, Next::End)?;
    Ok(format!("start: {start}\n{}", writer.definitions.join("\n")))
}

impl Writer<'_> {
    /// Returns its name. `kind` is `rule`, or `TERMINAL`.
    fn define(&mut self, kind: &str, options: &str, body: &str) -> String {
        let name = format!("{kind}_{}", self.definitions.len());
        self.definitions.push(format!("{name}{options}: {body}"));
        name
    }

    fn any_of(&mut self, alternatives: &[String]) -> Result<String> {
        if alternatives.is_empty() {
            bail!("bad-grammar", "a list of elements, tags or ends is empty");
        }
        Ok(self.define("rule", "", &alternatives.join(" | ")))
    }

    fn format(&mut self, format: &TagFormat, next: Next) -> Result<String> {
        let own = match format {
            TagFormat::ConstString { value } => self.markup.fixed(value),
            TagFormat::JsonSchema {
                json_schema,
                style,
                any_order,
                max_whitespace_cnt,
                excludes,
            } => {
                refuse(
                    "json_schema's style",
                    style.as_ref().is_some_and(|style| style != "json"),
                )?;
                refuse("json_schema's any_order", *any_order == Some(true))?;
                refuse("json_schema's excludes", !excludes.is_empty())?;
                self.json(json_schema, *max_whitespace_cnt)?
            }
            TagFormat::AnyText {
                excludes,
                max_chars,
                max_tokens,
            } => {
                refuse("any_text's max_tokens", max_tokens.is_some())?;
                let text = max_chars.map_or(ANY_TEXT.into(), |max| format!("/(?s:.{{0,{max}}})/"));
                return self.free_text(&without(&text, excludes), next);
            }
            TagFormat::Regex { pattern } => {
                let regex = format!("/(?:{})/", llguidance::regex_to_lark(pattern, "dw"));
                match next {
                    Next::Marker(_) => return self.free_text(&regex, next),
                    _ => regex,
                }
            }
            TagFormat::Grammar { grammar } => {
                let lark = if gbnf::is_gbnf(grammar) {
                    &gbnf::to_lark(grammar)?
                } else {
                    grammar
                };
                self.define("rule", "", &format!("%lark {{\n{lark}\n}}"))
            }
            TagFormat::Sequence { elements } => return self.sequence(elements, next),
            TagFormat::Or { elements } => {
                let each = elements.iter().map(|element| self.format(element, next));
                let alternatives = each.collect::<Result<Vec<_>>>()?;
                return self.any_of(&alternatives);
            }
            TagFormat::Optional { content } => {
                let alternatives = [self.format(content, next)?, self.marker(next)?];
                return self.any_of(&alternatives);
            }
            TagFormat::Plus { content } => self.repeat(content, "+")?,
            TagFormat::Star { content } => self.repeat(content, "*")?,
            TagFormat::Repeat {
                min,
                max: -1,
                content,
            } => self.repeat(content, &format!("{{{min},}}"))?,
            TagFormat::Repeat { min, max, content } => {
                self.repeat(content, &format!("{{{min},{max}}}"))?
            }
            TagFormat::Tag(tag) => return self.tag(tag, &tag.begin, next),
            TagFormat::TriggeredTags {
                triggers,
                excludes,
                list,
            } => return self.triggered(triggers, excludes, list, next),
            TagFormat::TagsWithSeparator { separator, list } => {
                let tag = self.any_tag(&list.tags)?;
                let more = if list.stop_after_first {
                    String::new()
                } else {
                    format!("({} {tag})*", self.markup.fixed(separator))
                };
                format!("({tag} {more}){}", if list.at_least_one { "" } else { "?" })
            }
        };
        Ok(format!("{own} {}", self.marker(next)?))
    }

    fn json(&mut self, schema: &Value, max_whitespace: Option<u16>) -> Result<String> {
        let mut style = self.style.clone();
        match max_whitespace {
            Some(0) => style.whitespace = Some(String::new()),
            Some(max) => style.whitespace = Some(format!(r"[\x20\t\n]{{1,{max}}}")),
            None => {}
        }
        let rule = (self.json)(schema, &style)?;
        Ok(self.define("rule", "", &rule))
    }

    fn repeat(&mut self, content: &TagFormat, count: &str) -> Result<String> {
        let once = self.format(content, Next::Unknown)?;
        Ok(self.define("rule", "", &once) + count)
    }

    fn sequence(&mut self, elements: &[TagFormat], next: Next) -> Result<String> {
        let mut rules = Vec::new();
        let mut has_opening = false;
        for (index, element) in elements.iter().enumerate() {
            let after = match elements.get(index + 1) {
                None => next,
                Some(
                    TagFormat::ConstString { value: opening }
                    | TagFormat::Tag(Tag { begin: opening, .. }),
                ) if !opening.is_empty() => Next::Marker(std::slice::from_ref(opening)),
                Some(_) => Next::Unknown,
            };
            // The element before may have written this one's opening.
            rules.push(match element {
                TagFormat::ConstString { .. } if has_opening => self.marker(after)?,
                TagFormat::Tag(tag) if has_opening => self.tag(tag, "", after)?,
                _ => self.format(element, after)?,
            });
            has_opening = matches!(after, Next::Marker(_));
        }
        if elements.is_empty() {
            return self.marker(next);
        }
        Ok(rules.join(" "))
    }

    /// `begin` is the part of the tag's that has not been written.
    fn tag(&mut self, tag: &Tag, begin: &str, next: Next) -> Result<String> {
        let ends = match &tag.end {
            Ends::One(end) => std::slice::from_ref(end),
            Ends::Any(ends) => ends,
        };
        let begin = self.markup.fixed(begin);
        if ends.iter().all(String::is_empty) {
            return Ok(format!("{begin} {}", self.format(&tag.content, next)?));
        }
        let content = self.format(&tag.content, Next::Marker(ends))?;
        Ok(format!("{begin} {content} {}", self.marker(next)?))
    }

    fn any_tag(&mut self, tags: &[Tag]) -> Result<String> {
        let each = tags
            .iter()
            .map(|tag| self.tag(tag, &tag.begin, Next::Unknown));
        let alternatives = each.collect::<Result<Vec<_>>>()?;
        self.any_of(&alternatives)
    }

    fn triggered(
        &mut self,
        triggers: &[String],
        excludes: &[String],
        list: &TagList,
        next: Next,
    ) -> Result<String> {
        let text = without(ANY_TEXT, excludes);
        let mut leads = vec![None; triggers.len()];
        let mut direct = Vec::new();
        let mut after_text = Vec::new();
        for tag in &list.tags {
            let starts = |trigger: &String| !trigger.is_empty() && tag.begin.starts_with(trigger);
            let Some(index) = triggers.iter().position(starts) else {
                bail!(
                    "bad-grammar",
                    "the tag {:.80?} starts with none of the triggers",
                    tag.begin
                );
            };
            let trigger = &triggers[index];
            let rest = self.tag(tag, &tag.begin[trigger.len()..], Next::Unknown)?;
            let rest = self.define("rule", "", &rest);
            let lead = leads[index].get_or_insert_with(|| self.text_through(&text, trigger));
            after_text.push(format!("{lead} {rest}"));
            direct.push(format!("{} {rest}", self.markup.fixed(trigger)));
        }
        let direct = self.any_of(&direct)?;
        let after_text = self.any_of(&after_text)?;
        if list.at_least_one && list.stop_after_first {
            return Ok(format!("{direct} {}", self.marker(next)?));
        }
        let tail = self.free_text(&text, next)?;
        Ok(if list.stop_after_first {
            format!("({after_text} {} | {tail})", self.marker(next)?)
        } else {
            format!(
                "{} {after_text}* {tail}",
                if list.at_least_one { &direct } else { "" }
            )
        })
    }

    /// `text` is a terminal's body.
    fn free_text(&mut self, text: &str, next: Next) -> Result<String> {
        match next {
            Next::End => Ok(self.define("TERMINAL", "", text)),
            Next::Marker(markers) => {
                let alternatives: Vec<_> = markers
                    .iter()
                    .map(|marker| self.text_through(text, marker))
                    .collect();
                self.any_of(&alternatives)
            }
            Next::Unknown => bail!(
                "bad-grammar",
                "any_text and triggered_tags must come last, or before a tag's end, a const_string or a tag"
            ),
        }
    }

    /// `text`, up to and with the first `marker`.
    fn text_through(&mut self, text: &str, marker: &str) -> String {
        let (plain, rest) = self.markup.split_plain(marker);
        let ending = literal_or_nothing(plain);
        let terminal = self.define("TERMINAL", "", &format!("({text}) {ending}"));
        if rest.is_empty() {
            return self.define("rule", "[lazy]", &terminal);
        }
        format!("{terminal} {}", self.markup.fixed(rest))
    }

    fn marker(&mut self, next: Next) -> Result<String> {
        let Next::Marker(markers) = next else {
            return Ok(literal(""));
        };
        let alternatives: Vec<_> = markers
            .iter()
            .map(|marker| self.markup.fixed(marker))
            .collect();
        self.any_of(&alternatives)
    }
}

fn without(text: &str, excludes: &[String]) -> String {
    let excludes = excludes.iter().filter(|excluded| !excluded.is_empty());
    let conditions = excludes.map(|excluded| format!(" & {}", lacking(excluded)));
    format!("{text}{}", conditions.collect::<String>())
}

fn refuse(name: &str, is_given: bool) -> Result<()> {
    if is_given {
        bail!(
            "bad-grammar",
            "{name} is not supported in a structural tag; remove it"
        );
    }
    Ok(())
}
