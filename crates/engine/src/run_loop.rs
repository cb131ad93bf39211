//! The engine's thread: schedule, execute, update.

use std::collections::HashMap;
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

pub struct RunLoop {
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
            let command =
                if self.generations.is_empty() { commands.recv().map_err(Into::into) } else { commands.try_recv() };
            match command {
                Ok(Command::Submit { first_id, requests, sink }) => {
                    requests
                        .into_iter()
                        .enumerate()
                        .for_each(|(index, request)| self.add(first_id, index, request, sink.clone()));
                }
                Ok(Command::Abort(ids)) => ids.for_each(|id| drop(self.remove(id))),
                Ok(Command::Stop) | Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) => self.step(),
            }
        }
    }

    fn publish_stats(&self) {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner) = self.scheduler.stats();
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
        let step = self.scheduler.schedule();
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
