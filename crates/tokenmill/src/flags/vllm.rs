//! What becomes of vLLM's other flags and variables. `docs/vllm-flags.md` is generated from these
//! tables.

/// Each `names` is a list. After a flag's name, `!` marks a switch, `?` an optional value and `*`
/// any number of values; `/` gives a short spelling, and `=a|b` the values that a refused flag may
/// still have because they ask for nothing.
pub struct Group {
    pub is_refused: bool,
    pub reason: &'static str,
    pub names: &'static str,
}

const fn no_effect(reason: &'static str, names: &'static str) -> Group {
    Group {
        is_refused: false,
        reason,
        names,
    }
}

const fn refused(reason: &'static str, names: &'static str) -> Group {
    Group {
        is_refused: true,
        reason,
        names,
    }
}

pub const FLAGS: &[Group] = &[
    no_effect(
        "no code from a checkpoint is ever run",
        "trust-remote-code! code-revision allow-deprecated-quantization!",
    ),
    no_effect(
        "kernels and graphs are chosen for the device at run time",
        "compilation-config/-cc optimization-level/-O performance-mode attention-backend \
         attention-config/-ac kernel-config
        moe-backend linear-backend cudagraph-capture-sizes* cuda-graph-sizes* \
         max-cudagraph-capture-size max-seq-len-to-capture
        ir-op-priority enable-flashinfer-autotune! monokernel! sparse-indexer-topk-backend \
         disable-cascade-attn!
        use-fp64-gumbel! enable-batch-sharded-sampling! enable-cumem-allocator! jit-monitor-mode \
         jit-monitor-verbose!
        enable-flash-late-interaction! model-impl enable-hc-sp!",
    ),
    no_effect(
        "weights are always read a few rows at a time, on all threads",
        "safetensors-load-strategy safetensors-prefetch-num-threads \
         safetensors-prefetch-block-size model-loader-extra-config
        ignore-patterns* use-tqdm-on-load! pt-load-map-location shuffle-safetensors-files! \
         max-parallel-loading-workers
        checkpoint-prepare-on-startup! tokenizer-pool-size renderer-num-workers",
    ),
    no_effect(
        "the KV cache has blocks of 32 tokens, found by a 256-bit hash; size it with \
         --kv-cache-memory-bytes",
        "block-size num-gpu-blocks-override prefix-caching-hash-algo \
         prefix-cache-retention-interval prefix-match-unit
        enable-extensible-kv-cache! disable-hybrid-kv-cache-manager! kv-sharing-fast-prefill! \
         swa-bounded-replay!
        use-v2-block-manager! watermark",
    ),
    no_effect(
        "a preempted request is computed again, and nothing is swapped out",
        "swap-space preemption-mode kv-offloading-size kv-offloading-backend offload-backend \
         cpu-offload-params*
        offload-group-size offload-num-in-group offload-prefetch-step offload-params* \
         max-num-inflight-kv-loads
        max-async-kv-loads-per-step",
    ),
    no_effect(
        "prefill is always chunked, and scheduling changes no result; tune it with \
         --max-num-batched-tokens and --max-num-seqs",
        "enable-chunked-prefill!? async-scheduling! async-scheduling-depth \
         max-num-scheduled-tokens max-num-active-seqs
        long-prefill-token-threshold long-prefill-token-threshold-adaptive! \
         max-num-partial-prefills max-long-partial-prefills
        num-scheduler-steps scheduler-reserve-full-isl! prefill-schedule-interval \
         cache-aware-admission-window
        cache-aware-admission-threshold pp-microbatch-min-tokens stream-interval async-engine! \
         prequeue-requests!",
    ),
    no_effect(
        "ranks are threads, or processes under mpirun, each on a GPU or on its share of the NUMA \
         nodes",
        "distributed-executor-backend master-addr master-port distributed-timeout-seconds \
         cpu-distributed-timeout-seconds
        numa-bind! numa-bind-nodes* numa-bind-cpus* device-ids* disable-custom-all-reduce! \
         ray-workers-use-nsight!
        enable-expert-parallel!/-ep enable-ep-weight-filter! all2all-backend enable-dbo! \
         ubatch-size dbo-decode-token-threshold
        dbo-prefill-token-threshold dbo-schedule dp-sync-interval \
         disable-nccl-for-dp-synchronization! enable-eplb! eplb-config
        expert-placement-strategy enable-shm-tensor-arena! dcp-comm-backend dcp-q-replicate! \
         dcp-kv-cache-interleave-size
        cp-kv-cache-interleave-size api-server-count/-asc disable-frontend-multiprocessing! \
         enable-nccl-comm-suspend!
        watchdog-config fail-on-environ-validation!",
    ),
    no_effect(
        "the log never has prompts, /metrics is always there, and there are no traces; see \
         --log-format and --enable-log-requests",
        "disable-log-requests! disable-log-stats! max-log-len enable-log-outputs! \
         enable-log-deltas! log-error-stack!
        logging-config log-config-file log-level uvicorn-log-level disable-access-log-for-endpoints
        aggregate-engine-logging! enable-logging-iteration-details! \
         show-hidden-metrics-for-version otlp-traces-endpoint
        collect-detailed-traces* per-request-spec-decode-metrics kv-cache-metrics! \
         kv-cache-metrics-sample
        custom-histogram-buckets cudagraph-metrics! enable-layerwise-nvtx-tracing! \
         enable-mfu-metrics! profiler-config
        profile! enable-per-request-metrics!",
    ),
    no_effect(
        "the server has no such setting, and its answers are the same",
        "disable-fastapi-docs! enable-offline-docs! h11-max-incomplete-event-size \
         h11-max-header-count sse-keep-alive-interval
        fingerprint-mode fingerprint-value cohere-is-reasoning-model! cohere-format
        anthropic-disabled-thinking-effort",
    ),
    no_effect(
        "that is always on",
        "enable-server-load-tracking! enable-tokenizer-info-endpoint! enable-request-id-headers! \
         enable-auto-tool-choice! enable-reasoning!",
    ),
    no_effect(
        "usage always has prompt_tokens_details",
        "enable-prompt-tokens-details!",
    ),
    no_effect(
        "images are read on the request's own thread, and the tower runs on the same kernels and \
         ranks as the model",
        "mm-processor-cache-gb mm-processor-cache-type disable-mm-preprocessor-cache! \
         mm-hasher-algorithm
        mm-shm-cache-max-object-size-mb mm-shm-cache-buffer-name mm-encoder-tp-mode \
         mm-encoder-attn-backend
        mm-encoder-attn-dtype mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-path \
         mm-encoder-fp8-scale-save-margin
        skip-mm-profiling! mm-tensor-ipc mm-processor-device
        mm-ipc-gpu-memory-gb mm-device-do-normalize! mm-tensor-refs-config \
         disable-chunked-mm-input! encoder-cache-size",
    ),
    no_effect(
        "requests bring images by URL, each in its place and on white, with their own settings if \
         they like; video and embeddings are refused",
        "media-io-kwargs interleave-mm-strings! video-pruning-rate video-pruning-method \
         trust-request-mm-kwargs! enable-mm-embeds!",
    ),
    no_effect(
        "recurrent states are always kept in float32, in the blocks of the KV cache, and are \
         shared between prompts",
        "mamba-backend mamba-ssu-algorithm mamba-prefill-backend \
         enable-mamba-cache-stochastic-rounding! mamba-cache-philox-rounds
        mamba-cache-dtype mamba-ssm-cache-dtype mamba-block-size mamba-cache-mode \
         enable-mamba-shared-prefix-checkpoint! replayssm-buffer-len
        use-replayssm! gdn-prefill-backend kda-prefill-backend kda-decode-backend",
    ),
    no_effect(
        "the adapters of --lora-modules are all loaded at start, at their own ranks, and any mix \
         of them runs in one step",
        "max-loras max-lora-rank max-expert-lora-rank lora-split-k-reduction lora-dtype \
         lora-extra-vocab-size max-cpu-loras
        fully-sharded-loras! enable-lora-embedding-modules! enable-tower-connector-lora! \
         specialize-active-lora!
        enable-mixed-moe-lora-format! enable-moe-shared-loras! max-lora-cls-labels",
    ),
    no_effect(
        "output is always constrained by llguidance, with the settings in each request",
        "structured-outputs-config guided-decoding-backend tool-strict-level",
    ),
    no_effect(
        "the server cannot sleep",
        "sleep-mode-backend sleep-mode-offload-cudagraph! sleep-preserve-parameter-names*",
    ),
    no_effect(
        "speculation changes only the speed; use --speculative-config",
        "spec-method spec-model spec-tokens speculative-model num-speculative-tokens",
    ),
    refused(
        "only text is read, and only text or vectors are given; leave it out",
        "mm-encoder-only! diffusion-config/-dc
        engram-config enable-prompt-embeds! tokens-only!",
    ),
    refused(
        "the config and tokenizer.json come with the model or its GGUF file; change them with \
         --tokenizer and --hf-overrides",
        "tokenizer-mode=auto|hf config-format=auto|hf hf-config-path quantization-config \
         model-class-overrides",
    ),
    refused(
        "windows work at any length, so leave it out",
        "disable-sliding-window!",
    ),
    refused(
        "the server cannot sleep; stop it and start it again, which is quick",
        "enable-sleep-mode!",
    ),
    refused(
        "an FP8 cache takes the checkpoint's scales, or 1, in every layer; leave it out or use a \
         16-bit cache",
        "calculate-kv-scales! kv-cache-dtype-skip-layers*",
    ),
    refused(
        "replies have raw logprobs and vLLM's default shape; set logit_bias, stream_options or \
         return_tokens_as_token_ids in the request",
        "logprobs-mode=raw_logprobs masked-token-ids* response-role=assistant \
         return-tokens-as-token-ids!
        enable-force-include-usage! enable-return-routed-experts! return-sampling-mask! \
         enable-trace-replay! watermark-config
        aux-output-config use-beam-search!",
    ),
    refused(
        "the template is the server's and its content format is detected; use --chat-template and \
         --default-chat-template-kwargs",
        "chat-template-content-format=auto trust-request-chat-template! reasoning-effort-map \
         exclude-tools-when-tool-choice-none!",
    ),
    refused(
        "only the built-in formats of calls and reasoning are parsed; use --tool-call-parser and \
         --reasoning-parser",
        "tool-parser-plugin tool-server reasoning-parser-plugin reasoning-config",
    ),
    refused(
        "an adapter is applied whole, to the requests that name it; use --lora-modules",
        "default-mm-loras lora-path lora-target-modules*",
    ),
    refused(
        "one model spans machines under mpirun, with --tensor-parallel-size or \
         --pipeline-parallel-size; for replicas there, start several servers behind a router",
        "nnodes=1 node-rank=0 decode-context-parallel-size/-dcp=1
        prefill-context-parallel-size/-pcp=1 data-parallel-rank/-dpn data-parallel-start-rank/-dpr \
         data-parallel-size-local/-dpl=1
        data-parallel-address/-dpa data-parallel-rpc-port/-dpp data-parallel-backend/-dpb \
         data-parallel-hybrid-lb!/-dph
        data-parallel-external-lb!/-dpe data-parallel-multi-port-external-lb!/-dpm \
         data-parallel-supervisor-port
        data-parallel-coordinator-startup-timeout-seconds dp-supervisor-probe-interval-s \
         dp-supervisor-probe-timeout-s
        dp-supervisor-probe-failure-threshold enable-elastic-ep! elastic-ep-max-dp-size \
         enable-fault-tolerance!
        fault-tolerance-config headless! headless-client-handshake-address enable-scale-out! \
         kv-transfer-config kv-events-config
        ec-events-config ec-transfer-config ec-manager-config weight-transfer-config",
    ),
    refused(
        "the server has one TCP socket, and reads its certificate at start; put a reverse proxy \
         in front of it",
        "enable-ssl-refresh! ssl-ciphers uds root-path grpc! grpc-port",
    ),
    refused(
        "requests are bounded by number and size; use --max-num-queued-reqs and --max-body-size",
        "max-num-queued-tokens max-tokenize-tokens",
    ),
    refused(
        "Python plug-ins cannot be loaded; leave it out",
        "logits-processors* io-processor-plugin worker-cls=auto worker-extension-cls \
         scheduler-cls middleware additional-config",
    ),
];

/// Variables that work, and what they do.
pub const HONOURED_VARIABLES: &[(&str, &str)] = &[
    ("VLLM_API_KEY", "The default of `--api-key`"),
    (
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        "Lets `--max-model-len` pass the model's own length",
    ),
    (
        "VLLM_CPU_KVCACHE_SPACE",
        "The default of `--kv-cache-memory-bytes`, in GiB",
    ),
    ("VLLM_DISABLE_COMPILE_CACHE", "The same as `--no-cache`"),
    ("VLLM_LOGGING_LEVEL", "`WARNING` or `ERROR` quiets the log"),
];

/// Refused unless they are empty or 0. Any other `VLLM_*` variable tunes vLLM's own internals and
/// gets a notice.
pub const VARIABLES: &[Group] = &[
    refused(
        "models come from the Hugging Face Hub; download the model and give its folder",
        "VLLM_USE_MODELSCOPE VLLM_MODEL_REDIRECT_PATH",
    ),
    refused(
        "requests must name the model; list more names with --served-model-name",
        "VLLM_SKIP_MODEL_NAME_VALIDATION",
    ),
    refused(
        "adapters are loaded at start; use --lora-modules",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_LORA_RESOLVER_CACHE_DIR \
         VLLM_LORA_RESOLVER_HF_REPO_LIST",
    ),
    refused(
        "use --quantization or --load-format",
        "VLLM_HUMMING_ONLINE_QUANT_CONFIG VLLM_HUMMING_INPUT_QUANT_CONFIG \
         VLLM_TEST_FORCE_LOAD_FORMAT",
    ),
    refused(
        "experts are always routed by the model; unset it",
        "VLLM_MOE_ROUTING_SIMULATION_STRATEGY",
    ),
];
