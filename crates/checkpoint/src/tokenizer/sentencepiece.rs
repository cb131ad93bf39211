//! Converts a SentencePiece model, as one of transformers' classes or SentencePiece itself runs it.

use std::cmp::Reverse;

use ops::{Result, bail};
use serde_json::{Value, json};

use super::class::GENERIC;
use super::pipeline::{self, escape_spaces, metaspace, replace, sentencepiece_decoder};
use super::sentencepiece_model::{CONTROL, NORMAL, Piece, SentencePieceModel, USER_DEFINED};
use super::settings::Settings;
use super::vocab::{AddedToken, Vocab};
use super::{FIX, MistralChat, charsmap, files, merges};

const KNOWN_CLASSES: &str = "LlamaTokenizer, CodeLlamaTokenizer, GemmaTokenizer, \
                             XLMRobertaTokenizer and PreTrainedTokenizerFast";

pub fn convert(name: &str, bytes: &[u8], settings: &mut Settings) -> Result<Value> {
    let converter = Converter::new(name, bytes)?;
    match settings.resolved_class() {
        "LlamaTokenizer" => converter.llama(settings),
        "CodeLlamaTokenizer" => converter.code_llama(settings),
        "GemmaTokenizer" => converter.gemma(settings),
        "XLMRobertaTokenizer" => converter.xlm_roberta(settings),
        GENERIC => converter.generic(settings),
        // Such classes wrap the library.
        _ if settings.has_own_code => converter.native(settings),
        _ => Err(settings.unknown_class(name, KNOWN_CLASSES)),
    }
}

pub fn convert_mistral(
    name: &str,
    bytes: &[u8],
    settings: &mut Settings,
) -> Result<(Value, MistralChat)> {
    let converter = Converter::new(name, bytes)?;
    let has = |token: &str| converter.vocab.contains(token);
    let implied_version = match (has("[SYSTEM_PROMPT]"), has("[INST]")) {
        (true, _) => 7,
        (false, true) => 3,
        (false, false) => 1,
    };
    let chat = MistralChat {
        version: files::mistral_version(name).unwrap_or(implied_version),
        ..MistralChat::default()
    };
    settings.set_defaults(json!({"add_bos_token": true}));
    Ok((converter.native(settings)?, chat))
}

struct Converter<'a> {
    name: &'a str,
    model: SentencePieceModel,
    vocab: Vocab,
}

impl<'a> Converter<'a> {
    fn new(name: &'a str, bytes: &[u8]) -> Result<Self> {
        let model = SentencePieceModel::parse(name, bytes)?;
        let texts = model.pieces.iter().map(|piece| &piece.text);
        let vocab = Vocab::new(name, (0..).zip(texts))?;
        Ok(Self { name, model, vocab })
    }

    fn llama(mut self, settings: &mut Settings) -> Result<Value> {
        settings
            .set_defaults(json!({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}));
        let add_prefix_space = settings.config.or("add_prefix_space", true)?;
        let scheme = match (add_prefix_space, settings.config.is_on("legacy")) {
            (false, _) => "never",
            (true, true) => "always",
            (true, false) => "first",
        };
        let mut file = self.as_in_transformers(settings, None, true)?;
        file["pre_tokenizer"] = metaspace(scheme, false);
        file["decoder"] = sentencepiece_decoder(add_prefix_space);
        Ok(file)
    }

    fn code_llama(self, settings: &mut Settings) -> Result<Value> {
        settings.set_defaults(json!({
            "add_bos_token": true, "prefix_token": "▁<PRE>", "middle_token": "▁<MID>",
            "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>", "fill_token": "<FILL_ME>",
        }));
        settings.config.set("legacy", false.into());
        let mut file = self.llama(settings)?;
        file["decoder"] = sentencepiece_decoder(true);
        Ok(file)
    }

    fn gemma(mut self, settings: &mut Settings) -> Result<Value> {
        settings.set_defaults(json!({
            "bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>",
            "mask_token": "<mask>",
        }));
        let unknown = self.model.unknown().map(String::from);
        let mut file = self.as_in_transformers(settings, unknown, true)?;
        file["normalizer"] = replace(" ", "▁");
        file["decoder"] = sentencepiece_decoder(false);
        Ok(file)
    }

    /// fairseq's order: four special tokens in place of SentencePiece's three, and the mask last.
    fn xlm_roberta(mut self, settings: &mut Settings) -> Result<Value> {
        settings.set_defaults(json!({
            "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>",
            "pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>",
        }));
        let pieces = &mut self.model.pieces;
        pieces.drain(..pieces.len().min(3));
        pieces.splice(..0, ["<s>", "<pad>", "</s>", "<unk>"].map(Piece::named));
        pieces.push(Piece::named("<mask>"));
        self.vocab = Vocab::new(self.name, (0..).zip(pieces.iter().map(|piece| &piece.text)))?;

        let add_prefix_space = settings.config.or("add_prefix_space", true)?;
        let metaspace = metaspace(if add_prefix_space { "always" } else { "never" }, true);
        let mut file = self.as_in_transformers(settings, Some("<unk>".into()), false)?;
        file["normalizer"] = self.charsmap()?.into();
        file["pre_tokenizer"] =
            pipeline::pre_tokenizers(vec![json!({"type": "WhitespaceSplit"}), metaspace.clone()]);
        file["decoder"] = metaspace;
        file["post_processor"] =
            settings.roberta_post_processor("bos_token", "eos_token", &self.vocab);
        Ok(file)
    }

    /// It encodes as SentencePiece does, but `legacy: false` puts no space after an added token.
    fn generic(self, settings: &mut Settings) -> Result<Value> {
        let is_legacy = settings.config.or("legacy", true)?;
        let adds_control_pieces = !settings.lists_extra_tokens;
        self.like_sentencepiece(settings, is_legacy, adds_control_pieces)
    }

    /// The model, the added tokens and the post-processor. transformers ranks merges by id.
    fn as_in_transformers(
        &mut self,
        settings: &Settings,
        unknown: Option<String>,
        byte_fallback: bool,
    ) -> Result<Value> {
        let Self { model, vocab, .. } = self;
        let texts = model.pieces.iter().map(|piece| &*piece.text);
        let ranked = texts.filter(|_| !model.is_unigram());
        let merges = merges::by_rank(ranked, |text| vocab.contains(text));
        settings.add_tokens(vocab);
        // transformers puts these in the same list, and the config's takes their place.
        if !settings.lists_extra_tokens {
            for piece in model.of_type(CONTROL) {
                add_piece(vocab, &piece.text, true);
            }
            // Unigram keeps them whole by itself.
            for piece in model.of_type(USER_DEFINED).filter(|_| !model.is_unigram()) {
                add_piece(vocab, &piece.text, false);
            }
        }
        let options = json!({"unk_token": unknown, "byte_fallback": byte_fallback});
        file(self.name, model, vocab, merges, options, settings)
    }

    /// As SentencePiece encodes each text between control tokens.
    fn native(self, settings: &mut Settings) -> Result<Value> {
        self.like_sentencepiece(settings, true, true)
    }

    fn like_sentencepiece(
        mut self,
        settings: &mut Settings,
        is_legacy: bool,
        adds_control_pieces: bool,
    ) -> Result<Value> {
        self.set_default_roles(settings);
        let spec = &self.model.normalizer;
        let mut steps = Vec::from_iter(self.charsmap()?);
        if spec.remove_extra_whitespaces() {
            steps.push(pipeline::remove_extra_spaces());
        }
        let has_prefix = spec.add_dummy_prefix();
        steps.extend(escape_spaces(has_prefix && is_legacy));
        let mut splits =
            Vec::from_iter((has_prefix && !is_legacy).then(|| metaspace("first", false)));

        let Self { name, model, vocab } = &mut self;
        let normal = model.of_type(NORMAL).filter(|_| !model.is_unigram());
        let scored = normal.map(|piece| (&*piece.text, f64::from(piece.score)));
        let merges = merges::by_score(scored, |text| vocab.contains(text));
        settings.add_tokens(vocab);
        for piece in model.of_type(CONTROL).filter(|_| adds_control_pieces) {
            add_piece(vocab, &piece.text, true);
        }
        // As added tokens, they would have a space put after them.
        let mut whole = Vec::from_iter(model.of_type(USER_DEFINED).map(|piece| &*piece.text));
        whole.sort_by_key(|text| Reverse(text.len()));
        let options = json!({
            "unk_token": model.unknown(),
            "byte_fallback": model.has_byte_fallback(),
            "ignore_merges": !whole.is_empty(),
        });
        let mut file = file(name, model, vocab, merges, options, settings)?;
        if !whole.is_empty() {
            let regex = Vec::from_iter(whole.into_iter().map(regex_lite::escape)).join("|");
            splits.push(pipeline::isolate(&regex));
        }
        if !splits.is_empty() {
            file["pre_tokenizer"] = pipeline::pre_tokenizers(splits);
        }
        if has_prefix {
            // Normalized, a token would match only after a space.
            for token in file["added_tokens"].as_array_mut().into_iter().flatten() {
                token["normalized"] = false.into();
            }
        }
        file["normalizer"] = pipeline::normalizers(steps);
        file["decoder"] = sentencepiece_decoder(has_prefix);
        Ok(file)
    }

    fn set_default_roles(&self, settings: &mut Settings) {
        let model = &self.model;
        settings.set_defaults(json!({
            "bos_token": model.bos(), "eos_token": model.eos(), "unk_token": model.unknown(),
        }));
    }

    fn charsmap(&self) -> Result<Option<Value>> {
        charsmap::normalizer(self.name, &self.model.normalizer.precompiled_charsmap)
    }
}

/// Adds nothing if the config has given the piece's id to another token.
fn add_piece(vocab: &mut Vocab, text: &str, is_special: bool) {
    if vocab.contains(text) {
        vocab.add(AddedToken::exact(text, is_special));
    }
}

/// `options` has the keys of a BPE model, which say enough for a Unigram model too.
fn file(
    name: &str,
    model: &SentencePieceModel,
    vocab: &Vocab,
    merges: Vec<merges::Merge>,
    mut options: Value,
    settings: &Settings,
) -> Result<Value> {
    let converted = if model.is_unigram() {
        // Its vocabulary is a list, and the library numbers the added tokens on from its end.
        if let Some(id) = (0..vocab.end()).find(|&id| vocab.token(id).is_none()) {
            bail!(
                "bad-tokenizer",
                "the tokens that are added to {name} leave out the id {id}; add it to \
                 added_tokens_decoder, or {FIX}"
            );
        }
        let pieces = (0..).zip(&model.pieces);
        let scored = pieces.map(|(id, piece)| json!([vocab.token(id), f64::from(piece.score)]));
        let unknown = model.unknown().or(options["unk_token"].as_str());
        json!({
            "type": "Unigram",
            "vocab": Value::from_iter(scored),
            "unk_id": unknown.and_then(|text| vocab.id(text)),
            "byte_fallback": options["byte_fallback"],
        })
    } else {
        options["fuse_unk"] = true.into();
        vocab.bpe(merges, options)
    };
    let mut file = json!({
        "added_tokens": vocab.added_tokens(),
        "post_processor": settings.post_processor(vocab)?,
    });
    file["model"] = converted;
    Ok(file)
}
