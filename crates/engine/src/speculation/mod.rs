//! Guesses the next tokens, so that one step can check several.
//!
//! A guess is kept only where it equals the token that would have been drawn anyway, with the same
//! random number. So speculation changes no output, greedy or sampled.

mod draft;
mod ledger;
mod lookup;
mod texts;

use std::collections::HashMap;

use config::{CHEAP_ROWS, SpeculativeConfig, SpeculativeMethod};
pub use draft::Drafter;
use lookup::{Lookup, Record};
use scheduler::RequestId;

/// A request that is decoding.
pub struct Stream<'a> {
    pub id: RequestId,
    pub tokens: &'a [u32],
    pub generated: usize,
    /// The most tokens that may be guessed.
    pub room: usize,
    pub salt: &'a str,
    /// As in [`ops::Draw`].
    pub allowed: &'a [u32],
    pub bias: &'a [(u32, f32)],
}

/// What became of one request's guess.
pub struct Verdict {
    pub id: RequestId,
    pub guessed: usize,
    pub right: usize,
}

pub struct Guesser {
    most: usize,
    source: Source,
}

enum Source {
    Lookup(Lookup, HashMap<RequestId, Record>),
    Draft(Box<Drafter>),
}

impl Guesser {
    /// `drafter` is the loaded draft model, if the settings name one.
    pub fn new(settings: &SpeculativeConfig, drafter: Option<Drafter>) -> Option<Self> {
        let source = match settings.method {
            SpeculativeMethod::Ngram(config) => Source::Lookup(Lookup { config }, HashMap::new()),
            SpeculativeMethod::Draft { .. } => Source::Draft(Box::new(drafter?)),
        };
        Some(Self {
            most: settings.num_speculative_tokens,
            source,
        })
    }

    /// Guesses for a step that has these streams and nothing else.
    pub fn guess(&mut self, streams: &[Stream]) -> HashMap<RequestId, Vec<u32>> {
        let share = (CHEAP_ROWS / streams.len().max(1))
            .saturating_sub(1)
            .min(self.most);
        let wishes = streams
            .iter()
            .map(|stream| (stream, share.min(stream.room)));
        let wishes = wishes.filter(|&(_, most)| most > 0);
        match &mut self.source {
            Source::Lookup(lookup, records) => wishes
                .map(|(&Stream { id, tokens, .. }, most)| {
                    (
                        id,
                        lookup.guess(tokens, most, records.entry(id).or_default()),
                    )
                })
                .collect(),
            Source::Draft(drafter) => drafter.guess(streams.len(), wishes),
        }
    }

    /// Takes the outcome of a step of `seconds` that only decoded, with a verdict for each of its
    /// streams.
    pub fn note(&mut self, seconds: f64, verdicts: &[Verdict]) {
        match &mut self.source {
            Source::Lookup(_, records) => {
                for verdict in verdicts.iter().filter(|verdict| verdict.guessed > 0) {
                    records
                        .entry(verdict.id)
                        .and_modify(|record| record.note(verdict.guessed, verdict.right));
                }
            }
            Source::Draft(drafter) => drafter.note(seconds, verdicts),
        }
    }

    pub fn forget(&mut self, id: RequestId) {
        match &mut self.source {
            Source::Lookup(_, records) => _ = records.remove(&id),
            Source::Draft(drafter) => drafter.forget(id),
        }
    }
}
