//! Matches module names against a config's patterns: paths, wildcards and regular expressions.

use std::cell::RefCell;
use std::collections::HashMap;

use regex_lite::Regex;

thread_local! {
    /// An MoE model matches each pattern against many thousands of modules.
    static COMPILED: RefCell<HashMap<String, Option<Regex>>> = RefCell::default();
}

/// As Python's `re.match`. Returns `None` if the expression does not compile, as with a lookahead.
pub fn regex_matches(expression: &str, module: &str) -> Option<bool> {
    COMPILED.with_borrow_mut(|compiled| {
        let compile = || Regex::new(&format!("^(?:{})", expression.replace(r"\Z", r"\z"))).ok();
        let regex = compiled
            .entry(expression.into())
            .or_insert_with(compile)
            .as_ref()?;
        Some(regex.is_match(module))
    })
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
    module.match_indices(short).any(|(start, _)| {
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
            r"re:.*up_proj\Z",
        ] {
            assert!(matches_module(pattern, module), "{pattern}");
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
        }
    }
}
