//! Goes on from the results of an interrupted run.
//!
//! Each result's `id` ends in a fingerprint of its request, the model and the flags. So the results
//! alone say which of them still hold, wherever they have been copied.

use std::io::{self, BufRead, Read};

use output::{Kind, Start};
use serde_json::Value;

/// How the line of every result begins.
const HEAD: &[u8] = br#"{"id":"batch_req_"#;
/// Changing it makes every earlier result a stranger, which is run again.
const FINGERPRINT_VERSION: &str = "tokenmill run-batch fingerprint 1";

pub const RESULTS: Kind = Kind {
    name: "the results of run-batch",
    recognizes,
};

/// A hash of all that shapes a run's answers.
#[derive(Clone, Copy)]
pub struct Setup([u8; 32]);

/// The results at a file's start that answer the first requests.
#[derive(Default)]
pub struct Kept {
    pub lines: usize,
    pub failed: usize,
    pub bytes: u64,
    /// Whether whole results follow them, which would be lost if the file were cut here.
    has_more: bool,
    /// Whether no request is left to answer.
    is_complete: bool,
}

impl Setup {
    pub fn new(description: &str) -> Self {
        Self(blake3::derive_key(
            FINGERPRINT_VERSION,
            description.as_bytes(),
        ))
    }

    pub fn fingerprint(&self, request: &[u8]) -> String {
        blake3::keyed_hash(&self.0, request).to_hex()[..16].into()
    }
}

fn recognizes(file: &mut dyn BufRead) -> io::Result<bool> {
    let mut is_first = true;
    loop {
        let mut head = Vec::new();
        file.take(HEAD.len() as u64).read_to_end(&mut head)?;
        if head != HEAD {
            // A kill cuts the last line short, and a power cut can leave zeros in its place.
            let written = head.split(|&byte| byte == 0).next().unwrap_or_default();
            return Ok(HEAD.starts_with(written) && !(is_first && written.is_empty()));
        }
        let mut line = head;
        file.read_until(b'\n', &mut line)?;
        if serde_json::from_slice(&line).is_ok_and(|result| !is_as_written(&result)) {
            return Ok(false);
        }
        is_first = false;
    }
}

/// OpenAI's results begin as ours do, and users add their own keys.
fn is_as_written(result: &Value) -> bool {
    let has_keys = |value: &Value, keys: &[&str]| {
        value
            .as_object()
            .is_some_and(|object| object.keys().eq(keys))
    };
    let own_id = result["id"].as_str().and_then(|id| id.split('_').nth(2));
    has_keys(result, &["id", "custom_id", "response", "error"])
        && has_keys(&result["response"], &["status_code", "request_id", "body"])
        && own_id == result["response"]["request_id"].as_str()
}

/// Each whole line's length, and its result unless it is damaged.
fn results(mut file: impl BufRead) -> impl Iterator<Item = io::Result<(u64, Value)>> {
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

pub fn has_answers(file: impl BufRead) -> bool {
    results(file)
        .map_while(Result::ok)
        .any(|(_, result)| result["response"]["status_code"] == 200)
}

impl Kept {
    /// Reads results beside the fingerprints of the requests, up to the first that differs.
    pub fn find(
        file: impl BufRead,
        mut fingerprints: impl Iterator<Item = io::Result<String>>,
    ) -> io::Result<Self> {
        let mut kept = Self::default();
        let mut wanted = fingerprints.next().transpose()?;
        for result in results(file) {
            let (len, result) = result?;
            let found = result["id"].as_str().and_then(|id| id.rsplit('_').next());
            // Only a fault of the request's own would come again.
            let is_final = matches!(
                result["response"]["status_code"].as_u64(),
                Some(200 | 400 | 404 | 413)
            );
            if !is_final || found.is_none() || found != wanted.as_deref() {
                kept.has_more = true;
                break;
            }
            kept.lines += 1;
            kept.failed += usize::from(!result["error"].is_null());
            kept.bytes += len;
            wanted = fingerprints.next().transpose()?;
        }
        kept.is_complete = wanted.is_none();
        Ok(kept)
    }

    /// Chooses between what the file and its draft hold. Results that are not kept last until all
    /// the new ones are there.
    pub fn choose(mut file: Self, draft: Self) -> (Start, Self) {
        // A batch that has ended was not interrupted, so whoever runs it again wants new answers.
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
