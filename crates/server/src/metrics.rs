//! Prometheus metrics, under vLLM's names.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use engine::{BLOCK_TOKENS, Engine, Event, Finish};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

const FINISH_REASONS: [&str; 4] = ["stop", "length", "abort", "error"];

pub struct Metrics {
    registry: Registry,
    pub counts: Arc<Counts>,
    /// These are set as they are read.
    running: Gauge,
    waiting: Gauge,
    cache_usage: Gauge<f64, AtomicU64>,
    preemptions: Counter,
    accepted_guesses: Counter,
    adapters: Gauge,
}

pub struct Counts {
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generation_tokens: Counter,
    pub rejections: Counter,
    pub samples: Histogram,
    finished:
        prometheus_client::metrics::family::Family<[(&'static str, &'static str); 1], Counter>,
    step_tokens: Histogram,
    first_token: Histogram,
    between_tokens: Histogram,
    /// Of each sequence: prompt, generated and most tokens.
    sizes: [Histogram; 3],
    /// Of each sequence: queued, prefill, decode, the last two, all three, and decode for each
    /// token.
    times: [Histogram; 6],
}

fn add<M: Metric + Clone>(registry: &mut Registry, names: &[&str], help: &str, metric: M) -> M {
    names
        .iter()
        .for_each(|name| registry.register(format!("vllm:{name}"), help, metric.clone()));
    metric
}

fn label(name: &'static str, value: impl ToString) -> (Cow<'static, str>, Cow<'static, str>) {
    (name.into(), value.to_string().into())
}

/// Buckets at 1, 2 and 5 times the powers of ten from `10^first`, as far as `last`.
fn histogram(first: i32, last: f64) -> Histogram {
    let bounds = (first..).flat_map(|power| {
        [1, 2, 5].map(|digit| format!("{digit}e{power}").parse().unwrap_or(f64::MAX))
    });
    Histogram::new(bounds.take_while(|&bound| bound < 2.5 * last))
}

impl Counts {
    fn new(registry: &mut Registry, context: usize) -> Self {
        let seconds = || histogram(-3, 2000.0);
        let tokens = || histogram(0, context as f64);
        let sizes = [
            (&["request_prompt_tokens"][..], "Tokens in a prompt"),
            (
                &[
                    "request_generation_tokens",
                    "request_max_num_generation_tokens",
                ],
                "Tokens that a sequence generated",
            ),
            (
                &["request_params_max_tokens"],
                "Tokens that a sequence may generate",
            ),
        ];
        let times = [
            (
                "request_queue_time_seconds",
                "From arrival to the first step",
            ),
            (
                "request_prefill_time_seconds",
                "From the first step to the first token",
            ),
            (
                "request_decode_time_seconds",
                "From the first token to the last",
            ),
            (
                "request_inference_time_seconds",
                "From the first step to the last token",
            ),
            (
                "e2e_request_latency_seconds",
                "From arrival to the last token",
            ),
            (
                "request_time_per_output_token_seconds",
                "A sequence's mean time between tokens",
            ),
        ];
        let counts = Self {
            prompt_tokens: add(
                registry,
                &["prompt_tokens", "prefix_cache_queries"],
                "Prompt tokens read",
                Counter::default(),
            ),
            cached_tokens: add(
                registry,
                &["prompt_tokens_cached", "prefix_cache_hits"],
                "Prompt tokens from the prefix cache",
                Counter::default(),
            ),
            generation_tokens: add(
                registry,
                &["generation_tokens"],
                "Tokens generated",
                Counter::default(),
            ),
            rejections: add(
                registry,
                &["admission_rejections"],
                "Requests refused by a full queue",
                Counter::default(),
            ),
            finished: add(
                registry,
                &["request_success"],
                "Sequences that have ended",
                Default::default(),
            ),
            samples: add(
                registry,
                &["request_params_n"],
                "Samples of each prompt",
                histogram(0, 20.0),
            ),
            step_tokens: add(
                registry,
                &["iteration_tokens_total"],
                "Tokens in a step",
                histogram(0, 16384.0),
            ),
            first_token: add(
                registry,
                &["time_to_first_token_seconds"],
                "From arrival to the first token",
                seconds(),
            ),
            between_tokens: add(
                registry,
                &[
                    "inter_token_latency_seconds",
                    "time_per_output_token_seconds",
                ],
                "Between two tokens",
                seconds(),
            ),
            sizes: sizes.map(|(names, help)| add(registry, names, help, tokens())),
            times: times.map(|(name, help)| add(registry, &[name], help, seconds())),
        };
        FINISH_REASONS.iter().for_each(|reason| {
            drop(
                counts
                    .finished
                    .get_or_create(&[("finished_reason", reason)]),
            )
        });
        counts
    }

    pub fn observe(&self, event: Event) {
        match event {
            Event::Step { tokens } => self.step_tokens.observe(tokens as f64),
            Event::FirstToken {
                since_arrival,
                prompt_tokens,
                cached_tokens,
            } => {
                self.first_token.observe(since_arrival.as_secs_f64());
                self.prompt_tokens.inc_by(prompt_tokens as u64);
                self.cached_tokens.inc_by(cached_tokens as u64);
                self.generation_tokens.inc();
            }
            Event::NextToken { gap } => {
                self.between_tokens.observe(gap.as_secs_f64());
                self.generation_tokens.inc();
            }
            Event::Finished {
                finish,
                prompt_tokens,
                generated_tokens,
                max_tokens,
                queued,
                prefill,
                decode,
            } => {
                self.finished
                    .get_or_create(&[("finished_reason", finish.map_or("abort", Finish::reason))])
                    .inc();
                if finish.is_none() {
                    return;
                }
                // A prompt that is only scored has no first token.
                self.prompt_tokens.inc_by(if generated_tokens == 0 {
                    prompt_tokens as u64
                } else {
                    0
                });
                let sizes = [prompt_tokens, generated_tokens, max_tokens];
                let each = decode / (generated_tokens.max(2) - 1) as u32;
                self.sizes
                    .iter()
                    .zip(sizes)
                    .for_each(|(histogram, size)| histogram.observe(size as f64));
                let times = [
                    queued,
                    prefill,
                    decode,
                    prefill + decode,
                    queued + prefill + decode,
                    each,
                ];
                self.times
                    .iter()
                    .zip(times)
                    .for_each(|(histogram, time)| histogram.observe(time.as_secs_f64()));
            }
        }
    }
}

impl Metrics {
    pub fn new(model: &str, engine: &Engine) -> Self {
        let mut registry =
            Registry::with_labels([label("engine", 0), label("model_name", model)].into_iter());
        let plan = engine.plan();
        let names = engine.adapters().join(",");
        let cache = [
            label("block_size", BLOCK_TOKENS),
            label("num_gpu_blocks", plan.blocks()),
            label("cache_dtype", plan.options().kv_cache_dtype.name()),
            label(
                "enable_prefix_caching",
                if plan.options().enable_prefix_caching {
                    "True"
                } else {
                    "False"
                },
            ),
        ];
        add(
            registry.sub_registry_with_labels(cache.into_iter()),
            &["cache_config_info"],
            "The KV cache's settings",
            <Gauge>::default(),
        )
        .set(1);
        let adapters = <Gauge>::default();
        if !names.is_empty() {
            // Every adapter is always loaded, and so counts as running.
            let labels = [
                label("max_lora", engine.adapters().len()),
                label("running_lora_adapters", names),
                label("waiting_lora_adapters", ""),
            ];
            add(
                registry.sub_registry_with_labels(labels.into_iter()),
                &["lora_requests_info"],
                "When these adapters were loaded",
                adapters.clone(),
            );
        }
        Self {
            counts: Arc::new(Counts::new(&mut registry, engine.max_model_len())),
            running: add(
                &mut registry,
                &["num_requests_running"],
                "Sequences that hold KV blocks",
                Gauge::default(),
            ),
            waiting: add(
                &mut registry,
                &["num_requests_waiting"],
                "Sequences that wait for a place or for blocks",
                Gauge::default(),
            ),
            cache_usage: add(
                &mut registry,
                &["kv_cache_usage_perc", "gpu_cache_usage_perc"],
                "The share of KV blocks in use, from 0 to 1",
                Gauge::default(),
            ),
            preemptions: add(
                &mut registry,
                &["num_preemptions"],
                "Sequences that gave up their blocks",
                Counter::default(),
            ),
            accepted_guesses: add(
                &mut registry,
                &["spec_decode_num_accepted_tokens"],
                "Guessed tokens that were right",
                Counter::default(),
            ),
            adapters,
            registry,
        }
    }

    pub fn text(&self, engine: &Engine) -> String {
        let stats = engine.stats();
        let mut text = String::new();
        self.running.set(stats.running as i64);
        self.waiting.set(stats.waiting as i64);
        self.cache_usage
            .set(stats.used_blocks as f64 / engine.plan().blocks() as f64);
        self.preemptions
            .inner()
            .store(stats.preemptions, Ordering::Relaxed);
        self.accepted_guesses
            .inner()
            .store(stats.confirmed_guesses, Ordering::Relaxed);
        self.adapters.set(crate::app::unix_time() as i64);
        prometheus_client::encoding::text::encode(&mut text, &self.registry).ok();
        text
    }
}
