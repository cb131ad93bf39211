//! Regroups turns for a template that is strict about their order, or does not show every call.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::probe::Outcome;
use super::{MessageSupport, append, text_of};
use crate::CallFormat;

/// Joins each message to the one before it, where the template would refuse the two. Codex starts
/// with two messages of the user's, and any user may interrupt a tool loop.
pub fn alternate(messages: Vec<Value>, support: &MessageSupport) -> Vec<Value> {
    let mut joined = Vec::<Value>::with_capacity(messages.len());
    for mut message in messages {
        let joins = |last: &Value| match (last["role"].as_str(), message["role"].as_str()) {
            (Some("user"), Some("user")) => support.refuses_repeated_role,
            (Some("assistant"), Some("assistant")) => {
                support.refuses_repeated_role
                    && calls_of(last).is_empty()
                    && calls_of(&message).is_empty()
            }
            (Some("tool"), Some("user")) => support.refuses_user_after_result,
            _ => false,
        };
        match joined.last_mut().filter(|last| joins(last)) {
            Some(last) => append(last, message["content"].take()),
            None => joined.push(message),
        }
    }
    joined
}

/// Gives each call a message of its own, with its result after it, where the template would refuse
/// a second call. An agent's are also split where it would drop one.
pub fn split_calls(messages: Vec<Value>, support: &MessageSupport, is_agent: bool) -> Vec<Value> {
    let outcome = support.parallel_calls;
    if outcome != Outcome::Refused && !(is_agent && outcome == Outcome::Dropped) {
        return messages;
    }
    let mut split = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let mut calls = match message.get_mut("tool_calls") {
            Some(Value::Array(calls)) if calls.len() > 1 => std::mem::take(calls),
            _ => {
                split.push(message);
                continue;
            }
        };
        let results = std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool"));
        let results: Vec<Value> = results.collect();
        // The results keep their order, since their images must.
        let ids = results.iter().map(|result| result["tool_call_id"].as_str());
        let positions: HashMap<_, usize> = ids.zip(0..).collect();
        calls.sort_by_key(|call| *positions.get(&call["id"].as_str()).unwrap_or(&usize::MAX));
        let mut results = results.into_iter();
        for call in calls {
            message["tool_calls"] = vec![call].into();
            split.push(message);
            split.extend(results.next());
            message = json!({"role": "assistant", "content": ""});
        }
        split.extend(results);
    }
    split
}

/// Moves calls into their message's text, where the template would drop them. The model would
/// otherwise get results without knowing what it had asked for.
pub fn write_dropped_calls(messages: &mut [Value], support: &MessageSupport, format: &CallFormat) {
    for message in messages {
        let is_dropped =
            support.drops_calls || support.drops_calls_beside_text && !text_of(message).is_empty();
        if is_dropped && !calls_of(message).is_empty() {
            let text = format.write(calls_of(message));
            message["tool_calls"].take();
            append(message, text.into());
        }
    }
}

fn calls_of(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}
