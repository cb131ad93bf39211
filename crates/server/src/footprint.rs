//! Upper estimates of the memory that JSON takes, so that a request can be charged before it is
//! allocated.

use engine::Output;
use ops::Logprobs;
use serde_json::Value;
use text::Tokenizer;

/// In one request. A parsed value takes many times the bytes of its text.
pub const MAX_JSON_VALUES: usize = 2_000_000;

/// A body is copied as it is translated, adapted to the template and rendered. With the original,
/// this many exist at once.
pub const PROCESSING_COPIES: usize = 4;

/// What rendering a template takes beside its text, and later a window of the tokenizer.
const WORKSPACE_BYTES: usize = 2 << 20;

/// A value in a list, and its share of the list's spare room.
const ITEM_BYTES: usize = size_of::<Value>() * 4 / 3;
/// An object's key and its place in the index.
const KEY_BYTES: usize = 128;
/// The first allocation of a list or an object, which has room for four.
const CONTAINER_BYTES: usize = 4 * size_of::<Value>();
/// The smallest allocation.
const STRING_BYTES: usize = 32;

/// A response's fields for one sequence, without its text.
const CHOICE_BYTES: usize = 1 << 10;
/// A protocol may write a response's text this many times.
const TEXT_COPIES: usize = 3;
/// A token id or a component of a vector, as digits, in each of two copies.
pub const NUMBER_BYTES: usize = 32;
/// A logprob without its token, and each byte of that token, in each of two copies.
const LOGPROB_BYTES: usize = 128;
const LOGPROB_BYTES_PER_TOKEN_BYTE: usize = 12;

/// The peak of processing a body that is mostly text.
pub fn processing_bytes(body_bytes: usize) -> usize {
    PROCESSING_COPIES * body_bytes + WORKSPACE_BYTES
}

/// What this text would take as a `Value`.
pub fn parsed_bytes(json: &[u8]) -> usize {
    let mut bytes = json.len();
    let mut in_string = false;
    let mut is_escaped = false;
    for &byte in json {
        let is_quote = byte == b'"' && !is_escaped;
        in_string ^= is_quote;
        is_escaped = in_string && byte == b'\\' && !is_escaped;
        bytes += match byte {
            _ if in_string && is_quote => STRING_BYTES,
            _ if in_string => 0,
            b',' => ITEM_BYTES,
            b':' => KEY_BYTES,
            b'[' | b'{' => CONTAINER_BYTES,
            _ => 0,
        };
    }
    bytes
}

pub fn value_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => STRING_BYTES + text.len(),
        Value::Array(items) => {
            let items = items.iter().map(|item| ITEM_BYTES + value_bytes(item));
            CONTAINER_BYTES + items.sum::<usize>()
        }
        Value::Object(map) => {
            let entries = map
                .iter()
                .map(|(key, value)| ITEM_BYTES + KEY_BYTES + key.len() + value_bytes(value));
            CONTAINER_BYTES + entries.sum::<usize>()
        }
        _ => 0,
    }
}

/// The tokenizer makes a string of each token for each step of its decoder.
pub fn decoding_bytes(tokens: &[u32], tokenizer: &Tokenizer) -> usize {
    tokens
        .iter()
        .map(|&token| 2 * (size_of::<String>() + STRING_BYTES) + 4 * tokenizer.name(token).len())
        .sum()
}

/// What a text takes in a response: as it is, and escaped in each of two copies.
pub fn text_bytes(text: &str) -> usize {
    let escapes = text
        .bytes()
        .filter(|byte| byte.is_ascii_control() || b"\"\\".contains(byte))
        .count();
    3 * text.len() + 2 * 5 * escapes
}

/// What writing an output takes, apart from its logprobs' tokens.
pub fn output_bytes(output: &Output) -> usize {
    let logprobs: usize = all_logprobs(output)
        .map(|logprobs| 1 + logprobs.top.len())
        .sum();
    CHOICE_BYTES
        + text_bytes(&output.text) * TEXT_COPIES
        + (output.tokens.len() + output.vector.len()) * NUMBER_BYTES
        + logprobs * LOGPROB_BYTES
}

/// What writing the tokens of an output's logprobs takes. It looks each one up.
pub fn logprob_token_bytes(output: &Output, tokenizer: Option<&Tokenizer>) -> usize {
    let Some(tokenizer) = tokenizer else {
        return 0;
    };
    let entries =
        all_logprobs(output).flat_map(|logprobs| logprobs.top.iter().chain([&logprobs.chosen]));
    entries
        .map(|entry| tokenizer.name(entry.token).len() * LOGPROB_BYTES_PER_TOKEN_BYTE)
        .sum()
}

fn all_logprobs(output: &Output) -> impl Iterator<Item = &Logprobs> {
    output.logprobs.iter().chain(&output.prompt_logprobs)
}
