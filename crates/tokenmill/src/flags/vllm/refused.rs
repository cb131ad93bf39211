//! vLLM's flags that are refused, because ignoring them would change what the user gets.

use super::conditions::{ALL_REPLICAS_ARE_LOCAL, NO_CUSTOM_MARKERS, ONLY_OFFLOADS};
use super::{FlagGroup, list, switch, value};

pub const REFUSED_FLAGS: &[FlagGroup] = &[
    FlagGroup {
        reason: "prompts are text, not embeddings, and outputs are text or pooled vectors; \
                 leave it out",
        flags: &[
            switch("mm-encoder-only"),
            value("diffusion-config").short("-dc"),
            switch("enable-prompt-embeds"),
            switch("tokens-only"),
        ],
    },
    FlagGroup {
        reason: "the config and tokenizer come with the model or its GGUF file; change \
                 them with --tokenizer and --hf-overrides",
        flags: &[value("hf-config-path"), value("model-class-overrides")],
    },
    FlagGroup {
        reason: "quantizing on load applies one method to the whole model; use --quantization",
        flags: &[value("quantization-config")],
    },
    FlagGroup {
        reason: "there is no sleep mode; stop the server and restart it, which is quick",
        flags: &[switch("enable-sleep-mode")],
    },
    FlagGroup {
        reason: "an FP8 KV cache covers every layer, with the checkpoint's scales or else 1; \
                 leave it out or use a 16-bit KV cache",
        flags: &[
            switch("calculate-kv-scales"),
            list("kv-cache-dtype-skip-layers"),
            value("quantization-param-path"),
        ],
    },
    FlagGroup {
        reason: "replies have raw logprobs and vLLM's default shape; leave it out, and mask \
                 tokens with logit_bias in the request",
        flags: &[
            value("logprobs-mode").unless(&["raw_logprobs"]),
            list("masked-token-ids"),
            value("response-role").unless(&["assistant"]),
            switch("enable-return-routed-experts"),
            switch("return-sampling-mask"),
            switch("enable-trace-replay"),
            value("watermark-config"),
            value("aux-output-config"),
            switch("use-beam-search"),
        ],
    },
    FlagGroup {
        reason: "only the server sets the chat template; use --chat-template and \
                 --default-chat-template-kwargs",
        flags: &[
            switch("trust-request-chat-template"),
            value("reasoning-effort-map"),
        ],
    },
    FlagGroup {
        reason: "tool call and reasoning formats are derived from the chat template, and the \
                 client runs the tools; leave it out",
        flags: &[
            value("tool-parser-plugin"),
            value("tool-server"),
            value("reasoning-parser-plugin"),
            value("reasoning-config").accepted_if(&NO_CUSTOM_MARKERS),
        ],
    },
    FlagGroup {
        reason: "a LoRA adapter applies to all of its target modules, for the requests that \
                 name it; use --lora-modules",
        flags: &[
            value("default-mm-loras"),
            value("lora-path"),
            list("lora-target-modules"),
        ],
    },
    FlagGroup {
        reason: "multi-node serving uses mpirun, with --tensor-parallel-size or \
                 --pipeline-parallel-size; for data parallelism across nodes, start several \
                 servers behind a router",
        flags: &[
            value("nnodes").short("-n").unless(&["1"]),
            value("node-rank").short("-r").unless(&["0"]),
            value("data-parallel-rank").short("-dpn"),
            value("data-parallel-start-rank")
                .short("-dpr")
                .unless(&["0"]),
            value("data-parallel-size-local")
                .short("-dpl")
                .accepted_if(&ALL_REPLICAS_ARE_LOCAL),
            switch("data-parallel-hybrid-lb").short("-dph"),
            switch("data-parallel-external-lb").short("-dpe"),
            switch("data-parallel-multi-port-external-lb").short("-dpm"),
            value("data-parallel-supervisor-port"),
            value("dp-supervisor-probe-interval-s"),
            value("dp-supervisor-probe-timeout-s"),
            value("dp-supervisor-probe-failure-threshold"),
            switch("enable-elastic-ep"),
            value("elastic-ep-max-dp-size"),
            switch("enable-fault-tolerance"),
            value("fault-tolerance-config"),
            switch("headless"),
            value("headless-client-handshake-address"),
        ],
    },
    FlagGroup {
        reason: "one server runs each request whole, with no disaggregated prefill and no \
                 transfer of caches or weights; leave it out, and put replicas behind a router",
        flags: &[
            switch("enable-scale-out"),
            switch("enable-prompt-token-ids"),
            value("kv-transfer-config").accepted_if(&ONLY_OFFLOADS),
            value("ec-transfer-config"),
            value("ec-manager-config"),
            value("weight-transfer-config"),
        ],
    },
    FlagGroup {
        reason: "the server speaks only HTTP, and reads its certificate at startup; \
                 put a reverse proxy in front of it",
        flags: &[
            switch("enable-ssl-refresh"),
            value("ssl-ciphers"),
            switch("grpc"),
            value("grpc-port").unless(&["0"]),
        ],
    },
    FlagGroup {
        reason: "requests are limited by count and body size; use --max-num-queued-reqs and \
                 --max-body-size",
        flags: &[value("max-num-queued-tokens"), value("max-tokenize-tokens")],
    },
    FlagGroup {
        reason: "a request's schema is enforced as it is written; change the schema",
        flags: &[
            switch("guided-decoding-disable-any-whitespace"),
            switch("guided-decoding-disable-additional-properties"),
        ],
    },
    FlagGroup {
        reason: "the only adapters are LoRA adapters; use --lora-modules",
        flags: &[
            list("prompt-adapters"),
            value("qlora-adapter-name-or-path"),
            list("long-lora-scaling-factors"),
        ],
    },
    FlagGroup {
        reason: "Python plug-ins cannot be loaded; leave it out",
        flags: &[
            list("logits-processors"),
            value("io-processor-plugin"),
            value("worker-cls").unless(&["auto"]),
            value("worker-extension-cls"),
            value("scheduler-cls"),
            value("middleware"),
            value("logits-processor-pattern"),
        ],
    },
];
