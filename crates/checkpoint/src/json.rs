//! Parses JSON as Python writes it, with a limit on its size.

use std::fmt;

use ops::{bail, error};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

const RAW_VALUE_KEY: &str = "$serde_json::private::RawValue";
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

/// Parses JSON that has at most the values that [`count_json_values`] finds.
///
/// serde_json reads the string under one private key as more JSON, so that key is refused.
pub fn parse_counted_json(text: &str) -> serde_json::Result<Value> {
    // The key may also be spelled with escapes, which ASCII has no other need of.
    let has_escaped_ascii = text
        .match_indices("\\u00")
        .any(|(start, _)| matches!(text.as_bytes().get(start + 4), Some(b'2'..=b'7')));
    if has_escaped_ascii || text.contains(RAW_VALUE_KEY) {
        serde_json::from_str::<CheckedKeys>(text)?;
    }
    serde_json::from_str(text)
}

/// Any JSON that does not have [`RAW_VALUE_KEY`].
struct CheckedKeys;

impl<'de> Deserialize<'de> for CheckedKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($($value:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for CheckedKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON value")
    }

    accept! { visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64) }
    accept! { visit_str(&str) }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, Self)) = entries.next_entry::<String, Self>()? {
            if key == RAW_VALUE_KEY {
                return Err(A::Error::custom(format_args!("the key {key} is reserved")));
            }
        }
        Ok(self)
    }
}

/// Reads `Infinity` as the largest number, and `NaN` as null.
pub fn parse_json(name: &str, text: &str) -> ops::Result<Value> {
    if count_json_values(text.as_bytes()) > MAX_VALUES {
        bail!(
            "bad-json",
            "{name} has more than the limit of {MAX_VALUES} values; check that it is the right \
             file"
        );
    }
    parse_counted_json(text)
        .or_else(|_| parse_counted_json(&replace_python_constants(text)))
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
