//! The serde `Deserializer` for requests. Unlike serde_json's, it reads `null` as absent and
//! coerces scalars, and its errors are data from which a message in the API's terms is written.
//!
//! Two of serde's attributes buffer their input, and so lose an error's path. Use `StringOr` in
//! place of `untagged`, and `shared_fields!` in place of `flatten`.

use std::fmt::{self, Display};

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::coerce::{as_bool, as_integer, as_number};
use crate::error::quote;

/// A field that is either a string or a `T`, chosen by its JSON type.
#[derive(ToSchema)]
#[serde(untagged)]
pub enum StringOr<T> {
    String(String),
    Other(T),
}

/// `StringOr` with the tags that `ValueDeserializer::deserialize_enum` supplies.
#[derive(Deserialize)]
#[serde(remote = "StringOr", rename = "StringOr")]
enum TaggedStringOr<T> {
    String(String),
    Other(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for StringOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        TaggedStringOr::deserialize(deserializer)
    }
}

/// What is wrong with a value. `serde_path_to_error` supplies which field it is.
#[derive(Debug)]
pub enum Mismatch {
    Type {
        expected: String,
        found: String,
        allows_string: bool,
    },
    /// The rest of a sentence that starts with the field's name.
    Custom(String),
}

impl Mismatch {
    /// For a `TryFrom<Value>` that serde calls.
    pub fn new(expected: &str, found: &Value) -> Self {
        Self::Type {
            expected: expected.into(),
            found: describe(found),
            allows_string: false,
        }
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::Null => "nothing".into(),
        value => quote(value),
    }
}

impl Display for Mismatch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Type {
                expected,
                found,
                allows_string,
            } => {
                let alternative = if *allows_string { "a string or " } else { "" };
                write!(formatter, "must be {alternative}{expected}, got {found}")
            }
            Self::Custom(predicate) => formatter.write_str(predicate),
        }
    }
}

impl std::error::Error for Mismatch {}

impl de::Error for Mismatch {
    fn custom<T: Display>(predicate: T) -> Self {
        Self::Custom(predicate.to_string())
    }
}

/// Consumes its value, so that no string is copied.
pub struct ValueDeserializer {
    value: Value,
    /// Whether this is the `Other` of a `StringOr`.
    allows_string: bool,
}

impl ValueDeserializer {
    pub fn new(value: Value) -> Self {
        Self {
            value,
            allows_string: false,
        }
    }

    fn mismatch(&self, expected: &str) -> Mismatch {
        Mismatch::Type {
            expected: expected.into(),
            found: describe(&self.value),
            allows_string: self.allows_string,
        }
    }
}

/// Takes a struct's fields out of an object, and leaves `null` in their place. An absent field is
/// taken as `null` too, so that the error for a required one can name its type.
pub fn take_fields(
    object: &mut Map<String, Value>,
    fields: &'static [&'static str],
) -> Vec<(String, Value)> {
    let take = |&field: &&str| {
        let value = object.get_mut(field).map(Value::take);
        (field.to_owned(), value.unwrap_or_default())
    };
    fields.iter().map(take).collect()
}

pub fn visit_entries<'de, V: Visitor<'de>>(
    entries: impl IntoIterator<Item = (String, Value)>,
    visitor: V,
) -> Result<V::Value, Mismatch> {
    let entries = entries
        .into_iter()
        .map(|(key, value)| (key, ValueDeserializer::new(value)));
    visitor.visit_map(MapDeserializer::new(entries))
}

/// "a, b or c".
fn one_of(names: &[&str]) -> String {
    match names {
        [first @ .., last] if !first.is_empty() => format!("{} or {last}", first.join(", ")),
        _ => names.concat(),
    }
}

impl IntoDeserializer<'_, Mismatch> for ValueDeserializer {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for ValueDeserializer {
    type Error = Mismatch;

    /// For free-form JSON, such as a schema. Its nulls are kept.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        self.value
            .deserialize_any(visitor)
            .map_err(de::Error::custom)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match as_bool(&self.value) {
            Some(flag) => visitor.visit_bool(flag),
            None => Err(self.mismatch("true or false")),
        }
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match as_integer(&self.value) {
            Some(integer) => visitor.visit_i64(integer),
            None => Err(self.mismatch("a 64-bit integer")),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match as_number(&self.value) {
            Some(number) => visitor.visit_f64(number),
            None => Err(self.mismatch("a number")),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.value {
            Value::String(text) => visitor.visit_string(text),
            _ => Err(self.mismatch("a string")),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        let Value::Array(items) = self.value else {
            return Err(self.mismatch("a list"));
        };
        visitor.visit_seq(SeqDeserializer::new(items.into_iter().map(Self::new)))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.value {
            Value::Object(object) => visit_entries(object, visitor),
            _ => Err(self.mismatch("an object")),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        let Value::Object(mut object) = self.value else {
            return Err(self.mismatch("an object"));
        };
        let known = take_fields(&mut object, fields);
        let unknown = object.into_iter().filter(|(_, value)| !value.is_null());
        visit_entries(known.into_iter().chain(unknown), visitor)
    }

    /// For `StringOr`, and for enums whose variants have no data.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        if name == "StringOr" {
            let tag = if self.value.is_string() {
                "String"
            } else {
                "Other"
            };
            let content = Self {
                allows_string: true,
                ..self
            };
            let tagged = MapDeserializer::new(std::iter::once((tag, content)));
            return visitor.visit_enum(MapAccessDeserializer::new(tagged));
        }
        match self.value.as_str() {
            Some(tag) if variants.contains(&tag) => visitor.visit_enum(tag.into_deserializer()),
            _ => Err(self.mismatch(&one_of(variants))),
        }
    }

    forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u32 u64 f32 char str bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct identifier
    }
}
