//! Python's `%` operator and `str.format`. MiniJinja pads and rounds, and this converts each
//! argument first.

use std::sync::LazyLock;

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{Value, ValueKind};
use minijinja::{Error, State};
use regex::{Captures, Regex};

use super::{arguments, ensure_fuel, failure, repr};

/// `left % right`.
pub fn modulo(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    let Some(template) = left.as_str() else {
        return remainder(left, right);
    };
    let positional = if right.is_tuple() {
        right.try_iter()?.collect()
    } else {
        vec![right.clone()]
    };
    printf(state, template, &positional, right).map(Value::from)
}

/// It has the divisor's sign.
fn remainder(left: &Value, right: &Value) -> Result<Value, Error> {
    if !right.is_true() {
        return Err(failure("modulo by zero"));
    }
    if left.is_integer() && right.is_integer() {
        let divisor = i128::try_from(right.clone())?;
        let rest = i128::try_from(left.clone())?.wrapping_rem(divisor);
        let wraps = rest != 0 && (rest < 0) != (divisor < 0);
        return Ok(Value::from(if wraps { rest + divisor } else { rest }));
    }
    let divisor = f64::try_from(right.clone())?;
    let rest = f64::try_from(left.clone())? % divisor;
    let wraps = rest != 0.0 && (rest < 0.0) != (divisor < 0.0);
    Ok(Value::from(if wraps { rest + divisor } else { rest }))
}

pub fn printf(
    state: &State,
    template: &str,
    positional: &[Value],
    named: &Value,
) -> Result<String, Error> {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"%(?:\(([^)]*)\))?([-#0-9 +.]*)([a-zA-Z%])").expect("the pattern is fixed")
    });
    let mut positional = positional.iter();
    replace_fields(state, &FIELD, template, |field| {
        let value = match (field.get(1), &field[3]) {
            (_, "%") => return Ok("%".into()),
            (Some(name), _) => named.get_attr(name.as_str())?,
            (None, _) => positional.next().ok_or_else(too_few)?.clone(),
        };
        let (value, conversion) = match (&field[3], repr::as_float(&value)) {
            ("s", _) => (repr::str(state, &value)?.as_ref().into(), "s"),
            ("r", _) => (repr::repr(state, &value)?.into(), "s"),
            ("d" | "i", Some(number)) => (Value::from(number as i128), "d"),
            (conversion, _) => (value, conversion),
        };
        ensure_width(state, &field[2])?;
        let specifier = format!("%{}{conversion}", &field[2]);
        format(FormatStyle::Printf, &specifier, &[value])
    })
}

/// `template.format(*positional, **named)`.
pub fn braces(
    state: &State,
    template: &str,
    positional: &[Value],
    named: &Value,
) -> Result<String, Error> {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\{\{|\}\}|\{([^{}!:.\[]*)([^{}!:]*)(![rs]|)(:[^{}]*|)\}")
            .expect("the pattern is fixed")
    });
    let mut automatic = positional.iter();
    replace_fields(state, &FIELD, template, |field| {
        let Some(name) = field.get(1).map(|name| name.as_str()) else {
            return Ok(field[0][..1].into());
        };
        let value = match name.parse::<usize>() {
            Ok(index) => positional.get(index).cloned(),
            Err(_) if name.is_empty() => automatic.next().cloned(),
            Err(_) => Some(named.get_attr(name)?),
        };
        let mut value = value.ok_or_else(too_few)?;
        for key in field[2]
            .split(['.', '[', ']'])
            .filter(|key| !key.is_empty())
        {
            value = value.get_item(&key.parse::<i64>().map_or(key.into(), Value::from))?;
        }
        let is_scalar = matches!(value.kind(), ValueKind::Number | ValueKind::Bool);
        let value = match (&field[3], &field[4]) {
            ("!r", _) => repr::repr(state, &value)?.into(),
            ("", options) if is_scalar && !options.is_empty() => value,
            _ => repr::str(state, &value)?.as_ref().into(),
        };
        ensure_width(state, &field[4])?;
        format(
            FormatStyle::StrFormat,
            &format!("{{{}}}", &field[4]),
            &[value],
        )
    })
}

/// A call's arguments, as [`printf`] and [`braces`] take them.
pub fn split_arguments(args: &[Value]) -> Result<(&[Value], Value), Error> {
    let (positional, named) = arguments::split(args)?;
    Ok((positional, named.into()))
}

fn replace_fields(
    state: &State,
    pattern: &Regex,
    template: &str,
    mut write: impl FnMut(&Captures) -> Result<String, Error>,
) -> Result<String, Error> {
    let mut out = String::new();
    let mut end = 0;
    for field in pattern.captures_iter(template) {
        let range = field.get_match().range();
        state.consume_fuel(1)?;
        out.push_str(&template[end..range.start]);
        out.push_str(&write(&field)?);
        ensure_fuel(state, out.len())?;
        end = range.end;
    }
    Ok(out + &template[end..])
}

fn ensure_width(state: &State, options: &str) -> Result<(), Error> {
    let numbers = options.split(|character: char| !character.is_ascii_digit());
    let widest = numbers.filter_map(|digits| digits.parse().ok()).max();
    ensure_fuel(state, widest.unwrap_or(0))
}

fn too_few() -> Error {
    failure("a format string has more fields than arguments")
}
