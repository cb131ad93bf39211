//! vLLM's flags that are refused, because ignoring them would change what the user gets.

use super::{FlagGroup, list, switch, value};

pub const REFUSED_FLAGS: &[FlagGroup] = &[
    FlagGroup {
        reason: "prompts are text, not embeddings, and outputs are text or pooled vectors; \
                 leave it out",
        flags: &[
            switch("mm-encoder-only"),
            value("diffusion-config").short("-dc"),
            value("engram-config"),
            switch("enable-prompt-embeds"),
            switch("tokens-only"),
        ],
    },
    FlagGroup {
        reason: "the config and tokenizer come with the model or its GGUF file; change \
                 them with --tokenizer and --hf-overrides",
        flags: &[
            value("hf-config-path"),
            value("quantization-config"),
            value("model-class-overrides"),
        ],
    },
    FlagGroup {
        reason: "sliding window attention works at any context length; leave it out",
        flags: &[switch("disable-sliding-window")],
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
        ],
    },
    FlagGroup {
        reason: "replies have raw logprobs and vLLM's default shape; set logit_bias, \
                 stream_options or return_tokens_as_token_ids in the request",
        flags: &[
            value("logprobs-mode").unless(&["raw_logprobs"]),
            list("masked-token-ids"),
            value("response-role").unless(&["assistant"]),
            switch("return-tokens-as-token-ids"),
            switch("enable-force-include-usage"),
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
            switch("exclude-tools-when-tool-choice-none"),
        ],
    },
    FlagGroup {
        reason: "only the built-in tool call and reasoning parsers exist; use \
                 --tool-call-parser and --reasoning-parser",
        flags: &[
            value("tool-parser-plugin"),
            value("tool-server"),
            value("reasoning-parser-plugin"),
            value("reasoning-config"),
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
            value("nnodes").unless(&["1"]),
            value("node-rank").unless(&["0"]),
            value("decode-context-parallel-size")
                .short("-dcp")
                .unless(&["1"]),
            value("prefill-context-parallel-size")
                .short("-pcp")
                .unless(&["1"]),
            value("data-parallel-rank").short("-dpn"),
            value("data-parallel-start-rank").short("-dpr"),
            value("data-parallel-size-local")
                .short("-dpl")
                .unless(&["1"]),
            value("data-parallel-address").short("-dpa"),
            value("data-parallel-rpc-port").short("-dpp"),
            value("data-parallel-backend").short("-dpb"),
            switch("data-parallel-hybrid-lb").short("-dph"),
            switch("data-parallel-external-lb").short("-dpe"),
            switch("data-parallel-multi-port-external-lb").short("-dpm"),
            value("data-parallel-supervisor-port"),
            value("data-parallel-coordinator-startup-timeout-seconds"),
            value("dp-supervisor-probe-interval-s"),
            value("dp-supervisor-probe-timeout-s"),
            value("dp-supervisor-probe-failure-threshold"),
            switch("enable-elastic-ep"),
            value("elastic-ep-max-dp-size"),
            switch("enable-fault-tolerance"),
            value("fault-tolerance-config"),
            switch("headless"),
            value("headless-client-handshake-address"),
            switch("enable-scale-out"),
            value("kv-transfer-config"),
            value("kv-events-config"),
            value("ec-events-config"),
            value("ec-transfer-config"),
            value("ec-manager-config"),
            value("weight-transfer-config"),
        ],
    },
    FlagGroup {
        reason: "the server listens on one TCP socket, and reads its certificate at startup; \
                 put a reverse proxy in front of it",
        flags: &[
            switch("enable-ssl-refresh"),
            value("ssl-ciphers"),
            value("uds"),
            value("root-path"),
            switch("grpc"),
            value("grpc-port"),
        ],
    },
    FlagGroup {
        reason: "requests are limited by count and body size; use --max-num-queued-reqs and \
                 --max-body-size",
        flags: &[value("max-num-queued-tokens"), value("max-tokenize-tokens")],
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
            value("additional-config"),
        ],
    },
];
