//! What the protocols write their responses from.

pub mod blocks;
pub mod json;
pub mod logprobs;
