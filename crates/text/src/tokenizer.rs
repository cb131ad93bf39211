//! A Hugging Face tokenizer, and the bytes that each of its tokens stands for.

use std::collections::BTreeSet;

use checkpoint::{Config, Folder, MistralChat};
use ops::{Result, error};
use serde_json::{Map, Value};
use tokenizers::models::bpe::BPE;
use tokenizers::{
    Decoder, DecoderWrapper, Model, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper,
    TokenizerImpl,
};

use crate::grammar::SpecialIds;
use crate::{EncodeOptions, tokenizer_config};

pub struct Tokenizer {
    pub(crate) inner: tokenizers::Tokenizer,
    /// `tokenizer_config.json` and `special_tokens_map.json` together.
    pub(crate) config: Config,
    pub(crate) mistral_chat: Option<MistralChat>,
    byte_encoding: ByteEncoding,
    /// See [`literal_ids`].
    literal_ids: BTreeSet<u32>,
    longest_token: usize,
    id_limit: usize,
}

/// How a token's string encodes its bytes.
enum ByteEncoding {
    /// A printable character for each byte.
    ByteLevel,
    /// `<0xE2>` for a lone byte, and otherwise as the decoder says.
    ByteFallback,
    Decoder,
}

impl ByteEncoding {
    fn of(tokenizer: &tokenizers::Tokenizer) -> Self {
        let has = |test: fn(&DecoderWrapper) -> bool| match tokenizer.get_decoder() {
            Some(DecoderWrapper::Sequence(steps)) => steps.get_decoders().iter().any(test),
            decoder => decoder.is_some_and(test),
        };
        if has(|decoder| matches!(decoder, DecoderWrapper::ByteLevel(_))) {
            Self::ByteLevel
        } else if has(|decoder| matches!(decoder, DecoderWrapper::ByteFallback(_))) {
            Self::ByteFallback
        } else {
            Self::Decoder
        }
    }
}

impl Tokenizer {
    pub fn load(folder: &Folder) -> Result<Self> {
        let source = folder.tokenizer()?;
        let name = &source.name;
        let damaged = |cause| {
            error!(
                "bad-tokenizer",
                "{name} cannot be read ({cause}); download it again"
            )
        };
        let text = source.json;
        // The library panics on some malformed files.
        let parsed = std::panic::catch_unwind(|| parse(&text));
        let mut inner = parsed
            .unwrap_or_else(|_| Err("it is malformed".into()))
            .map_err(damaged)?;
        // Training often leaves these on, and they would cut or pad prompts.
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(damaged)?;
        let config = source.config;
        if !source.is_converted {
            tokenizer_config::apply(&mut inner, &config, folder).map_err(damaged)?;
        }
        inner.set_encode_special_tokens(config.is_on("split_special_tokens"));
        let added = inner.get_added_vocabulary().get_vocab();
        let ids = (0..inner.get_model().get_vocab_size() as u32).chain(added.values().copied());
        let mut id_limit = 0;
        let mut longest_token = 1;
        for id in ids {
            if let Some(token) = inner.id_to_token(id) {
                id_limit = id_limit.max(id as usize + 1);
                longest_token = longest_token.max(token.len());
            }
        }
        let byte_encoding = ByteEncoding::of(&inner);
        let literal_ids = match byte_encoding {
            ByteEncoding::ByteLevel => literal_ids(&inner),
            _ => BTreeSet::new(),
        };
        Ok(Self {
            byte_encoding,
            literal_ids,
            inner,
            config,
            mistral_chat: source.mistral,
            longest_token,
            id_limit,
        })
    }

    /// One more than the largest id.
    pub fn id_limit(&self) -> usize {
        self.id_limit
    }

    /// The most bytes of text that one token stands for.
    pub fn longest_token(&self) -> usize {
        self.longest_token
    }

    /// The text of a token that the config names, such as `eos_token`.
    pub fn special(&self, role: &str) -> Option<&str> {
        tokenizer_config::token_text(self.config.raw(role)?)
    }

    /// Each special token's text, by its role.
    pub fn special_tokens(&self) -> Map<String, Value> {
        tokenizer_config::special_tokens(&self.config)
    }

    /// What `tokenizer_config.json` says, with special tokens as plain text and without paths.
    pub fn settings(&self) -> Map<String, Value> {
        let mut settings = self.config.entries().clone();
        settings.retain(|key, _| !key.ends_with("_file") && key != "name_or_path");
        settings.extend(self.special_tokens());
        settings
    }

    pub fn eos_token_id(&self) -> Option<u32> {
        self.inner.token_to_id(self.special("eos_token")?)
    }

    /// The token that a text is scored after: BOS, or EOS where there is none.
    pub fn bos_or_eos_id(&self) -> Option<u32> {
        self.special("bos_token")
            .and_then(|token| self.inner.token_to_id(token))
            .or(self.eos_token_id())
    }

    /// For the user's own text, which has no limits.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let options = EncodeOptions {
            add_special_tokens,
            ..EncodeOptions::default()
        };
        Ok(self.prompt(text, &options)?.tokens)
    }

    /// Encodes text that occurs within a longer one, so without the space that some tokenizers
    /// prepend.
    pub fn encode_within(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.encode(text, false)?;
        Ok(tokens
            .into_iter()
            .skip_while(|&token| self.bytes(token).trim_ascii().is_empty())
            .collect())
    }

    /// Ids that the tokenizer lacks, as in a padded vocabulary, give no text.
    pub fn decode(&self, ids: &[u32]) -> String {
        if ids.iter().any(|id| self.literal_ids.contains(id)) {
            let bytes = Vec::from_iter(ids.iter().flat_map(|&id| self.bytes(id)));
            return String::from_utf8_lossy(&bytes).into_owned();
        }
        self.inner.decode(ids, false).unwrap_or_default()
    }

    /// The token's entry in the vocabulary, such as `Ġthe`.
    pub fn name(&self, id: u32) -> String {
        self.inner.id_to_token(id).unwrap_or_default()
    }

    /// The id of the vocabulary's entry with this name.
    pub fn token_id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(name)
    }

    /// The id of the special token with this name.
    pub fn special_id(&self, name: &str) -> Option<u32> {
        self.inner
            .token_to_id(name)
            .filter(|&id| self.is_special(id))
    }

    /// The special tokens whose text occurs in this one.
    pub fn special_ids_within(&self, text: &str) -> Vec<u32> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let specials = added.iter().filter(|(_, token)| token.special);
        let within = specials.filter(|(_, token)| text.contains(&token.content));
        within.map(|(&id, _)| id).collect()
    }

    pub(crate) fn special_ids(&self) -> SpecialIds {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added
            .iter()
            .filter(|(_, token)| token.special)
            .map(|(&id, token)| (token.content.clone(), id))
            .collect()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.inner
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .get(&id)
            .is_some_and(|token| token.special)
    }

    /// What the token adds to the text before it. That may be part of a character.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let Some(name) = self.inner.id_to_token(id) else {
            return Vec::new();
        };
        match (&self.byte_encoding, fallback_byte(&name)) {
            _ if self.is_special(id) || self.literal_ids.contains(&id) => name.into(),
            (ByteEncoding::ByteLevel, _) => byte_level_bytes(&name).unwrap_or_else(|| name.into()),
            (ByteEncoding::ByteFallback, Some(byte)) => vec![byte],
            _ => {
                // Decoders strip a space from the start of a text, so decode the token after
                // another.
                let pair = vec!["a".into(), name];
                let text = self
                    .inner
                    .get_decoder()
                    .map_or(Ok(pair.join(" ")), |decoder| decoder.decode(pair));
                text.unwrap_or_default().bytes().skip(1).collect()
            }
        }
    }

    pub fn text(&self, id: u32) -> String {
        String::from_utf8_lossy(&self.bytes(id)).into_owned()
    }
}

/// The added tokens that are text as they stand, such as DeepSeek-Coder's `ö`, and that a byte-level
/// decoder would take for invalid UTF-8.
fn literal_ids(tokenizer: &tokenizers::Tokenizer) -> BTreeSet<u32> {
    let is_literal = |name: &str| match byte_level_bytes(name).as_deref() {
        // The model needs these to spell other characters, even if they were added too.
        Some([0x80..=0xbf | 0xc2..=0xf4]) => tokenizer.get_model().token_to_id(name).is_none(),
        bytes => bytes.is_some_and(|bytes| str::from_utf8(bytes).is_err()),
    };
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let literal = added.iter().filter(|(name, _)| is_literal(name));
    literal.map(|(_, &id)| id).collect()
}

fn byte_level_bytes(name: &str) -> Option<Vec<u8>> {
    name.chars().map(byte_level_byte).collect()
}

/// To find out which kind a model is, the library copies its vocabulary and merges several times.
/// Nearly all are BPE, so that is tried first.
fn parse(json: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    type Bpe = TokenizerImpl<
        BPE,
        NormalizerWrapper,
        PreTokenizerWrapper,
        PostProcessorWrapper,
        DecoderWrapper,
    >;
    match serde_json::from_str::<Bpe>(json) {
        Ok(tokenizer) => Ok(tokenizer.into()),
        Err(_) => json.parse(),
    }
}

/// Parses a byte-fallback token such as `<0xE2>`.
fn fallback_byte(token: &str) -> Option<u8> {
    let hex = token.strip_prefix("<0x")?.strip_suffix('>')?;
    if hex.len() != 2 {
        return None;
    }
    u8::from_str_radix(hex, 16).ok()
}

/// Inverts GPT-2's `bytes_to_unicode`, which keeps printable Latin-1 and maps the other bytes, in
/// order, from U+0100 on.
fn byte_level_byte(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
