//! Matches module names against a config's patterns: paths, wildcards and regular expressions.

use std::cell::RefCell;
use std::collections::HashMap;

use aho_corasick::AhoCorasick;
use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};

thread_local! {
    /// An MoE model matches each pattern against many thousands of modules.
    static COMPILED: RefCell<HashMap<String, Option<Regex>>> = RefCell::default();
}

/// As Python's `re.match`. Returns `None` if the expression does not compile, as with a lookahead.
pub fn regex_matches(expression: &str, module: &str) -> Option<bool> {
    COMPILED.with_borrow_mut(|compiled| {
        if !compiled.contains_key(expression) {
            let regex = RegexBuilder::new(&anchored(expression))
                .unicode(false)
                .build();
            compiled.insert(expression.into(), regex.ok());
        }
        Some(compiled[expression].as_ref()?.is_match(module.as_bytes()))
    })
}

fn anchored(expression: &str) -> String {
    format!("^(?:{})", expression.replace(r"\Z", r"\z"))
}

/// Patterns for [`matches_module`]. Configs list hundreds, so each is tried only on the modules
/// whose names contain its text.
#[derive(Default)]
pub struct Patterns {
    regexes: Option<RegexSet>,
    /// Finds the text of each of `indexed`.
    texts: Option<AhoCorasick>,
    indexed: Vec<String>,
    /// Those that are tried on every module.
    rest: Vec<String>,
}

impl Patterns {
    pub fn new<'a>(patterns: impl Iterator<Item = &'a str>) -> Self {
        let (regexes, others): (Vec<_>, Vec<_>) =
            patterns.partition(|pattern| pattern.starts_with("re:"));
        let (without_text, with_text): (Vec<_>, Vec<_>) = others
            .into_iter()
            .partition(|pattern| required_text(pattern).is_empty());
        let owned = |patterns: &[&str]| Vec::from_iter(patterns.iter().map(|&text| text.into()));
        let mut set = Self {
            indexed: owned(&with_text),
            rest: owned(&without_text),
            ..Self::default()
        };
        if !regexes.is_empty() {
            let expressions = regexes.iter().map(|regex| anchored(&regex["re:".len()..]));
            match RegexSetBuilder::new(expressions).unicode(false).build() {
                Ok(regexes) => set.regexes = Some(regexes),
                Err(_) => set.rest.extend(owned(&regexes)),
            }
        }
        if !with_text.is_empty() {
            let texts = with_text.iter().map(|pattern| required_text(pattern));
            // Names are too short for a prefilter to pay.
            match AhoCorasick::builder().prefilter(false).build(texts) {
                Ok(texts) => set.texts = Some(texts),
                Err(_) => set.rest.append(&mut set.indexed),
            }
        }
        set
    }

    /// Whether any of them names the module.
    pub fn matches(&self, module: &str) -> bool {
        let found = self
            .texts
            .iter()
            .flat_map(|texts| texts.find_overlapping_iter(module));
        let candidates = found.map(|text| &self.indexed[text.pattern()]);
        let matches_regex = |regexes: &RegexSet| regexes.is_match(module.as_bytes());
        self.regexes.as_ref().is_some_and(matches_regex)
            || candidates
                .chain(&self.rest)
                .any(|pattern| matches_module(pattern, module))
    }
}

/// Text that is in the name of every module that a path or a wildcard pattern matches.
fn required_text(pattern: &str) -> &str {
    let pieces = short_name(pattern).split('*');
    pieces.max_by_key(|piece| piece.len()).unwrap_or_default()
}

/// A module's path without the prefixes that differ between libraries. A plan without weights
/// cannot know them.
pub fn short_name(mut module: &str) -> &str {
    while let Some(rest) = module
        .strip_prefix("model.")
        .or(module.strip_prefix("language_model."))
    {
        module = rest;
    }
    module
}

/// Whether a pattern names the module: by `re:` and a regular expression, with `*`, or by whole
/// parts of its path.
pub fn matches_module(pattern: &str, module: &str) -> bool {
    if let Some(expression) = pattern.strip_prefix("re:") {
        return regex_matches(expression, module) == Some(true);
    }
    let short = short_name(pattern);
    if pattern.contains('*') {
        return matches_wildcards(pattern, module) || matches_wildcards(short, short_name(module));
    }
    // `contains` is much quicker to rule a module out.
    module.contains(short)
        && module.match_indices(short).any(|(start, _)| {
            let before = &module[..start];
            let after = &module[start + short.len()..];
            // A pattern that starts at the model's root must not match a vision tower's layer of the
            // same number.
            let starts = if short == pattern {
                before.is_empty() || before.ends_with('.')
            } else {
                short_name(before).is_empty()
            };
            starts && (after.is_empty() || after.starts_with('.'))
        })
}

fn matches_wildcards(pattern: &str, module: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(mut rest) = pieces.next().and_then(|first| module.strip_prefix(first)) else {
        return false;
    };
    let last = pieces.next_back().unwrap_or_default();
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else {
            return false;
        };
        rest = after;
    }
    rest.ends_with(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_name_modules_under_any_wrapper() {
        let module = "model.layers.1.mlp.up_proj";
        for pattern in [
            "up_proj",
            "model.layers.1",
            "model.language_model.layers.1.mlp*",
            "*.mlp.*",
            "model.*",
            r"re:.*up_proj\Z",
        ] {
            assert!(matches_module(pattern, module), "{pattern}");
            for other in ["layer", "re:x", "re:(?!x)"] {
                let patterns = Patterns::new([other, pattern].into_iter());
                assert!(patterns.matches(module), "{other} {pattern}");
            }
        }
        for pattern in [
            "proj",
            "model.layers.10",
            "model.layers.1.self_attn*",
            "*.mlp",
            "model.mlp",
            "re:layers",
        ] {
            assert!(!matches_module(pattern, module), "{pattern}");
            assert!(!Patterns::new([pattern].into_iter()).matches(module));
        }
    }
}
