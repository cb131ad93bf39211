//! Rewrites GBNF, the grammar syntax of llama.cpp and of vLLM's examples, as Lark.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use ops::{Result, bail, error};
use regex::Regex;

use super::literal;

/// Longer chains of rules stay rules, so that expanding them needs little stack.
const MOST_LEXEME_DEPTH: usize = 16;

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
        .trim_start_matches(is_in_name)
        .trim_start()
        .starts_with("::=")
        || text.contains("root ::=")
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_' || letter == '-'
}

pub fn to_lark(text: &str) -> Result<String> {
    let rules = rules(text)?;
    let numbers: HashMap<&str, usize> = rules
        .iter()
        .enumerate()
        .map(|(number, (name, _))| (*name, number))
        .collect();
    let uses = |body: &[&'_ str]| {
        body.iter()
            .filter(|token| token.starts_with(is_in_name))
            .map(|&name| name.to_owned())
            .collect::<Vec<_>>()
    };
    let mut used = rules
        .iter()
        .flat_map(|(_, body)| uses(body))
        .chain(["root".into()]);
    if let Some(name) = used.find(|name| !numbers.contains_key(name.as_str())) {
        bail!("bad-grammar", "the rule {name:.80} is not defined");
    }
    // A rule that does not recur is a regular expression, which is matched far faster as one
    // lexeme.
    let mut lexemes = HashSet::new();
    for _ in 0..MOST_LEXEME_DEPTH {
        let ready = rules.iter().filter(|(_, body)| {
            body.iter()
                .all(|token| !token.starts_with(is_in_name) || lexemes.contains(token))
        });
        lexemes = ready.map(|(name, _)| *name).collect();
    }
    let spell = |token: &str| -> Result<String> {
        Ok(match token.chars().next() {
            Some('"') => literal(
                &letters(&token[1..token.len() - 1])?
                    .into_iter()
                    .map(|(letter, _)| letter)
                    .collect::<String>(),
            ),
            Some('[') => {
                let spell = |(letter, is_escaped): (char, bool)| match letter {
                    '^' | '-' if !is_escaped => letter.to_string(),
                    _ => format!(r"\x{{{:x}}}", u32::from(letter)),
                };
                format!(
                    "/[{}]/",
                    letters(&token[1..token.len() - 1])?
                        .into_iter()
                        .map(spell)
                        .collect::<String>()
                )
            }
            Some('.') => "/(?s:.)/".into(),
            _ => numbers.get(token).map_or(token.into(), |number| {
                format!(
                    "{}{number}",
                    if lexemes.contains(token) { "R" } else { "r" }
                )
            }),
        })
    };
    let mut lark = format!("start: {}\n", spell("root")?);
    for (name, body) in &rules {
        lark += &format!(
            "{}: {}\n",
            spell(name)?,
            body.iter()
                .map(|token| spell(token))
                .collect::<Result<Vec<_>>>()?
                .join(" ")
        );
    }
    Ok(lark)
}

/// Each rule's name, and the tokens of its right side.
fn rules(text: &str) -> Result<Vec<(&str, Vec<&str>)>> {
    let mut rest = text;
    let mut rules = Vec::<(&str, Vec<&str>)>::new();
    let mut before = Vec::new();
    while !rest.is_empty() {
        let malformed = || {
            error!(
                "bad-grammar",
                "it cannot be read as GBNF at {:?}",
                rest.chars().take(24).collect::<String>()
            )
        };
        let token = TOKEN.find(rest).ok_or_else(malformed)?.as_str();
        let body = rules.last_mut().map_or(&mut before, |(_, body)| body);
        if token == "::=" {
            let name = body
                .pop()
                .filter(|name| name.starts_with(is_in_name) && before.is_empty())
                .ok_or_else(malformed)?;
            rules.push((name, Vec::new()));
        } else if !token.starts_with(|first: char| first.is_whitespace() || first == '#') {
            body.push(token);
        }
        rest = &rest[token.len()..];
    }
    Ok(rules)
}

/// The characters of a string or a class, and whether each was escaped.
fn letters(text: &str) -> Result<Vec<(char, bool)>> {
    let mut rest = text.chars();
    let mut letters = Vec::new();
    while let Some(letter) = rest.next() {
        let escaped = (letter == '\\').then(|| rest.next()).flatten();
        let mut code = |digits| {
            let code = u32::from_str_radix(&rest.by_ref().take(digits).collect::<String>(), 16)
                .ok()
                .and_then(char::from_u32);
            code.ok_or_else(|| {
                error!(
                    "bad-grammar",
                    "{text:.80} has an escape that is no character"
                )
            })
        };
        let meant = match escaped {
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('x') => code(2)?,
            Some('u') => code(4)?,
            Some('U') => code(8)?,
            other => other.unwrap_or(letter),
        };
        letters.push((meant, escaped.is_some()));
    }
    Ok(letters)
}
