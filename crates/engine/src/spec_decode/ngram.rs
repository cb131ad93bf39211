//! N-gram speculative decoding (prompt lookup): finds a sequence's last tokens among its earlier
//! ones, and proposes what followed them there.

use std::collections::HashMap;

use config::NgramConfig;
use executor::Executor;
use ops::Result;
use scheduler::RequestId;

use super::proposer::{DraftRequest, DraftResult, Proposer};

/// A request may always draft this many tokens, and more while its drafts are accepted.
const BASE_DRAFT_TOKENS: usize = 2;
/// The most steps for which a request whose drafts keep being rejected gets none.
const MAX_BACKOFF_STEPS: u32 = 32;

pub struct NgramProposer {
    config: NgramConfig,
    num_speculative_tokens: usize,
    back_off: bool,
    histories: HashMap<RequestId, AcceptanceHistory>,
}

/// Adapts one request's draft length to how its drafts have fared.
#[derive(Default)]
struct AcceptanceHistory {
    /// Beyond [`BASE_DRAFT_TOKENS`].
    extra_tokens: usize,
    /// Consecutive drafts of which nothing was accepted.
    num_rejections: u32,
    backoff_steps: u32,
}

impl AcceptanceHistory {
    /// The most tokens to draft in this step.
    fn next_limit(&mut self) -> usize {
        if self.backoff_steps > 0 {
            self.backoff_steps -= 1;
            return 0;
        }
        BASE_DRAFT_TOKENS + self.extra_tokens
    }

    fn record(&mut self, num_draft_tokens: usize, num_accepted: usize) {
        self.extra_tokens = if num_accepted == num_draft_tokens {
            2 * num_draft_tokens
        } else {
            num_accepted
        };
        self.num_rejections = if num_accepted > 0 {
            0
        } else {
            self.num_rejections.saturating_add(1)
        };
        // 0, 2, 6, 14 and so on: one rejection costs no pause.
        let backoff_steps = 2u32.saturating_pow(self.num_rejections).saturating_sub(2);
        self.backoff_steps = backoff_steps.min(MAX_BACKOFF_STEPS);
    }
}

impl NgramProposer {
    pub fn new(config: NgramConfig, num_speculative_tokens: usize, back_off: bool) -> Self {
        Self {
            config,
            num_speculative_tokens,
            back_off,
            histories: HashMap::new(),
        }
    }

    fn draft(&mut self, request: &DraftRequest, batch_size: usize) -> Vec<u32> {
        let mut limit = request.draft_limit(self.num_speculative_tokens, batch_size);
        if limit > 0 && self.back_off {
            limit = limit.min(self.histories.entry(request.id).or_default().next_limit());
        }
        if limit == 0 {
            return Vec::new();
        }
        lookup(&self.config, request.tokens, limit)
    }
}

impl Proposer for NgramProposer {
    fn propose(
        &mut self,
        requests: &[DraftRequest],
        _target: &mut dyn Executor,
    ) -> Result<HashMap<RequestId, Vec<u32>>> {
        let drafts = requests
            .iter()
            .map(|request| (request.id, self.draft(request, requests.len())));
        Ok(drafts.collect())
    }

    fn record_step(&mut self, _seconds: f64, results: &[DraftResult]) {
        for result in results {
            if result.num_draft_tokens > 0
                && let Some(history) = self.histories.get_mut(&result.id)
            {
                history.record(result.num_draft_tokens, result.num_accepted);
            }
        }
    }

    fn remove_request(&mut self, id: RequestId) {
        self.histories.remove(&id);
    }
}

/// The tokens that followed the longest earlier match of the last tokens. The latest wins a tie.
fn lookup(config: &NgramConfig, tokens: &[u32], num_draft_tokens: usize) -> Vec<u32> {
    let match_len = |end: usize| {
        std::iter::zip(tokens[..end].iter().rev(), tokens.iter().rev())
            .take(config.prompt_lookup_max)
            .take_while(|(a, b)| a == b)
            .count()
    };
    match (1..tokens.len()).max_by_key(|&end| match_len(end)) {
        Some(end) if match_len(end) >= config.prompt_lookup_min => {
            let continuation = tokens[end..].iter().copied().cycle();
            continuation.take(num_draft_tokens).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn propose(proposer: &mut NgramProposer, tokens: &[u32], max_draft_tokens: usize) -> Vec<u32> {
        proposer.draft(&DraftRequest::unconstrained(0, tokens, max_draft_tokens), 1)
    }

    fn accept_of_two(proposer: &mut NgramProposer, num_accepted: usize) {
        let result = DraftResult {
            id: 0,
            num_draft_tokens: 2,
            num_accepted,
        };
        proposer.record_step(1.0, &[result]);
    }

    #[test]
    fn drafts_grow_while_accepted_and_back_off_while_rejected() {
        let config = NgramConfig {
            prompt_lookup_min: 2,
            prompt_lookup_max: 3,
        };
        let proposer = &mut NgramProposer::new(config, 9, true);
        let tokens = [1, 2, 3, 4, 5, 6, 7, 8, 2, 3, 9, 1, 2, 3];
        assert!(propose(proposer, &tokens[..9], 9).is_empty());
        assert_eq!(propose(proposer, &tokens, 9), [4, 5]);
        accept_of_two(proposer, 2);
        assert_eq!(propose(proposer, &tokens, 5), [4, 5, 6, 7, 8]);
        for _ in 0..3 {
            accept_of_two(proposer, 0);
        }
        let next_draft = (0..20).position(|_| !propose(proposer, &tokens, 9).is_empty());
        assert_eq!(next_draft, Some(6));
    }
}
