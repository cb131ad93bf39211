//! The steps around a tokenizer's model, as `tokenizer.json` writes them.

use serde_json::{Map, Value, json};

pub const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
pub const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
pub const UPPER: &str = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}";
pub const LOWER: &str = r"\p{Ll}\p{Lm}\p{Lo}\p{M}";
pub const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// A regular expression that cuts a text into the words that byte-level BPE works within.
#[derive(Clone, Copy)]
pub enum SplitPattern {
    Llama3,
    Qwen2,
    Qwen3_5,
    Tekken,
    Kimi,
}

impl SplitPattern {
    pub fn regex(self) -> String {
        let cased = |upper: &str, lower: &str, end: &str| {
            format!("{LEAD}[{upper}]*[{lower}]+{end}|{LEAD}[{upper}]+[{lower}]*{end}")
        };
        let letters = match self {
            Self::Qwen3_5 => r"\p{L}\p{M}",
            _ => r"\p{L}",
        };
        let word = match self {
            Self::Llama3 | Self::Qwen2 => format!("{CONTRACTION}|{LEAD}{letters}+"),
            Self::Qwen3_5 => format!("{CONTRACTION}|{LEAD}[{letters}]+"),
            Self::Tekken => cased(UPPER, LOWER, ""),
            Self::Kimi => {
                let [upper, lower] = [UPPER, LOWER].map(|set| format!(r"{set}&&[^\p{{Han}}]"));
                let word = cased(&upper, &lower, &format!("{CONTRACTION}?"));
                format!(r"\p{{Han}}+|{word}")
            }
        };
        let number = match self {
            Self::Llama3 | Self::Kimi => r"\p{N}{1,3}",
            _ => r"\p{N}",
        };
        let after_punctuation = match self {
            Self::Tekken => r"[\r\n/]",
            _ => r"[\r\n]",
        };
        format!(r"{word}|{number}| ?[^\s{letters}\p{{N}}]+{after_punctuation}*|{SPACES}")
    }

    pub fn pre_tokenizer(self, add_prefix_space: bool) -> Value {
        split_into_bytes(&self.regex(), add_prefix_space)
    }
}

pub fn split_into_bytes(regex: &str, add_prefix_space: bool) -> Value {
    pre_tokenizers(vec![isolate(regex), byte_level(false, add_prefix_space)])
}

pub fn isolate(regex: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false})
}

pub fn pre_tokenizers(steps: Vec<Value>) -> Value {
    json!({"type": "Sequence", "pretokenizers": steps})
}

pub fn normalizers(steps: Vec<Value>) -> Value {
    json!({"type": "Sequence", "normalizers": steps})
}

/// With `use_regex`, it splits as GPT-2 does.
pub fn byte_level(use_regex: bool, add_prefix_space: bool) -> Value {
    json!({
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": false,
        "use_regex": use_regex,
    })
}

pub fn byte_level_decoder() -> Value {
    byte_level(false, false)
}

pub fn nfc(is_used: bool) -> Option<Value> {
    is_used.then(|| json!({"type": "NFC"}))
}

/// A token's name in a byte-level vocabulary. GPT-2 keeps printable Latin-1, and maps the other
/// bytes, in order, from U+0100 on.
pub fn byte_level_name(bytes: &[u8]) -> String {
    let character = |&byte: &u8| match u32::from(byte) {
        code @ 0..=0x20 => char::from_u32(0x100 + code),
        code @ 0x7f..=0xa0 => char::from_u32(0x121 + code - 0x7f),
        0xad => Some('\u{143}'),
        _ => Some(char::from(byte)),
    };
    bytes.iter().filter_map(character).collect()
}

pub fn replace(old: &str, new: &str) -> Value {
    json!({"type": "Replace", "pattern": {"String": old}, "content": new})
}

pub fn replace_regex(regex: &str, new: &str) -> Value {
    json!({"type": "Replace", "pattern": {"Regex": regex}, "content": new})
}

/// SentencePiece's `remove_extra_whitespaces`.
pub fn remove_extra_spaces() -> Value {
    replace_regex(r"\A +| +\z|(?<= ) +", "")
}

pub fn metaspace(prepend_scheme: &str, split: bool) -> Value {
    json!({
        "type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split,
    })
}

/// BERT's model, without its vocabulary.
pub fn wordpiece(unknown: Option<&str>) -> Value {
    json!({
        "type": "WordPiece",
        "unk_token": unknown,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    })
}

/// SentencePiece's `▁` for each space, and with `add_prefix` before each text between added tokens.
pub fn escape_spaces(add_prefix: bool) -> Vec<Value> {
    let prefix = add_prefix.then(|| json!({"type": "Prepend", "prepend": "▁"}));
    prefix.into_iter().chain([replace(" ", "▁")]).collect()
}

pub fn sentencepiece_decoder(strip_prefix: bool) -> Value {
    let mut decoders = vec![
        replace("▁", " "),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if strip_prefix {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({"type": "Sequence", "decoders": decoders})
}

/// The tokens that go around a text, and around the second text of a reranker's pair. Each is an id
/// and a name.
#[derive(Default)]
pub struct Template<'a> {
    pub before: Vec<(u32, &'a str)>,
    pub after: Vec<(u32, &'a str)>,
    pub before_second: Vec<(u32, &'a str)>,
    pub second_type_id: u32,
}

impl Template<'_> {
    pub fn post_processor(&self) -> Value {
        let mut special_tokens = Map::new();
        let mut wrap = |before: &[(u32, &str)], text: &str, type_id: u32| {
            let mut token = |&(id, name): &(u32, &str)| {
                let key = id.to_string();
                let entry = json!({"id": key, "ids": [id], "tokens": [name]});
                special_tokens.insert(key.clone(), entry);
                json!({"SpecialToken": {"id": key, "type_id": type_id}})
            };
            let mut pieces: Vec<_> = before.iter().map(&mut token).collect();
            pieces.push(json!({"Sequence": {"id": text, "type_id": type_id}}));
            pieces.extend(self.after.iter().map(token));
            pieces
        };
        let single = wrap(&self.before, "A", 0);
        let second = wrap(&self.before_second, "B", self.second_type_id);
        let pair = [single.clone(), second].concat();
        json!({
            "type": "TemplateProcessing",
            "single": single,
            "pair": pair,
            "special_tokens": special_tokens,
        })
    }
}
