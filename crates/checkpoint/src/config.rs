//! JSON files as people save them, and typed access whose errors name the file and the key.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use ops::{Error, Result, error};
use serde_json::{Map, Value};

const MAX_VALUES: usize = 2_000_000;

/// Text in UTF-8 or, with a byte order mark, UTF-16. The mark is dropped.
pub fn decode_text(name: &str, bytes: Vec<u8>) -> Result<String> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(
            &bytes[2..]
                .as_chunks()
                .0
                .iter()
                .map(|&pair| unit(pair))
                .collect::<Vec<_>>(),
        )
        .ok()
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            return Err(error!("bad-file", "{name} is compressed; unpack it first"));
        }
        [0xef, 0xbb, 0xbf, ..] => String::from_utf8(bytes[3..].to_vec()).ok(),
        _ => String::from_utf8(bytes).ok(),
    };
    text.ok_or_else(|| error!("bad-file", "{name} is not UTF-8 text; save it as UTF-8"))
}

/// Nearly: commas and openings are counted. Parsed, a value takes about a hundred bytes.
pub fn count_json_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut in_string = false;
    let mut escaped = false;
    for &byte in json {
        in_string ^= byte == b'"' && !escaped;
        escaped = in_string && byte == b'\\' && !escaped;
        count += usize::from(!in_string && matches!(byte, b',' | b'[' | b'{'));
    }
    count
}

/// JSON, with the `Infinity` and `NaN` that Python writes. They read as the largest number and as
/// null.
pub fn parse_json(name: &str, text: &str) -> Result<Value> {
    if count_json_values(text.as_bytes()) > MAX_VALUES {
        return Err(error!(
            "bad-json",
            "{name} has more than the limit of {MAX_VALUES} values; check that it is the right \
             file"
        ));
    }
    serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&without_python_constants(text)))
        .map_err(|cause| {
            error!(
                "bad-json",
                "{name} is not valid JSON ({cause}); mend it, or download it again"
            )
        })
}

fn without_python_constants(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    let mut escaped = false;
    while let Some(next) = rest.chars().next() {
        let constants = [("Infinity", "1.0e308 "), ("NaN", "null")];
        if let Some((word, stand_in)) = constants
            .into_iter()
            .find(|(word, _)| !in_string && rest.starts_with(word))
        {
            plain.push_str(stand_in);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        plain.push(next);
        rest = &rest[next.len_utf8()..];
    }
    plain
}

/// A JSON object from a model's folder. `null` reads as absent.
#[derive(Clone, Default)]
pub struct Config {
    /// The file, then the keys that lead here.
    place: String,
    map: Map<String, Value>,
    reads: Option<Reads>,
}

/// The keys that have been asked for, which a config shares with its copies and its sections.
#[derive(Clone, Default)]
struct Reads {
    /// The keys that lead to this section, each followed by a dot.
    prefix: String,
    paths: Arc<Mutex<BTreeSet<String>>>,
}

/// Without the reads, so that equal configs print alike.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("place", &self.place)
            .field("map", &self.map)
            .finish()
    }
}

/// A type that a config value can have.
pub trait Field: Sized {
    fn expected() -> String;
    fn from_json(value: &Value) -> Option<Self>;
}

macro_rules! field {
    ($kind:ty, $expected:literal, $read:expr) => {
        impl Field for $kind {
            fn expected() -> String {
                $expected.into()
            }

            fn from_json(value: &Value) -> Option<Self> {
                let read: fn(&Value) -> Option<Self> = $read;
                read(value)
            }
        }
    };
}

field!(bool, "true or false", Value::as_bool);
field!(String, "a string", |value| value.as_str().map(String::from));
field!(f64, "a number", Value::as_f64);
field!(i64, "a whole number", |value| value
    .as_f64()
    .filter(|number| number.fract() == 0.0)
    .map(|number| number as i64));
field!(u32, "a whole number from 0 to 4294967295", |value| {
    i64::from_json(value)?.try_into().ok()
});
// The bound keeps products of two sizes far from overflow.
field!(usize, "a whole number from 1 to 16777216", |value| {
    u32::from_json(value)
        .filter(|size| (1..=1 << 24).contains(size))
        .map(|size| size as usize)
});

impl<T: Field> Field for Vec<T> {
    fn expected() -> String {
        format!("a list in which each item is {}", T::expected())
    }

    fn from_json(value: &Value) -> Option<Self> {
        value.as_array()?.iter().map(T::from_json).collect()
    }
}

impl Config {
    pub fn new(name: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self {
                place: format!("{name}: "),
                map,
                reads: None,
            }),
            _ => Err(error!("bad-config", "{name} must hold a JSON object")),
        }
    }

    pub fn parse(name: &str, text: &str) -> Result<Self> {
        Self::new(name, parse_json(name, text)?)
    }

    /// From now on, notes which keys are asked for.
    pub fn track_reads(&mut self) {
        self.reads = Some(Reads::default());
    }

    /// The keys asked for since [`Self::track_reads`], such as `text_config.hidden_size`.
    pub fn read_paths(&self) -> BTreeSet<String> {
        match &self.reads {
            Some(reads) => reads
                .paths
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .clone(),
            None => BTreeSet::new(),
        }
    }

    pub fn raw(&self, key: &str) -> Option<&Value> {
        if let Some(Reads { prefix, paths }) = &self.reads {
            paths
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .insert(format!("{prefix}{key}"));
        }
        self.map.get(key).filter(|value| !value.is_null())
    }

    /// Whether the key is there, even as `null`.
    pub fn mentions(&self, key: &str) -> bool {
        self.map.contains_key(key)
    }

    pub fn entries(&self) -> &Map<String, Value> {
        &self.map
    }

    pub fn get<T: Field>(&self, key: &str) -> Result<Option<T>> {
        let read = |value| T::from_json(value).ok_or_else(|| self.invalid(key, &T::expected()));
        self.raw(key).map(read).transpose()
    }

    pub fn or<T: Field>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: Field>(&self, key: &str) -> Result<T> {
        self.get(key)?
            .ok_or_else(|| self.invalid(key, &T::expected()))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(number) if !(1e-30..1e30).contains(&number) => {
                Err(self.invalid(key, "a number above 0 and below 1e30"))
            }
            number => Ok(number),
        }
    }

    /// Refuses a key that is there with another value.
    pub fn expect(&self, key: &str, only: impl Into<Value>) -> Result<()> {
        let only = only.into();
        self.raw(key)
            .filter(|&value| *value != only)
            .map_or(Ok(()), |_| Err(self.invalid(key, &only.to_string())))
    }

    /// Whether a setting is on: there, and not false, 0 or empty.
    pub fn is_on(&self, key: &str) -> bool {
        match self.raw(key) {
            None | Some(Value::Null) => false,
            Some(Value::Bool(is_on)) => *is_on,
            Some(Value::Number(number)) => number.as_f64() != Some(0.0),
            Some(Value::String(text)) => !text.is_empty(),
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(map)) => !map.is_empty(),
        }
    }

    /// A value that may be given once or as a list.
    pub fn one_or_many<T: Field>(&self, key: &str) -> Result<Vec<T>> {
        match self.raw(key) {
            Some(Value::Array(_)) => self.require(key),
            _ => Ok(self.get(key)?.into_iter().collect()),
        }
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        match self.raw(key) {
            Some(Value::Object(map)) => {
                let reads = self.reads.clone().map(|own| Reads {
                    prefix: format!("{}{key}.", own.prefix),
                    ..own
                });
                Ok(Some(Self {
                    place: format!("{}{key}.", self.place),
                    map: map.clone(),
                    reads,
                }))
            }
            Some(_) => Err(self.invalid(key, "an object")),
            None => Ok(None),
        }
    }

    /// Replaces keys with those of `other`.
    pub fn overlay(&mut self, other: &Self) {
        self.map.extend(other.map.clone());
    }

    pub fn set(&mut self, key: &str, value: Value) {
        self.map.insert(key.into(), value);
    }

    /// Fills in the keys that are left out.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut filled = self.clone();
        for (key, value) in defaults.as_object().into_iter().flatten() {
            filled.map.entry(key).or_insert_with(|| value.clone());
        }
        filled
    }

    pub fn invalid(&self, key: &str, expected: &str) -> Error {
        let found = self.raw(key).map_or("missing".into(), |value| {
            value.to_string().chars().take(80).collect::<String>()
        });
        error!(
            "bad-config",
            "{}{key} is {found}, but must be {expected}", self.place
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_read_as_people_save_them() {
        let text = "{\r\n \"a\": Infinity, \"b\": \"NaN \\\" Infinity é\", \"c\": NaN, \"d\": \
                    -Infinity, \"e\": 8.0}\r\n\r\n";
        let utf16 = [0xfeff]
            .into_iter()
            .chain(text.encode_utf16())
            .flat_map(u16::to_le_bytes)
            .collect();
        for bytes in [text.into(), format!("\u{feff}{text}").into_bytes(), utf16] {
            let config = Config::parse("c.json", &decode_text("c.json", bytes).unwrap()).unwrap();
            assert_eq!(
                (config.get("a"), config.get("d")),
                (Ok(Some(1e308)), Ok(Some(-1e308)))
            );
            assert_eq!(config.require::<String>("b").unwrap(), "NaN \" Infinity é");
            assert_eq!(
                (config.or("c", 7usize), config.require("e")),
                (Ok(7), Ok(8usize))
            );
        }
    }

    #[test]
    fn errors_name_the_file_the_key_and_the_value() {
        let config = Config::parse("c.json", r#"{"rope": {"size": 0}}"#).unwrap();
        let error = config
            .section("rope")
            .unwrap()
            .unwrap()
            .require::<usize>("size")
            .unwrap_err();
        assert_eq!(
            error.message,
            "c.json: rope.size is 0, but must be a whole number from 1 to 16777216"
        );
    }
}
