//! Python's `str` and `repr`.

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::LazyLock;

use minijinja::value::{Value, ValueKind};
use minijinja::{Error, State};
use regex::Regex;

use super::{ensure_fuel, failure};

/// Deeper than any request. A namespace can hold itself.
const MAX_DEPTH: usize = 200;

pub fn str<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        None if value.is_undefined() => Ok("".into()),
        None => repr(state, value).map(Cow::from),
    }
}

pub fn repr(state: &State, value: &Value) -> Result<String, Error> {
    let mut out = String::new();
    write(state, value, 0, &mut out)?;
    Ok(out)
}

/// Stops a value that is too deep or too large to write.
pub fn check_limits(state: &State, depth: usize, out: &str) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(failure("a value is nested too deeply to be written"));
    }
    ensure_fuel(state, out.len())
}

fn write(state: &State, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
    check_limits(state, depth, out)?;
    let brackets = match value.kind() {
        ValueKind::Map => ["{", "}"],
        ValueKind::Seq if value.is_tuple() && value.len() == Some(1) => ["(", ",)"],
        ValueKind::Seq if value.is_tuple() => ["(", ")"],
        ValueKind::Seq | ValueKind::Iterable => ["[", "]"],
        _ => return Ok(write_scalar(value, out)?),
    };
    out.push_str(brackets[0]);
    for (index, item) in value.try_iter()?.enumerate() {
        if index > 0 {
            out.push_str(", ");
        }
        write(state, &item, depth + 1, out)?;
        if value.kind() == ValueKind::Map {
            out.push_str(": ");
            write(state, &value.get_item(&item)?, depth + 1, out)?;
        }
    }
    out.push_str(brackets[1]);
    Ok(())
}

fn write_scalar(value: &Value, out: &mut String) -> std::fmt::Result {
    match (value.as_str(), as_float(value)) {
        (Some(text), _) => write_quoted(text, out),
        (_, Some(number)) => out.write_str(&float(number)),
        _ if value.is_undefined() => out.write_str("Undefined"),
        _ => write!(out, "{value}"),
    }
}

fn write_quoted(text: &str, out: &mut String) -> std::fmt::Result {
    let quote = if text.contains('\'') && !text.contains('"') {
        '"'
    } else {
        '\''
    };
    out.push(quote);
    for character in text.chars() {
        match (character, u32::from(character)) {
            ('\\' | '\n' | '\r' | '\t', _) => out.extend(character.escape_default()),
            _ if character == quote => out.extend(['\\', quote]),
            _ if is_printable(character) => out.push(character),
            (_, code @ ..0x100) => write!(out, "\\x{code:02x}")?,
            (_, code @ ..0x10000) => write!(out, "\\u{code:04x}")?,
            (_, code) => write!(out, "\\U{code:08x}")?,
        }
    }
    out.write_char(quote)
}

pub fn is_printable(character: char) -> bool {
    static INVISIBLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}]").expect("the pattern is fixed"));
    if character.is_ascii() {
        !character.is_ascii_control()
    } else {
        !INVISIBLE.is_match(character.encode_utf8(&mut [0; 4]))
    }
}

/// `None` for an integer.
pub fn as_float(value: &Value) -> Option<f64> {
    let is_float = value.is_number() && !value.is_integer();
    is_float.then(|| value.clone().try_into().ok())?
}

pub fn float(number: f64) -> String {
    // Rust picks the same digits and the same notation, but writes a bare exponent.
    let text = format!("{number:?}").to_lowercase();
    let Some((digits, exponent)) = text.split_once('e') else {
        return text;
    };
    match exponent.strip_prefix('-') {
        Some(exponent) => format!("{digits}e-{exponent:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}
