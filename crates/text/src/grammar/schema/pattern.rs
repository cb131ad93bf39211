//! Translates a schema's regular expressions, which are JavaScript's or Python's, into those that
//! llguidance takes, which have no lookahead.

use std::fmt::Write;
use std::sync::LazyLock;

use regex::Regex;
use regex_syntax::hir::{Hir, HirKind, Look};

use super::automaton;
use super::normalize::Refusal;

/// The parser knows no lookahead, so each becomes a group whose name starts with one of these.
const AHEAD: &str = "lookahead_positive_";
const NOT_AHEAD: &str = "lookahead_negative_";

/// For the formats of pydantic and zod that llguidance lacks, and for `uuid` as a key.
pub fn of_format(format: &str) -> Option<String> {
    let uuid = |version: &str, variant: &str| {
        let hex = "[0-9a-fA-F]";
        format!("^{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-{variant}{hex}{{3}}-{hex}{{12}}$")
    };
    match format {
        "uuid" => Some(uuid("[0-9a-fA-F]", "[0-9a-fA-F]")),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            Some(uuid(&format[4..], "[89abAB]"))
        }
        "base64" => Some("^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$".into()),
        _ => None,
    }
}

/// Patterns that a string matches all of, exactly if it matches this one.
pub fn conjuncts(pattern: &str) -> Result<Vec<String>, Refusal> {
    let (source, hir) = parse(pattern)?;
    if !has_lookahead(&hir) {
        return Ok(vec![source]);
    }
    // Lookaheads at the start are conditions of their own. An automaton for them all at once could
    // be far larger.
    let mut parts = Vec::new();
    match hir.kind() {
        HirKind::Concat(items) if items[0] == Hir::look(Look::Start) => {
            let anchored = |rest: &[Hir]| Hir::concat([&items[..1], rest].concat());
            let count = items[1..]
                .iter()
                .take_while(|item| lookahead(item).is_some())
                .count();
            for item in &items[1..=count] {
                parts.push(match lookahead(item) {
                    Some((true, inner)) => anchored(std::slice::from_ref(inner)),
                    _ => anchored(std::slice::from_ref(item)),
                });
            }
            parts.push(anchored(&items[count + 1..]));
        }
        _ => parts.push(hir),
    }
    let write = |part: Hir| {
        if has_lookahead(&part) {
            automaton::to_pattern(&[part])
        } else {
            Ok(part.to_string())
        }
    };
    parts.into_iter().map(write).collect()
}

/// One pattern for the strings that match all of these.
pub fn intersection(patterns: &[String]) -> Result<String, Refusal> {
    let parsed = patterns.iter().map(|pattern| parse(pattern));
    let (mut sources, hirs): (Vec<_>, Vec<_>) = parsed.collect::<Result<_, _>>()?;
    if hirs.len() <= 1 && !hirs.iter().any(has_lookahead) {
        return Ok(sources.pop().unwrap_or_default());
    }
    automaton::to_pattern(&hirs)
}

/// Whether it is positive, and what it looks for.
pub fn lookahead(hir: &Hir) -> Option<(bool, &Hir)> {
    let HirKind::Capture(group) = hir.kind() else {
        return None;
    };
    let name = group.name.as_deref()?;
    let is_positive = name.starts_with(AHEAD);
    (is_positive || name.starts_with(NOT_AHEAD)).then_some((is_positive, &group.sub))
}

pub fn has_lookahead(hir: &Hir) -> bool {
    lookahead(hir).is_some() || hir.kind().subs().iter().any(has_lookahead)
}

fn parse(pattern: &str) -> Result<(String, Hir), Refusal> {
    let source = translate(pattern)?;
    let hir =
        regex_syntax::parse(&llguidance::regex_to_lark(&source, "dw")).map_err(
            |error| match error {
                regex_syntax::Error::Parse(error) => error.kind().to_string(),
                regex_syntax::Error::Translate(error) => error.kind().to_string(),
                error => error.to_string(),
            },
        )?;
    let anchors = hir
        .properties()
        .look_set()
        .remove(Look::Start)
        .remove(Look::End);
    if !anchors.is_empty() {
        return Err("it has a word boundary or a line anchor".into());
    }
    Ok((source, hir))
}

/// Respells what JavaScript and Python write differently from Rust.
fn translate(pattern: &str) -> Result<String, Refusal> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        let tokens = [
            r"\\[pPux]\{[^}]*\}|\\.",
            r"\(\?<?[=!]",
            r"\[:\^?[a-z]+:\]|\[\^?\]?",
            r"\{[0-9]+,?[0-9]*\}|.",
        ];
        Regex::new(&format!("(?s){}", tokens.join("|"))).expect("the pattern is fixed")
    });
    let mut out = String::new();
    let mut is_in_class = false;
    for token in TOKEN.find_iter(pattern) {
        let text = token.as_str();
        let replacement = match (text, is_in_class) {
            (r"\<" | r"\>", _) => &text[1..],
            (r"\0", _) => r"\x00",
            (r"\b", true) => r"\x08",
            (r"\Z", false) => r"\z",
            ("{" | "}", false) | ("&" | "~", true) => &format!("\\{text}"),
            ("[" | "[^" | "[]" | "[^]", true) => {
                is_in_class = !text.ends_with(']');
                &format!("\\{text}")
            }
            ("[^]", false) => "(?s:.)",
            // A `]` that opens a class is itself.
            ("[" | "[^" | "[]", false) | ("]", true) => {
                is_in_class = !is_in_class;
                text
            }
            ("(?<=" | "(?<!", false) => return Err("it has a lookbehind".into()),
            ("(?=" | "(?!", false) => {
                let name = if text == "(?=" { AHEAD } else { NOT_AHEAD };
                _ = write!(out, "(?<{name}{}>", token.start());
                continue;
            }
            _ => text,
        };
        out.push_str(replacement);
    }
    Ok(out)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the pattern, in either translation, matches just the strings that `is_match` picks.
    fn check(pattern: &str, alphabet: &str, is_match: impl Fn(&str) -> bool) {
        let one = vec![intersection(&[pattern.into()]).unwrap()];
        let mut texts = vec![String::new()];
        for index in 0..1000 {
            let longer: Vec<_> = alphabet
                .chars()
                .map(|next| format!("{}{next}", texts[index]))
                .collect();
            texts.extend(longer);
        }
        for patterns in [one, conjuncts(pattern).unwrap()] {
            let regexes: Vec<_> = patterns
                .iter()
                .map(|plain| Regex::new(plain).unwrap())
                .collect();
            for text in &texts {
                let matches = regexes.iter().all(|regex| regex.is_match(text));
                assert_eq!(matches, is_match(text), "{pattern} on {text:?}");
            }
        }
    }

    #[test]
    fn a_pattern_with_lookaheads_keeps_its_meaning() {
        check(r"^(?=.*é)(?!.*\.\.).{2,4}$", "aé.", |text| {
            text.contains('é') && !text.contains("..") && (2..=4).contains(&text.chars().count())
        });
        check("a(?!b)", "abc", |text| {
            text.replace("ab", "").len() > text.replace("ab", "").replace('a', "").len()
        });
        check(
            r"^(?!^[-.]*$)-?(?:\d{0,2}$|(?=.{1,4}$)\d*\.\d*$)",
            "1.-",
            |text| {
                let digits = text.strip_prefix('-').unwrap_or(text);
                let limit = if digits.contains('.') { 4 } else { 2 };
                text.parse::<f64>().is_ok() && digits.len() <= limit
            },
        );
    }

    #[test]
    fn javascripts_spellings_are_read() {
        check(r"^{[[a&&]}[^]\<$", "{[}<", |text| {
            text.len() == 5 && text.starts_with("{[}") && text.ends_with('<')
        });
    }
}
