//! Speculative decoding (Leviathan et al., 2023): a proposer drafts the next tokens, and one step
//! of the target model verifies them all.
//!
//! A draft token is accepted only if it equals the token that would have been sampled anyway, with
//! the same random number. So speculation changes no output, greedy or sampled.

mod cost_model;
mod draft_cache;
mod draft_head;
mod draft_model;
mod draft_sampling;
mod ngram;
mod proposer;

pub use draft_head::DraftHeadProposer;
pub use draft_model::{DraftModelConfig, DraftModelProposer};
pub use draft_sampling::DraftVocab;
pub use ngram::NgramProposer;
pub use proposer::{ComputedRows, DraftRequest, DraftResult, Proposer, spare_rows};
