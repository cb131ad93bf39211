//! Speculative decoding with a small draft model. It has its own KV cache, and prefills a request
//! only when it is to draft for it.

use std::collections::HashMap;
use std::time::Instant;

use config::CHEAP_ROWS;
use executor::Executor;
use ops::{Batch, Result, SamplerOutput, SamplingMetadata};
use scheduler::RequestId;

use super::cost_model::{DraftCostModel, PRIOR_ACCEPTANCE_RATE, ROW_COST};
use super::draft_cache::DraftKvCache;
use super::draft_sampling::{DraftSampling, DraftVocab};
use super::proposer::{DraftRequest, DraftResult, Proposer};

/// A request's draft prefill may have cost `1 + num_output_tokens² / PREFILL_RAMP` baseline steps.
/// A short reply to a long prompt then loses little, and a long one soon gets its first draft.
const PREFILL_RAMP: f64 = 128.0;

pub struct DraftModelConfig {
    pub num_speculative_tokens: usize,
    pub back_off: bool,
    pub max_model_len: usize,
    pub max_num_batched_tokens: usize,
    pub num_cache_groups: usize,
    /// The tokens that both models have.
    pub vocab_size: u32,
}

pub struct DraftModelProposer {
    executor: Box<dyn Executor>,
    config: DraftModelConfig,
    kv_cache: DraftKvCache,
    cost_model: DraftCostModel,
    /// For each request, the baseline steps spent on its draft prefill that its accepted tokens
    /// have not yet saved.
    prefill_debts: HashMap<RequestId, f64>,
}

/// One request's draft, while it grows.
struct PartialDraft<'a> {
    request: &'a DraftRequest<'a>,
    max_len: usize,
    sampling: DraftSampling,
    tokens: Vec<u32>,
    /// The estimated chance that all of them are accepted.
    confidence: f64,
}

impl PartialDraft<'_> {
    /// Adds the draft model's token, and returns whether one more is worth `cost`, in baseline
    /// steps.
    fn push(
        &mut self,
        output: Option<SamplerOutput>,
        config: &DraftModelConfig,
        cost: f64,
    ) -> bool {
        let Some(logprobs) = output.and_then(|output| output.logprobs) else {
            return false;
        };
        if logprobs.chosen.token >= config.vocab_size {
            return false;
        }
        self.tokens.push(logprobs.chosen.token);
        self.sampling.append_token(logprobs.chosen.token);
        // The square root: two models agree on the likeliest token more often than either would
        // sample it.
        self.confidence *= f64::from(logprobs.chosen.logprob / 2.0).exp();
        let pays = self.confidence * PRIOR_ACCEPTANCE_RATE > cost + ROW_COST;
        self.tokens.len() < self.max_len && (pays || !config.back_off)
    }
}

impl Proposer for DraftModelProposer {
    fn propose(
        &mut self,
        requests: &[DraftRequest],
        _target: &mut dyn Executor,
    ) -> Result<HashMap<RequestId, Vec<u32>>> {
        let mut finished = HashMap::new();
        let Some(baseline_seconds) = self.cost_model.allow_drafting(requests.len()) else {
            return Ok(finished);
        };
        let vocab = DraftVocab::Shared(self.config.vocab_size);
        let mut drafts = Vec::new();
        for request in requests {
            let max_len = request.draft_limit(self.config.num_speculative_tokens, requests.len());
            if max_len > 0 && self.prefill(request, max_len, baseline_seconds) {
                drafts.push(PartialDraft {
                    request,
                    max_len,
                    sampling: DraftSampling::new(&request.sampling, &vocab),
                    tokens: Vec::new(),
                    confidence: 1.0,
                });
            }
        }
        while !drafts.is_empty() {
            let started = Instant::now();
            let outputs = self.decode(&drafts);
            let cost = started.elapsed().as_secs_f64() / baseline_seconds;
            self.cost_model.spend(cost);
            for (mut draft, output) in std::mem::take(&mut drafts).into_iter().zip(outputs) {
                if draft.push(output, &self.config, cost) {
                    drafts.push(draft);
                } else {
                    finished.insert(draft.request.id, draft.tokens);
                }
            }
        }
        Ok(finished)
    }

    fn record_step(&mut self, seconds: f64, results: &[DraftResult]) {
        let mut num_draft_tokens = 0;
        let mut num_accepted = 0;
        for result in results {
            num_draft_tokens += result.num_draft_tokens;
            num_accepted += result.num_accepted;
            if let Some(debt) = self.prefill_debts.get_mut(&result.id) {
                *debt = (*debt - result.num_accepted as f64).max(0.0);
            }
        }
        self.cost_model
            .record_step(results.len(), seconds, num_draft_tokens, num_accepted);
    }

    fn remove_request(&mut self, id: RequestId) {
        self.kv_cache.release(id);
        self.cost_model
            .spend(self.prefill_debts.remove(&id).unwrap_or(0.0));
    }
}

impl DraftModelProposer {
    pub fn new(executor: Box<dyn Executor>, config: DraftModelConfig) -> Self {
        Self {
            executor,
            kv_cache: DraftKvCache::new(config.max_model_len, config.num_cache_groups),
            cost_model: DraftCostModel::new(config.back_off),
            config,
            prefill_debts: HashMap::new(),
        }
    }

    /// Continues a request's prefill, for about one baseline step at most. Returns whether so few
    /// tokens are left that drafting can begin.
    fn prefill(
        &mut self,
        request: &DraftRequest,
        num_draft_tokens: usize,
        baseline_seconds: f64,
    ) -> bool {
        let Some(sequence) = self.kv_cache.acquire(request, num_draft_tokens) else {
            return false;
        };
        let debt = self.prefill_debts.entry(request.id).or_default();
        let ramp = 1.0 + request.num_output_tokens.pow(2) as f64 / PREFILL_RAMP;
        let max_debt = ramp.min(*debt + 1.0);
        loop {
            let uncomputed = sequence.uncomputed(request.tokens);
            if uncomputed.len() <= CHEAP_ROWS {
                return true;
            }
            if *debt >= max_debt {
                return false;
            }
            let started = Instant::now();
            let chunk_len = self.config.max_num_batched_tokens.min(uncomputed.len() - 1);
            let mut batch = Batch::default();
            sequence.append(&uncomputed[..chunk_len], self.config.vocab_size, &mut batch);
            execute(&mut *self.executor, batch, Vec::new(), &[]);
            *debt += started.elapsed().as_secs_f64() / baseline_seconds;
        }
    }

    /// One step of the draft model, which gives each draft the likeliest next token that its
    /// request allows.
    fn decode(&mut self, drafts: &[PartialDraft]) -> Vec<Option<SamplerOutput>> {
        let vocab_size = self.config.vocab_size;
        let mut batch = Batch::default();
        let mut logit_rows = Vec::new();
        let mut sampling = Vec::new();
        for draft in drafts {
            let request = draft.request;
            let sequence = self.kv_cache.get_mut(request.id);
            let tokens = match draft.tokens.last() {
                Some(last) => std::slice::from_ref(last),
                None => sequence.uncomputed(request.tokens),
            };
            sequence.append(tokens, vocab_size, &mut batch);
            logit_rows.push(batch.tokens.len() as u32 - 1);
            sampling.push(draft.sampling.metadata(true));
        }
        execute(&mut *self.executor, batch, logit_rows, &sampling)
    }
}

/// A device that has failed gives no draft tokens. The target model's next step reports why.
fn execute(
    executor: &mut dyn Executor,
    batch: Batch,
    logit_rows: Vec<u32>,
    sampling: &[SamplingMetadata],
) -> Vec<Option<SamplerOutput>> {
    executor
        .submit(batch, logit_rows, sampling)
        .and_then(|()| executor.collect())
        .unwrap_or_else(|_| vec![None; sampling.len()])
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use ops::{BLOCK_TOKENS, Logprob, Logprobs};

    use super::*;

    const MAX_MODEL_LEN: usize = 400;
    const VOCAB_SIZE: u32 = 997;

    fn next_token(tokens: impl Iterator<Item = u32>) -> u32 {
        tokens.fold(7, |hash, token| (hash * 31 + token) % VOCAB_SIZE)
    }

    /// A model that is certain of a token that depends on all that its last cache group holds.
    #[derive(Default)]
    struct HashingModel {
        kv_cache: Vec<u32>,
        outputs: Vec<Option<SamplerOutput>>,
    }

    fn slot(table: &[u32], position: usize) -> usize {
        table[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
    }

    impl Executor for HashingModel {
        fn pin_thread(&self) {}

        fn hidden_states(&mut self, _: Batch, _: Vec<u32>) -> ops::Result<Vec<f32>> {
            unreachable!("a draft model does not pool")
        }

        fn draft(
            &mut self,
            _: models::DraftPass,
            _: &[SamplingMetadata],
        ) -> ops::Result<Vec<Option<SamplerOutput>>> {
            unreachable!("a draft model has no head")
        }

        fn encode_image(
            &mut self,
            _: Arc<models::Patches>,
            _: models::EncoderStage,
        ) -> ops::Result<()> {
            Ok(())
        }

        fn load_lora(&mut self, _: usize, _: &executor::AdapterFile, _: usize) -> ops::Result<()> {
            unreachable!("a draft model has no adapters")
        }

        fn read_blocks(&mut self, _: Vec<u32>) -> ops::Result<()> {
            unreachable!("a draft model's blocks are not saved")
        }

        fn collect_blocks(&mut self, _: bool) -> ops::Result<Option<executor::BlockShards>> {
            unreachable!("a draft model's blocks are not saved")
        }

        fn write_blocks(&mut self, _: Vec<u32>, _: executor::BlockShards) -> ops::Result<()> {
            unreachable!("a draft model's blocks are not saved")
        }

        fn overlap(&self) -> executor::Overlap {
            executor::Overlap::None
        }

        fn run_worker_loop(&mut self) -> ops::Result<()> {
            Ok(())
        }

        fn collect(&mut self) -> ops::Result<Vec<Option<SamplerOutput>>> {
            Ok(std::mem::take(&mut self.outputs))
        }

        fn submit(
            &mut self,
            batch: Batch,
            rows: Vec<u32>,
            _: &[SamplingMetadata],
        ) -> ops::Result<()> {
            for ((slice, position), &token) in batch.rows().zip(&batch.tokens) {
                for table in slice.block_tables.iter() {
                    self.kv_cache[slot(table, position)] = token;
                }
            }
            for row in rows {
                let (slice, last) = batch.rows().nth(row as usize).unwrap();
                let table = &slice.block_tables[1];
                let token =
                    next_token((0..=last).map(|position| self.kv_cache[slot(table, position)]));
                let chosen = Logprob {
                    token,
                    logprob: 0.0,
                    rank: 1,
                };
                let logprobs = Some(Logprobs {
                    chosen,
                    top: Vec::new(),
                });
                self.outputs.push(Some(SamplerOutput { token, logprobs }));
            }
            Ok(())
        }
    }

    #[test]
    fn drafts_follow_from_the_request_alone_through_rejections_turns_and_evictions() {
        let model = HashingModel {
            kv_cache: vec![0; 2 * MAX_MODEL_LEN.next_multiple_of(BLOCK_TOKENS)],
            outputs: Vec::new(),
        };
        let config = DraftModelConfig {
            num_speculative_tokens: 3,
            back_off: true,
            max_model_len: MAX_MODEL_LEN,
            max_num_batched_tokens: 16,
            num_cache_groups: 2,
            vocab_size: VOCAB_SIZE,
        };
        let mut proposer = DraftModelProposer::new(Box::new(model), config);
        let mut random = fastrand::Rng::with_seed(1);
        let mut conversations = [vec![1], vec![2], vec![3], vec![4]];
        let mut ids = [0, 1, 2, 3];
        let mut num_checked = 0;
        for round in 0..3000 {
            let turn = round / 50;
            let active = [turn % 4, (turn + 1) % 4];
            if round % 50 == 0 {
                for id in &mut ids {
                    proposer.remove_request(*id);
                    *id += 4;
                }
                let edited = &mut conversations[turn % 4];
                edited.truncate(random.usize(1..120));
                edited.extend((0..random.usize(..40)).map(|_| random.u32(..VOCAB_SIZE)));
            }
            // Baseline steps that take an hour make all drafting worthwhile.
            proposer.cost_model.record_step(2, 3600.0, 0, 0);
            let requests = active
                .map(|index| DraftRequest::unconstrained(ids[index], &conversations[index], 9));
            let mut drafts = proposer
                .propose(&requests, &mut HashingModel::default())
                .unwrap();
            for index in active {
                let tokens = &mut conversations[index];
                let accepted_len = tokens.len() + random.usize(..4);
                for token in drafts.remove(&ids[index]).unwrap_or_default() {
                    assert_eq!(token, next_token(tokens.iter().copied()));
                    tokens.push(token);
                    num_checked += 1;
                }
                tokens.truncate(accepted_len);
                tokens.push(random.u32(..VOCAB_SIZE));
            }
        }
        assert!(num_checked > 6000, "{num_checked}");
    }
}
