//! Deserializes a request's JSON object into its type. An error names the field, and fields that
//! have no effect are collected.

use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;
use utoipa::openapi::{RefOr, Schema};

use super::deserialize::{Mismatch, ValueDeserializer, take_fields, visit_entries};
use crate::error::{ApiError, Result};

pub type JsonObject = Map<String, Value>;
pub type NamedSchemas = Vec<(String, RefOr<Schema>)>;

/// The paths of the fields that a request set, and that have no effect.
#[derive(Default)]
pub struct IgnoredFields(pub Vec<String>);

impl IgnoredFields {
    pub fn push(&mut self, field: impl Into<String>) {
        self.0.push(field.into());
    }
}

/// The type of a request's whole body. `shared_fields!` implements it.
pub trait RequestBody: Sized {
    /// Takes its fields out of the object.
    fn take_from(object: &mut JsonObject, ignored: &mut IgnoredFields) -> Result<Self>;

    /// Its OpenAPI schema. The schemas that this refers to are added to `components`.
    fn body_schema(components: &mut NamedSchemas) -> RefOr<Schema>;

    fn from_object(mut object: JsonObject) -> Result<(Self, IgnoredFields)> {
        let mut nested = IgnoredFields::default();
        let request = Self::take_from(&mut object, &mut nested)?;
        let unknown = object.into_iter().filter(|(_, value)| !value.is_null());
        let ignored = unknown.map(|(key, _)| key).chain(nested.0).collect();
        Ok((request, IgnoredFields(ignored)))
    }
}

/// Implements `RequestBody`, and lists the request's `#[serde(skip)]` members: groups of fields
/// that several protocols share, and that lie beside the request's own in the JSON. The request
/// takes its own fields first, so one of them hides a shared field of the same name.
macro_rules! shared_fields {
    ($request:ty { $($member:ident: $group:ty),* $(,)? }) => {
        impl $crate::request::body::RequestBody for $request {
            fn take_from(
                object: &mut $crate::request::body::JsonObject,
                ignored: &mut $crate::request::body::IgnoredFields,
            ) -> $crate::error::Result<Self> {
                #[allow(unused_mut, reason = "a request may share no fields")]
                let mut request: Self = $crate::request::body::take_struct(object, ignored)?;
                $(request.$member = $crate::request::body::take_struct(object, ignored)?;)*
                Ok(request)
            }

            fn body_schema(
                components: &mut $crate::request::body::NamedSchemas,
            ) -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                utoipa::openapi::AllOfBuilder::new()
                    .item($crate::openapi::component::<Self>(components))
                    $(.item($crate::openapi::component::<$group>(components)))*
                    .into()
            }
        }
    };
}
pub(crate) use shared_fields;

/// Deserializes a struct from the keys that it declares, and leaves the others in the object.
pub fn take_struct<T: DeserializeOwned>(
    object: &mut JsonObject,
    ignored: &mut IgnoredFields,
) -> Result<T> {
    deserialize("", DeclaredFields(object), ignored)
}

/// Deserializes a field that is also kept as the client wrote it.
pub fn from_field<T: DeserializeOwned>(
    field: &str,
    value: Value,
    ignored: &mut IgnoredFields,
) -> Result<T> {
    deserialize(field, ValueDeserializer::new(value), ignored)
}

fn deserialize<'de, T: DeserializeOwned>(
    root: &str,
    deserializer: impl Deserializer<'de, Error = Mismatch>,
    ignored: &mut IgnoredFields,
) -> Result<T> {
    let mut on_unknown = |path: serde_ignored::Path| {
        if let Some(field) = reported_path(root, &path) {
            ignored.push(field);
        }
    };
    let deserializer = serde_ignored::Deserializer::new(deserializer, &mut on_unknown);
    serde_path_to_error::deserialize(deserializer).map_err(|error| field_error(root, &error))
}

fn join(parent: &str, key: &str) -> String {
    match parent {
        "" => key.into(),
        parent => format!("{parent}.{key}"),
    }
}

/// Unknown keys within lists are not reported: clients send earlier output back with all its keys.
fn reported_path(root: &str, path: &serde_ignored::Path) -> Option<String> {
    use serde_ignored::Path;
    match path {
        Path::Root => Some(root.into()),
        Path::Seq { .. } => None,
        Path::Map { parent, key } => Some(join(&reported_path(root, parent)?, key)),
        Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => reported_path(root, parent),
    }
}

fn field_path<'a>(root: &str, segments: impl IntoIterator<Item = &'a Segment>) -> String {
    let mut path = root.to_owned();
    for segment in segments {
        match segment {
            Segment::Map { key } => path = join(&path, key),
            Segment::Seq { index } => path = format!("{path}[{index}]"),
            Segment::Enum { .. } | Segment::Unknown => {}
        }
    }
    path
}

fn field_error(root: &str, error: &serde_path_to_error::Error<Mismatch>) -> ApiError {
    let segments: Vec<&Segment> = error.path().iter().collect();
    // An item of the wrong type is the fault of its list.
    if let [list @ .., Segment::Seq { .. }] = &segments[..]
        && let Mismatch::Type {
            expected, found, ..
        } = error.inner()
    {
        let expected = format_args!("a list in which each item is {expected}");
        return ApiError::bad_value(&field_path(root, list.iter().copied()), expected, found);
    }
    let field = field_path(root, segments);
    ApiError::bad_field(&field, format!("{field} {}", error.inner()))
}

struct DeclaredFields<'a>(&'a mut JsonObject);

impl<'de> Deserializer<'de> for DeclaredFields<'_> {
    type Error = Mismatch;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        visit_entries(take_fields(self.0, fields), visitor)
    }

    /// Any other type takes every key.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visit_entries(std::mem::take(self.0), visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

pub fn has_field(object: &JsonObject, key: &str) -> bool {
    object.get(key).is_some_and(|value| !value.is_null())
}
