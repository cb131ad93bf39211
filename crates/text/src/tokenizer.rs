use checkpoint::{Config, Folder};
use ops::{Result, bail, error};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use tokenizers::{Decoder, DecoderWrapper, Model};

use crate::grammar::SpecialIds;
use crate::{EncodeOptions, as_transformers};

pub struct Tokenizer {
    pub(crate) inner: tokenizers::Tokenizer,
    /// `tokenizer_config.json`, with `special_tokens_map.json` filling its gaps.
    pub(crate) config: Config,
    spelling: Spelling,
    longest_token: usize,
    len: usize,
}

/// How a token's name spells its bytes.
enum Spelling {
    /// A printable character for each byte.
    ByteLevel,
    /// `<0xE2>` for a lone byte, and otherwise as the decoder says.
    ByteFallback,
    Decoder,
}

impl Tokenizer {
    /// Fails if the folder has no tokenizer that can be loaded. Reads nothing.
    pub fn expect_in(folder: &Folder) -> Result<()> {
        if folder.has("tokenizer.json") {
            return Ok(());
        }
        let fix = match [
            "tokenizer.model",
            "vocab.json",
            "vocab.txt",
            "sentencepiece.bpe.model",
        ]
        .into_iter()
        .find(|name| folder.has(name))
        {
            Some(name) => {
                format!("Convert its {name} with transformers' AutoTokenizer.save_pretrained()")
            }
            None => "Copy it from the model that this one was made from".into(),
        };
        bail!(
            "no-tokenizer",
            "{} has no tokenizer.json. {fix}, or name a folder that has one with --tokenizer",
            folder.name
        )
    }

    /// Builds nothing, so a plan can ask. A file that cannot be read is for `load` to report.
    pub fn is_unigram_in(folder: &Folder) -> bool {
        #[derive(Deserialize)]
        struct File<'a> {
            #[serde(borrow)]
            model: FileModel<'a>,
        }
        #[derive(Deserialize)]
        struct FileModel<'a> {
            #[serde(borrow)]
            vocab: &'a RawValue,
        }
        // No GGUF file's tokenizer becomes one.
        if folder.is_gguf() {
            return false;
        }
        let text = folder
            .text("tokenizer.json")
            .ok()
            .flatten()
            .unwrap_or_default();
        // Older files name no type, but only this one's vocabulary is a list.
        serde_json::from_str::<File>(&text)
            .is_ok_and(|file| file.model.vocab.get().starts_with('['))
    }

    pub fn load(folder: &Folder) -> Result<Self> {
        Self::expect_in(folder)?;
        let damaged = |cause| {
            error!(
                "bad-tokenizer",
                "tokenizer.json cannot be read ({cause}); download it again"
            )
        };
        let text = folder.text("tokenizer.json")?.unwrap_or_default();
        // The library panics on some malformed files.
        let parsed = std::panic::catch_unwind(|| text.parse::<tokenizers::Tokenizer>());
        let mut inner = parsed
            .unwrap_or_else(|_| Err("it is malformed".into()))
            .map_err(damaged)?;
        // Training often leaves these on, and they would cut or pad prompts.
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(damaged)?;
        let mut config = folder
            .config("special_tokens_map.json")?
            .unwrap_or_default();
        config.overlay(&folder.config("tokenizer_config.json")?.unwrap_or_default());
        as_transformers::adjust(&mut inner, &config, folder).map_err(damaged)?;
        let has = |test: fn(&DecoderWrapper) -> bool| match inner.get_decoder() {
            Some(DecoderWrapper::Sequence(steps)) => steps.get_decoders().iter().any(test),
            decoder => decoder.is_some_and(test),
        };
        let spelling = if has(|decoder| matches!(decoder, DecoderWrapper::ByteLevel(_))) {
            Spelling::ByteLevel
        } else if has(|decoder| matches!(decoder, DecoderWrapper::ByteFallback(_))) {
            Spelling::ByteFallback
        } else {
            Spelling::Decoder
        };
        let added = inner.get_added_vocabulary().get_vocab();
        let names = (0..inner.get_model().get_vocab_size() as u32).chain(added.values().copied());
        let names = names.filter_map(|id| Some((id, inner.id_to_token(id)?.len())));
        let (len, longest_token) = names.fold((0, 1), |(len, longest), (id, bytes)| {
            (len.max(id as usize + 1), longest.max(bytes))
        });
        Ok(Self {
            inner,
            config,
            spelling,
            longest_token,
            len,
        })
    }

    /// One more than the largest id.
    pub fn id_limit(&self) -> usize {
        self.len
    }

    /// The most bytes of text that one token stands for.
    pub fn longest_token(&self) -> usize {
        self.longest_token
    }

    /// The text of a token that the config names, such as `eos_token`.
    fn special(&self, role: &str) -> Option<&str> {
        let token = self.config.raw(role)?;
        token.as_str().or_else(|| token["content"].as_str())
    }

    /// The text of each, by its role.
    pub fn special_tokens(&self) -> Map<String, Value> {
        as_transformers::special_tokens(&self.config)
    }

    /// What `tokenizer_config.json` says, with special tokens as plain text and without paths.
    pub fn settings(&self) -> Map<String, Value> {
        let mut settings = self.config.entries().clone();
        settings.retain(|key, _| !key.ends_with("_file") && key != "name_or_path");
        settings.extend(self.special_tokens());
        settings
    }

    pub fn end_of_sequence(&self) -> Option<u32> {
        self.inner.token_to_id(self.special("eos_token")?)
    }

    /// The token that a text is scored after: BOS, or EOS where there is none.
    pub fn opening(&self) -> Option<u32> {
        self.special("bos_token")
            .and_then(|token| self.inner.token_to_id(token))
            .or(self.end_of_sequence())
    }

    /// For the user's own text, which has no limits.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let options = EncodeOptions {
            add_special_tokens,
            ..EncodeOptions::default()
        };
        Ok(self.prompt(text, &options)?.tokens)
    }

    /// Tokens that spell exactly this in the midst of a text, without the space that some
    /// tokenizers put first.
    pub fn encode_within(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.encode(text, false)?;
        Ok(tokens
            .into_iter()
            .skip_while(|&token| self.bytes(token).trim_ascii().is_empty())
            .collect())
    }

    /// Ids that the tokenizer lacks, as in a padded vocabulary, give no text.
    pub fn decode(&self, ids: &[u32]) -> String {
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
        let lone_byte = || {
            u8::from_str_radix(
                name.strip_prefix("<0x")?
                    .strip_suffix('>')
                    .filter(|hex| hex.len() == 2)?,
                16,
            )
            .ok()
        };
        match (&self.spelling, lone_byte()) {
            _ if self.is_special(id) => name.into(),
            (Spelling::ByteLevel, _) => name
                .chars()
                .map(byte_of)
                .collect::<Option<_>>()
                .unwrap_or_else(|| name.into()),
            (Spelling::ByteFallback, Some(byte)) => vec![byte],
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

/// Byte-level vocabularies keep printable Latin-1 as it is, and move the other bytes, in order, up
/// to U+0100.
fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
