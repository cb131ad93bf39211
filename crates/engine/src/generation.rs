//! One request's progress: what to draw next, and when to stop.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use ops::{Choice, Draw, Penalties, SamplerOutput, SamplingMetadata};
use plan::pooling::Pooler;
use scheduler::RequestId;
use text::{Advance, Guide, OutputText, Tokenizer};

use crate::prompt::Placed;
use crate::replicas::Load;
use crate::rules::Rules;
use crate::speculation::Stream;
use crate::suppression::Bans;
use crate::{Event, Finish, Output, Request};

pub type Sink = Arc<dyn Fn(Output) + Send + Sync>;

/// What each byte of a reply's text is charged: once here, and again where a protocol parses it.
const TEXT_COPIES: usize = 4;

/// Where a sequence stands after a token.
pub enum Progress {
    Running,
    /// It can neither go on nor be reported until its grammar has said what may follow.
    AwaitingMask,
    Finished(Finish),
}

pub struct Generation {
    pub prompt_len: usize,
    pub second_text: Option<usize>,
    pub images: Arc<[Placed]>,
    max_tokens: usize,
    rules: Arc<Rules>,
    /// Each token takes one number from it, however its request is scheduled.
    random: fastrand::Rng,
    guide: Option<Guide>,
    arrival: Instant,
    first_step: Option<Instant>,
    /// When its first and its latest token came.
    token_times: Option<[Instant; 2]>,
    generated: usize,
    seen: HashMap<u32, u32>,
    bans: Option<Bans>,
    text: OutputText,
    pending: Output,
    /// How much of the pending output has been charged.
    charged_bytes: usize,
    sink: Sink,
    _load: Load,
}

impl Generation {
    pub fn new(
        request: &Request,
        index: usize,
        seed: u64,
        sink: Sink,
        arrival: Instant,
        load: Load,
    ) -> Self {
        let rules = request.rules.clone();
        let random = fastrand::Rng::with_seed(seed);
        let penalized = request
            .prompt
            .tokens
            .iter()
            .filter(|_| rules.penalties.repetition != 1.0);
        Self {
            prompt_len: request.prompt.tokens.len(),
            second_text: request.second_text,
            images: request.prompt.images.clone(),
            max_tokens: request.max_tokens,
            random,
            guide: rules.guide.clone(),
            arrival,
            first_step: None,
            token_times: None,
            generated: 0,
            seen: penalized.map(|&token| (token, 0)).collect(),
            bans: Bans::new(&rules, &request.prompt.tokens),
            text: OutputText::new(rules.stops.clone(), rules.keep_stop),
            pending: Output {
                index,
                ..Output::default()
            },
            charged_bytes: 0,
            rules,
            sink,
            _load: load,
        }
    }

    pub fn is_decoding(&self) -> bool {
        self.generated > 0
    }

    pub fn is_guided(&self) -> bool {
        self.guide.is_some()
    }

    pub fn is_streaming(&self) -> bool {
        self.is_decoding() && self.rules.stream
    }

    /// Whether it can draw a token before it has seen the last. Penalties and masks depend on that.
    pub fn can_draw_ahead(&self) -> bool {
        self.rules.penalties == Penalties::NONE
            && self.guide.is_none()
            && self.bans.as_ref().is_none_or(Bans::is_settled)
    }

    /// Whether its length allows another token after the one that is drawn at `position`.
    pub fn goes_on_after(&self, position: usize) -> bool {
        position + 2 < self.prompt_len + self.max_tokens
    }

    /// The request, which is decoding, as a guesser sees it.
    pub fn stream<'a>(&'a self, id: RequestId, tokens: &'a [u32]) -> Stream<'a> {
        let Rules {
            salt,
            allowed,
            bias,
            ..
        } = &*self.rules;
        let room = if self.can_draw_ahead() {
            self.max_tokens - self.generated - 1
        } else {
            0
        };
        Stream {
            id,
            tokens,
            generated: self.generated,
            room,
            salt,
            allowed,
            bias,
        }
    }

    /// What to do with the logits at `position`, if anything.
    pub fn pick<'a>(&'a self, tokens: &[u32], position: usize) -> Option<SamplingMetadata<'a>> {
        let rules = &*self.rules;
        if let Some(&next) = tokens.get(position + 1) {
            return Some(SamplingMetadata {
                choice: Choice::Given(next),
                logprobs: rules.prompt_logprobs,
            });
        }
        let unseen = position + 1 - self.prompt_len - self.generated;
        let mut random = self.random.clone();
        let mut draw = Draw {
            sampling: rules.sampling,
            uniform: (0..=unseen).fold(0.0, |_, _| random.f64()),
            allowed: &rules.allowed,
            mask: self.guide.as_ref().map_or(&[], Guide::mask),
            banned: if self.generated + unseen < rules.min_tokens {
                &rules.all_stop_ids
            } else {
                &[]
            },
            bias: &rules.bias,
            penalties: rules.penalties,
            seen: &self.seen,
        };
        if let Some(bans) = &self.bans {
            bans.apply(&mut draw);
        }
        (self.max_tokens > 0).then_some(SamplingMetadata {
            choice: Choice::Draw(draw),
            logprobs: rules.logprobs,
        })
    }

    pub fn salt(&self) -> &Arc<str> {
        &self.rules.salt
    }

    /// Notes that it is in a step, and returns its adapter.
    pub fn enter_step(&mut self, now: Instant) -> Option<usize> {
        if self.first_step.is_none() {
            self.first_step = Some(now);
            self.rules.budget.mark_running();
        }
        self.rules.adapter
    }

    pub fn time_token(&mut self, now: Instant, cached_tokens: usize) -> Event<'static> {
        let first = self.token_times.map_or(now, |[first, _]| first);
        match self.token_times.replace([first, now]) {
            None => Event::FirstToken {
                since_arrival: now - self.arrival,
                prompt_tokens: self.prompt_len,
                cached_tokens,
            },
            Some([_, last]) => Event::NextToken { gap: now - last },
        }
    }

    pub fn finished<'a>(&self, finish: Option<&'a Finish>) -> Event<'a> {
        let now = Instant::now();
        let first_step = self.first_step.unwrap_or(now);
        let [first, last] = self.token_times.unwrap_or([now; 2]);
        Event::Finished {
            finish,
            prompt_tokens: self.prompt_len,
            generated_tokens: self.generated,
            max_tokens: self.max_tokens,
            queued: first_step - self.arrival,
            prefill: first - first_step,
            decode: last - first,
        }
    }

    /// Takes the states of the positions that the pooler needs, of those up to `positions.end`.
    pub fn pool<'a>(
        &mut self,
        pooler: &Pooler,
        positions: std::ops::Range<usize>,
        states: impl Iterator<Item = &'a [f32]>,
    ) -> Option<Finish> {
        let vector = &mut self.pending.vector;
        let is_last = positions.end == self.prompt_len;
        for (position, state) in positions
            .filter(|&position| pooler.needs(position))
            .zip(states)
        {
            pooler.add(vector, state, position, self.prompt_len);
        }
        let rules = self.rules.pooling.filter(|_| is_last)?;
        *vector = pooler.finish(std::mem::take(vector), rules);
        if !vector.iter().all(|value| value.is_finite()) {
            return Some(Finish::NotFinite);
        }
        Some(self.charge(0).err().unwrap_or(Finish::Length))
    }

    /// Charges what the pending output has grown by, and some new text.
    fn charge(&mut self, text_bytes: usize) -> Result<(), Finish> {
        let bytes = self.pending.memory_bytes();
        let more = bytes - self.charged_bytes + TEXT_COPIES * text_bytes;
        self.rules
            .budget
            .charge(more)
            .map_err(|error| Finish::OverBudget(error.message))?;
        self.charged_bytes = bytes;
        Ok(())
    }

    pub fn score_prompt(&mut self, picked: SamplerOutput) -> Option<Finish> {
        self.pending.prompt_logprobs.extend(picked.logprobs);
        self.charge(0).err()
    }

    /// If it then awaits a mask, another thread calls `deliver` with what [`Self::resume`] takes.
    pub fn accept(
        &mut self,
        SamplerOutput { token, logprobs }: SamplerOutput,
        tokenizer: Option<&Tokenizer>,
        deliver: impl FnOnce(Advance) + Send + 'static,
    ) -> Progress {
        let rules = &*self.rules;
        self.generated += 1;
        self.random.f64();
        if rules.penalties != Penalties::NONE {
            *self.seen.entry(token).or_default() += 1;
        }
        if let Some(bans) = &mut self.bans {
            bans.accept(token);
        }
        self.pending.tokens.push(token);
        self.pending.logprobs.extend(logprobs);
        let stop_token = rules.all_stop_ids.binary_search(&token).ok().map(|_| {
            match rules.stop_ids.binary_search(&token) {
                Ok(_) => Finish::StopToken(token),
                Err(_) => Finish::EndOfSequence,
            }
        });
        let bytes = tokenizer
            .map(|tokenizer| tokenizer.bytes(token))
            .unwrap_or_default();
        let is_hidden = !rules.keep_special_tokens
            && !rules.markers.contains(&token)
            && tokenizer.is_some_and(|tokenizer| tokenizer.is_special(token));
        let shown = if is_hidden || stop_token.is_some() && !rules.keep_stop {
            &[][..]
        } else {
            &bytes
        };
        let stop_string = self.text.push(
            shown,
            self.generated > rules.min_tokens,
            &mut self.pending.text,
        );
        let stop = stop_string
            .map(|stop| Finish::StopString(stop.into()))
            .or(stop_token);
        if let Some(finish) = self.charge(bytes.len()).err().or(stop) {
            return Progress::Finished(finish);
        }
        if self
            .guide
            .as_mut()
            .is_some_and(|guide| guide.accept(token, &bytes, deliver).is_pending())
        {
            return Progress::AwaitingMask;
        }
        self.finish_at_length()
            .map_or(Progress::Running, Progress::Finished)
    }

    pub fn resume(&mut self, advance: Advance) -> Option<Finish> {
        match advance {
            Ok(Some(mask)) => {
                self.guide.as_mut()?.set_mask(mask);
                self.finish_at_length()
            }
            Ok(None) => Some(Finish::EndOfSequence),
            Err(error) if self.rules.budget.shortage().is_some() => {
                Some(Finish::OverBudget(error.message))
            }
            Err(error) => Some(Finish::GrammarFailed(error.message)),
        }
    }

    fn finish_at_length(&self) -> Option<Finish> {
        (self.generated == self.max_tokens).then_some(Finish::Length)
    }

    /// Its prompt and all that it has drawn.
    pub fn num_tokens(&self) -> usize {
        self.prompt_len + self.generated
    }

    /// Sends what is pending, if the request streams or has finished.
    pub fn report(&mut self, cached_tokens: usize, finish: Option<Finish>) {
        if finish.is_some() {
            self.text.finish(&mut self.pending.text);
        } else if !self.rules.stream {
            return;
        }
        self.charged_bytes = 0;
        let next = Output {
            index: self.pending.index,
            ..Output::default()
        };
        (self.sink)(Output {
            cached_tokens,
            finish,
            ..std::mem::replace(&mut self.pending, next)
        });
    }
}
