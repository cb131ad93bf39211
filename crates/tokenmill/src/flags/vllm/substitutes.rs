//! vLLM's values of supported flags that run as another value, with a notice.

use clap::builder::{PossibleValue, PossibleValuesParser};

/// A flag, and the values of it that are replaced.
pub struct Substitutes {
    pub flag: &'static str,
    pub groups: &'static [ValueGroup],
}

pub struct ValueGroup {
    pub values: &'static [&'static str],
    pub runs_as: &'static str,
    pub reason: &'static str,
}

pub const SUBSTITUTES: [&Substitutes; 4] = [
    &TOKENIZER_MODE,
    &LOAD_FORMAT,
    &QUANTIZATION,
    &KV_CACHE_DTYPE,
];

pub const TOKENIZER_MODE: Substitutes = Substitutes {
    flag: "tokenizer-mode",
    groups: &[ValueGroup {
        values: &[
            "alpamayo2_super",
            "cohere",
            "deepseek_v32",
            "deepseek_v4",
            "deepseek_v41",
            "ergo",
            "glm5_next",
            "hy_v4",
            "inkling",
            "kimi_k3",
            "qwen4",
        ],
        runs_as: "auto",
        reason: "prompts are rendered by the model's chat template, or by --chat-template if it \
                 has none",
    }],
};

pub const LOAD_FORMAT: Substitutes = Substitutes {
    flag: "load-format",
    groups: &[ValueGroup {
        values: &[
            "instanttensor",
            "ipc_cache",
            "model_share",
            "modelexpress",
            "npcache",
            "runai_streamer",
        ],
        runs_as: "auto",
        reason: "weights are always read from the model's files",
    }],
};

pub const QUANTIZATION: Substitutes = Substitutes {
    flag: "quantization",
    groups: &[
        ValueGroup {
            values: &["fp8_per_tensor", "fp8_per_channel", "fp8_per_block"],
            runs_as: "fp8",
            reason: "there is one FP8 scheme for quantizing on load",
        },
        ValueGroup {
            values: &["int8_per_channel_weight_only", "experts_int8"],
            runs_as: "int8",
            reason: "there is one int8 scheme for quantizing on load",
        },
        ValueGroup {
            values: &[
                "deepseek_v4_fp8",
                "gpt_oss_mxfp4",
                "gptq_bitblas",
                "humming",
                "ipex",
                "moe_wna16",
            ],
            runs_as: "none",
            reason: "a quantized checkpoint's tensors decide which kernels run",
        },
    ],
};

pub const KV_CACHE_DTYPE: Substitutes = Substitutes {
    flag: "kv-cache-dtype",
    groups: &[ValueGroup {
        values: &["fp8_e5m2", "fp8_inc", "fp8_ds_mla"],
        runs_as: "fp8",
        reason: "an FP8 cache is always E4M3",
    }],
};

impl Substitutes {
    /// Accepts `supported`, which the help lists, and the values that are replaced.
    pub fn parser(
        &self,
        supported: impl IntoIterator<Item = &'static str>,
    ) -> PossibleValuesParser {
        let replaced = self.groups.iter().flat_map(|group| group.values);
        let hidden = replaced.map(|&value| PossibleValue::new(value).hide(true));
        PossibleValuesParser::new(supported.into_iter().map(PossibleValue::new).chain(hidden))
    }

    /// The value that runs. Logs a notice if that is not the given one.
    pub fn resolve(&self, given: &str) -> String {
        let mut groups = self.groups.iter();
        let Some(group) = groups.find(|group| group.values.contains(&given)) else {
            return given.into();
        };
        tracing::info!(
            "notice: --{} {given} runs as {}: {}",
            self.flag,
            group.runs_as,
            group.reason
        );
        group.runs_as.into()
    }
}
