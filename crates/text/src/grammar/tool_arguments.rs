//! Lark rules for one tool's arguments, in the model's own syntax.
//!
//! A schema that this syntax cannot enforce gets a JSON object instead, which the parser reads in
//! any format.

use ops::Result;
use serde_json::{Map, Value};

use super::markup::Markup;
use super::{JsonStyle, literal};
use crate::Tool;
use crate::format::pattern::{Pattern, is_word_character};
use crate::format::{Arguments, TaggedArguments};
use crate::schema_types::{Subschema, Types};

/// Keywords that constrain nothing.
const ANNOTATIONS: [&str; 6] = [
    "title",
    "description",
    "default",
    "examples",
    "$schema",
    "$comment",
];
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
const OBJECT_KEYWORDS: [&str; 4] = ["type", "properties", "required", "additionalProperties"];
const STRING_KEYWORDS: [&str; 3] = ["type", "minLength", "maxLength"];

pub struct ArgumentRules<'a> {
    /// The rule to define. The names of its parts begin with it.
    name: &'a str,
    tool: &'a Tool,
    markup: &'a Markup<'a>,
    json: &'a dyn Fn(&Value, &JsonStyle) -> Result<String>,
    rules: String,
}

impl<'a> ArgumentRules<'a> {
    pub fn new(
        name: &'a str,
        tool: &'a Tool,
        markup: &'a Markup<'a>,
        json: &'a dyn Fn(&Value, &JsonStyle) -> Result<String>,
    ) -> Self {
        Self {
            name,
            tool,
            markup,
            json,
            rules: String::new(),
        }
    }

    pub fn define(mut self, syntax: &Arguments) -> Result<String> {
        let body = match self.own_syntax(syntax)? {
            Some(body) => body,
            None => {
                self.rules.clear();
                self.json_rule(&self.tool.parameters)?
            }
        };
        Ok(format!("{}: {body}\n{}", self.name, self.rules))
    }

    fn json_rule(&self, schema: &Value) -> Result<String> {
        let style = JsonStyle {
            whitespace: Some(String::new()),
            is_lenient: !self.tool.is_strict,
        };
        (self.json)(schema, &style)
    }

    fn own_syntax(&mut self, syntax: &Arguments) -> Result<Option<String>> {
        let parameters = &self.tool.parameters;
        let (open, separator, close) = match syntax {
            Arguments::Json => return Ok(None),
            Arguments::Python => ("(", Pattern::new(", "), ")"),
            Arguments::Quoted(_) => ("{", Pattern::new(","), "}"),
            Arguments::Tagged(tagged) => ("", tagged.separator.clone(), ""),
        };
        let Some(properties) = plain_properties(parameters) else {
            return Ok(None);
        };
        let separator = self.markup.lark(&separator, "");
        // `first` is the properties from one on while none has been written, and `rest` after that.
        let mut first = String::new();
        let mut rest = String::new();
        for (index, (key, schema)) in properties.iter().enumerate().rev() {
            let rule = format!("{}_{index}", self.name);
            let Some(member) = self.member(&rule, syntax, key, schema)? else {
                return Ok(None);
            };
            let required = parameters["required"].as_array();
            let (or_later, optional) =
                match required.is_some_and(|keys| keys.iter().any(|known| known == key)) {
                    true => (String::new(), ""),
                    false => (format!("| {first}"), "?"),
                };
            self.rules += &format!(
                "{rule}: {member}\n{rule}_first: {rule} {rest} {or_later}\n\
                 {rule}_rest: ({separator} {rule}){optional} {rest}\n"
            );
            first = format!("{rule}_first");
            rest = format!("{rule}_rest");
        }
        Ok(Some(format!(
            "{} {first} {}",
            literal(open),
            literal(close)
        )))
    }

    /// One argument with its key. `None` if the syntax cannot enforce its schema.
    fn member(
        &mut self,
        rule: &str,
        syntax: &Arguments,
        key: &str,
        schema: &Value,
    ) -> Result<Option<String>> {
        let subschema = Subschema::new(&self.tool.parameters).property(key);
        let assignment = |sign: &str| literal(&format!("{key}{sign}"));
        Ok(Some(match syntax {
            Arguments::Tagged(tagged) => return self.tagged_member(rule, tagged, key, schema),
            Arguments::Quoted(quote) => {
                match string_regex(&subschema).filter(|_| subschema.types() == Types::STRING) {
                    Some(regex) => {
                        self.rules +=
                            &self
                                .markup
                                .closed_text(&format!("{rule}_text"), &regex, "", quote);
                        let quote = self.markup.lark(&Pattern::new(quote), "");
                        format!("{} {quote} {rule}_text", assignment(":"))
                    }
                    None => format!(
                        "{} {}",
                        assignment(":"),
                        self.json_value(rule, key, schema)?
                    ),
                }
            }
            _ => format!(
                "{} {}",
                assignment("="),
                self.json_value(rule, key, schema)?
            ),
        }))
    }

    fn tagged_member(
        &mut self,
        rule: &str,
        tagged: &TaggedArguments,
        key: &str,
        schema: &Value,
    ) -> Result<Option<String>> {
        let subschema = Subschema::new(&self.tool.parameters).property(key);
        let types = subschema.types();
        let markup = self.markup;
        let other = |value: &str| {
            let start = markup.lark(&tagged.other_start, key);
            format!("{start} {value} {}", markup.lark(&tagged.end, key))
        };
        if !types.declares(Types::STRING) {
            return Ok(Some(other(&self.json_value(rule, key, schema)?)));
        }
        let is_only_string = types.without(Types::NULL) == Types::STRING;
        let Some(mut regex) = string_regex(&subschema).filter(|_| is_only_string) else {
            return Ok(None);
        };
        let mut or_null = String::new();
        if types.allows(Types::NULL) && tagged.string_start == tagged.other_start {
            regex += r#" | "null""#;
        } else if types.allows(Types::NULL) {
            or_null = format!("| {}", other(r#""null""#));
        }
        let text = format!("{rule}_text");
        self.rules +=
            &self
                .markup
                .closed_text(&text, &regex, tagged.padding().1, &tagged.end_tag(key));
        let start = self.markup.lark(&tagged.string_start, key);
        let space = match tagged.end.last().filter(|piece| piece.is_space()) {
            Some(space) => self.markup.lark(std::slice::from_ref(space), ""),
            None => String::new(),
        };
        Ok(Some(format!("{start} {text} {space} {or_null}")))
    }

    fn json_value(&mut self, rule: &str, key: &str, schema: &Value) -> Result<String> {
        let mut schema = schema.clone();
        if schema.to_string().contains("\"$ref\"") {
            for keyword in DEFINITIONS {
                if let Some(definitions) = self.tool.parameters.get(keyword) {
                    schema[keyword] = definitions.clone();
                }
            }
        }
        self.rules += &format!("{rule}_json: {}\n", self.json_rule(&schema)?);
        let subschema = Subschema::new(&self.tool.parameters).property(key);
        let is_any_boolean = subschema.types() == Types::BOOLEAN && has_only(&schema, &["type"]);
        Ok(match is_any_boolean {
            // Many templates print Python's constants.
            true => format!(r#"({rule}_json | "True" | "False")"#),
            false => format!("{rule}_json"),
        })
    }
}

fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    schema.as_object().is_some_and(|schema| {
        let mut keys = schema.keys().map(String::as_str);
        keys.all(|key| keywords.contains(&key) || ANNOTATIONS.contains(&key))
    })
}

/// The properties of a schema that is no more than a list of them, each of which stands alone.
fn plain_properties(schema: &Value) -> Option<&Map<String, Value>> {
    let properties = schema["properties"].as_object()?;
    let mut required = schema["required"].as_array().into_iter().flatten();
    let is_word = |key: &String| {
        let is_plain = |next| is_word_character(next) || ".-".contains(next);
        (1..=128).contains(&key.len()) && key.chars().all(is_plain)
    };
    let text = schema.to_string();
    let mut references = text.split("\"$ref\":\"").skip(1);
    let is_plain = has_only(schema, &[&OBJECT_KEYWORDS[..], &DEFINITIONS].concat())
        && schema
            .get("additionalProperties")
            .is_none_or(|allowed| allowed == false)
        && required.all(|key| key.as_str().is_some_and(|key| properties.contains_key(key)))
        && properties
            .iter()
            .all(|(key, schema)| is_word(key) && schema.is_object())
        && references.all(|target| {
            DEFINITIONS
                .iter()
                .any(|keyword| target.starts_with(&format!("#/{keyword}/")))
        });
    is_plain.then_some(properties)
}

/// A Lark terminal for the strings that a schema allows, if it only lists them or limits their
/// length.
fn string_regex(schema: &Subschema) -> Option<String> {
    let mut alternatives = Vec::new();
    for &node in schema.nodes() {
        let is_link = has_only(node, &["$ref"]) || has_only(node, &["anyOf"]);
        if is_link || node["type"] == "null" {
            continue;
        }
        let listed = node["enum"].as_array().into_iter().flatten();
        let listed = listed.chain(node.get("const")).filter_map(Value::as_str);
        if has_only(node, &STRING_KEYWORDS) {
            let min = node["minLength"].as_u64().unwrap_or(0);
            let max = node["maxLength"].as_u64().map(|max| max.to_string());
            alternatives.push(format!("/(?s:.{{{min},{}}})/", max.unwrap_or_default()));
        } else if has_only(node, &["type", "enum"]) || has_only(node, &["type", "const"]) {
            alternatives.extend(listed.map(literal));
        } else {
            return None;
        }
    }
    (!alternatives.is_empty()).then(|| alternatives.join(" | "))
}
