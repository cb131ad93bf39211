//! A GGUF vocabulary and its special tokens. As in llama.cpp, they are found by key, by text and by
//! the model's name.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ops::Result;

use crate::{Config, FimToken};

pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const MODEL: &str = "tokenizer.ggml.model";
pub const PRE: &str = "tokenizer.ggml.pre";
pub const NORMAL: i64 = 1;
pub const UNKNOWN: i64 = 2;
pub const CONTROL: i64 = 3;
pub const USER_DEFINED: i64 = 4;
pub const BYTE: i64 = 6;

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

impl GgufToken {
    /// The converter gives a word's first piece a `▁`, and takes the `##` from its other pieces.
    fn restore_wordpiece(&mut self) {
        let text = &self.text;
        if let Some(first) = text.strip_prefix('▁').filter(|first| !first.is_empty()) {
            self.text = first.into();
        } else if self.token_type != CONTROL && !(text.starts_with('[') && text.ends_with(']')) {
            self.text = format!("##{text}");
        }
    }
}

pub struct GgufVocab {
    pub metadata: Arc<Config>,
    /// The kind of tokenizer, such as `gpt2`. Empty if the file has none.
    pub model: String,
    /// The name of a BPE tokenizer's pre-tokenizer.
    pub pre: String,
    pub tokens: Vec<GgufToken>,
    /// If tokens have the same text, the lowest id wins.
    pub ids: HashMap<String, usize>,
    /// The tokens that end generation.
    pub eog_ids: BTreeSet<usize>,
    /// The fill-in-the-middle tokens, by their keys in `tokenizer_config.json`.
    pub fim_ids: Vec<(&'static str, usize)>,
    /// The model's name, in lower case.
    name: String,
}

impl GgufVocab {
    pub fn read(metadata: &Arc<Config>) -> Result<Self> {
        let model = metadata.or(MODEL, String::new())?;
        let pre = match metadata.or(PRE, String::new())? {
            _ if model == "gemma4" || model == "whitespace" => model.clone(),
            pre if pre.is_empty() => "default".into(),
            pre => pre,
        };
        let texts: Vec<String> = metadata.or(TOKENS, Vec::new())?;
        let token_types = metadata
            .or("tokenizer.ggml.token_type", Vec::new())?
            .into_iter()
            .chain(std::iter::repeat(NORMAL));
        let mut tokens: Vec<_> = texts
            .into_iter()
            .zip(token_types)
            .map(|(text, token_type)| GgufToken { text, token_type })
            .collect();
        if model == "bert" {
            tokens.iter_mut().for_each(GgufToken::restore_wordpiece);
        }
        if pre == "mmbert" {
            // Its runs of newlines are added tokens, so no `▁` goes before them.
            let is_newlines = |token: &&mut GgufToken| token.text.bytes().all(|byte| byte == b'\n');
            for token in tokens.iter_mut().filter(is_newlines) {
                token.token_type = USER_DEFINED;
            }
        }
        let ids = tokens.iter().enumerate().rev();
        let mut vocab = Self {
            metadata: metadata.clone(),
            model,
            pre,
            ids: ids.map(|(id, token)| (token.text.clone(), id)).collect(),
            tokens,
            eog_ids: BTreeSet::new(),
            fim_ids: Vec::new(),
            name: metadata.or("general.name", String::new())?.to_lowercase(),
        };
        vocab.find_fim_tokens();
        vocab.find_eog_tokens();
        Ok(vocab)
    }

    pub fn has(&self, text: &str) -> bool {
        self.ids.contains_key(text)
    }

    /// The id of the token with a role such as `bos`, or `seperator` as GGUF spells it.
    pub fn id(&self, role: &str) -> Option<usize> {
        let default = match (self.model.as_str(), role) {
            ("llama", "unknown") | ("bert" | "t5", "padding") => Some(0),
            ("llama", "bos") | ("t5", "eos") => Some(1),
            ("llama", "eos") | ("t5", "unknown") => Some(2),
            ("bert", "unknown") => Some(100),
            ("bert", "bos") => Some(101),
            ("bert", "seperator") => Some(102),
            ("bert", "mask") => Some(103),
            _ => None,
        };
        let given = self.metadata.raw(&id_key(role)).and_then(|id| id.as_u64());
        [given.map(|id| id as usize), default]
            .into_iter()
            .flatten()
            .find(|&id| id < self.tokens.len())
    }

    pub fn require_id(&self, role: &str) -> Result<usize> {
        self.id(role).ok_or_else(|| {
            let expected = format!("the id of one of its {} tokens", self.tokens.len());
            self.metadata.invalid(&id_key(role), &expected)
        })
    }

    pub fn text(&self, role: &str) -> Option<&str> {
        Some(&self.tokens[self.id(role)?].text)
    }

    fn find(&self, texts: &[&str]) -> Option<usize> {
        texts
            .iter()
            .filter_map(|&text| self.ids.get(text))
            .min()
            .copied()
    }

    fn find_fim_tokens(&mut self) {
        for FimToken {
            key,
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
            self.fim_ids.extend(id.map(|id| (key, id)));
            self.eog_ids.extend(id.filter(|_| is_eog));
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
                "</s>" if has_html && !named.contains(&Some(id)) => token.token_type = NORMAL,
                "<|user|>" | "<|observation|>" if self.pre == "flint" => {
                    token.token_type = CONTROL;
                    self.eog_ids.insert(id);
                }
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
        (self.name.contains("phi-3") || self.name.contains("phi3"))
            && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.text.as_str())
    }

    /// Whether a special token strips the whitespace before it, as some encoders' masks do.
    pub fn has_lstrip(&self, token: &GgufToken) -> bool {
        match token.text.as_str() {
            "<mask>" => {
                let architecture = self.metadata.raw("general.architecture");
                ["jina-v2-code", "jina-v2-de", "jina-v2-es", "mmbert"].contains(&self.pre.as_str())
                    || architecture
                        .is_some_and(|name| name == "nomic-bert-moe" || name == "jina-bert-v3")
            }
            "[MASK]" => self.pre == "modern-bert" || self.name.contains("modern-bert"),
            _ => false,
        }
    }
}

fn id_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}
