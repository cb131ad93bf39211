//! The engine's thread: schedule, execute, update.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};

use ops::{LengthRule, Picked};
use scheduler::{Id, Scheduler, Stats};
use text::Tokenizer;

use crate::generation::{Generation, Sink};
use crate::ranks::Execute;
use crate::{Finish, Request};

pub enum Command {
    Submit { first_id: Id, requests: Vec<Request>, sink: Sink },
    Abort(Range<Id>),
    Stop,
}

/// The requests of one call that the scheduler has not been given yet.
pub struct Call {
    first_id: Id,
    requests: std::iter::Enumerate<std::vec::IntoIter<Request>>,
    sink: Sink,
}

pub struct RunLoop {
    /// Calls take turns at the free places, so that a large one does not hold up all that come after it.
    pub calls: VecDeque<Call>,
    pub places: usize,
    pub scheduler: Scheduler,
    pub executor: Box<dyn Execute>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub length_rule: LengthRule,
    pub seeds: fastrand::Rng,
    pub generations: HashMap<Id, Generation>,
    pub stats: Arc<Mutex<Stats>>,
}

impl RunLoop {
    pub fn run(mut self, commands: &Receiver<Command>) {
        self.executor.enter();
        loop {
            self.publish_stats();
            let command = if self.generations.is_empty() && self.calls.is_empty() {
                commands.recv().map_err(Into::into)
            } else {
                commands.try_recv()
            };
            match command {
                Ok(Command::Submit { first_id, requests, sink }) => {
                    self.calls.push_back(Call { first_id, requests: requests.into_iter().enumerate(), sink });
                }
                Ok(Command::Abort(ids)) => {
                    self.calls.retain(|call| !ids.contains(&call.first_id));
                    ids.for_each(|id| drop(self.remove(id)));
                }
                Ok(Command::Stop) | Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) => self.step(),
            }
        }
    }

    fn publish_stats(&self) {
        let (stats, queued) =
            (self.scheduler.stats(), self.calls.iter().map(|call| call.requests.len()).sum::<usize>());
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner) = Stats { waiting: stats.waiting + queued, ..stats };
    }

    fn fill_places(&mut self) {
        while self.generations.len() < self.places
            && let Some(mut call) = self.calls.pop_front()
        {
            if let Some((index, request)) = call.requests.next() {
                self.add(call.first_id, index, request, call.sink.clone());
            }
            self.calls.extend((call.requests.len() > 0).then_some(call));
        }
    }

    fn add(&mut self, first_id: Id, index: usize, request: Request, sink: Sink) {
        let mut generation = Generation::new(&request, index, request.seed.unwrap_or_else(|| self.seeds.u64(..)), sink);
        let (id, len, scored) = (first_id + index as Id, request.prompt.len(), request.rules.prompt_logprobs.is_some());
        if request.max_tokens == 0 && !scored {
            return generation.report(0, Some(Finish::Length));
        }
        let (wanted_from, rope_length) = (if scored { 0 } else { len - 1 }, self.length_rule.rope_length(len, len));
        let salt = request.rules.salt.clone().into_bytes();
        self.scheduler.add(id, scheduler::Request { prompt: request.prompt, wanted_from, rope_length, salt });
        self.generations.insert(id, generation);
    }

    fn remove(&mut self, id: Id) -> Option<Generation> {
        self.scheduler.remove(id);
        self.generations.remove(&id)
    }

    fn finish(&mut self, id: Id, finish: Finish) {
        let cached = self.scheduler.cached_tokens(id);
        if let Some(mut generation) = self.remove(id) {
            self.publish_stats();
            generation.report(cached, Some(finish));
        }
    }

    fn step(&mut self) {
        self.fill_places();
        let step = self.scheduler.schedule();
        if step.parts.is_empty() {
            return;
        }
        let (mut rows, mut picks, mut owners, mut only_scored) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut first_row = 0;
        for (part, slice) in step.parts.iter().zip(&step.batch.slices) {
            for position in part.wanted.clone() {
                let Some(pick) = self.generations[&part.id].pick(self.scheduler.tokens(part.id), position) else {
                    only_scored.push(part.id);
                    continue;
                };
                rows.push((first_row + position - slice.start) as u32);
                picks.push(pick);
                owners.push((part.id, position));
            }
            first_row += slice.len;
        }
        let picked = self.executor.execute(step.batch, rows, &picks);
        for ((id, position), picked) in owners.into_iter().zip(picked) {
            self.update(id, position, picked);
        }
        for id in only_scored {
            if self.generations.contains_key(&id) {
                self.finish(id, Finish::Length);
            }
        }
    }

    fn update(&mut self, id: Id, position: usize, picked: Option<Picked>) {
        let Some(generation) = self.generations.get_mut(&id) else {
            return;
        };
        let Some(picked) = picked else {
            return self.finish(id, Finish::NotFinite);
        };
        if position + 1 < generation.prompt_len {
            return generation.score_prompt(picked);
        }
        let token = picked.token;
        if let Some(finish) = generation.accept(picked, self.tokenizer.as_deref()) {
            return self.finish(id, finish);
        }
        generation.report(self.scheduler.cached_tokens(id), None);
        self.scheduler.append(id, token, self.length_rule.rope_length(generation.prompt_len, position + 2));
    }
}
