//! transformers' `tojson`, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Rest, Value, ValueKind, ValueOrKwargs};
use minijinja::{Error, State};

use super::arguments::{bind, text};
use super::{ensure_fuel, failure, repr};

struct JsonWriter<'a> {
    state: &'a State<'a, 'a>,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
    sort_keys: bool,
    out: String,
}

pub fn to_json(state: &State, value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let names = ["ensure_ascii", "indent", "separators", "sort_keys"];
    let [ensure_ascii, indent, separators, sort_keys] = bind(&args.into_values(), names)?;
    let indent = match indent.given().map(Value::as_str) {
        None => None,
        Some(Some(text)) => Some(text.into()),
        Some(None) => {
            let width = indent.size_or(0)?;
            ensure_fuel(state, width)?;
            Some(" ".repeat(width))
        }
    };
    let separator = |index, default: &str| match separators.given() {
        Some(pair) => text(&pair.get_item_by_index(index)?).map(String::from),
        None => Ok(default.into()),
    };
    let mut writer = JsonWriter {
        state,
        item_separator: separator(0, if indent.is_some() { "," } else { ", " })?,
        key_separator: separator(1, ": ")?,
        indent,
        ensure_ascii: ensure_ascii.is_true(),
        sort_keys: sort_keys.is_true(),
        out: String::new(),
    };
    writer.write(value, 0)?;
    Ok(writer.out)
}

impl JsonWriter<'_> {
    fn write(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        repr::check_limits(self.state, depth, &self.out)?;
        match value.kind() {
            ValueKind::String => self.write_string(text(value)?),
            ValueKind::Seq | ValueKind::Iterable => {
                self.write_items(['[', ']'], value.try_iter()?, depth, |writer, item| {
                    writer.write(&item, depth + 1)
                })
            }
            ValueKind::Map => self.write_object(value, depth),
            _ => Ok(self.out.write_str(&scalar(value)?)?),
        }
    }

    fn write_object(&mut self, object: &Value, depth: usize) -> Result<(), Error> {
        let mut keys: Vec<Value> = object.try_iter()?.collect();
        if self.sort_keys {
            keys.sort();
        }
        self.write_items(['{', '}'], keys.into_iter(), depth, |writer, key| {
            match key.as_str() {
                Some(key) => writer.write_string(key)?,
                None => writer.write_string(&scalar(&key)?)?,
            }
            writer.out.push_str(&writer.key_separator);
            writer.write(&object.get_item(&key)?, depth + 1)
        })
    }

    fn write_items(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write_item: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.out.push(open);
        let mut is_empty = true;
        for item in items {
            if !is_empty {
                self.out.push_str(&self.item_separator);
            }
            is_empty = false;
            self.write_newline(depth + 1)?;
            write_item(self, item)?;
        }
        if !is_empty {
            self.write_newline(depth)?;
        }
        self.out.push(close);
        Ok(())
    }

    fn write_newline(&mut self, depth: usize) -> Result<(), Error> {
        if let Some(indent) = &self.indent {
            ensure_fuel(self.state, self.out.len() + indent.len() * depth)?;
            self.out.push('\n');
            self.out.push_str(&indent.repeat(depth));
        }
        Ok(())
    }

    fn write_string(&mut self, text: &str) -> Result<(), Error> {
        let json = serde_json::to_string(text).map_err(failure)?;
        if !self.ensure_ascii {
            return Ok(self.out.write_str(&json)?);
        }
        for unit in json.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => self.out.push(byte.into()),
                _ => write!(self.out, "\\u{unit:04x}")?,
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match (value.kind(), repr::as_float(value)) {
        (_, Some(number)) => repr::float(number)
            .replace("nan", "NaN")
            .replace("inf", "Infinity"),
        (ValueKind::Number, _) => value.to_string(),
        (ValueKind::Bool, _) => value.is_true().to_string(),
        // Python refuses an undefined value, which is usually a field that a tool may leave out.
        (ValueKind::None | ValueKind::Undefined, _) => "null".into(),
        (kind, _) => return Err(failure(format!("a {kind} cannot be written as JSON"))),
    })
}
