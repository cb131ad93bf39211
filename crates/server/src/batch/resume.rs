//! Resumes an interrupted batch from its results.
//!
//! Each result's `id` ends in a fingerprint of its request, the model and the flags. So the results
//! alone say which of them are still valid, wherever they have been copied.

use std::io::{self, BufRead, Read};

use output::{Kind, Start};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::input::RawLine;

/// How the line of every result begins.
const RESULT_PREFIX: &[u8] = br#"{"id":"batch_req_"#;
/// Changing it invalidates every earlier result.
const FINGERPRINT_VERSION: &str = "tokenmill run-batch fingerprint 1";

pub const RESULTS: Kind = Kind {
    name: "the results of run-batch",
    recognizes,
};

/// Hashes requests, with a key made from the model and the flags.
#[derive(Clone, Copy)]
pub struct Fingerprinter([u8; 32]);

/// The results at a file's start that answer the first requests.
#[derive(Default)]
pub struct SavedResults {
    pub lines: usize,
    pub failed: usize,
    pub bytes: u64,
    /// Whether whole results follow them, which would be lost if the file were cut here.
    has_more: bool,
    /// Whether no request is left to answer.
    is_complete: bool,
}

/// What resuming needs of a `BatchRequestOutput`.
#[derive(Default, Deserialize)]
struct SavedResult {
    id: String,
    response: SavedResponse,
    error: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct SavedResponse {
    status_code: u16,
}

impl Fingerprinter {
    pub fn new(description: &str) -> Self {
        Self(blake3::derive_key(
            FINGERPRINT_VERSION,
            description.as_bytes(),
        ))
    }

    pub fn fingerprint(&self, line: &RawLine) -> String {
        let text = line.text.as_deref().unwrap_or_default();
        blake3::keyed_hash(&self.0, text.as_bytes()).to_hex()[..16].into()
    }
}

fn recognizes(file: &mut dyn BufRead) -> io::Result<bool> {
    let mut is_first = true;
    loop {
        let mut head = Vec::new();
        file.take(RESULT_PREFIX.len() as u64)
            .read_to_end(&mut head)?;
        if head != RESULT_PREFIX {
            // A kill cuts the last line short, and a power cut can leave zeros in its place.
            let written = head.split(|&byte| byte == 0).next().unwrap_or_default();
            return Ok(RESULT_PREFIX.starts_with(written) && !(is_first && written.is_empty()));
        }
        let mut line = head;
        file.read_until(b'\n', &mut line)?;
        if serde_json::from_slice(&line).is_ok_and(|result| !is_as_written(&result)) {
            return Ok(false);
        }
        is_first = false;
    }
}

/// Tells our results from OpenAI's, which begin alike, and from those that a user has edited.
fn is_as_written(result: &Value) -> bool {
    let has_keys = |value: &Value, keys: &[&str]| {
        value
            .as_object()
            .is_some_and(|object| object.keys().eq(keys))
    };
    let request_id = result["id"].as_str().and_then(|id| id.split('_').nth(2));
    has_keys(result, &["id", "custom_id", "response", "error"])
        && has_keys(&result["response"], &["status_code", "request_id", "body"])
        && request_id == result["response"]["request_id"].as_str()
}

/// Each whole line's length, and its result. That of a damaged line is empty.
fn results(mut file: impl BufRead) -> impl Iterator<Item = io::Result<(u64, SavedResult)>> {
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        match file.read_until(b'\n', &mut line) {
            Ok(len) if line.ends_with(b"\n") => Some(Ok((
                len as u64,
                serde_json::from_slice(&line).unwrap_or_default(),
            ))),
            Ok(_) => None,
            Err(cause) => Some(Err(cause)),
        }
    })
}

pub fn has_successes(file: impl BufRead) -> bool {
    results(file)
        .map_while(Result::ok)
        .any(|(_, result)| result.response.status_code == 200)
}

impl SavedResults {
    /// Reads results beside the fingerprints of the requests, up to the first that differs.
    pub fn find(
        file: impl BufRead,
        mut fingerprints: impl Iterator<Item = io::Result<String>>,
    ) -> io::Result<Self> {
        let mut saved = Self::default();
        let mut expected = fingerprints.next().transpose()?;
        for result in results(file) {
            let (len, result) = result?;
            let fingerprint = result.id.rsplit('_').next();
            // A request is retried unless it succeeded, or failed by its own fault.
            let is_final = matches!(result.response.status_code, 200 | 400 | 404 | 413);
            if !is_final || fingerprint != expected.as_deref() {
                saved.has_more = true;
                break;
            }
            saved.lines += 1;
            if result.error.is_some() {
                saved.failed += 1;
            }
            saved.bytes += len;
            expected = fingerprints.next().transpose()?;
        }
        saved.is_complete = expected.is_none();
        Ok(saved)
    }

    /// Chooses between what the file and its draft hold. Results that cannot be reused stay until
    /// all the new ones are written.
    pub fn choose(mut file: Self, draft: Self) -> (Start, Self) {
        // Whoever runs a finished batch again wants new results.
        if file.is_complete {
            file = Self {
                has_more: true,
                ..Self::default()
            };
        }
        if draft.lines > file.lines {
            (Start::Draft(draft.bytes), draft)
        } else if file.has_more {
            (Start::Copy(file.bytes), file)
        } else {
            (Start::InPlace(file.bytes), file)
        }
    }
}
