//! Parses JSON as Python writes it, with a limit on its size.

use ops::{Result, bail, error};
use serde_json::Value;

const MAX_VALUES: usize = 2_000_000;
/// Python's constants that JSON lacks, and what they are read as.
const PYTHON_CONSTANTS: [(&str, &str); 2] = [("Infinity", "1.0e308 "), ("NaN", "null")];

/// Estimates the number of values from commas and opening brackets. A parsed value takes about a
/// hundred bytes.
pub fn count_json_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut strings = StringTracker::default();
    for &byte in json {
        strings.advance(byte.into());
        if !strings.in_string && matches!(byte, b',' | b'[' | b'{') {
            count += 1;
        }
    }
    count
}

/// Reads `Infinity` as the largest number, and `NaN` as null.
pub fn parse_json(name: &str, text: &str) -> Result<Value> {
    if count_json_values(text.as_bytes()) > MAX_VALUES {
        bail!(
            "bad-json",
            "{name} has more than the limit of {MAX_VALUES} values; check that it is the right \
             file"
        );
    }
    serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&replace_python_constants(text)))
        .map_err(|cause| {
            error!(
                "bad-json",
                "{name} is not valid JSON ({cause}); mend it, or download it again"
            )
        })
}

fn replace_python_constants(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let mut rest = text;
    let mut strings = StringTracker::default();
    while let Some(next) = rest.chars().next() {
        if !strings.in_string
            && let Some((constant, replacement)) = PYTHON_CONSTANTS
                .into_iter()
                .find(|(constant, _)| rest.starts_with(constant))
        {
            json.push_str(replacement);
            rest = &rest[constant.len()..];
            continue;
        }
        strings.advance(next);
        json.push(next);
        rest = &rest[next.len_utf8()..];
    }
    json
}

/// Tracks whether a scan of JSON text is inside a string.
#[derive(Default)]
struct StringTracker {
    in_string: bool,
    escaped: bool,
}

impl StringTracker {
    fn advance(&mut self, next: char) {
        if next == '"' && !self.escaped {
            self.in_string = !self.in_string;
        }
        self.escaped = self.in_string && next == '\\' && !self.escaped;
    }
}
