//! One request's recurrent states.
//!
//! A state cannot be cut back, so one is kept wherever a request may have to go on from: after each
//! guessed token, and at a few *landmarks* of its prompt, where the prefix cache takes it.

use std::collections::VecDeque;

use ops::{State, States};

use crate::pool::{Key, Pool, PrefixHash};

#[derive(Default)]
pub struct Recurrence {
    /// In one state. Without recurrent layers it is 0, and all of this does nothing.
    pub blocks: usize,
    /// After the computed tokens.
    current: Option<State>,
    /// Whether that came from the prefix cache, and so may not be written.
    is_borrowed: bool,
    /// After each guess of the last step.
    guessed: VecDeque<State>,
    /// Those that only the last step needs, each with its prefix if it is to be cached.
    spent: Vec<(State, Option<PrefixHash>)>,
}

/// A state's blocks count as groups down from the last.
fn key(prefix: PrefixHash, index: usize) -> Key {
    (prefix, u32::MAX - index as u32)
}

impl Recurrence {
    pub fn new(blocks: usize) -> Self {
        Self {
            blocks,
            ..Self::default()
        }
    }

    pub fn find(&self, pool: &Pool, prefix: PrefixHash) -> Option<State> {
        (0..self.blocks)
            .map(|index| pool.find(&key(prefix, index)))
            .collect()
    }

    pub fn borrow(&mut self, pool: &mut Pool, state: State) {
        state.iter().for_each(|&block| pool.share(block));
        self.current = Some(state);
        self.is_borrowed = true;
    }

    /// How many more blocks a step with so many guesses needs.
    pub fn blocks_wanted(&self, guesses: usize) -> usize {
        self.blocks * (guesses + usize::from(self.current.is_none() || self.is_borrowed))
    }

    fn allocate(&self, pool: &mut Pool) -> State {
        (0..self.blocks).map(|_| pool.allocate()).collect()
    }

    /// For a slice of `count` known tokens, and then the guesses.
    pub fn step(&mut self, pool: &mut Pool, count: usize, guesses: usize) -> States {
        if self.blocks == 0 {
            return States::default();
        }
        let before = self.current.take();
        self.spent.extend(
            before
                .clone()
                .filter(|_| self.is_borrowed)
                .map(|state| (state, None)),
        );
        let own = before
            .clone()
            .filter(|_| !self.is_borrowed)
            .unwrap_or_else(|| self.allocate(pool));
        self.current = Some(own.clone());
        self.is_borrowed = false;
        self.guessed = (0..guesses).map(|_| self.allocate(pool)).collect();
        States {
            before,
            after: (count..)
                .zip([own].into_iter().chain(self.guessed.iter().cloned()))
                .collect(),
        }
    }

    /// Has the step also leave its state after `count` tokens for the prefix cache, if there is
    /// room.
    pub fn keep(&mut self, pool: &mut Pool, states: &mut States, count: usize, prefix: PrefixHash) {
        if pool.free() >= self.blocks && self.find(pool, prefix).is_none() {
            let state = self.allocate(pool);
            states.after.insert(
                states.after.partition_point(|(other, _)| *other < count),
                (count, state.clone()),
            );
            self.spent.push((state, Some(prefix)));
        }
    }

    pub fn confirm_guess(&mut self) {
        if let Some(next) = self.guessed.pop_front() {
            self.spent
                .extend(self.current.replace(next).map(|state| (state, None)));
        }
    }

    /// Called between steps. Unlike keys and values, a state cannot be read in the step that writes
    /// it.
    pub fn settle(&mut self, pool: &mut Pool) {
        for (state, prefix) in self
            .spent
            .drain(..)
            .chain(self.guessed.drain(..).map(|state| (state, None)))
        {
            for (index, &block) in state.iter().enumerate() {
                prefix
                    .into_iter()
                    .for_each(|prefix| pool.publish(block, key(prefix, index)));
                pool.release(block);
            }
        }
    }

    pub fn release_all(&mut self, pool: &mut Pool) {
        self.spent
            .extend(self.current.take().map(|state| (state, None)));
        self.settle(pool);
    }
}
