//! Jinja as transformers sets it up for chat templates.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, Value};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State};
use serde_json::Value as Json;

/// How many bytes minijinja charges one unit of fuel for.
pub const BYTES_PER_FUEL: usize = 64;

/// `fuel` bounds a rendering's time and memory: one unit pays for an instruction, or for
/// [`BYTES_PER_FUEL`] bytes.
pub fn environment(fuel: u64) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(fuel));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    // Python cannot iterate over None.
    environment.add_test("iterable", |value: &Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    environment.add_filter("tojson", to_json);
    environment.add_filter("parse_json", parse_json);
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(failure(message))
    });
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
    });
    Ok(environment)
}

/// For Mistral's chat formats. Anything but a text that holds JSON stays as it is.
fn parse_json(value: Value) -> Value {
    match value.as_str().map(checkpoint::parse_counted_json) {
        Some(Ok(json)) => Value::from(Serde(json)),
        _ => value,
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Normalizes line ends, as Jinja does, and turns the `generation` block, which only marks text,
/// into a plain one.
pub fn prepare(source: &str) -> String {
    let source = source.replace("\r\n", "\n");
    let pieces = source.split("{%").enumerate().map(|(index, piece)| {
        let tag = piece
            .split("%}")
            .next()
            .unwrap_or_default()
            .trim_matches(['-', '+', ' ', '\n']);
        match tag {
            "generation" if index > 0 => piece.replacen(tag, "if true", 1),
            "endgeneration" if index > 0 => piece.replacen(tag, "endif", 1),
            _ => piece.into(),
        }
    });
    pieces.collect::<Vec<_>>().join("{%")
}

/// Python's `json.dumps`.
struct JsonWriter {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
    /// Writing stops beyond this, since indentation can make a value hundreds of times larger.
    max_bytes: usize,
}

fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options
        .get::<Option<usize>>("indent")?
        .map(|width| width.min(64));
    let separators = options
        .get::<Option<Vec<String>>>("separators")?
        .and_then(|pair| pair.try_into().ok());
    let default_item_separator = if indent.is_some() { "," } else { ", " };
    let [item_separator, key_separator] =
        separators.unwrap_or([default_item_separator.into(), ": ".into()]);
    let ensure_ascii = options
        .get::<Option<bool>>("ensure_ascii")?
        .unwrap_or(false);
    let max_bytes = state.fuel_levels().map_or(usize::MAX, |(_, remaining)| {
        remaining as usize * BYTES_PER_FUEL
    });
    let writer = JsonWriter {
        indent,
        item_separator,
        key_separator,
        ensure_ascii,
        max_bytes,
    };
    let mut json = serde_json::to_value(value).map_err(failure)?;
    let mut out = String::new();
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    writer.write(&json, 0, &mut out);
    if out.len() > max_bytes {
        return Err(ErrorKind::OutOfFuel.into());
    }
    Ok(out)
}

impl JsonWriter {
    fn write(&self, value: &Json, depth: usize, out: &mut String) {
        match value {
            Json::Array(items) if !items.is_empty() => {
                out.push('[');
                self.write_items(items.iter().map(|item| (None, item)), depth, out);
                out.push(']');
            }
            Json::Object(map) if !map.is_empty() => {
                out.push('{');
                self.write_items(map.iter().map(|(key, item)| (Some(key), item)), depth, out);
                out.push('}');
            }
            _ => self.write_scalar(value, out),
        }
    }

    fn write_scalar(&self, value: &Json, out: &mut String) {
        let json = value.to_string();
        if !self.ensure_ascii {
            return out.push_str(&json);
        }
        for unit in json.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..128) => out.push(byte.into()),
                _ => _ = write!(out, "\\u{unit:04x}"),
            }
        }
    }

    fn write_items<'a>(
        &self,
        items: impl Iterator<Item = (Option<&'a String>, &'a Json)>,
        depth: usize,
        out: &mut String,
    ) {
        for (index, (key, item)) in items.enumerate() {
            if out.len() > self.max_bytes {
                return;
            }
            if index > 0 {
                out.push_str(&self.item_separator);
            }
            self.write_newline(depth + 1, out);
            if let Some(key) = key {
                self.write_scalar(&key.as_str().into(), out);
                out.push_str(&self.key_separator);
            }
            self.write(item, depth + 1, out);
        }
        self.write_newline(depth, out);
    }

    fn write_newline(&self, depth: usize, out: &mut String) {
        if let Some(width) = self.indent {
            out.push('\n');
            out.push_str(&" ".repeat(width * depth));
        }
    }
}

#[cfg(test)]
mod tests {
    use minijinja::value::Serde;
    use serde_json::json;

    use super::*;

    fn render(source: &str) -> Result<String, Error> {
        let context = json!({"x": {"b": [1, 2.5, null], "a": "é<😀", "c": {}}});
        environment(1000)?.render_str(&prepare(source), Serde(context))
    }

    #[test]
    fn tojson_writes_as_python_does() {
        assert_eq!(
            render("{{ x | tojson }}").unwrap(),
            r#"{"b": [1, 2.5, null], "a": "é<😀", "c": {}}"#
        );
        assert_eq!(
            render("{{ x | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}")
                .unwrap(),
            r#"{"a":"\u00e9<\ud83d\ude00","b":[1,2.5,null],"c":{}}"#
        );
        assert_eq!(
            render("{{ x.b | tojson(indent=2) }}").unwrap(),
            "[\n  1,\n  2.5,\n  null\n]"
        );
    }

    #[test]
    fn templates_get_what_transformers_gives_them() {
        assert_eq!(
            render(
                "a\r\n  {% generation %}\r\n{{ ' b '.strip().upper() }} {%- endgeneration %}\r\n"
            )
            .unwrap(),
            "a\nB"
        );
        assert_eq!(
            render("{% for v in [none, x.b] if v is iterable %}{{ v | length }}{% endfor %}")
                .unwrap(),
            "3"
        );
        assert_eq!(render("{{ strftime_now('%d %b %Y') }}").unwrap().len(), 11);
        assert_eq!(
            render("{{ raise_exception('no') }}").unwrap_err().detail(),
            Some("no")
        );
    }
}
