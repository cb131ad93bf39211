//! Writes JSON as it is made. As `Value`s, logprobs and token ids would take ten times the memory
//! of their text.

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use budget::Budget;
use serde::{Serialize, Serializer};

/// Its fields so far, with commas between them.
#[derive(Default)]
pub struct JsonObject(Vec<u8>);

/// A list whose items are made one at a time.
pub struct LazyList<I>(pub I);

/// A reply's text, which stays charged until its client has read it.
struct ChargedText {
    text: String,
    _budget: Budget,
}

impl JsonObject {
    fn key(&mut self, key: &'static str) {
        self.0
            .extend_from_slice(if self.0.is_empty() { b"\"" } else { b",\"" });
        self.0.extend_from_slice(key.as_bytes());
        self.0.extend_from_slice(b"\":");
    }

    pub fn set(&mut self, key: &'static str, value: impl Serialize) -> &mut Self {
        self.key(key);
        serde_json::to_writer(&mut self.0, &value).expect("replies have only strings as keys");
        self
    }

    pub fn set_objects(&mut self, key: &'static str, objects: impl IntoIterator<Item = Self>) {
        self.key(key);
        self.0.push(b'[');
        for (index, object) in objects.into_iter().enumerate() {
            self.0
                .extend_from_slice(if index == 0 { b"{" } else { b",{" });
            self.0.extend(object.0);
            self.0.push(b'}');
        }
        self.0.push(b']');
    }

    /// `json` must be one valid value, on one line.
    pub fn set_text(&mut self, key: &'static str, json: &[u8]) -> &mut Self {
        self.key(key);
        self.0.extend_from_slice(json);
        self
    }

    /// Adds the fields of another object. Each must have some.
    pub fn append(&mut self, other: Self) {
        self.0.push(b',');
        self.0.extend(other.0);
    }

    pub fn into_text(mut self) -> String {
        self.0.insert(0, b'{');
        self.0.push(b'}');
        String::from_utf8(self.0).expect("JSON is UTF-8")
    }
}

impl<I: Iterator<Item: Serialize> + Clone> Serialize for LazyList<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

impl AsRef<[u8]> for ChargedText {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

pub fn charged(text: String, budget: Budget) -> Bytes {
    Bytes::from_owner(ChargedText {
        text,
        _budget: budget,
    })
}

pub fn response(text: String, budget: Budget) -> Response {
    (
        [(CONTENT_TYPE, "application/json")],
        Body::from(charged(text, budget)),
    )
        .into_response()
}
