//! Rewrites GBNF, the grammar syntax of llama.cpp and of vLLM's examples, as Lark.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use ops::{Result, bail, error};
use regex::Regex;

use super::literal;

/// Longer chains of rules stay rules, so that expanding them needs little stack.
const MAX_TERMINAL_DEPTH: usize = 16;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r#"\A(?:\s+|#.*|::=|[\w-]+|"(?:[^"\\]|\\.)*"|\[(?:[^\]\\]|\\.)*\]|\{[\d,\s]+\}|[()|*+?.])"#,
    )
    .expect("the pattern is fixed")
});

pub fn is_gbnf(text: &str) -> bool {
    let first = text
        .lines()
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with('#'))
        .unwrap_or_default();
    first
        .trim_start_matches(is_name_char)
        .trim_start()
        .starts_with("::=")
        || text.contains("root ::=")
}

fn is_name_char(character: char) -> bool {
    character.is_alphanumeric() || character == '_' || character == '-'
}

struct GbnfRule<'a> {
    name: &'a str,
    /// The tokens of its right side.
    body: Vec<&'a str>,
}

impl<'a> GbnfRule<'a> {
    fn references(&self) -> impl Iterator<Item = &'a str> {
        self.body
            .iter()
            .copied()
            .filter(|token| token.starts_with(is_name_char))
    }
}

pub fn to_lark(text: &str) -> Result<String> {
    let rules = parse_rules(text)?;
    let terminals = find_terminals(&rules);
    let mut lark_names = HashMap::new();
    for (index, rule) in rules.iter().enumerate() {
        // Lark's terminals are in upper case.
        let prefix = if terminals.contains(rule.name) {
            "R"
        } else {
            "r"
        };
        lark_names.insert(rule.name, format!("{prefix}{index}"));
    }
    for name in rules.iter().flat_map(GbnfRule::references).chain(["root"]) {
        if !lark_names.contains_key(name) {
            bail!("bad-grammar", "the rule {name:.80} is not defined");
        }
    }
    let mut lark = format!("start: {}\n", lark_names["root"]);
    for rule in &rules {
        let mut body = Vec::new();
        for token in &rule.body {
            body.push(convert_token(token, &lark_names)?);
        }
        lark += &format!("{}: {}\n", lark_names[rule.name], body.join(" "));
    }
    Ok(lark)
}

/// The rules that are not recursive. Each is a regular expression, which matches far faster as one
/// terminal.
fn find_terminals<'a>(rules: &[GbnfRule<'a>]) -> HashSet<&'a str> {
    let mut terminals = HashSet::new();
    for _ in 0..MAX_TERMINAL_DEPTH {
        terminals = rules
            .iter()
            .filter(|rule| rule.references().all(|name| terminals.contains(name)))
            .map(|rule| rule.name)
            .collect();
    }
    terminals
}

fn convert_token(token: &str, lark_names: &HashMap<&str, String>) -> Result<String> {
    let contents = || unescape(&token[1..token.len() - 1]);
    Ok(match token.chars().next() {
        Some('"') => {
            let text: String = contents()?
                .iter()
                .map(|character| character.value)
                .collect();
            literal(&text)
        }
        Some('[') => {
            let mut class = String::new();
            for Character { value, is_escaped } in contents()? {
                match value {
                    '^' | '-' if !is_escaped => class.push(value),
                    _ => class += &format!(r"\x{{{:x}}}", u32::from(value)),
                }
            }
            format!("/[{class}]/")
        }
        Some('.') => "/(?s:.)/".into(),
        _ => lark_names.get(token).map_or(token, String::as_str).into(),
    })
}

fn parse_rules(text: &str) -> Result<Vec<GbnfRule<'_>>> {
    let mut rest = text;
    let mut rules = Vec::<GbnfRule>::new();
    let mut before_first_rule = Vec::new();
    while !rest.is_empty() {
        let malformed = || {
            let excerpt: String = rest.chars().take(24).collect();
            error!("bad-grammar", "it cannot be read as GBNF at {excerpt:?}")
        };
        let token = TOKEN.find(rest).ok_or_else(malformed)?.as_str();
        let body = rules
            .last_mut()
            .map_or(&mut before_first_rule, |rule| &mut rule.body);
        if token == "::=" {
            // The token before this is the next rule's name.
            let name = body
                .pop()
                .filter(|name| name.starts_with(is_name_char) && before_first_rule.is_empty())
                .ok_or_else(malformed)?;
            rules.push(GbnfRule {
                name,
                body: Vec::new(),
            });
        } else if !token.starts_with(|first: char| first.is_whitespace() || first == '#') {
            body.push(token);
        }
        rest = &rest[token.len()..];
    }
    Ok(rules)
}

struct Character {
    value: char,
    is_escaped: bool,
}

/// The characters of a string or of a character class.
fn unescape(text: &str) -> Result<Vec<Character>> {
    let mut rest = text.chars();
    let mut characters = Vec::new();
    while let Some(next) = rest.next() {
        let escaped = if next == '\\' { rest.next() } else { None };
        let mut hex = |len| {
            let digits: String = rest.by_ref().take(len).collect();
            let code = u32::from_str_radix(&digits, 16)
                .ok()
                .and_then(char::from_u32);
            code.ok_or_else(|| {
                error!(
                    "bad-grammar",
                    "{text:.80} has an escape that is no character"
                )
            })
        };
        let value = match escaped {
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('x') => hex(2)?,
            Some('u') => hex(4)?,
            Some('U') => hex(8)?,
            other => other.unwrap_or(next),
        };
        characters.push(Character {
            value,
            is_escaped: escaped.is_some(),
        });
    }
    Ok(characters)
}
