//! What the servers in a race are asked to do.

use std::fmt;
use std::str::FromStr;

use ops::{Error, Result, error};
use serde::{Serialize, Serializer};

use crate::bench::workload::BatchShape;

const MAX_PREFIX_LEN: usize = 1 << 20;

/// Concurrent requests, written `REQUESTSxINPUT:OUTPUT` or `REQUESTSxPREFIX+INPUT:OUTPUT`.
#[derive(Clone, Copy, Debug)]
pub struct RaceWorkload {
    pub(super) shape: BatchShape,
    /// Tokens before each prompt, which the server is sent before the clock starts.
    pub(super) prefix_len: usize,
}

impl RaceWorkload {
    fn parse(text: &str) -> Option<Self> {
        let Some((start, lengths)) = text.split_once('+') else {
            return Some(Self {
                shape: text.parse().ok()?,
                prefix_len: 0,
            });
        };
        let (num_requests, prefix_len) = start.split_once('x')?;
        Some(Self {
            shape: format!("{num_requests}x{lengths}").parse().ok()?,
            prefix_len: prefix_len
                .parse()
                .ok()
                .filter(|&len| len <= MAX_PREFIX_LEN)?,
        })
    }
}

impl FromStr for RaceWorkload {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| {
            error!(
                "bad-flag",
                "expected REQUESTSxINPUT:OUTPUT or REQUESTSxPREFIX+INPUT:OUTPUT, such as 8x1024:32 \
                 or 1x16000+200:100, with at most 1024 requests"
            )
        })
    }
}

impl fmt::Display for RaceWorkload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BatchShape {
            num_requests,
            input_len,
            output_len,
        } = self.shape;
        match self.prefix_len {
            0 => self.shape.fmt(f),
            len => f.pad(&format!("{num_requests}x{len}+{input_len}:{output_len}")),
        }
    }
}

impl Serialize for RaceWorkload {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
