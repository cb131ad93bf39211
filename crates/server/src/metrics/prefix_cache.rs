//! Metrics of the prefix cache. The disk is what vLLM calls an external cache.

use prometheus_client::metrics::counter::Counter;

use super::Registrar;

pub struct PrefixCacheMetrics {
    queries: Counter,
    hits: Counter,
    external_queries: Counter,
    external_hits: Counter,
    has_disk_cache: bool,
}

impl PrefixCacheMetrics {
    pub(super) fn new(registrar: &mut Registrar, has_disk_cache: bool) -> Self {
        Self {
            queries: registrar.zero(
                &["prefix_cache_queries"],
                "Prompt tokens looked for in memory",
            ),
            hits: registrar.zero(&["prefix_cache_hits"], "Prompt tokens found in memory"),
            external_queries: registrar.zero(
                &["external_prefix_cache_queries"],
                "Prompt tokens looked for in --kv-cache-dir",
            ),
            external_hits: registrar.zero(
                &["external_prefix_cache_hits"],
                "Prompt tokens restored from --kv-cache-dir",
            ),
            has_disk_cache,
        }
    }

    pub fn observe(&self, prompt_tokens: usize, cached_tokens: usize, restored_tokens: usize) {
        let in_memory = cached_tokens - restored_tokens;
        self.queries.inc_by(prompt_tokens as u64);
        self.hits.inc_by(in_memory as u64);
        if self.has_disk_cache {
            self.external_queries
                .inc_by((prompt_tokens - in_memory) as u64);
            self.external_hits.inc_by(restored_tokens as u64);
        }
    }
}
