//! Jinja as transformers sets it up for chat templates.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Value};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State};
use serde_json::Value as Json;

/// As minijinja charges it.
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
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(failure(message))
    });
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
    });
    Ok(environment)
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
struct Dump {
    indent: Option<usize>,
    separators: [String; 2],
    ascii: bool,
    /// It stops once it has written more, since indenting can make a value hundreds of times
    /// larger.
    max_bytes: usize,
}

fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options
        .get::<Option<usize>>("indent")?
        .map(|width| width.min(64));
    let separators = options
        .get::<Option<Vec<String>>>("separators")?
        .and_then(|pair| pair.try_into().ok());
    let separators = separators.unwrap_or([
        if indent.is_some() { "," } else { ", " }.into(),
        ": ".into(),
    ]);
    let ascii = options
        .get::<Option<bool>>("ensure_ascii")?
        .unwrap_or(false);
    let max_bytes = state.fuel_levels().map_or(usize::MAX, |(_, remaining)| {
        remaining as usize * BYTES_PER_FUEL
    });
    let dump = Dump {
        indent,
        separators,
        ascii,
        max_bytes,
    };
    let mut json = serde_json::to_value(value).map_err(failure)?;
    let mut out = String::new();
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    dump.write(&json, 0, &mut out);
    if out.len() > max_bytes {
        return Err(ErrorKind::OutOfFuel.into());
    }
    Ok(out)
}

impl Dump {
    fn write(&self, value: &Json, depth: usize, out: &mut String) {
        let (brackets, items): (_, Vec<(Option<&String>, &Json)>) = match value {
            Json::Array(items) if !items.is_empty() => {
                (['[', ']'], items.iter().map(|item| (None, item)).collect())
            }
            Json::Object(map) if !map.is_empty() => (
                ['{', '}'],
                map.iter().map(|(key, item)| (Some(key), item)).collect(),
            ),
            _ if !self.ascii => return out.push_str(&value.to_string()),
            _ => {
                return value.to_string().encode_utf16().for_each(|unit| {
                    match u8::try_from(unit) {
                        Ok(byte @ ..128) => out.push(byte.into()),
                        _ => _ = write!(out, "\\u{unit:04x}"),
                    }
                });
            }
        };
        let new_line = |depth: usize| {
            self.indent.map_or(String::new(), |width| {
                format!("\n{}", " ".repeat(width * depth))
            })
        };
        out.push(brackets[0]);
        for (index, (key, item)) in items.into_iter().enumerate() {
            if out.len() > self.max_bytes {
                return;
            }
            out.push_str(if index > 0 { &self.separators[0] } else { "" });
            out.push_str(&new_line(depth + 1));
            if let Some(key) = key {
                self.write(&key.as_str().into(), 0, out);
                out.push_str(&self.separators[1]);
            }
            self.write(item, depth + 1, out);
        }
        out.push_str(&new_line(depth));
        out.push(brackets[1]);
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
