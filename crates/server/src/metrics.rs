//! Prometheus metrics, under vLLM's names.

mod http;
mod prefix_cache;
mod spec_decode;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use engine::{Engine, Event, Finish};
use ops::BLOCK_TOKENS;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

use self::http::HttpMetrics;
pub use self::http::record_request;
use self::prefix_cache::PrefixCacheMetrics;
use self::spec_decode::SpecDecodeMetrics;
use crate::app::unix_time;

const FINISH_REASONS: [&str; 4] = ["stop", "length", "abort", "error"];

type Label = (Cow<'static, str>, Cow<'static, str>);

pub struct Metrics {
    registry: Registry,
    pub requests: Arc<RequestMetrics>,
    http: HttpMetrics,
    // These are set at each scrape.
    num_running: Gauge,
    num_waiting: Gauge,
    kv_cache_usage: Gauge<f64, AtomicU64>,
    num_preemptions: Counter,
    lora_info: Family<[Label; 3], Gauge>,
}

/// These are updated as requests run.
pub struct RequestMetrics {
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generation_tokens: Counter,
    pub rejections: Counter,
    pub params_n: Histogram,
    request_success: Family<[(&'static str, &'static str); 1], Counter>,
    iteration_tokens: Histogram,
    time_to_first_token: Histogram,
    inter_token_latency: Histogram,
    request_prompt_tokens: Histogram,
    request_generation_tokens: Histogram,
    params_max_tokens: Histogram,
    queue_time: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    inference_time: Histogram,
    e2e_latency: Histogram,
    time_per_output_token: Histogram,
    prefix_cache: PrefixCacheMetrics,
    spec_decode: SpecDecodeMetrics,
}

/// Registers a metric under each of the names that vLLM has had for it.
struct Registrar<'a>(&'a mut Registry);

impl Registrar<'_> {
    fn add<M: Metric + Clone>(&mut self, names: &[&str], help: &str, metric: M) -> M {
        for name in names {
            self.0
                .register(format!("vllm:{name}"), help, metric.clone());
        }
        metric
    }

    /// For a counter or a gauge, which starts at zero.
    fn zero<M: Metric + Clone + Default>(&mut self, names: &[&str], help: &str) -> M {
        self.add(names, help, M::default())
    }

    fn seconds(&mut self, names: &[&str], help: &str) -> Histogram {
        self.add(names, help, seconds_histogram())
    }

    fn counts(&mut self, names: &[&str], help: &str, max: usize) -> Histogram {
        self.add(names, help, histogram(0, max as f64))
    }

    fn with_labels<const N: usize>(&mut self, labels: [Label; N]) -> Registrar<'_> {
        Registrar(self.0.sub_registry_with_labels(labels.into_iter()))
    }
}

fn label(name: &'static str, value: impl ToString) -> Label {
    (name.into(), value.to_string().into())
}

fn seconds_histogram() -> Histogram {
    histogram(-3, 2000.0)
}

/// Buckets at 1, 2 and 5 times each power of ten from `10^min_exponent`, until they cover `max`.
fn histogram(min_exponent: i32, max: f64) -> Histogram {
    // Parsing gives the nearest f64 to each decimal bound, and multiplying does not.
    let bound = |digit, exponent| format!("{digit}e{exponent}").parse().unwrap_or(f64::MAX);
    let bounds =
        (min_exponent..).flat_map(|exponent| [1, 2, 5].map(|digit| bound(digit, exponent)));
    Histogram::new(bounds.take_while(|&bound| bound < 2.5 * max))
}

impl RequestMetrics {
    fn new(registrar: &mut Registrar, engine: &Engine) -> Self {
        let max_model_len = engine.max_model_len();
        let has_disk_cache = engine.plan().options().kv_cache_dir.is_some();
        let speculation = engine.plan().options().speculation.as_ref();
        let num_speculative_tokens = speculation.map_or(0, |config| config.num_speculative_tokens);
        let metrics = Self {
            prefix_cache: PrefixCacheMetrics::new(registrar, has_disk_cache),
            spec_decode: SpecDecodeMetrics::new(registrar, num_speculative_tokens),
            prompt_tokens: registrar.zero(&["prompt_tokens"], "Prompt tokens read"),
            cached_tokens: registrar.zero(
                &["prompt_tokens_cached"],
                "Prompt tokens from the prefix cache",
            ),
            generation_tokens: registrar.zero(&["generation_tokens"], "Tokens generated"),
            rejections: registrar.zero(
                &["admission_rejections"],
                "Requests refused by a full queue",
            ),
            request_success: registrar.zero(&["request_success"], "Sequences that have ended"),
            params_n: registrar.counts(&["request_params_n"], "Samples of each prompt", 20),
            iteration_tokens: registrar.counts(
                &["iteration_tokens_total"],
                "Tokens in a step",
                16384,
            ),
            time_to_first_token: registrar.seconds(
                &["time_to_first_token_seconds"],
                "From arrival to the first token",
            ),
            inter_token_latency: registrar.seconds(
                &[
                    "inter_token_latency_seconds",
                    "time_per_output_token_seconds",
                ],
                "Between two tokens",
            ),
            request_prompt_tokens: registrar.counts(
                &["request_prompt_tokens"],
                "Tokens in a prompt",
                max_model_len,
            ),
            request_generation_tokens: registrar.counts(
                &[
                    "request_generation_tokens",
                    "request_max_num_generation_tokens",
                ],
                "Tokens that a sequence generated",
                max_model_len,
            ),
            params_max_tokens: registrar.counts(
                &["request_params_max_tokens"],
                "Tokens that a sequence may generate",
                max_model_len,
            ),
            queue_time: registrar.seconds(
                &["request_queue_time_seconds"],
                "From arrival to the first step",
            ),
            prefill_time: registrar.seconds(
                &["request_prefill_time_seconds"],
                "From the first step to the first token",
            ),
            decode_time: registrar.seconds(
                &["request_decode_time_seconds"],
                "From the first token to the last",
            ),
            inference_time: registrar.seconds(
                &["request_inference_time_seconds"],
                "From the first step to the last token",
            ),
            e2e_latency: registrar.seconds(
                &["e2e_request_latency_seconds"],
                "From arrival to the last token",
            ),
            time_per_output_token: registrar.seconds(
                &["request_time_per_output_token_seconds"],
                "A sequence's mean time between tokens",
            ),
        };
        // Each series is exported from the start.
        for reason in FINISH_REASONS {
            metrics.count_finished(reason, 0);
        }
        metrics
    }

    fn count_finished(&self, reason: &'static str, count: u64) {
        self.request_success
            .get_or_create(&[("finished_reason", reason)])
            .inc_by(count);
    }

    pub fn observe(&self, event: Event) {
        match event {
            Event::Step { tokens } => self.iteration_tokens.observe(tokens as f64),
            Event::Started {
                prompt_tokens,
                cached_tokens,
                restored_tokens,
            } => self
                .prefix_cache
                .observe(prompt_tokens, cached_tokens, restored_tokens),
            Event::FirstToken {
                since_arrival,
                prompt_tokens,
                cached_tokens,
            } => {
                self.time_to_first_token
                    .observe(since_arrival.as_secs_f64());
                self.prompt_tokens.inc_by(prompt_tokens as u64);
                self.cached_tokens.inc_by(cached_tokens as u64);
                self.generation_tokens.inc();
            }
            Event::NextToken { gap } => {
                self.inter_token_latency.observe(gap.as_secs_f64());
                self.generation_tokens.inc();
            }
            Event::Draft { tokens, accepted } => self.spec_decode.observe(tokens, accepted),
            Event::Finished {
                finish,
                prompt_tokens,
                generated_tokens,
                max_tokens,
                queued,
                prefill,
                decode,
            } => {
                self.count_finished(finish.map_or("abort", Finish::reason), 1);
                if finish.is_none() {
                    return;
                }
                // A prompt that is only scored has no first token, at which it would be counted.
                if generated_tokens == 0 {
                    self.prompt_tokens.inc_by(prompt_tokens as u64);
                }
                self.request_prompt_tokens.observe(prompt_tokens as f64);
                self.request_generation_tokens
                    .observe(generated_tokens as f64);
                self.params_max_tokens.observe(max_tokens as f64);
                self.observe_times(queued, prefill, decode, generated_tokens);
            }
        }
    }

    fn observe_times(
        &self,
        queued: Duration,
        prefill: Duration,
        decode: Duration,
        num_generated: usize,
    ) {
        self.queue_time.observe(queued.as_secs_f64());
        self.prefill_time.observe(prefill.as_secs_f64());
        self.decode_time.observe(decode.as_secs_f64());
        self.inference_time
            .observe((prefill + decode).as_secs_f64());
        self.e2e_latency
            .observe((queued + prefill + decode).as_secs_f64());
        let num_intervals = num_generated.saturating_sub(1).max(1);
        self.time_per_output_token
            .observe((decode / num_intervals as u32).as_secs_f64());
    }
}

impl Metrics {
    pub fn new(model_name: &str, engine: &Engine) -> Self {
        let labels = [label("engine", 0), label("model_name", model_name)];
        let mut registry = Registry::default();
        let http = HttpMetrics::new(&mut registry);
        let registrar = &mut Registrar(registry.sub_registry_with_labels(labels.into_iter()));
        register_cache_config(registrar, engine);
        Self {
            lora_info: register_lora_info(registrar, engine),
            requests: Arc::new(RequestMetrics::new(registrar, engine)),
            num_running: registrar.zero(&["num_requests_running"], "Sequences that hold KV blocks"),
            num_waiting: registrar.zero(
                &["num_requests_waiting"],
                "Sequences that wait to be scheduled",
            ),
            kv_cache_usage: registrar.zero(
                &["kv_cache_usage_perc", "gpu_cache_usage_perc"],
                "The share of KV blocks in use, from 0 to 1",
            ),
            num_preemptions: registrar.zero(&["num_preemptions"], "Sequences that were preempted"),
            http,
            registry,
        }
    }

    /// In the OpenMetrics text format.
    pub fn encode(&self, engine: &Engine) -> String {
        let stats = engine.stats();
        self.num_running.set(stats.running as i64);
        self.num_waiting.set(stats.waiting as i64);
        self.kv_cache_usage
            .set(stats.used_blocks as f64 / engine.plan().blocks() as f64);
        self.num_preemptions
            .inner()
            .store(stats.preemptions, Ordering::Relaxed);
        set_lora_info(&self.lora_info, engine);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).ok();
        text
    }
}

fn register_cache_config(registrar: &mut Registrar, engine: &Engine) {
    let plan = engine.plan();
    let options = plan.options();
    let prefix_caching = if options.enable_prefix_caching {
        "True"
    } else {
        "False"
    };
    let mut registrar = registrar.with_labels([
        label("block_size", BLOCK_TOKENS),
        label("num_gpu_blocks", plan.blocks()),
        label("cache_dtype", options.kv_cache_dtype.name()),
        label("enable_prefix_caching", prefix_caching),
    ]);
    let info: Gauge = registrar.zero(&["cache_config_info"], "The KV cache's settings");
    info.set(1);
}

/// How many adapters a batch can mix.
fn max_loras(engine: &Engine) -> usize {
    let options = engine.plan().options();
    options.adapters.len() + options.max_loras
}

fn register_lora_info(registrar: &mut Registrar, engine: &Engine) -> Family<[Label; 3], Gauge> {
    if max_loras(engine) == 0 {
        return Family::default();
    }
    registrar.zero(&["lora_requests_info"], "The adapters, and the time")
}

/// Every adapter that a request can name counts as running.
fn set_lora_info(info: &Family<[Label; 3], Gauge>, engine: &Engine) {
    let names = engine.adapters().names().join(",");
    let labels = [
        label("max_lora", max_loras(engine)),
        label("running_lora_adapters", names),
        label("waiting_lora_adapters", ""),
    ];
    info.clear();
    info.get_or_create(&labels).set(unix_time() as i64);
}
