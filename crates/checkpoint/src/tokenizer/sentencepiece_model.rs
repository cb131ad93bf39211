//! Reads the fields of SentencePiece's `ModelProto` that bear on encoding.

use ops::{Bytes, Result, bail};
use prost::Message;

use super::{FIX, damaged};

/// A piece takes 20 times more memory than it may in the file. Released files have up to 5 MB.
const MAX_BYTES: usize = 16 << 20;

const UNIGRAM: i32 = 1;
const BPE: i32 = 2;

pub const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;

#[derive(Message)]
pub struct SentencePieceModel {
    #[prost(message, repeated, tag = 1)]
    pub pieces: Vec<Piece>,
    #[prost(message, optional, tag = 2)]
    trainer: Option<TrainerSpec>,
    #[prost(message, required, tag = 3)]
    pub normalizer: NormalizerSpec,
}

#[derive(Message)]
pub struct Piece {
    #[prost(string, tag = 1)]
    pub text: String,
    #[prost(float, tag = 2)]
    pub score: f32,
    #[prost(int32, optional, tag = 3, default = 1)]
    piece_type: Option<i32>,
}

#[derive(Message)]
struct TrainerSpec {
    #[prost(int32, optional, tag = 3, default = 1)]
    model_type: Option<i32>,
    #[prost(bool, tag = 24)]
    treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = 35)]
    byte_fallback: bool,
    #[prost(int32, optional, tag = 41, default = 1)]
    bos_id: Option<i32>,
    #[prost(int32, optional, tag = 42, default = 2)]
    eos_id: Option<i32>,
}

#[derive(Message)]
pub struct NormalizerSpec {
    #[prost(bytes = "vec", tag = 2)]
    pub precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = 3, default = true)]
    pub add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = 4, default = true)]
    pub remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = 5, default = true)]
    escape_whitespaces: Option<bool>,
}

impl Piece {
    pub fn named(text: &str) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }
}

impl SentencePieceModel {
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_BYTES {
            bail!(
                "bad-file",
                "{name} has {}, over the limit of {}",
                Bytes(bytes.len() as u64),
                Bytes(MAX_BYTES as u64)
            );
        }
        let model = Self::decode(bytes)
            .map_err(|cause| damaged(name, format!("it is no SentencePiece model: {cause}")))?;
        // It follows the pieces, so a file that ends between two of them has none.
        let Some(trainer) = &model.trainer else {
            return Err(damaged(name, "it ends before its trainer_spec"));
        };
        if model.pieces.iter().any(|piece| !piece.score.is_finite()) {
            return Err(damaged(name, "a score is not finite"));
        }
        let unsupported = if !matches!(trainer.model_type(), UNIGRAM | BPE) {
            "a model_type other than bpe and unigram"
        } else if trainer.treat_whitespace_as_suffix {
            "treat_whitespace_as_suffix"
        } else if !model.normalizer.escape_whitespaces() {
            "escape_whitespaces off"
        } else {
            return Ok(model);
        };
        bail!(
            "bad-tokenizer",
            "{name} has {unsupported}, which is not supported; {FIX}"
        )
    }

    fn has(&self, test: impl Fn(&TrainerSpec) -> bool) -> bool {
        self.trainer.as_ref().is_some_and(test)
    }

    pub fn is_unigram(&self) -> bool {
        self.has(|trainer| trainer.model_type() == UNIGRAM)
    }

    pub fn has_byte_fallback(&self) -> bool {
        self.has(|trainer| trainer.byte_fallback)
    }

    fn text(&self, id: i32) -> Option<&str> {
        Some(&self.pieces.get(usize::try_from(id).ok()?)?.text)
    }

    pub fn bos(&self) -> Option<&str> {
        self.text(self.trainer.as_ref()?.bos_id())
    }

    pub fn eos(&self) -> Option<&str> {
        self.text(self.trainer.as_ref()?.eos_id())
    }

    pub fn unknown(&self) -> Option<&str> {
        self.of_type(UNKNOWN).next().map(|piece| &*piece.text)
    }

    pub fn of_type(&self, piece_type: i32) -> impl Iterator<Item = &Piece> {
        let pieces = self.pieces.iter();
        pieces.filter(move |piece| piece.piece_type() == piece_type)
    }
}
