//! The fill-in-the-middle (FIM) tokens of code models, by the names that llama.cpp knows.

#[derive(Clone, Copy)]
pub struct FimToken {
    /// Where `tokenizer_config.json` names it. Otherwise it is found by its text.
    pub key: &'static str,
    /// GGUF's names for it. It is found by its text if a file does not give its id.
    pub(crate) roles: &'static [&'static str],
    pub texts: &'static [&'static str],
    /// Whether it ends a generation.
    pub is_eog: bool,
}

impl FimToken {
    pub const PREFIX: Self = Self {
        key: "fim_prefix_token",
        roles: &["fim_pre", "prefix"],
        texts: &[
            "<|fim_prefix|>",
            "<fim-prefix>",
            "<fim_prefix>",
            "<｜fim▁begin｜>",
            "<PRE>",
            "▁<PRE>",
            "<|code_prefix|>",
            "<|prefix|>",
            "<|plamo:fim_prefix|>",
        ],
        is_eog: false,
    };
    pub const SUFFIX: Self = Self {
        key: "fim_suffix_token",
        roles: &["fim_suf", "suffix"],
        texts: &[
            "<|fim_suffix|>",
            "<fim-suffix>",
            "<fim_suffix>",
            "<｜fim▁hole｜>",
            "<SUF>",
            "▁<SUF>",
            "<|code_suffix|>",
            "<|suffix|>",
            "<|plamo:fim_suffix|>",
        ],
        is_eog: false,
    };
    pub const MIDDLE: Self = Self {
        key: "fim_middle_token",
        roles: &["fim_mid", "middle"],
        texts: &[
            "<|fim_middle|>",
            "<fim-middle>",
            "<fim_middle>",
            "<｜fim▁end｜>",
            "<MID>",
            "▁<MID>",
            "<|code_middle|>",
            "<|middle|>",
            "<|plamo:fim_middle|>",
        ],
        is_eog: false,
    };
    pub const PAD: Self = Self {
        key: "fim_pad_token",
        roles: &["fim_pad"],
        texts: &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
        is_eog: true,
    };
    pub const REPO: Self = Self {
        key: "fim_repo_token",
        roles: &["fim_rep"],
        texts: &[
            "<|fim_repo|>",
            "<|repo_name|>",
            "<fim-repo>",
            "<REPO>",
            "<reponame>",
        ],
        is_eog: true,
    };
    pub const FILE_SEPARATOR: Self = Self {
        key: "fim_separator_token",
        roles: &["fim_sep"],
        texts: &["<|file_sep|>", "<|plamo:file_separator|>"],
        is_eog: true,
    };

    pub const ALL: [Self; 6] = [
        Self::PREFIX,
        Self::SUFFIX,
        Self::MIDDLE,
        Self::PAD,
        Self::REPO,
        Self::FILE_SEPARATOR,
    ];
}
