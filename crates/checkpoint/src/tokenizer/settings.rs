//! What `tokenizer_config.json`, `special_tokens_map.json` and `added_tokens.json` say about a
//! vocabulary in another file. They combine as in transformers.

use std::collections::{BTreeMap, HashSet};

use ops::{Result, bail};
use serde_json::Value;

use super::pipeline::Template;
use super::vocab::{AddedToken, MAX_TOKENS, Vocab};
use crate::{Config, Folder};

/// Tokens without an id get one in this order.
pub const SPECIAL_TOKEN_KEYS: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];
pub const EXTRA_TOKEN_KEYS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
const DECODER: &str = "added_tokens_decoder";

#[derive(Default)]
pub struct Settings {
    pub config: Config,
    /// `tokenizer_class` without its `Fast`. Empty if there is none.
    pub class: String,
    /// Whether the class is in the model's own Python files.
    pub has_own_code: bool,
    pub model_type: String,
    pub vocab_size: Option<u32>,
    /// Whether `tokenizer_config.json` itself has a list of special tokens.
    pub lists_extra_tokens: bool,
    listed: BTreeMap<u32, AddedToken>,
}

impl Settings {
    pub fn read(folder: &Folder) -> Result<Self> {
        // A config that cannot be read is reported with the model.
        let model = folder.model_config().unwrap_or_default();
        let text_model = model.section("text_config").ok().flatten();
        let mut config = folder.config("tokenizer_config.json")?.unwrap_or_default();
        let class = config.get::<String>("tokenizer_class")?;
        let class = class.or(model.get("tokenizer_class")?).unwrap_or_default();
        let has_own_code = config
            .raw("auto_map")
            .is_some_and(|map| map.is_array() || !map["AutoTokenizer"].is_null());
        let lists_extra_tokens = config.mentions(EXTRA_TOKEN_KEYS[1])
            || config.raw(EXTRA_TOKEN_KEYS[0]).is_some_and(Value::is_array);
        let map = folder
            .config("special_tokens_map.json")?
            .unwrap_or_default();
        let listed = match config.section(DECODER)? {
            Some(decoder) => {
                config = config.with_defaults(map.entries().clone().into());
                read_decoder(&decoder)?
            }
            None => {
                config.overlay(&map);
                let added = folder.config("added_tokens.json")?.unwrap_or_default();
                read_added_tokens(&added, &config)?
            }
        };
        let vocab_size = text_model.as_ref().unwrap_or(&model).get("vocab_size");
        Ok(Self {
            config,
            class: class.trim_end_matches("Fast").into(),
            has_own_code,
            model_type: model.or("model_type", String::new()).unwrap_or_default(),
            vocab_size: vocab_size.ok().flatten(),
            lists_extra_tokens,
            listed,
        })
    }

    /// Fills in a tokenizer class's defaults.
    pub fn set_defaults(&mut self, defaults: Value) {
        self.config = self.config.with_defaults(defaults);
    }

    /// Adds the tokens that the files give ids to.
    pub fn add_listed_tokens(&self, vocab: &mut Vocab) {
        for (&id, token) in &self.listed {
            vocab.add_at(id, token.clone());
        }
    }

    /// Adds those too that the files only name.
    pub fn add_tokens(&self, vocab: &mut Vocab) {
        self.add_listed_tokens(vocab);
        for token in named_tokens(&self.config) {
            vocab.add_special(token);
        }
        for token in extra_tokens(&self.config) {
            vocab.add(token);
        }
    }

    /// The id and name of a token such as `bos_token`.
    pub fn role<'a>(&self, role: &str, vocab: &'a Vocab) -> Option<(u32, &'a str)> {
        let token = read_token(self.config.raw(role)?, true)?;
        let id = vocab.id(&token.content)?;
        Some((id, vocab.token(id)?))
    }

    /// Follows `add_bos_token` and `add_eos_token`.
    pub fn post_processor(&self, vocab: &Vocab) -> Result<Value> {
        let added = |role: &str| -> Result<Vec<_>> {
            let is_added = self.config.or(&format!("add_{role}"), false)?;
            Ok(Vec::from_iter(self.role(role, vocab).filter(|_| is_added)))
        };
        let template = Template {
            before: added("bos_token")?,
            after: added("eos_token")?,
            before_second: added("bos_token")?,
            second_type_id: 1,
        };
        Ok(template.post_processor())
    }

    /// RoBERTa's `<s> A </s></s> B </s>`, with the tokens of these roles.
    pub fn roberta_post_processor(&self, start: &str, end: &str, vocab: &Vocab) -> Value {
        let template = Template {
            before: Vec::from_iter(self.role(start, vocab)),
            after: Vec::from_iter(self.role(end, vocab)),
            before_second: Vec::from_iter(self.role(end, vocab)),
            second_type_id: 0,
        };
        template.post_processor()
    }
}

/// A token is a string, or an object with its options.
fn read_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |key: &str| token[key].as_bool();
    let special = is_special || flag("special") == Some(true);
    Some(AddedToken {
        content: token.as_str().or(token["content"].as_str())?.into(),
        special,
        normalized: flag("normalized").unwrap_or(!special),
        single_word: flag("single_word").unwrap_or(false),
        lstrip: flag("lstrip").unwrap_or(false),
        rstrip: flag("rstrip").unwrap_or(false),
    })
}

/// The tokens with a role: a standard one, or a model's own such as `image_token`.
fn named_tokens(config: &Config) -> impl Iterator<Item = AddedToken> {
    let standard = SPECIAL_TOKEN_KEYS
        .into_iter()
        .filter_map(|role| config.raw(role));
    let entries = config.entries().iter();
    let custom = entries.filter_map(|(role, token)| role.ends_with("_token").then_some(token));
    let extra = config.raw(EXTRA_TOKEN_KEYS[0]).and_then(Value::as_object);
    standard
        .chain(custom)
        .chain(extra.into_iter().flat_map(|tokens| tokens.values()))
        .filter_map(|token| read_token(token, true))
}

fn extra_tokens(config: &Config) -> impl Iterator<Item = AddedToken> {
    let mut lists = EXTRA_TOKEN_KEYS
        .into_iter()
        .filter_map(|key| config.raw(key)?.as_array());
    let list = lists.find(|list| !list.is_empty());
    list.into_iter()
        .flatten()
        .filter_map(|token| read_token(token, true))
}

fn read_decoder(decoder: &Config) -> Result<BTreeMap<u32, AddedToken>> {
    let mut listed = BTreeMap::new();
    for (key, token) in decoder.entries() {
        let Some(id) = key.parse().ok().filter(|&id| id < MAX_TOKENS) else {
            bail!(
                "bad-tokenizer",
                "tokenizer_config.json has {key:.80?} in {DECODER}, which must be an id below \
                 {MAX_TOKENS}; download it again"
            );
        };
        let token = read_token(token, false);
        listed.insert(id, token.ok_or_else(|| decoder.invalid(key, "a token"))?);
    }
    Ok(listed)
}

fn read_added_tokens(added: &Config, config: &Config) -> Result<BTreeMap<u32, AddedToken>> {
    let special: HashSet<_> = named_tokens(config)
        .chain(extra_tokens(config))
        .map(|token| token.content)
        .collect();
    let mut listed = BTreeMap::new();
    for content in added.entries().keys() {
        let id: u32 = added.require(content)?;
        if id >= MAX_TOKENS {
            return Err(added.invalid(content, &format!("an id below {MAX_TOKENS}")));
        }
        let is_special = special.contains(content);
        let token = AddedToken {
            normalized: !is_special,
            ..AddedToken::exact(content, is_special)
        };
        listed.insert(id, token);
    }
    Ok(listed)
}
