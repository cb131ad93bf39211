//! Typed access to a model's JSON files. Errors name the file, the key, the value and what it must
//! be.

mod deserializer;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ops::{Error, Result, error};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use self::deserializer::{Mismatch, ValueDeserializer, object_deserializer};
use crate::parse_json;

/// How much of an invalid value an error shows.
const MAX_SHOWN_CHARS: usize = 80;

/// A JSON object from a model's folder.
///
/// `null` reads as absent, `8.0` is a whole number, and a `usize` is from 1 to 16777216.
#[derive(Clone, Default)]
pub struct Config {
    /// The file's name and the path to this section, as errors begin.
    location: String,
    map: Map<String, Value>,
    reads: Option<ReadKeys>,
}

/// The keys that have been read. A config shares them with its clones and its sections.
#[derive(Clone, Default)]
struct ReadKeys {
    /// The keys that lead to this section, each followed by a dot.
    prefix: String,
    paths: Arc<Mutex<BTreeSet<String>>>,
}

/// Leaves out the read keys, so that equal configs print alike.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("place", &self.location)
            .field("map", &self.map)
            .finish()
    }
}

impl ReadKeys {
    fn paths(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.paths.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Config {
    pub fn new(name: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self {
                location: format!("{name}: "),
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
        self.reads = Some(ReadKeys::default());
    }

    /// The keys asked for since [`Self::track_reads`], such as `text_config.hidden_size`.
    pub fn read_paths(&self) -> BTreeSet<String> {
        match &self.reads {
            Some(reads) => reads.paths().clone(),
            None => BTreeSet::new(),
        }
    }

    fn mark_read(&self, key: &str) {
        if let Some(reads) = &self.reads {
            reads.paths().insert(format!("{}{key}", reads.prefix));
        }
    }

    pub fn raw(&self, key: &str) -> Option<&Value> {
        self.mark_read(key);
        self.map.get(key).filter(|value| !value.is_null())
    }

    /// Whether the key is there, even as `null`.
    pub fn mentions(&self, key: &str) -> bool {
        self.map.contains_key(key)
    }

    pub fn entries(&self) -> &Map<String, Value> {
        &self.map
    }

    /// Reads this object as a struct. The keys that the struct has fields for count as read.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        let mut ignored = BTreeSet::new();
        let mut note_ignored = |path: serde_ignored::Path| {
            ignored.insert(path.to_string());
        };
        let deserializer =
            serde_ignored::Deserializer::new(object_deserializer(&self.map), &mut note_ignored);
        let value = serde_path_to_error::deserialize(deserializer)
            .map_err(|error| self.mismatch(None, error))?;
        for (key, value) in &self.map {
            if !value.is_null() && !ignored.contains(key) {
                self.mark_read(key);
            }
        }
        Ok(value)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.require(key)
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let value = self.raw(key).unwrap_or(&Value::Null);
        serde_path_to_error::deserialize(ValueDeserializer(value))
            .map_err(|error| self.mismatch(Some(key), error))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(number) if !(1e-30..1e30).contains(&number) => {
                Err(self.invalid(key, "a number above 0 and below 1e30"))
            }
            number => Ok(number),
        }
    }

    /// Fails if the key has another value than `expected`. It may be absent.
    pub fn expect(&self, key: &str, expected: impl Into<Value>) -> Result<()> {
        let expected = expected.into();
        match self.raw(key) {
            Some(value) if *value != expected => Err(self.invalid(key, &expected.to_string())),
            _ => Ok(()),
        }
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
    pub fn one_or_many<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        match self.raw(key) {
            Some(Value::Array(_)) => self.require(key),
            _ => Ok(self.get(key)?.into_iter().collect()),
        }
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        match self.raw(key) {
            Some(Value::Object(map)) => {
                let reads = self.reads.clone().map(|parent| ReadKeys {
                    prefix: format!("{}{key}.", parent.prefix),
                    ..parent
                });
                Ok(Some(Self {
                    location: format!("{}{key}.", self.location),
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
        self.invalid_at(key, self.raw(key), expected)
    }

    fn invalid_at(&self, path: &str, value: Option<&Value>, expected: &str) -> Error {
        let found: String = match value {
            None | Some(Value::Null) => "missing".into(),
            Some(value) => value.to_string().chars().take(MAX_SHOWN_CHARS).collect(),
        };
        error!(
            "bad-config",
            "{}{path} is {found}, but must be {expected}", self.location
        )
    }

    /// Follows serde's path to the invalid value. The path starts at `key`, or else at this object.
    fn mismatch(&self, key: Option<&str>, error: serde_path_to_error::Error<Mismatch>) -> Error {
        let named = |key: &str| Segment::Map { key: key.into() };
        let mut segments = Vec::from_iter(key.map(named));
        segments.extend(error.path().iter().cloned());
        segments.extend(error.inner().missing_field.map(named));

        let mut path = String::new();
        let mut value: Option<&Value> = None;
        for segment in segments {
            match segment {
                Segment::Map { key } if path.is_empty() => {
                    value = self.map.get(&key);
                    path = key;
                }
                Segment::Map { key } => {
                    value = value.and_then(|object| object.get(&key));
                    path += &format!(".{key}");
                }
                Segment::Seq { index } => {
                    value = value.and_then(|list| list.get(index));
                    path += &format!("[{index}]");
                }
                Segment::Enum { .. } | Segment::Unknown => {}
            }
        }
        self.invalid_at(&path, value, &error.inner().expected)
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;
    use crate::decode_text;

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

    #[derive(Debug, Deserialize, PartialEq)]
    struct RopeSection {
        sizes: Vec<usize>,
        #[serde(default)]
        offset: u32,
    }

    #[test]
    fn structs_are_read_by_the_same_rules() {
        let text = r#"{"sizes": [8.0], "offset": null, "other": 0}"#;
        let mut config = Config::parse("c.json", text).unwrap();
        config.track_reads();
        assert_eq!(
            config.deserialize(),
            Ok(RopeSection {
                sizes: vec![8],
                offset: 0
            })
        );
        assert_eq!(config.read_paths(), ["sizes".into()].into());
    }

    #[test]
    fn errors_give_the_path_within_a_struct() {
        let cases = [
            ("{}", "sizes is missing, but must be given"),
            (r#"{"sizes": 1}"#, "sizes is 1, but must be a list"),
            (
                r#"{"sizes": [1, 2.5]}"#,
                "sizes[1] is 2.5, but must be a whole number from 1 to 16777216",
            ),
        ];
        for (rope, expected) in cases {
            let config = Config::parse("c.json", &format!(r#"{{"rope": {rope}}}"#)).unwrap();
            let section = config.section("rope").unwrap().unwrap();
            for read in [config.require::<RopeSection>("rope"), section.deserialize()] {
                assert_eq!(
                    read.unwrap_err().message,
                    format!("c.json: rope.{expected}")
                );
            }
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
