//! Guesses with a small model, which has a cache of its own and reads a request only when it is to
//! guess for it.

use std::collections::HashMap;
use std::time::Instant;

use executor::Executor;
use ops::{Batch, Choice, Draw, Penalties, SamplerOutput, Sampling, SamplingMetadata};
use scheduler::RequestId;

use super::ledger::Ledger;
use super::texts::Texts;
use super::{CHEAP_ROWS, Stream, Verdict};

/// A request may have had `1 + generated² / PATIENCE` steps' time for reading its prompt. A short
/// reply to a long prompt then loses little, and a long one waits little for its first guess.
const PATIENCE: f64 = 128.0;
/// How often a draft is right when nothing more is known.
const USUAL_AGREEMENT: f64 = 0.65;
/// What one more row adds to a step of the large model, as a share of it.
const ROW_COST: f64 = 0.05;

pub struct Drafter {
    model: Box<dyn Executor>,
    /// Tokens that both models have.
    vocabulary: u32,
    step_rows: usize,
    texts: Texts,
    ledger: Ledger,
    /// For each request, the steps' time that went into reading it and that its guesses have not
    /// yet earned back.
    invested: HashMap<RequestId, f64>,
}

/// One stream's guess in the making.
struct Guess<'a> {
    stream: &'a Stream<'a>,
    most: usize,
    tokens: Vec<u32>,
    /// The chance that all of them are right.
    chance: f64,
}

impl Drafter {
    /// The model's cache holds `length` tokens in each of its `groups`.
    pub fn new(
        model: Box<dyn Executor>,
        length: usize,
        step_rows: usize,
        groups: usize,
        vocabulary: usize,
    ) -> Self {
        let texts = Texts::new(length, groups);
        let vocabulary = vocabulary as u32;
        Self {
            model,
            vocabulary,
            step_rows,
            texts,
            ledger: Ledger::default(),
            invested: HashMap::new(),
        }
    }

    /// Each wish is a stream, of the step's `streams`, and the most tokens to guess for it.
    pub fn guess<'a>(
        &mut self,
        streams: usize,
        wishes: impl Iterator<Item = (&'a Stream<'a>, usize)>,
    ) -> HashMap<RequestId, Vec<u32>> {
        let (mut done, Some(plain)) = (HashMap::new(), self.ledger.permit(streams)) else {
            return HashMap::new();
        };
        let open = wishes.filter(|&(stream, most)| self.catch_up(stream, most, plain));
        let mut open: Vec<_> = open
            .map(|(stream, most)| Guess {
                stream,
                most,
                tokens: Vec::new(),
                chance: 1.0,
            })
            .collect();
        while !open.is_empty() {
            let began = Instant::now();
            let picked = self.next_tokens(&open);
            let cost = began.elapsed().as_secs_f64() / plain;
            self.ledger.spend(cost);
            for (mut guess, picked) in std::mem::take(&mut open).into_iter().zip(picked) {
                match picked
                    .and_then(|picked| picked.logprobs)
                    .filter(|found| found.chosen.token < self.vocabulary)
                {
                    Some(found) => {
                        guess.tokens.push(found.chosen.token);
                        // Two models agree on the likeliest token more often than either would draw
                        // it.
                        guess.chance *= f64::from(found.chosen.logprob / 2.0).exp();
                    }
                    None => guess.most = 0,
                }
                if guess.tokens.len() < guess.most
                    && guess.chance * USUAL_AGREEMENT > cost + ROW_COST
                {
                    open.push(guess);
                } else {
                    done.insert(guess.stream.id, guess.tokens);
                }
            }
        }
        done
    }

    pub fn note(&mut self, seconds: f64, verdicts: &[Verdict]) {
        for Verdict { id, right, .. } in verdicts {
            self.invested
                .entry(*id)
                .and_modify(|steps| *steps = (*steps - *right as f64).max(0.0));
        }
        let (guessed, right) = verdicts.iter().fold((0, 0), |sum, next| {
            (sum.0 + next.guessed, sum.1 + next.right)
        });
        self.ledger.note(verdicts.len(), seconds, guessed, right);
    }

    pub fn forget(&mut self, id: RequestId) {
        self.texts.release(id);
        self.ledger.spend(self.invested.remove(&id).unwrap_or(0.0));
    }

    /// Reads a stream on, for no longer than a `plain` step or so. Says whether only its last few
    /// tokens are left.
    fn catch_up(&mut self, stream: &Stream, most: usize, plain: f64) -> bool {
        let Some(text) = self.texts.claim(stream, most) else {
            return false;
        };
        let invested = self.invested.entry(stream.id).or_default();
        let allowed = (1.0 + stream.generated.pow(2) as f64 / PATIENCE).min(*invested + 1.0);
        while text.unread(stream.tokens).len() > CHEAP_ROWS && *invested < allowed {
            let began = Instant::now();
            let mut batch = Batch::default();
            let unread = text.unread(stream.tokens);
            text.append(
                &unread[..self.step_rows.min(unread.len() - 1)],
                self.vocabulary,
                &mut batch,
            );
            execute(&mut *self.model, batch, Vec::new(), &[]);
            *invested += began.elapsed().as_secs_f64() / plain;
        }
        text.unread(stream.tokens).len() <= CHEAP_ROWS
    }

    /// One step of the draft model, which gives each guess the likeliest next token that its
    /// request allows.
    fn next_tokens(&mut self, guesses: &[Guess]) -> Vec<Option<SamplerOutput>> {
        let mut batch = Batch::default();
        let mut rows = Vec::new();
        let mut picks = Vec::new();
        let seen = &HashMap::new();
        for Guess { stream, tokens, .. } in guesses {
            let text = self.texts.of(stream.id);
            let Stream { allowed, bias, .. } = stream;
            text.append(
                tokens
                    .last()
                    .map_or(text.unread(stream.tokens), std::slice::from_ref),
                self.vocabulary,
                &mut batch,
            );
            rows.push(batch.tokens.len() as u32 - 1);
            let draw = Draw {
                mask: &[],
                sampling: Sampling {
                    temperature: 0.0,
                    min_p: 0.0,
                    top_k: 0,
                    top_p: 1.0,
                },
                uniform: 0.0,
                allowed: &allowed[..allowed.partition_point(|&token| token < self.vocabulary)],
                banned: &[],
                bias: if bias.iter().all(|&(token, _)| token < self.vocabulary) {
                    bias
                } else {
                    &[]
                },
                penalties: Penalties::NONE,
                seen,
            };
            picks.push(SamplingMetadata {
                choice: Choice::Draw(draw),
                logprobs: Some(0),
            });
        }
        execute(&mut *self.model, batch, rows, &picks)
    }
}

/// A device that has failed gives no guesses. The large model's next step will say why.
fn execute(
    model: &mut dyn Executor,
    batch: Batch,
    rows: Vec<u32>,
    picks: &[SamplingMetadata],
) -> Vec<Option<SamplerOutput>> {
    model
        .submit(batch, rows, picks)
        .and_then(|()| model.collect())
        .unwrap_or_else(|_| vec![None; picks.len()])
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ops::{BLOCK_TOKENS, Logprob, Logprobs};

    use super::*;

    const LENGTH: usize = 400;

    fn next_token(tokens: impl Iterator<Item = u32>) -> u32 {
        tokens.fold(7, |hash, token| (hash * 31 + token) % 997)
    }

    /// Sure of a token that depends on all that its last group of blocks holds.
    struct Hashing(Vec<u32>, Vec<Option<SamplerOutput>>);

    impl Executor for Hashing {
        fn pin_thread(&self) {}

        fn hidden_states(&mut self, _: Batch, _: Vec<u32>) -> ops::Result<Vec<f32>> {
            unreachable!("a draft does not pool")
        }

        fn encode_image(&mut self, _: Arc<models::Patches>, _: models::Stage) -> ops::Result<()> {
            Ok(())
        }

        fn overlap(&self) -> executor::Overlap {
            executor::Overlap::None
        }

        fn follow(&mut self) -> ops::Result<()> {
            Ok(())
        }

        fn collect(&mut self) -> ops::Result<Vec<Option<SamplerOutput>>> {
            Ok(std::mem::take(&mut self.1))
        }

        fn submit(
            &mut self,
            batch: Batch,
            rows: Vec<u32>,
            _: &[SamplingMetadata],
        ) -> ops::Result<()> {
            let place = |table: &[u32], at: usize| {
                table[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS
            };
            for ((slice, at), &token) in batch.rows().zip(&batch.tokens) {
                slice
                    .block_tables
                    .iter()
                    .for_each(|table| self.0[place(table, at)] = token);
            }
            let pick = |(slice, last): (&ops::Slice, usize)| {
                let token =
                    next_token((0..=last).map(|at| self.0[place(&slice.block_tables[1], at)]));
                let chosen = Logprob {
                    token,
                    logprob: 0.0,
                    rank: 1,
                };
                SamplerOutput {
                    token,
                    logprobs: Some(Logprobs {
                        chosen,
                        top: Vec::new(),
                    }),
                }
            };
            self.1 = rows
                .iter()
                .map(|&row| batch.rows().nth(row as usize).map(pick))
                .collect();
            Ok(())
        }
    }

    #[test]
    fn guesses_follow_from_the_stream_alone_through_rejections_turns_and_evictions() {
        let cache = vec![0; 2 * LENGTH.next_multiple_of(BLOCK_TOKENS)];
        let mut drafter = Drafter::new(Box::new(Hashing(cache, Vec::new())), LENGTH, 16, 2, 997);
        let mut random = fastrand::Rng::with_seed(1);
        let mut talks = [vec![1], vec![2], vec![3], vec![4]];
        let mut ids = [0, 1, 2, 3];
        let mut checked = 0;
        for round in 0..3000 {
            let pair = [round / 50 % 4, (round / 50 + 1) % 4];
            if round % 50 == 0 {
                ids.into_iter().for_each(|id| drafter.forget(id));
                ids = ids.map(|id| id + 4);
                talks[pair[0]].truncate(random.usize(1..120));
                talks[pair[0]].extend((0..random.usize(..40)).map(|_| random.u32(..997)));
            }
            // Steps that take an hour make all drafting worthwhile.
            drafter.ledger.note(2, 3600.0, 0, 0);
            let streams = pair.map(|at| Stream {
                id: ids[at],
                tokens: &talks[at],
                generated: 9,
                room: 9,
                salt: "",
                allowed: &[],
                bias: &[],
            });
            let mut guesses = drafter.guess(2, streams.iter().map(|stream| (stream, 3)));
            for at in pair {
                let guess = guesses.remove(&ids[at]).unwrap_or_default();
                let kept = talks[at].len() + random.usize(..4);
                for token in guess {
                    assert_eq!(token, next_token(talks[at].iter().copied()));
                    talks[at].push(token);
                    checked += 1;
                }
                talks[at].truncate(kept);
                talks[at].push(random.u32(..997));
            }
        }
        assert!(checked > 6000, "{checked}");
    }
}
