//! The ranks of one process, each with a card and a thread.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use ops::{Failure, Rank, Result};

use crate::Card;
use crate::ffi::nccl::Communicator;

#[derive(Default)]
struct Ballot {
    round: u64,
    votes: usize,
    tally: (u64, u64),
    outcome: (u64, u64),
}

/// One rank's place among the others.
pub struct Member {
    pub(crate) rank: Rank,
    pub(crate) communicator: Communicator,
    pub(crate) failure: Arc<Failure>,
    ballot: Arc<(Mutex<Ballot>, Condvar)>,
}

impl Member {
    pub fn team(cards: &[&Card], failure: &Arc<Failure>) -> Result<Vec<Self>> {
        let communicators = Communicator::for_cards(&Vec::from_iter(cards.iter().map(|card| card.ordinal as i32)))?;
        let ballot = Arc::<(Mutex<Ballot>, Condvar)>::default();
        let member =
            |(rank, communicator)| Self { rank, communicator, failure: failure.clone(), ballot: ballot.clone() };
        Ok(Rank::all(cards.len()).zip(communicators).map(member).collect())
    }

    /// Gives all ranks one hash of their keys, and the largest of their sizes. NCCL needs them to capture and replay the same steps.
    pub(crate) fn agree(&self, key: u64, size: u64) -> Result<(u64, u64)> {
        let (ballot, closed) = &*self.ballot;
        let mut ballot = ballot.lock().unwrap_or_else(PoisonError::into_inner);
        let (round, vote) = (ballot.round, BuildHasherDefault::<DefaultHasher>::new().hash_one((self.rank.index, key)));
        (ballot.votes, ballot.tally) =
            (ballot.votes + 1, (ballot.tally.0.wrapping_add(vote), ballot.tally.1.max(size)));
        if ballot.votes == self.rank.count {
            *ballot = Ballot { round: round + 1, outcome: ballot.tally, ..Ballot::default() };
            closed.notify_all();
        }
        while ballot.round == round {
            self.failure.check()?;
            ballot = closed.wait_timeout(ballot, Duration::from_millis(20)).unwrap_or_else(PoisonError::into_inner).0;
        }
        Ok(ballot.outcome)
    }
}
