//! Reads numbers and booleans as leniently as pydantic does, which vLLM's clients have come to
//! rely on.

use serde_json::Value;

/// Up to about here, an f64 holds every integer.
const MAX_EXACT_INTEGER: f64 = 9e15;
const TRUE_WORDS: [&str; 6] = ["true", "t", "yes", "y", "on", "1"];
const FALSE_WORDS: [&str; 6] = ["false", "f", "no", "n", "off", "0"];

/// A finite number, its text, or a boolean.
pub fn as_number(value: &Value) -> Option<f64> {
    match value {
        Value::String(text) => text.trim().parse().ok().filter(|x: &f64| x.is_finite()),
        Value::Bool(flag) => Some(u8::from(*flag).into()),
        other => other.as_f64(),
    }
}

/// Any such number without a fraction, so `2.0` and `"2"` too.
pub fn as_integer(value: &Value) -> Option<i64> {
    let exact = match value {
        Value::String(text) => text.trim().parse().ok(),
        other => other.as_i64(),
    };
    exact.or_else(|| {
        let number = as_number(value)?;
        (number.fract() == 0.0 && number.abs() < MAX_EXACT_INTEGER).then_some(number as i64)
    })
}

/// A boolean, 0 or 1, or a word such as `"true"` or `"No"`.
pub fn as_bool(value: &Value) -> Option<bool> {
    if let Value::String(text) = value {
        let is_one_of = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
        let is_true = is_one_of(&TRUE_WORDS);
        return (is_true || is_one_of(&FALSE_WORDS)).then_some(is_true);
    }
    match as_integer(value)? {
        0 => Some(false),
        1 => Some(true),
        _ => None,
    }
}
