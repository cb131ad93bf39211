//! A serde deserializer for config values. It differs from serde_json's in four ways:
//!
//! - `8.0` is a whole number, as it is in Python.
//! - A `usize` is a size, from 1 to [`MAX_SIZE`]. Use `u32` or `i64` where 0 is valid.
//! - A struct's `null` fields are absent, so they get their defaults.
//! - An error says what the value must be, in words for users.

use std::fmt;
use std::ops::RangeInclusive;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, Deserializer, Expected, IntoDeserializer, Unexpected, Visitor};
use serde_json::{Map, Value};

/// Keeps the product of two sizes far from overflow.
const MAX_SIZE: i64 = 1 << 24;

/// What a value must be.
#[derive(Debug)]
pub struct Mismatch {
    pub expected: String,
    /// The struct field that is missing, if that is the error.
    pub missing_field: Option<&'static str>,
}

type Result<T> = std::result::Result<T, Mismatch>;

fn must_be(expected: impl fmt::Display) -> Mismatch {
    Mismatch {
        expected: expected.to_string(),
        missing_field: None,
    }
}

impl de::Error for Mismatch {
    fn custom<T: fmt::Display>(message: T) -> Self {
        must_be(format_args!("valid ({message})"))
    }

    fn invalid_type(_: Unexpected, expected: &dyn Expected) -> Self {
        must_be(expected)
    }

    fn invalid_value(_: Unexpected, expected: &dyn Expected) -> Self {
        must_be(expected)
    }

    fn invalid_length(_: usize, expected: &dyn Expected) -> Self {
        must_be(expected)
    }

    fn unknown_variant(_: &str, variants: &'static [&'static str]) -> Self {
        must_be(format_args!("one of {}", variants.join(", ")))
    }

    fn missing_field(field: &'static str) -> Self {
        Self {
            missing_field: Some(field),
            ..must_be("given")
        }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it must be {}", self.expected)
    }
}

impl std::error::Error for Mismatch {}

pub struct ValueDeserializer<'a>(pub &'a Value);

/// The entries of an object that are not `null`.
pub fn object_deserializer(map: &Map<String, Value>) -> impl Deserializer<'_, Error = Mismatch> {
    let entries = map
        .iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key.as_str(), ValueDeserializer(value)));
    MapDeserializer::new(entries)
}

impl ValueDeserializer<'_> {
    fn whole_number(&self) -> Option<i64> {
        // An f64 would round a large one.
        if let Some(number) = self.0.as_i64() {
            return Some(number);
        }
        let number = self.0.as_f64()?;
        (number.fract() == 0.0).then_some(number as i64)
    }

    fn whole_number_in(&self, range: RangeInclusive<i64>) -> Result<i64> {
        match self.whole_number() {
            Some(number) if range.contains(&number) => Ok(number),
            _ => Err(must_be(format_args!(
                "a whole number from {} to {}",
                range.start(),
                range.end()
            ))),
        }
    }
}

impl<'de> Deserializer<'de> for ValueDeserializer<'de> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(flag) => visitor.visit_bool(*flag),
            Value::Number(number) => match number.as_i64() {
                Some(integer) => visitor.visit_i64(integer),
                None => visitor.visit_f64(number.as_f64().unwrap_or_default()),
            },
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(items) => {
                SeqDeserializer::new(items.iter().map(Self)).deserialize_any(visitor)
            }
            Value::Object(map) => {
                let entries = map.iter().map(|(key, value)| (key.as_str(), Self(value)));
                MapDeserializer::new(entries).deserialize_any(visitor)
            }
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.0.as_bool().ok_or_else(|| must_be("true or false"))?)
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_f64(self.0.as_f64().ok_or_else(|| must_be("a number"))?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_i64(
            self.whole_number()
                .ok_or_else(|| must_be("a whole number"))?,
        )
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_i64(self.whole_number_in(0..=u32::MAX.into())?)
    }

    /// serde reads a `usize` through this.
    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_i64(self.whole_number_in(1..=MAX_SIZE)?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.0.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if !self.0.is_array() {
            return Err(must_be("a list"));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if !self.0.is_object() {
            return Err(must_be("an object"));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let map = self.0.as_object().ok_or_else(|| must_be("an object"))?;
        object_deserializer(map).deserialize_any(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.0.as_str() {
            Some(variant) => visitor.visit_enum(variant.into_deserializer()),
            None => Err(de::Error::unknown_variant("", variants)),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 char str string bytes byte_buf unit unit_struct tuple tuple_struct
        identifier
    }
}

impl<'de> IntoDeserializer<'de, Mismatch> for ValueDeserializer<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
