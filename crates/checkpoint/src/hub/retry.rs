//! Retries requests to the Hub, with huggingface_hub's backoff.

use std::time::Duration;

use ops::{Error, Result};
use ureq::http::Response;

use super::client::header;

const MAX_RETRIES: u32 = 5;
/// The Hub's rate limits last five minutes. A far longer wait would look like a hang.
const MAX_WAIT_SECONDS: u64 = 3600;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// Nothing has answered yet. Most often there is no network, so this gives up sooner.
    Unreachable,
    Backoff,
    /// The Hub has asked for a wait of so many seconds.
    After(u64),
    /// A response's body was interrupted.
    Resume,
}

pub struct AttemptError {
    pub error: Error,
    pub retry: Retry,
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self {
            error,
            retry: Retry::Never,
        }
    }
}

pub type Attempt<T> = std::result::Result<T, AttemptError>;

impl Retry {
    pub fn of_reply<B>(reply: &Response<B>) -> Self {
        let status = reply.status().as_u16();
        if !matches!(status, 408 | 429 | 500 | 502..) {
            return Self::Never;
        }
        let reset = header(reply, "ratelimit")
            .filter(|_| status == 429)
            .and_then(seconds_to_reset);
        reset
            .or_else(|| header(reply, "retry-after")?.parse().ok())
            .map_or(Self::Backoff, Self::After)
    }

    /// The seconds to wait after this many retries, or `None` to give up.
    fn delay_seconds(self, retries: u32) -> Option<u64> {
        match self {
            _ if retries == MAX_RETRIES => None,
            Self::Never => None,
            Self::Unreachable => (retries < 2).then_some(1 << retries),
            Self::Backoff => Some(1 << retries.min(3)),
            // The Hub rounds down.
            Self::After(seconds) => (seconds <= MAX_WAIT_SECONDS).then(|| seconds + 1),
            Self::Resume => Some(1),
        }
    }
}

/// From a header such as `"api";r=0;t=55`, if one of its limits has no requests remaining.
fn seconds_to_reset(limits: &str) -> Option<u64> {
    let parameter = |limit: &str, name: &str| {
        let (_, value) = limit
            .split(';')
            .filter_map(|part| part.split_once('='))
            .find(|(key, _)| key.trim() == name)?;
        value.trim().parse::<u64>().ok()
    };
    limits
        .split(',')
        .filter(|limit| parameter(limit, "r") == Some(0))
        .filter_map(|limit| parameter(limit, "t"))
        .max()
}

pub fn with_retries<T>(mut attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
    let mut retries = 0;
    loop {
        let AttemptError { error, retry } = match attempt() {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        let Some(seconds) = retry.delay_seconds(retries) else {
            return Err(error);
        };
        let cause = error
            .message
            .rsplit_once("; ")
            .map_or(&*error.message, |(cause, _)| cause);
        tracing::warn!("{cause}; trying again in {seconds} s");
        std::thread::sleep(Duration::from_secs(seconds));
        retries += 1;
    }
}
