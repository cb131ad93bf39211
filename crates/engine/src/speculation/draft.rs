//! Guesses with a small model, which has a cache of its own and reads a request only when it is to guess for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use ops::{BLOCK_TOKENS, Batch, BlockTables, Picked, Slice};
use plan::Plan;
use scheduler::Id;

use super::ledger::Ledger;
use super::{CHEAP_ROWS, Stream, Verdict};
use crate::ranks::{Execute, Ranks};

/// Unread tokens that are worth reading for each token still to come.
const READ_PER_TOKEN: usize = 16;
/// How often a draft is right when nothing more is known.
const USUAL_AGREEMENT: f64 = 0.65;
/// What one more row adds to a step of the large model, as a share of it.
const ROW_COST: f64 = 0.05;

pub struct Drafter {
    model: Ranks,
    /// Tokens that both models have.
    vocabulary: u32,
    length: usize,
    step_rows: usize,
    groups: usize,
    free: Vec<u32>,
    /// The least recently claimed first.
    texts: Vec<Text>,
    ledger: Ledger,
}

/// Tokens that the draft's cache holds. They outlast their request, for the next turn of its conversation.
struct Text {
    owner: Option<Id>,
    salt: String,
    tokens: Vec<u32>,
    blocks: BlockTables,
    /// Seconds spent on reading its owner's prompt.
    invested: f64,
}

/// One stream's guess in the making.
struct Guess<'a> {
    stream: &'a Stream<'a>,
    most: usize,
    tokens: Vec<u32>,
    /// The chance that all of them are right.
    chance: f64,
}

impl Text {
    fn shared_with(&self, tokens: &[u32]) -> usize {
        self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count()
    }
}

impl Drafter {
    pub fn new(model: Ranks, plan: &Plan, vocabulary: usize) -> Self {
        Self {
            model,
            vocabulary: vocabulary as u32,
            length: plan.length,
            step_rows: plan.step.rows,
            groups: plan.ranks[0].cache.groups.windows.len(),
            free: (0..plan.blocks as u32).rev().collect(),
            texts: Vec::new(),
            ledger: Ledger::default(),
        }
    }

    /// Each wish is a stream, of the step's `streams`, and the most tokens to guess for it.
    pub fn guess<'a>(
        &mut self,
        streams: usize,
        wishes: impl Iterator<Item = (&'a Stream<'a>, usize)>,
    ) -> HashMap<Id, Vec<u32>> {
        let Some(plain) = self.ledger.permit(streams, self.texts.iter().map(|text| text.invested).sum()) else {
            return HashMap::new();
        };
        let (began, mut done) = (Instant::now(), HashMap::new());
        let open = wishes.filter(|&(stream, most)| self.catch_up(stream, most));
        let mut open: Vec<_> =
            open.map(|(stream, most)| Guess { stream, most, tokens: Vec::new(), chance: 1.0 }).collect();
        while !open.is_empty() {
            let round = Instant::now();
            let picked = self.next_tokens(&open);
            let cost = round.elapsed().as_secs_f64() / plain + ROW_COST;
            for (mut guess, picked) in std::mem::take(&mut open).into_iter().zip(picked) {
                match picked.and_then(|picked| picked.logprobs).filter(|found| found.chosen.token < self.vocabulary) {
                    Some(found) => {
                        guess.tokens.push(found.chosen.token);
                        // Two models agree on the likeliest token more often than either would draw it.
                        guess.chance *= f64::from(found.chosen.logprob / 2.0).exp();
                    }
                    None => guess.most = 0,
                }
                if guess.tokens.len() < guess.most && guess.chance * USUAL_AGREEMENT > cost {
                    open.push(guess);
                } else {
                    done.insert(guess.stream.id, guess.tokens);
                }
            }
        }
        self.ledger.spend(began.elapsed().as_secs_f64());
        done
    }

    pub fn note(&mut self, seconds: f64, verdicts: &[Verdict]) {
        let (guessed, right) = verdicts.iter().fold((0, 0), |sum, next| (sum.0 + next.guessed, sum.1 + next.right));
        self.ledger.note(verdicts.len(), seconds, guessed, right);
    }

    pub fn forget(&mut self, id: Id) {
        for text in self.texts.iter_mut().filter(|text| text.owner == Some(id)) {
            (text.owner, text.invested) = (None, 0.0);
        }
    }

    /// Finds room for a stream and `most` more tokens, and reads all but its last few. Says whether that was worthwhile.
    fn catch_up(&mut self, stream: &Stream, most: usize) -> bool {
        let (tokens, mut text) = (stream.tokens, self.claim(stream));
        let shared = text.shared_with(&tokens[..tokens.len() - 1]);
        let is_ready = tokens.len() + most <= self.length
            && tokens.len() - shared <= READ_PER_TOKEN * stream.generation.room_to_guess()
            && self.reserve(&mut text, tokens.len() + most);
        if is_ready {
            text.tokens.truncate(shared);
        }
        if is_ready && tokens.len() - shared > CHEAP_ROWS {
            let began = Instant::now();
            for chunk in tokens[shared..tokens.len() - 1].chunks(self.step_rows) {
                let mut batch = Batch::default();
                append(&mut batch, &mut text, chunk, self.vocabulary);
                self.model.execute(batch, Vec::new(), &[]);
            }
            text.invested += began.elapsed().as_secs_f64();
        }
        self.texts.push(text);
        is_ready
    }

    /// Takes out the stream's own text, or the idle one that shares the most with it, or a new one.
    fn claim(&mut self, Stream { id, tokens, generation }: &Stream) -> Text {
        let salt = generation.salt();
        let own = self.texts.iter().position(|text| text.owner == Some(*id));
        let found = own.or_else(|| {
            let idle = self.texts.iter().enumerate().filter(|(_, text)| text.owner.is_none() && text.salt == salt);
            idle.max_by_key(|(_, text)| text.shared_with(tokens)).map(|(at, _)| at)
        });
        if found.is_none() && self.texts.len() >= CHEAP_ROWS {
            self.evict();
        }
        let owner = Some(*id);
        match found {
            Some(at) => Text { owner, ..self.texts.remove(at) },
            None => {
                let blocks = Arc::new(vec![Vec::new(); self.groups]);
                Text { owner, salt: salt.into(), tokens: Vec::new(), blocks, invested: 0.0 }
            }
        }
    }

    /// Gives a text the blocks for `len` tokens, if idle texts can spare them.
    fn reserve(&mut self, text: &mut Text, len: usize) -> bool {
        let (wanted, held) = (len.div_ceil(BLOCK_TOKENS), text.blocks[0].len());
        while self.free.len() < wanted.saturating_sub(held) * self.groups {
            if !self.evict() {
                return false;
            }
        }
        for table in Arc::make_mut(&mut text.blocks) {
            self.free.extend(table.drain(wanted.min(held)..));
            table.extend(self.free.drain(self.free.len() - wanted.saturating_sub(held)..));
        }
        true
    }

    fn evict(&mut self) -> bool {
        let idle = self.texts.iter().position(|text| text.owner.is_none()).map(|at| self.texts.remove(at));
        idle.map(|text| self.free.extend(text.blocks.concat())).is_some()
    }

    /// One step of the draft model, which gives each guess its likeliest next token.
    fn next_tokens(&mut self, guesses: &[Guess]) -> Vec<Option<Picked>> {
        let (mut batch, mut rows, mut picks) = (Batch::default(), Vec::new(), Vec::new());
        for Guess { stream, tokens, .. } in guesses {
            let text = self.texts.iter_mut().find(|text| text.owner == Some(stream.id)).expect("it has caught up");
            let unread = tokens.last().map_or_else(|| &stream.tokens[text.tokens.len()..], std::slice::from_ref);
            append(&mut batch, text, unread, self.vocabulary);
            rows.push(batch.tokens.len() as u32 - 1);
            picks.push(stream.generation.draft_pick(self.vocabulary));
        }
        self.model.execute(batch, rows, &picks)
    }
}

/// Adds the text's next tokens to a batch. Any token will do for one that the draft lacks.
fn append(batch: &mut Batch, text: &mut Text, tokens: &[u32], vocabulary: u32) {
    batch.tokens.extend(tokens.iter().map(|token| token % vocabulary));
    batch.slices.push(Slice {
        start: text.tokens.len(),
        len: tokens.len(),
        rope_length: 0,
        blocks: text.blocks.clone(),
    });
    text.tokens.extend(tokens);
}
