//! A GGUF vocabulary and its special tokens. As in llama.cpp, they are found by key, by text and by
//! the model's name.

use std::collections::BTreeSet;

use ops::Result;

use crate::{Config, FimToken};

pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const NORMAL: i64 = 1;
pub const UNKNOWN: i64 = 2;
pub const CONTROL: i64 = 3;
pub const USER_DEFINED: i64 = 4;

/// End-of-generation (EOG) tokens, whatever their type. A file names one, but chat models have
/// several.
const EOG_TEXTS: &[&str] = &[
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

pub struct GgufToken {
    pub text: String,
    pub token_type: i64,
}

pub struct GgufVocab<'a> {
    metadata: &'a Config,
    pub tokens: Vec<GgufToken>,
    /// The tokens that end generation.
    pub eog_ids: BTreeSet<usize>,
    is_phi3: bool,
}

impl<'a> GgufVocab<'a> {
    pub fn read(metadata: &'a Config) -> Result<Self> {
        let texts: Vec<String> = metadata.or(TOKENS, Vec::new())?;
        let token_types = metadata
            .or("tokenizer.ggml.token_type", Vec::new())?
            .into_iter()
            .chain(std::iter::repeat(NORMAL));
        let tokens = texts
            .into_iter()
            .zip(token_types)
            .map(|(text, token_type)| GgufToken { text, token_type })
            .collect();
        let name = metadata.or("general.name", String::new())?.to_lowercase();
        let is_phi3 = name.contains("phi-3") || name.contains("phi3");
        let mut vocab = Self {
            metadata,
            tokens,
            eog_ids: BTreeSet::new(),
            is_phi3,
        };
        vocab.find_fim_tokens();
        vocab.find_eog_tokens();
        Ok(vocab)
    }

    /// The id of the token with a role such as `bos`.
    pub fn id(&self, role: &str) -> Option<usize> {
        let is_sentencepiece = self
            .metadata
            .raw("tokenizer.ggml.model")
            .is_some_and(|model| model == "llama");
        let default = ["unknown", "bos", "eos"]
            .iter()
            .position(|&name| is_sentencepiece && name == role);
        let given = self
            .metadata
            .raw(&format!("tokenizer.ggml.{role}_token_id"))
            .and_then(|id| id.as_u64());
        [given.map(|id| id as usize), default]
            .into_iter()
            .flatten()
            .find(|&id| id < self.tokens.len())
    }

    pub fn text(&self, role: &str) -> Option<&str> {
        Some(&self.tokens[self.id(role)?].text)
    }

    fn find(&self, texts: &[&str]) -> Option<usize> {
        self.tokens
            .iter()
            .position(|token| texts.contains(&token.text.as_str()))
    }

    fn find_fim_tokens(&mut self) {
        for FimToken {
            roles,
            texts,
            is_eog,
        } in FimToken::ALL
        {
            let mut id = roles.iter().find_map(|role| self.id(role));
            if id.is_none()
                && let Some(found) = self.find(texts)
            {
                self.tokens[found].token_type = CONTROL;
                id = Some(found);
            }
            if is_eog && let Some(id) = id {
                self.eog_ids.insert(id);
            }
        }
    }

    fn find_eog_tokens(&mut self) {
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
        self.eog_ids.extend(named.into_iter().flatten());
        for (id, token) in self.tokens.iter_mut().enumerate() {
            match token.text.as_str() {
                "<|end|>" if has_channels => {
                    self.eog_ids.remove(&id);
                }
                "</s>" if has_html => {}
                text if EOG_TEXTS.contains(&text) => {
                    token.token_type = CONTROL;
                    self.eog_ids.insert(id);
                }
                _ => {}
            }
        }
    }

    /// Whether a special token strips the whitespace after it. Phi-3's do, and only the model's
    /// name says so.
    pub fn has_rstrip(&self, token: &GgufToken) -> bool {
        self.is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.text.as_str())
    }
}
