//! Converts a tiktoken file, which has a token in Base64 and its rank on each line. The split
//! pattern and the special tokens are in each model's Python code, and so in a table here.

use std::collections::HashSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ops::Result;
use serde_json::{Value, json};

use super::class::GENERIC;
use super::pipeline::{self, SplitPattern, Template};
use super::settings::Settings;
use super::vocab::{AddedToken, Vocab};
use super::{damaged, merges};

struct Encoding {
    class: Option<&'static str>,
    /// A file name that no other encoding has.
    file: Option<&'static str>,
    model_types: &'static str,
    pattern: SplitPattern,
    is_normalized: bool,
    /// The first tokens after the file's own, unless the config has others at their ids.
    special_tokens: &'static str,
    /// How many follow those, and the name of each from its index among them and its id.
    reserved: (u32, fn(u32, u32) -> String),
    /// The config's defaults.
    defaults: fn() -> Value,
    /// The tokens before every text, in place of BOS.
    prefix: &'static [&'static str],
    /// Whether ranks count the distinct tokens, whatever the file says.
    is_renumbered: bool,
}

const LLAMA3: Encoding = Encoding {
    class: None,
    file: None,
    model_types: "llama",
    pattern: SplitPattern::Llama3,
    is_normalized: false,
    special_tokens: "<|begin_of_text|> <|end_of_text|> <|reserved_special_token_0|> \
                     <|reserved_special_token_1|> <|finetune_right_pad_id|> <|step_id|> \
                     <|start_header_id|> <|end_header_id|> <|eom_id|> <|eot_id|> <|python_tag|> \
                     <|image|>",
    reserved: (244, |index, _| {
        format!("<|reserved_special_token_{}|>", index + 2)
    }),
    defaults: || {
        json!({
            "bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>", "add_bos_token": true,
        })
    },
    prefix: &[],
    is_renumbered: false,
};

const QWEN: Encoding = Encoding {
    class: Some("QWenTokenizer"),
    file: Some("qwen.tiktoken"),
    model_types: "qwen qwen2 qwen2_moe qwen3 qwen3_moe",
    pattern: SplitPattern::Qwen2,
    is_normalized: true,
    special_tokens: "<|endoftext|> <|im_start|> <|im_end|>",
    reserved: (205, |index, _| format!("<|extra_{index}|>")),
    defaults: || json!({}),
    ..LLAMA3
};

const HUNYUAN: Encoding = Encoding {
    class: Some("HYTokenizer"),
    file: Some("hy.tiktoken"),
    model_types: "hunyuan hunyuan_v1_dense hunyuan_v1_moe",
    special_tokens: "<|endoftext|> <|startoftext|> <|bos|> <|eos|> <|pad|>",
    is_renumbered: true,
    ..QWEN
};

const KIMI: Encoding = Encoding {
    class: Some("TikTokenTokenizer"),
    model_types: "kimi_k2 kimi_k25 kimi_linear",
    pattern: SplitPattern::Kimi,
    special_tokens: "[BOS] [EOS]",
    reserved: (254, |_, id| format!("<|reserved_token_{id}|>")),
    defaults: || json!({"bos_token": "[BOS]", "eos_token": "[EOS]"}),
    ..LLAMA3
};

const GLM4: Encoding = Encoding {
    class: Some("ChatGLM4Tokenizer"),
    model_types: "chatglm glm glm4 glm4_moe",
    special_tokens: "<|endoftext|> [MASK] [gMASK] [sMASK] <sop> <eop> <|system|> <|user|> \
                     <|assistant|> <|observation|> <|begin_of_image|> <|end_of_image|> \
                     <|begin_of_video|> <|end_of_video|>",
    reserved: (0, |_, _| String::new()),
    defaults: || json!({"eos_token": "<|endoftext|>"}),
    prefix: &["[gMASK]", "<sop>"],
    ..LLAMA3
};

const ENCODINGS: [&Encoding; 5] = [&LLAMA3, &QWEN, &HUNYUAN, &KIMI, &GLM4];
const KNOWN_CLASSES: &str = "TikTokenTokenizer (Kimi), QWenTokenizer, HYTokenizer, \
                             ChatGLM4Tokenizer and the model_type llama";

impl Encoding {
    fn find(name: &str, settings: &Settings) -> Option<&'static Self> {
        let find = |test: &dyn Fn(&Self) -> bool| ENCODINGS.into_iter().find(|row| test(row));
        let by_class = find(&|row| row.class == Some(&settings.class));
        // Any other class of a model's own may have any pattern.
        if by_class.is_some() || settings.has_own_code && settings.resolved_class() != GENERIC {
            return by_class;
        }
        find(&|row| row.file == Some(name))
            .or_else(|| find(&|row| settings.is_model_type(row.model_types)))
    }

    /// Fills the ids from `first` on that the config has left free.
    fn add_special_tokens(&self, first: u32, vocab: &mut Vocab, settings: &Settings) {
        let mut names = Vec::from_iter(self.special_tokens.split(' ').map(String::from));
        let first_reserved = first + names.len() as u32;
        let (count, name) = self.reserved;
        names.extend((0..count).map(|index| name(index, first_reserved + index)));
        let limit = settings.vocab_size.unwrap_or(u32::MAX);
        for (id, name) in (first..limit).zip(names) {
            if vocab.token(id).is_none() && !vocab.contains(&name) {
                vocab.add_at(id, AddedToken::exact(&name, true));
            }
        }
    }
}

pub fn is_tiktoken(name: &str, bytes: &[u8]) -> bool {
    let first_line = bytes.split(|&byte| byte == b'\n').next();
    name.contains("tiktoken") || first_line.and_then(read_line).is_some()
}

fn read_line(line: &[u8]) -> Option<(u32, String)> {
    let (token, rank) = str::from_utf8(line).ok()?.trim().split_once(' ')?;
    let bytes = BASE64_STANDARD.decode(token).ok()?;
    Some((rank.parse().ok()?, pipeline::byte_level_name(&bytes)))
}

fn read_ranks(name: &str, bytes: &[u8]) -> Result<Vec<(u32, String)>> {
    let lines = (1..).zip(bytes.split(|&byte| byte == b'\n'));
    lines
        .filter(|(_, line)| !line.trim_ascii().is_empty())
        .map(|(number, line)| {
            read_line(line).ok_or_else(|| {
                let cause = format!("line {number} is not a token in Base64 and a rank");
                damaged(name, cause)
            })
        })
        .collect()
}

/// Fails unless every byte has a token, as BPE would drop the others from a text.
pub fn expect_all_bytes(name: &str, vocab: &Vocab) -> Result<()> {
    match (0..=u8::MAX).find(|&byte| !vocab.contains(&pipeline::byte_level_name(&[byte]))) {
        Some(byte) => Err(damaged(name, format!("it lacks the byte {byte:#04x}"))),
        None => Ok(()),
    }
}

pub fn convert(name: &str, bytes: &[u8], settings: &mut Settings) -> Result<Value> {
    let Some(encoding) = Encoding::find(name, settings) else {
        return Err(settings.unknown_class(name, KNOWN_CLASSES));
    };
    settings.set_defaults((encoding.defaults)());
    let mut ranks = read_ranks(name, bytes)?;
    if encoding.is_renumbered {
        let mut seen = HashSet::new();
        let tokens = ranks.into_iter().map(|(_, token)| token);
        ranks = Vec::from_iter((0..).zip(tokens.filter(|token| seen.insert(token.clone()))));
    }
    ranks.sort();
    let mut vocab = Vocab::new(name, ranks.iter().map(|(rank, token)| (*rank, token)))?;
    expect_all_bytes(name, &vocab)?;
    let tokens = ranks.iter().map(|(_, token)| token.as_str());
    let merges = merges::by_rank(tokens, |token| vocab.contains(token));

    let first_special = vocab.end();
    settings.add_listed_tokens(&mut vocab);
    encoding.add_special_tokens(first_special, &mut vocab, settings);
    settings.add_tokens(&mut vocab);
    let post_processor = if encoding.prefix.is_empty() {
        settings.post_processor(&vocab)?
    } else {
        let prefix = encoding.prefix.iter();
        let template = Template {
            before: Vec::from_iter(prefix.filter_map(|&name| Some((vocab.id(name)?, name)))),
            ..Template::default()
        };
        template.post_processor()
    };
    let mut file = json!({
        "added_tokens": vocab.added_tokens(),
        "normalizer": pipeline::nfc(encoding.is_normalized),
        "pre_tokenizer": encoding.pattern.pre_tokenizer(false),
        "post_processor": post_processor,
        "decoder": pipeline::byte_level_decoder(),
    });
    file["model"] = vocab.bpe(merges, json!({"ignore_merges": true}));
    Ok(file)
}
