//! Jinja's filters, tests and globals that MiniJinja lacks, or has in another form.

use minijinja::value::{Kwargs, Rest, Value, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, filters as builtin};
use minijinja_contrib::{filters as contrib, globals};

use super::arguments::{self, bind};
use super::{BYTES_PER_FUEL, ensure_fuel, format, json, repr, strings};

type Args = Rest<ValueOrKwargs>;

pub fn register(environment: &mut Environment) {
    environment.add_filter("tojson", json::to_json);
    environment.add_filter("modulo", format::modulo);
    environment.add_filter("string", string);
    environment.add_filter("join", join);
    environment.add_filter("int", int);
    environment.add_filter("float", float);
    environment.add_filter("striptags", contrib::striptags);
    environment.add_filter("filesizeformat", contrib::filesizeformat);
    for name in ["default", "d"] {
        environment.add_filter(name, default);
    }
    register_text_filters(environment);
    register_positional_arguments(environment);

    // Python cannot iterate over None.
    environment.add_test("iterable", |value: &Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    // Whatever has a length and items, as strings and dicts do.
    environment.add_test("sequence", |value: &Value| {
        value.is_undefined() || value.kind() == ValueKind::String || value.len().is_some()
    });
    environment.add_test("callable", |value: &Value| value.kind() == ValueKind::Plain);

    environment.add_function("joiner", globals::joiner);
    environment.add_function("cycler", |items: Rest<Value>| globals::cycler(items.0));
    environment.add_function("dict", dict);
}

/// Each takes the `str` of any value.
fn register_text_filters(environment: &mut Environment) {
    type TextFilter = fn(&State, &str, &[Value]) -> Result<Value, Error>;
    let filters: [(&str, TextFilter); 9] = [
        ("trim", |_, text, args| {
            Ok(strings::strip(text, "strip", args)?.into())
        }),
        ("center", |state, text, args| {
            Ok(strings::pad(state, text, "center", args)?.into())
        }),
        ("format", printf),
        ("indent", indent),
        ("wordwrap", wrap_words),
        ("escape", escape),
        ("e", escape),
        ("forceescape", escape),
        ("wordcount", |_, text, _| {
            let pieces = text.split(|character| !strings::is_word(character));
            Ok(pieces.filter(|piece| !piece.is_empty()).count().into())
        }),
    ];
    for (name, filter) in filters {
        environment.add_filter(name, move |state: &State, value: &Value, args: Args| {
            filter(state, &repr::str(state, value)?, &args.into_values())
        });
    }
}

/// MiniJinja takes these filters' arguments only by name.
fn register_positional_arguments(environment: &mut Environment) {
    let by_attribute = &["case_sensitive", "attribute"][..];
    let filters = [
        (
            "sort",
            Value::from_function(builtin::sort),
            &["reverse", "case_sensitive", "attribute"][..],
        ),
        (
            "dictsort",
            Value::from_function(builtin::dictsort),
            &["case_sensitive", "by", "reverse"],
        ),
        (
            "unique",
            Value::from_function(builtin::unique),
            by_attribute,
        ),
        ("min", Value::from_function(builtin::min), by_attribute),
        ("max", Value::from_function(builtin::max), by_attribute),
        (
            "truncate",
            Value::from_function(contrib::truncate),
            &["length", "killwords", "end", "leeway"],
        ),
    ];
    for (name, filter, parameters) in filters {
        environment.add_filter(name, move |state: &mut State, value: Value, args: Args| {
            let args = args.into_values();
            let (positional, named) = arguments::split(&args)?;
            if positional.len() > parameters.len() {
                return Err(ErrorKind::TooManyArguments.into());
            }
            let mut all: Vec<_> = parameters
                .iter()
                .copied()
                .zip(positional.to_vec())
                .collect();
            for name in named.args() {
                all.push((name, named.get(name)?));
            }
            state.consume_fuel(value.len().unwrap_or(0) as u64)?;
            filter.call(state, &[value, Kwargs::from_iter(all).into()])
        });
    }
}

fn string(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        _ => Ok(repr::str(state, value)?.as_ref().into()),
    }
}

fn join(state: &State, items: &Value, args: Args) -> Result<String, Error> {
    let [separator, attribute] = bind(&args.into_values(), ["d", "attribute"])?;
    let separator = separator.0.unwrap_or_default();
    let separator = repr::str(state, &separator)?;
    let path = attribute.given().map(Value::to_string);
    let mut out = String::new();
    for (index, item) in items.try_iter()?.checked().enumerate() {
        let mut item = item?;
        for key in path.iter().flat_map(|path| path.split('.')) {
            item = item.get_item(&key.parse::<i64>().map_or(key.into(), Value::from))?;
        }
        if index > 0 {
            out.push_str(&separator);
        }
        out.push_str(&repr::str(state, &item)?);
        state.consume_fuel(1)?;
        ensure_fuel(state, out.len())?;
    }
    Ok(out)
}

fn default(value: Value, args: Args) -> Result<Value, Error> {
    let [default, replaces_false] = bind(&args.into_values(), ["default_value", "boolean"])?;
    if value.is_undefined() || replaces_false.is_true() && !value.is_true() {
        return Ok(default.0.unwrap_or("".into()));
    }
    Ok(value)
}

fn int(state: &mut State, value: Value, args: Args) -> Result<Value, Error> {
    let [default, base] = bind(&args.into_values(), ["default", "base"])?;
    let args = [
        value,
        default.0.unwrap_or(0.into()),
        base.0.unwrap_or(10.into()),
    ];
    Value::from_function(builtin::int).call(state, &args)
}

fn float(state: &mut State, value: Value, args: Args) -> Result<Value, Error> {
    let [default] = bind(&args.into_values(), ["default"])?;
    Value::from_function(builtin::float).call(state, &[value, default.0.unwrap_or(0.0.into())])
}

fn printf(state: &State, template: &str, args: &[Value]) -> Result<Value, Error> {
    let (positional, named) = format::split_arguments(args)?;
    format::printf(state, template, positional, &named).map(Value::from)
}

fn indent(state: &State, text: &str, args: &[Value]) -> Result<Value, Error> {
    let [width, indents_first, indents_blank] = bind(args, ["width", "first", "blank"])?;
    let indentation = match width.given().and_then(Value::as_str) {
        Some(indentation) => indentation.into(),
        None => strings::pad(state, "", "ljust", &[width.size_or(4)?.into()])?,
    };
    let mut out = String::new();
    // The added line break keeps a final empty line.
    for (index, line) in strings::lines(&format!("{text}\n"), false).enumerate() {
        let is_indented = if index == 0 {
            indents_first.is_true()
        } else {
            out.push('\n');
            indents_blank.is_true() || !line.is_empty()
        };
        if is_indented {
            out.push_str(&indentation);
        }
        out.push_str(line);
        ensure_fuel(state, out.len())?;
    }
    Ok(out.into())
}

/// Fills each line greedily, as Python does. It does not break at hyphens.
fn wrap_words(state: &State, text: &str, args: &[Value]) -> Result<Value, Error> {
    let [width, breaks_words, separator] = bind(args, ["width", "break_long_words", "wrapstring"])?;
    let width = width.size_or(79)?.max(1);
    let breaks_words = breaks_words.given().is_none_or(Value::is_true);
    let separator = separator.optional_text()?.unwrap_or("\n");
    let mut out = String::new();
    for (index, line) in strings::lines(text, false).enumerate() {
        let mut rest = line.trim_end();
        if index > 0 {
            out.push_str(separator);
        }
        while let Some((limit, _)) = rest.char_indices().nth(width) {
            let word_start = rest[..limit].rfind(' ').map_or(0, |space| space + 1);
            let word = rest[word_start..].split(' ').next().unwrap_or_default();
            let is_long = word.chars().nth(width).is_some();
            let end = match word_start + word.len() {
                word_end if word_end == limit || is_long && breaks_words => limit,
                word_end if word_start == 0 => word_end,
                _ => word_start,
            };
            if end == rest.len() {
                break;
            }
            out.extend([rest[..end].trim_end(), separator]);
            state.consume_fuel(1 + ((word.len() + separator.len()) / BYTES_PER_FUEL) as u64)?;
            rest = rest[end..].trim_start();
        }
        out.push_str(rest);
        ensure_fuel(state, out.len())?;
    }
    Ok(out.into())
}

fn escape(_: &State, text: &str, _: &[Value]) -> Result<Value, Error> {
    let entities = [
        ("&", "&amp;"),
        ("<", "&lt;"),
        (">", "&gt;"),
        ("'", "&#39;"),
        ("\"", "&#34;"),
    ];
    let replace = |text: String, (character, entity)| text.replace(character, entity);
    Ok(entities.into_iter().fold(text.into(), replace).into())
}

/// MiniJinja's takes no list of pairs.
fn dict(state: &State, args: Args) -> Result<Value, Error> {
    let mut pairs = Vec::new();
    for source in args.into_values() {
        for item in source.try_iter()? {
            state.consume_fuel(1)?;
            pairs.push(match source.kind() {
                ValueKind::Map => (item.clone(), source.get_item(&item)?),
                _ => (item.get_item_by_index(0)?, item.get_item_by_index(1)?),
            });
        }
    }
    Ok(Value::from_pairs(pairs))
}
