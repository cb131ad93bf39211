//! Serializes responses and server-sent events, and keeps their memory charged until they are sent.

use std::cell::RefCell;

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use budget::Budget;
use serde::{Serialize, Serializer};

/// A list whose items are made as they are serialized, which can happen only once. Built up front,
/// logprobs would take many times the memory of their JSON.
pub struct LazyList<'a, T>(RefCell<Box<dyn Iterator<Item = T> + 'a>>);

impl<'a, T> LazyList<'a, T> {
    pub fn new(items: impl Iterator<Item = T> + 'a) -> Self {
        Self(RefCell::new(Box::new(items)))
    }
}

impl<T: Serialize> Serialize for LazyList<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.borrow_mut().by_ref())
    }
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the keys of a response are strings or integers")
}

pub fn data_event(data: &impl Serialize) -> Event {
    Event::default().data(to_json(data))
}

/// An event whose name is repeated as the `type` of its data.
pub fn typed_event(name: &str, data: impl Serialize) -> Event {
    #[derive(Serialize)]
    struct Typed<'a, T> {
        r#type: &'a str,
        #[serde(flatten)]
        data: T,
    }
    let json = to_json(&Typed { r#type: name, data });
    Event::default().event(name).data(json)
}

struct Charged<T> {
    bytes: T,
    _budget: Budget,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Charged<T> {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}

/// Keeps the budget's charges until the connection has written the bytes.
pub fn charged(bytes: impl AsRef<[u8]> + Send + 'static, budget: Budget) -> Bytes {
    Bytes::from_owner(Charged {
        bytes,
        _budget: budget,
    })
}

pub fn json_response(json: String, budget: Budget) -> Response {
    ([(CONTENT_TYPE, "application/json")], charged(json, budget)).into_response()
}
