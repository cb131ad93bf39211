//! A GGUF vocabulary's tokens, with the roles that llama.cpp gives them by key, by text and by the
//! model's name.

use std::collections::BTreeSet;

use ops::Result;

use crate::Config;

pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const NORMAL: i64 = 1;
pub const UNKNOWN: i64 = 2;
pub const CONTROL: i64 = 3;
pub const USER_DEFINED: i64 = 4;

/// A file names one end token, and chat models have several. These end a reply whatever their type.
const END_TEXTS: &[&str] = &[
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|calls|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
];

/// A fill-in-the-middle marker, which is found by its text in a file that does not give its id.
struct Marker {
    roles: &'static [&'static str],
    texts: &'static [&'static str],
    is_end: bool,
}

const MARKERS: [Marker; 6] = [
    Marker {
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
        ],
        is_end: false,
    },
    Marker {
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
        ],
        is_end: false,
    },
    Marker {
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
        ],
        is_end: false,
    },
    Marker {
        roles: &["fim_pad"],
        texts: &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"],
        is_end: true,
    },
    Marker {
        roles: &["fim_rep"],
        texts: &[
            "<|fim_repo|>",
            "<|repo_name|>",
            "<fim-repo>",
            "<REPO>",
            "<reponame>",
        ],
        is_end: true,
    },
    Marker {
        roles: &["fim_sep"],
        texts: &["<|file_sep|>", "<|plamo:file_separator|>"],
        is_end: true,
    },
];

pub struct Token {
    pub text: String,
    pub kind: i64,
}

pub struct Tokens<'a> {
    metadata: &'a Config,
    pub all: Vec<Token>,
    /// The tokens that end a reply.
    pub ends: BTreeSet<usize>,
    is_phi3: bool,
}

impl<'a> Tokens<'a> {
    pub fn read(metadata: &'a Config) -> Result<Self> {
        let texts: Vec<String> = metadata.or(TOKENS, Vec::new())?;
        let kinds = metadata
            .or("tokenizer.ggml.token_type", Vec::new())?
            .into_iter()
            .chain(std::iter::repeat(NORMAL));
        let all = texts
            .into_iter()
            .zip(kinds)
            .map(|(text, kind)| Token { text, kind })
            .collect();
        let name = metadata.or("general.name", String::new())?.to_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        let mut tokens = Self {
            metadata,
            all,
            ends: BTreeSet::new(),
            is_phi3,
        };
        tokens.find_markers();
        tokens.find_ends();
        Ok(tokens)
    }

    /// The id of the token with a role such as `bos`.
    pub fn id(&self, role: &str) -> Option<usize> {
        let is_sentencepiece = self
            .metadata
            .raw("tokenizer.ggml.model")
            .is_some_and(|model| model == "llama");
        let usual = ["unknown", "bos", "eos"]
            .iter()
            .position(|&own| is_sentencepiece && own == role);
        let given = self
            .metadata
            .raw(&format!("tokenizer.ggml.{role}_token_id"))
            .and_then(|id| id.as_u64());
        [given.map(|id| id as usize), usual]
            .into_iter()
            .flatten()
            .find(|&id| id < self.all.len())
    }

    pub fn text(&self, role: &str) -> Option<&str> {
        Some(&self.all[self.id(role)?].text)
    }

    fn find(&self, texts: &[&str]) -> Option<usize> {
        self.all
            .iter()
            .position(|token| texts.contains(&token.text.as_str()))
    }

    fn find_markers(&mut self) {
        for Marker {
            roles,
            texts,
            is_end,
        } in MARKERS
        {
            let mut id = roles.iter().find_map(|role| self.id(role));
            if id.is_none()
                && let Some(found) = self.find(texts)
            {
                self.all[found].kind = CONTROL;
                id = Some(found);
            }
            self.ends.extend(id.filter(|_| is_end));
        }
    }

    fn find_ends(&mut self) {
        let has = |texts: &[&str]| self.find(texts).is_some();
        // In harmony and its like, <|end|> only ends one message of a reply.
        let has_channels = has(&["<|call|>", "<|calls|>"]) && has(&["<|return|>", "<|flush|>"]);
        // These vocabularies have </s> as a piece of HTML.
        let has_html = has(&[
            "<|tool_response>",
            "<|plamo:eos|>",
            "<rfl:parameter name=\"",
        ]);
        let named = ["eos", "eot", "eom"].map(|role| self.id(role));
        self.ends.extend(named.into_iter().flatten());
        for (id, token) in self.all.iter_mut().enumerate() {
            match token.text.as_str() {
                "<|end|>" if has_channels => {
                    self.ends.remove(&id);
                }
                "</s>" if has_html => {}
                text if END_TEXTS.contains(&text) => {
                    token.kind = CONTROL;
                    self.ends.insert(id);
                }
                _ => {}
            }
        }
    }

    /// Whether a special token swallows the whitespace after it. Phi-3's do, which only the model's
    /// name tells.
    pub fn strips_after(&self, token: &Token) -> bool {
        self.is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.text.as_str())
    }
}
