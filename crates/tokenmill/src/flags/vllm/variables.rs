//! vLLM's environment variables. A `VLLM_*` variable in neither table gets a notice.

pub struct SupportedVariable {
    pub name: &'static str,
    pub effect: &'static str,
}

/// Variables that are refused for the same reason.
pub struct VariableGroup {
    pub reason: &'static str,
    pub names: &'static [&'static str],
}

pub const SUPPORTED_VARIABLES: &[SupportedVariable] = &[
    SupportedVariable {
        name: "VLLM_API_KEY",
        effect: "The default of `--api-key`",
    },
    SupportedVariable {
        name: "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
        effect: "Lets `--max-model-len` exceed the model's context length",
    },
    SupportedVariable {
        name: "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
        effect: "Lets clients load and unload adapters, with `--enable-lora`",
    },
    SupportedVariable {
        name: "VLLM_CPU_KVCACHE_SPACE",
        effect: "The default of `--kv-cache-memory-bytes`, in GiB",
    },
    SupportedVariable {
        name: "VLLM_DISABLE_COMPILE_CACHE",
        effect: "The same as `--no-cache`",
    },
    SupportedVariable {
        name: "VLLM_ENABLE_RESPONSES_API_STORE",
        effect: "`0` turns off the store of responses, which is on by default",
    },
    SupportedVariable {
        name: "VLLM_LOGGING_LEVEL",
        effect: "`WARNING` or `ERROR` hides less severe log lines, and `DEBUG` adds a draft head's tokens",
    },
    SupportedVariable {
        name: "VLLM_SERVER_DEV_MODE",
        effect: "Turns on `POST /reset_prefix_cache`, and no other development route",
    },
];

/// Refused unless they are empty, `0` or `false`.
pub const REFUSED_VARIABLES: &[VariableGroup] = &[
    VariableGroup {
        reason: "models come from the Hugging Face Hub; download the model and give its folder",
        names: &["VLLM_USE_MODELSCOPE", "VLLM_MODEL_REDIRECT_PATH"],
    },
    VariableGroup {
        reason: "requests must name the model; list more names with --served-model-name",
        names: &["VLLM_SKIP_MODEL_NAME_VALIDATION"],
    },
    VariableGroup {
        reason: "adapters are not looked up by name; use --lora-modules or /v1/load_lora_adapter",
        names: &[
            "VLLM_LORA_RESOLVER_CACHE_DIR",
            "VLLM_LORA_RESOLVER_HF_REPO_LIST",
        ],
    },
    VariableGroup {
        reason: "use --quantization or --load-format",
        names: &[
            "VLLM_HUMMING_ONLINE_QUANT_CONFIG",
            "VLLM_HUMMING_INPUT_QUANT_CONFIG",
            "VLLM_TEST_FORCE_LOAD_FORMAT",
        ],
    },
    VariableGroup {
        reason: "experts are always chosen by the model's router; unset it",
        names: &["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"],
    },
];
