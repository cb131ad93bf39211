//! The engine's thread: schedule, execute, update. Where the device allows, the next step is
//! scheduled while one runs.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use executor::{Executor, Overlap};
use models::Architecture;
use ops::{LengthRule, PENDING, Result, SamplerOutput};
use plan::Plan;
use plan::pooling::Pooler;
use scheduler::{
    ImageSpan, RequestId, ScheduledRequest, Scheduler, SchedulerConfig, SchedulerHooks,
    SchedulerOutput, Stats,
};
use text::{Advance, Tokenizer};

use crate::gallery::Gallery;
use crate::generation::{Generation, Progress, Sink};
use crate::mask_waits::MaskWaits;
use crate::pace::Pace;
use crate::replicas::Load;
use crate::speculation::{Guesser, Verdict};
use crate::{Event, Finish, Observer, Options, Request};

pub enum Command {
    /// Each request has its index in its call.
    Submit {
        first_id: RequestId,
        requests: Vec<(usize, Request, Load)>,
        sink: Sink,
        arrival: Instant,
    },
    Observe(Observer),
    Abort(Range<RequestId>),
    /// From the grammar of a sequence that awaits it.
    Mask(RequestId, Advance),
    Stop,
}

#[derive(Clone, Copy, Default)]
pub struct Status {
    pub stats: Stats,
    /// When its current step began, unless it is idle.
    pub busy_since: Option<Instant>,
}

/// The requests of one call that the scheduler has not been given yet.
struct Call {
    first_id: RequestId,
    requests: std::vec::IntoIter<(usize, Request, Load)>,
    sink: Sink,
    priority: i64,
    arrival: Instant,
}

/// A step that has been submitted.
struct Flight {
    /// Each with its number of picks.
    parts: Vec<(ScheduledRequest, usize)>,
    prompt_tokens: usize,
    began: Instant,
}

pub struct RunLoop {
    /// In order of priority. Equal ones take turns at the free places, so that a large one does not
    /// hold up all that come after it.
    calls: VecDeque<Call>,
    places: usize,
    pace: Pace,
    guesser: Option<Guesser>,
    gallery: Option<Gallery>,
    pooler: Option<Arc<Pooler>>,
    scheduler: Scheduler,
    executor: Box<dyn Executor>,
    flights: VecDeque<Flight>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    length_rule: LengthRule,
    seeds: fastrand::Rng,
    generations: HashMap<RequestId, Generation>,
    mask_waits: MaskWaits,
    /// Whether the last step ran nothing, and no command has come since.
    is_stalled: bool,
    pub inbox: Sender<Command>,
    commands: Receiver<Command>,
    /// The requests that those calls still hold.
    queued: usize,
    observer: Observer,
    pub status: Arc<Mutex<Status>>,
}

struct Advice<'a> {
    generations: &'a HashMap<RequestId, Generation>,
    guesses: HashMap<RequestId, Vec<u32>>,
    gallery: &'a mut Option<Gallery>,
    length_rule: &'a LengthRule,
}

impl SchedulerHooks for Advice<'_> {
    fn draft_tokens(&mut self, id: RequestId, tokens: &[u32], room: usize) -> Vec<u32> {
        let mut guess = self.guesses.remove(&id).unwrap_or_default();
        guess.truncate(room);
        let rope = |more: usize| {
            self.length_rule
                .rope_length(self.generations[&id].prompt_len, tokens.len() + more)
        };
        if rope(guess.len()) == rope(0) {
            guess
        } else {
            Vec::new()
        }
    }

    fn is_image_ready(&mut self, id: RequestId, image: usize) -> bool {
        self.gallery
            .as_mut()
            .is_none_or(|gallery| gallery.is_ready(&self.generations[&id], image))
    }
}

impl RunLoop {
    pub fn new(
        options: &Options,
        model: &Architecture,
        plan: &Plan,
        executor: Box<dyn Executor>,
        guesser: Option<Guesser>,
        pooler: Option<Arc<Pooler>>,
        tokenizer: Option<Arc<Tokenizer>>,
    ) -> Self {
        let config = SchedulerConfig {
            max_num_batched_tokens: plan.step.rows,
            max_num_seqs: options.max_num_seqs,
            num_blocks: plan.num_blocks,
            groups: plan.ranks[0].cache.groups.clone(),
            enable_prefix_caching: options.enable_prefix_caching && !model.is_encoder(),
            whole_prompts: model.is_encoder(),
        };
        let (inbox, commands) = std::sync::mpsc::channel();
        Self {
            calls: VecDeque::new(),
            places: options.max_num_seqs,
            pace: Pace::default(),
            guesser,
            pooler,
            scheduler: Scheduler::new(config),
            executor,
            flights: VecDeque::new(),
            tokenizer,
            length_rule: model.length_rule(),
            gallery: model
                .vision
                .clone()
                .map(|vision| Gallery::new(vision, model.uses_mrope())),
            seeds: options
                .seed
                .map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            generations: HashMap::new(),
            mask_waits: MaskWaits::default(),
            is_stalled: false,
            inbox,
            commands,
            queued: 0,
            observer: Arc::new(|_| {}),
            status: Arc::default(),
        }
    }

    pub fn run(mut self) {
        self.executor.pin_thread();
        loop {
            self.publish_stats();
            let command = if self.is_busy() {
                self.commands
                    .recv_timeout(self.mask_waits.patience(!self.is_stalled))
            } else {
                self.commands.recv().map_err(Into::into)
            };
            self.is_stalled = false;
            match command {
                Ok(Command::Submit {
                    first_id,
                    requests,
                    sink,
                    arrival,
                }) => {
                    let priority = requests
                        .first()
                        .map_or(0, |(_, request, _)| request.rules.priority);
                    self.queue(Call {
                        first_id,
                        requests: requests.into_iter(),
                        sink,
                        priority,
                        arrival,
                    });
                }
                Ok(Command::Abort(ids)) => {
                    self.calls.retain(|call| !ids.contains(&call.first_id));
                    self.queued = self.calls.iter().map(|call| call.requests.len()).sum();
                    ids.for_each(|id| drop(self.remove(id, None)));
                }
                Ok(Command::Observe(observer)) => self.observer = observer,
                Ok(Command::Mask(id, advance)) => self.resume(id, advance),
                Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    if let Err(error) = self.step() {
                        if error.code != cluster::REPORTED {
                            tracing::error!("{error}");
                        }
                        return;
                    }
                }
            }
        }
    }

    fn is_busy(&self) -> bool {
        !self.generations.is_empty() || !self.calls.is_empty() || !self.flights.is_empty()
    }

    fn publish_stats(&self) {
        let stats = self.scheduler.stats();
        let is_busy = self.is_busy();
        *self.status.lock().unwrap_or_else(PoisonError::into_inner) = Status {
            stats: Stats {
                waiting: stats.waiting + self.queued,
                ..stats
            },
            busy_since: is_busy.then(Instant::now),
        };
    }

    fn queue(&mut self, call: Call) {
        if call.requests.len() > 0 {
            self.queued += call.requests.len();
            self.calls.insert(
                self.calls
                    .partition_point(|other| other.priority <= call.priority),
                call,
            );
        }
    }

    fn fill_places(&mut self) {
        while self.generations.len() < self.places
            && let Some(next) = self.calls.iter().position(|call| self.may_take_place(call))
            && let Some(mut call) = self.calls.remove(next)
        {
            self.queued -= call.requests.len();
            if let Some(request) = call.requests.next() {
                self.add(&call, request);
            }
            self.queue(call);
        }
    }

    /// A sequence keeps its place while it awaits a mask, so one call with a slow grammar could
    /// hold them all.
    fn may_take_place(&self, call: &Call) -> bool {
        let Some((index, request, _)) = call.requests.as_slice().first() else {
            return true;
        };
        let earlier = call.first_id..call.first_id + *index as RequestId;
        request.rules.guide.is_none()
            || self
                .generations
                .values()
                .filter(|generation| generation.is_guided())
                .count()
                < self.places.div_ceil(2)
            || !self.generations.keys().any(|id| earlier.contains(id))
    }

    fn add(
        &mut self,
        &Call {
            first_id,
            ref sink,
            priority,
            arrival,
            ..
        }: &Call,
        (index, request, load): (usize, Request, Load),
    ) {
        let seed = request.seed.unwrap_or_else(|| self.seeds.u64(..));
        let mut generation = Generation::new(&request, index, seed, sink.clone(), arrival, load);
        let id = first_id + index as RequestId;
        let len = request.prompt.tokens.len();
        let scored = request.rules.prompt_logprobs.is_some();
        if request.max_tokens == 0 && !scored && self.pooler.is_none() {
            return generation.report(0, Some(Finish::Length));
        }
        let wanted_from = self
            .pooler
            .as_ref()
            .map_or(if scored { 0 } else { len - 1 }, |pooler| {
                pooler.wanted_from(len)
            });
        let rope_length = self.length_rule.rope_length(len, len);
        // An adapter changes the keys and values, so each has prefixes of its own.
        let salt = format!("{:?} {}", request.rules.adapter, request.rules.salt).into_bytes();
        let images = request.prompt.images.iter().map(|placed| ImageSpan {
            tokens: placed.tokens.clone(),
            mm_hash: placed.content,
        });
        let images = images.collect();
        let prompt = request.prompt.tokens;
        self.scheduler.add(
            id,
            scheduler::Request {
                prompt,
                logits_start: wanted_from,
                rope_length,
                cache_salt: salt,
                priority,
                images,
            },
        );
        self.generations.insert(id, generation);
    }

    fn remove(&mut self, id: RequestId, finish: Option<&Finish>) -> Option<Generation> {
        self.scheduler.remove(id);
        self.mask_waits.end(id);
        self.guesser
            .iter_mut()
            .for_each(|guesser| guesser.forget(id));
        self.generations
            .remove(&id)
            .inspect(|generation| (self.observer)(generation.finished(finish)))
    }

    fn finish(&mut self, id: RequestId, finish: Finish) {
        let cached = self.scheduler.cached_tokens(id);
        if let Some(mut generation) = self.remove(id, Some(&finish)) {
            self.publish_stats();
            generation.report(cached, Some(finish));
        }
    }

    fn resume(&mut self, id: RequestId, advance: Advance) {
        let Some((generation, token)) = self.generations.get_mut(&id).zip(self.mask_waits.end(id))
        else {
            return;
        };
        if let Some(finish) = generation.resume(advance) {
            return self.finish(id, finish);
        }
        generation.report(self.scheduler.cached_tokens(id), None);
        self.scheduler.append(
            id,
            token,
            self.length_rule
                .rope_length(generation.prompt_len, generation.num_tokens()),
        );
    }

    fn schedule(&mut self) -> SchedulerOutput {
        self.fill_places();
        let Self {
            scheduler,
            generations,
            guesser,
            gallery,
            length_rule,
            mask_waits,
            ..
        } = self;
        let decoding = generations
            .values()
            .filter(|generation| generation.is_decoding())
            .count();
        let is_watched = generations.values().any(Generation::is_streaming);
        let budget = if is_watched {
            decoding.saturating_add(self.pace.prompt_tokens())
        } else {
            usize::MAX
        };
        // Streams are shared out among the steps that a pipeline holds, so that no stage waits.
        let budget = match self.executor.overlap() {
            Overlap::Pipeline(stages)
                if decoding == generations.len()
                    && guesser.is_none()
                    && scheduler.is_only_decoding() =>
            {
                decoding.div_ceil(stages).max(1)
            }
            _ => budget,
        };
        // A step with a prompt in it has no cheap rows.
        let guesses = guesser
            .as_mut()
            .filter(|_| decoding == generations.len())
            .map_or_else(HashMap::new, |guesser| {
                guesser.guess(
                    &generations
                        .iter()
                        .filter(|&(&id, _)| !mask_waits.contains(id))
                        .map(|(&id, generation)| generation.stream(id, scheduler.tokens(id)))
                        .collect::<Vec<_>>(),
                )
            });
        gallery.iter_mut().for_each(Gallery::begin_step);
        let mut step = scheduler.schedule(
            budget,
            &mut Advice {
                generations,
                guesses,
                gallery,
                length_rule,
            },
        );
        if let Some(gallery) = gallery {
            gallery.illustrate(
                &mut step.batch,
                &step
                    .requests
                    .iter()
                    .map(|part| &generations[&part.id])
                    .collect::<Vec<_>>(),
            );
        }
        step
    }

    fn step(&mut self) -> Result<()> {
        if let Some(pooler) = self.pooler.clone() {
            return self.pool(&pooler);
        }
        let began = Instant::now();
        if self.executor.overlap() == Overlap::Async {
            self.promise_tokens();
        }
        let is_launched = self.launch()?;
        self.is_stalled = !is_launched
            && self.flights.is_empty()
            && !self.gallery.as_ref().is_some_and(Gallery::is_busy);
        let kept = match self.executor.overlap() {
            _ if self.guesser.is_some() || self.gallery.as_ref().is_some_and(Gallery::is_busy) => 0,
            Overlap::Pipeline(stages) => {
                if is_launched {
                    stages - 1
                } else {
                    self.flights.len().saturating_sub(1)
                }
            }
            Overlap::Async => usize::from(
                is_launched && self.generations.values().all(Generation::can_draw_ahead),
            ),
            Overlap::None => 0,
        };
        while self.flights.len() > kept {
            self.land()?;
        }
        self.gallery
            .iter_mut()
            .try_for_each(|gallery| gallery.read(&mut *self.executor, began.elapsed()))
    }

    /// Gives each request a stand-in for the token that the step in flight draws, so that the next
    /// step can have it.
    fn promise_tokens(&mut self) {
        let mut picks = 0;
        for (
            ScheduledRequest {
                id,
                logit_positions: wanted,
                ..
            },
            count,
        ) in self
            .flights
            .iter()
            .flat_map(|flight| &flight.parts)
            .filter(|(_, count)| *count > 0)
        {
            let position = wanted.start + count - 1;
            picks += *count as u32;
            let draws = |generation: &&Generation| {
                position + 1 >= generation.prompt_len && generation.goes_on_after(position)
            };
            if let Some(generation) = self.generations.get(id).filter(draws) {
                self.scheduler.append(
                    *id,
                    PENDING | (picks - 1),
                    self.length_rule
                        .rope_length(generation.prompt_len, position + 2),
                );
            }
        }
    }

    /// The next step, unless there is nothing to do.
    fn begin(&mut self) -> Option<SchedulerOutput> {
        let mut step = Some(self.schedule()).filter(|step| !step.requests.is_empty())?;
        self.publish_stats();
        let now = Instant::now();
        for (part, slice) in step.requests.iter().zip(&mut step.batch.slices) {
            let generation = self.generations.get_mut(&part.id)?;
            slice.adapter = generation.enter_step(now);
            slice.second_text = generation.second_text;
        }
        (self.observer)(Event::Step {
            tokens: step.batch.tokens.len(),
        });
        Some(step)
    }

    /// A whole step of a model that gives states, and draws nothing.
    fn pool(&mut self, pooler: &Pooler) -> Result<()> {
        let Some(SchedulerOutput {
            batch,
            requests: parts,
            ..
        }) = self.begin()
        else {
            return Ok(());
        };
        let mut rows = Vec::new();
        let mut first_row = 0;
        for (part, slice) in parts.iter().zip(&batch.slices) {
            rows.extend(
                part.logit_positions
                    .clone()
                    .filter(|&at| pooler.needs(at))
                    .map(|at| (first_row + at - slice.start) as u32),
            );
            first_row += slice.len;
        }
        let count = rows.len();
        let states = self.executor.hidden_states(batch, rows)?;
        let mut states = states.chunks((states.len() / count.max(1)).max(1));
        for ScheduledRequest {
            id,
            logit_positions: wanted,
            ..
        } in parts
        {
            if let Some(finish) = self
                .generations
                .get_mut(&id)
                .and_then(|generation| generation.pool(pooler, wanted, &mut states))
            {
                self.finish(id, finish);
            }
        }
        Ok(())
    }

    /// Says whether there was a step to submit.
    fn launch(&mut self) -> Result<bool> {
        let Some(SchedulerOutput {
            batch,
            requests: parts,
            ..
        }) = self.begin()
        else {
            return Ok(false);
        };
        let mut rows = Vec::new();
        let mut picks = Vec::new();
        let mut counts = Vec::new();
        let mut first_row = 0;
        for (part, slice) in parts.iter().zip(&batch.slices) {
            let generation = &self.generations[&part.id];
            let tokens = self.scheduler.tokens(part.id);
            let before = picks.len();
            picks.extend(
                part.logit_positions
                    .clone()
                    .map_while(|position| generation.pick(tokens, position)),
            );
            counts.push(picks.len() - before);
            rows.extend(
                part.logit_positions
                    .clone()
                    .take(picks.len() - before)
                    .map(|position| (first_row + position - slice.start) as u32),
            );
            first_row += slice.len;
        }
        let lens = parts
            .iter()
            .zip(&batch.slices)
            .map(|(part, slice)| slice.len - part.draft_tokens.len());
        let prompt_tokens = lens.filter(|&len| len > 1).sum();
        let began = Instant::now();
        self.executor.submit(batch, rows, &picks)?;
        self.flights.push_back(Flight {
            parts: parts.into_iter().zip(counts).collect(),
            prompt_tokens,
            began,
        });
        Ok(true)
    }

    fn land(&mut self) -> Result<()> {
        let Some(Flight {
            parts,
            prompt_tokens,
            began,
        }) = self.flights.pop_front()
        else {
            return Ok(());
        };
        let mut picked = self.executor.collect()?.into_iter();
        let mut verdicts = Vec::new();
        let now = Instant::now();
        self.flights.iter_mut().for_each(|next| next.began = now);
        self.pace.note(prompt_tokens, now - began);
        for (part, count) in parts {
            let mut verdict = Verdict {
                id: part.id,
                guessed: part.draft_tokens.len(),
                right: 0,
            };
            let picked = picked.by_ref().take(count).collect();
            if let Some(finish) = self.update(&part, picked, now - began, &mut verdict.right) {
                self.finish(part.id, finish);
            }
            verdicts.push(verdict);
        }
        if let Some(guesser) = self.guesser.as_mut().filter(|_| prompt_tokens == 0) {
            guesser.note((now - began).as_secs_f64(), &verdicts);
        }
        Ok(())
    }

    /// Takes one request's picks, as far as its guess was right, and counts how far that is.
    fn update(
        &mut self,
        ScheduledRequest {
            id,
            logit_positions: wanted,
            draft_tokens: guess,
        }: &ScheduledRequest,
        picked: Vec<Option<SamplerOutput>>,
        step_time: Duration,
        right: &mut usize,
    ) -> Option<Finish> {
        let generation = self.generations.get_mut(id)?;
        let is_only_scored = picked.len() < wanted.len();

        for (position, picked) in wanted.clone().zip(picked) {
            let Some(picked) = picked else {
                return Some(Finish::NotFinite);
            };
            if position + 1 < generation.prompt_len {
                match generation.score_prompt(picked) {
                    None => continue,
                    finish => return finish,
                }
            }
            let token = picked.token;
            (self.observer)(
                generation.time_token(Instant::now(), self.scheduler.cached_tokens(*id)),
            );
            let inbox = self.inbox.clone();
            let sequence = *id;
            let deliver = move |advance| drop(inbox.send(Command::Mask(sequence, advance)));
            match generation.accept(picked, self.tokenizer.as_deref(), deliver) {
                Progress::Running => {}
                Progress::AwaitingMask => {
                    self.mask_waits.begin(*id, token, step_time);
                    return None;
                }
                Progress::Finished(finish) => return Some(finish),
            }
            generation.report(self.scheduler.cached_tokens(*id), None);
            self.scheduler.append(
                *id,
                token,
                self.length_rule
                    .rope_length(generation.prompt_len, position + 2),
            );
            if guess.get(*right) != Some(&token) {
                break;
            }
            self.scheduler.accept_draft_token(*id);
            *right += 1;
        }
        is_only_scored.then_some(Finish::Length)
    }
}
