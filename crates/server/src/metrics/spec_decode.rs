//! Metrics of speculative decoding.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;

use super::Registrar;

type PerPosition = Family<[(&'static str, usize); 1], Counter>;

pub struct SpecDecodeMetrics {
    drafts: Counter,
    draft_tokens: Counter,
    accepted_tokens: Counter,
    verified_per_position: PerPosition,
    accepted_per_position: PerPosition,
}

impl SpecDecodeMetrics {
    pub(super) fn new(registrar: &mut Registrar, num_speculative_tokens: usize) -> Self {
        let metrics = Self {
            drafts: registrar.zero(&["spec_decode_num_drafts"], "Drafts that were verified"),
            draft_tokens: registrar.zero(
                &[
                    "spec_decode_num_draft_tokens",
                    "spec_decode_num_verified_tokens",
                ],
                "Tokens in those drafts",
            ),
            accepted_tokens: registrar.zero(
                &["spec_decode_num_accepted_tokens"],
                "Draft tokens that were accepted",
            ),
            verified_per_position: registrar.zero(
                &["spec_decode_num_verified_tokens_per_pos"],
                "Draft tokens, by their position in the draft",
            ),
            accepted_per_position: registrar.zero(
                &["spec_decode_num_accepted_tokens_per_pos"],
                "Accepted tokens, by their position in the draft",
            ),
        };
        // Each series is exported from the start.
        for family in [
            &metrics.verified_per_position,
            &metrics.accepted_per_position,
        ] {
            add_to_first(family, num_speculative_tokens, 0);
        }
        metrics
    }

    pub fn observe(&self, num_draft_tokens: usize, num_accepted: usize) {
        self.drafts.inc();
        self.draft_tokens.inc_by(num_draft_tokens as u64);
        self.accepted_tokens.inc_by(num_accepted as u64);
        add_to_first(&self.verified_per_position, num_draft_tokens, 1);
        add_to_first(&self.accepted_per_position, num_accepted, 1);
    }
}

fn add_to_first(family: &PerPosition, num_positions: usize, count: u64) {
    for position in 0..num_positions {
        family
            .get_or_create(&[("position", position)])
            .inc_by(count);
    }
}
