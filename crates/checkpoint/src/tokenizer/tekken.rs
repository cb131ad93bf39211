//! Converts Mistral's `tekken.json`: tiktoken's ranks, after a block of special tokens.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ops::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::files::TEKKEN;
use super::settings::Settings;
use super::vocab::{AddedToken, MAX_TOKENS, Vocab};
use super::{MistralChat, damaged, merges, pipeline, tiktoken};

/// Files up to this version may list no special tokens, and then have these.
const LAST_UNLISTED_VERSION: u32 = 7;
const UNLISTED_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] \
                               [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] \
                               [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] \
                               [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<Token>,
    special_tokens: Option<Vec<SpecialToken>>,
    model_settings_builder: Option<ModelSettings>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    /// With the special tokens. The file has more ranks than the model uses.
    default_vocab_size: u32,
    default_num_special_tokens: u32,
    version: String,
}

#[derive(Deserialize)]
struct Token {
    rank: u32,
    token_bytes: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: u32,
    token_str: String,
}

#[derive(Deserialize)]
struct ModelSettings {
    reasoning_effort: Option<Choice>,
}

#[derive(Default, Deserialize)]
struct Choice {
    values: Vec<String>,
    default: Option<String>,
}

impl Tekken {
    fn version(&self) -> Result<u32> {
        let version = &self.config.version;
        let number = version.strip_prefix('v').and_then(|text| text.parse().ok());
        number.ok_or_else(|| damaged(TEKKEN, format!("its version is {version:?}")))
    }

    fn special_tokens(&self) -> Result<Vec<String>> {
        let count = self.config.default_num_special_tokens;
        let mut names: Vec<String> = match &self.special_tokens {
            Some(listed) if (0..).zip(listed).all(|(rank, token)| token.rank == rank) => {
                listed.iter().map(|token| token.token_str.clone()).collect()
            }
            Some(_) => return Err(damaged(TEKKEN, "its special_tokens are out of order")),
            None if self.version()? <= LAST_UNLISTED_VERSION => {
                UNLISTED_TOKENS.split(' ').map(String::from).collect()
            }
            None => return Err(damaged(TEKKEN, "it has no special_tokens")),
        };
        if !(names.len()..MAX_TOKENS as usize).contains(&(count as usize)) {
            let cause = format!("default_num_special_tokens is {count}");
            return Err(damaged(TEKKEN, cause));
        }
        names.extend((names.len() as u32..count).map(|id| format!("<SPECIAL_{id}>")));
        Ok(names)
    }

    fn ordinary_tokens(&self) -> Result<Vec<String>> {
        let size = self.config.default_vocab_size;
        let count = size.checked_sub(self.config.default_num_special_tokens);
        let Some(used) = count.and_then(|count| self.vocab.get(..count as usize)) else {
            let cause = format!("its tokens do not make up a default_vocab_size of {size}");
            return Err(damaged(TEKKEN, cause));
        };
        let name = |(rank, token): (u32, &Token)| match BASE64_STANDARD.decode(&token.token_bytes) {
            Ok(bytes) if token.rank == rank => Ok(pipeline::byte_level_name(&bytes)),
            _ => {
                let cause = format!("entry {rank} of its vocab has another rank, or no Base64");
                Err(damaged(TEKKEN, cause))
            }
        };
        (0..).zip(used).map(name).collect()
    }
}

pub fn convert(text: &str, settings: &mut Settings) -> Result<(Value, MistralChat)> {
    let tekken: Tekken = serde_json::from_str(text).map_err(|cause| damaged(TEKKEN, cause))?;
    let version = tekken.version()?;
    let ordinary = tekken.ordinary_tokens()?;
    let special = tekken.special_tokens()?;
    let mut vocab = Vocab::new(TEKKEN, (0..).zip(special.iter().chain(&ordinary)))?;
    tiktoken::expect_all_bytes(TEKKEN, &vocab)?;
    let is_ordinary = |token: &str| {
        let id = vocab.id(token);
        id.is_some_and(|id| id as usize >= special.len())
    };
    let merges = merges::by_rank(ordinary.iter().map(String::as_str), is_ordinary);
    for name in &special {
        vocab.add(AddedToken::exact(name, true));
    }
    let present = |name: &'static str| vocab.contains(name).then_some(name);
    settings.set_defaults(json!({
        "bos_token": present("<s>"), "eos_token": present("</s>"), "unk_token": present("<unk>"),
        "pad_token": present("<pad>"), "add_bos_token": true,
    }));
    settings.add_tokens(&mut vocab);
    let mut file = json!({
        "added_tokens": vocab.added_tokens(),
        "pre_tokenizer": pipeline::split_into_bytes(&tekken.config.pattern, false),
        "post_processor": settings.post_processor(&vocab)?,
        "decoder": pipeline::byte_level_decoder(),
    });
    file["model"] = vocab.bpe(merges, json!({"ignore_merges": true}));

    let model_settings = tekken.model_settings_builder;
    let effort = model_settings.and_then(|settings| settings.reasoning_effort);
    let Choice { values, default } = effort.unwrap_or_default();
    let chat = MistralChat {
        version,
        reasoning_efforts: values,
        default_reasoning_effort: default,
        overrides_template: false,
    };
    Ok((file, chat))
}
