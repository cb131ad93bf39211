//! Typed reading of a JSON object. `null` is absent, an error names the field, and what nobody
//! reads is reported.

use engine::Invalid;
use serde_json::{Map, Value};

pub struct Fields {
    /// The path to this object, with a final dot.
    path: String,
    map: Map<String, Value>,
}

pub trait FromJson: Sized {
    fn expected() -> String;

    /// Gives back the part that does not fit.
    fn from_json(value: Value) -> Result<Self, Value>;
}

macro_rules! from_json {
    ($kind:ty, $expected:literal, $($pattern:pat $(if $guard:expr)? => $result:expr),+) => {
        impl FromJson for $kind {
            fn expected() -> String {
                $expected.into()
            }

            fn from_json(value: Value) -> Result<Self, Value> {
                match value {
                    $($pattern $(if $guard)? => Ok($result),)+
                    other => Err(other),
                }
            }
        }
    };
}

from_json!(bool, "true or false", Value::Bool(flag) => flag);
from_json!(String, "a string", Value::String(text) => text);
from_json!(Map<String, Value>, "an object", Value::Object(map) => map);
from_json!(f64, "a number", Value::Number(number) => number.as_f64().unwrap_or(f64::NAN));
from_json!(i64, "a 64-bit integer",
    Value::Number(number) if number.is_i64() => number.as_i64().unwrap_or_default(),
    Value::Number(number) if number.as_f64().is_some_and(|x| x.fract() == 0.0 && x.abs() < 9e15) => number.as_f64().unwrap_or_default() as i64
);

impl<T: FromJson> FromJson for Vec<T> {
    fn expected() -> String {
        format!("a list in which each item is {}", T::expected())
    }

    fn from_json(value: Value) -> Result<Self, Value> {
        match value {
            Value::Array(items) => items.into_iter().map(T::from_json).collect(),
            other => Err(other),
        }
    }
}

/// A value, cut to a length that suits a message.
pub fn shown(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

impl Fields {
    pub fn new(path: String, mut map: Map<String, Value>) -> Self {
        map.retain(|_, value| !value.is_null());
        Self { path, map }
    }

    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.path)
    }

    pub fn peek(&self, key: &str) -> Option<&Value> {
        self.map.get(key)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.map.iter()
    }

    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.map.shift_remove(key)
    }

    /// Sets a field of the request that this one is translated into. Nothing leaves it absent.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.map.extend(
            Some(value.into())
                .filter(|value| !value.is_null())
                .map(|value| (key.into(), value)),
        );
    }

    pub fn rename(&mut self, key: &str, new: &str) {
        let value = self.take(key);
        self.set(new, value);
    }

    /// A list of objects.
    pub fn objects(&mut self, key: &str) -> Result<Vec<Self>, Invalid> {
        let name = self.name(key);
        let list = self.or::<Vec<Map<String, Value>>>(key, Vec::new())?;
        Ok(list
            .into_iter()
            .enumerate()
            .map(|(index, map)| Self::new(format!("{name}[{index}]."), map))
            .collect())
    }

    pub fn get<T: FromJson>(&mut self, key: &str) -> Result<Option<T>, Invalid> {
        self.take(key)
            .map(T::from_json)
            .transpose()
            .map_err(|found| Invalid::value(&self.name(key), T::expected(), shown(&found)))
    }

    pub fn or<T: FromJson>(&mut self, key: &str, default: T) -> Result<T, Invalid> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: FromJson>(&mut self, key: &str) -> Result<T, Invalid> {
        self.get(key)?
            .ok_or_else(|| Invalid::value(&self.name(key), T::expected(), "nothing"))
    }

    pub fn object(&mut self, key: &str) -> Result<Self, Invalid> {
        Ok(Self::new(
            format!("{}.", self.name(key)),
            self.or(key, Map::new())?,
        ))
    }

    /// Keeps what was not read of a nested object, to be reported with the rest.
    pub fn absorb(&mut self, nested: Self) {
        self.map.extend(
            nested
                .map
                .into_iter()
                .map(|(key, value)| (format!("{}{key}", nested.path), value)),
        );
    }

    /// Counts a field that lies deeper among those that were not read.
    pub fn report(&mut self, name: String) {
        self.map.insert(name, Value::Null);
    }

    /// Accepts a field only with a value that asks for nothing.
    pub fn refuse(&mut self, key: &str, harmless: &[Value], advice: &str) -> Result<(), Invalid> {
        let is_harmless = |value: &Value| {
            harmless
                .iter()
                .any(|ok| ok == value || ok.is_number() && ok.as_f64() == value.as_f64())
        };
        match self.take(key).filter(|value| !is_harmless(value)) {
            Some(value) => Err(Invalid::new(
                &self.name(key),
                format!(
                    "{} is not supported, got {}; {advice}",
                    self.name(key),
                    shown(&value)
                ),
            )),
            None => Ok(()),
        }
    }

    pub fn into_rest(self) -> Map<String, Value> {
        self.map
    }

    pub fn into_unread(self) -> Vec<String> {
        self.map
            .into_iter()
            .map(|(key, _)| format!("{}{key}", self.path))
            .collect()
    }
}
