//! A completion's `suffix`: the model fills in the middle (FIM) between the prompt and it.

use checkpoint::FimToken;

use super::context::RequestContext;
use super::prompt::PromptInput;
use crate::error::{ApiError, Result};

const FIELD: &str = "suffix";
/// These end a middle too, although a model's config may name another EOS token.
const END_TEXTS: [&str; 4] = ["<|endoftext|>", "<|file_separator|>", "<EOT>", "▁<EOT>"];

/// The tokens around each prompt, in the order prefix, suffix, middle.
pub struct FimFormat {
    before: Vec<u32>,
    after: Vec<u32>,
    pub stop_token_ids: Vec<i64>,
}

impl FimFormat {
    pub fn new(context: &RequestContext, suffix: &str, add_special_tokens: bool) -> Result<Self> {
        let engine = context.engine;
        let tokenizer = engine.tokenizer(FIELD)?;
        let id = |text: &str| {
            let id = tokenizer.token_id(text)?;
            ((id as usize) < engine.vocabulary()).then_some(id)
        };
        let find = |marker: FimToken| {
            let named = tokenizer.special(marker.key).into_iter();
            named.chain(marker.texts.iter().copied()).find_map(id)
        };
        let markers = [FimToken::PREFIX, FimToken::SUFFIX, FimToken::MIDDLE];
        let [Some(prefix_id), Some(suffix_id), Some(middle_id)] = markers.map(find) else {
            let message = "suffix needs fill-in-the-middle tokens, such as <|fim_prefix|>, and \
                           this model has none; leave it out, or serve a code model";
            return Err(ApiError::bad_field(FIELD, message));
        };

        // Of the special tokens that the tokenizer adds, only those before a text belong here.
        let around_nothing = engine.encode(FIELD, "", add_special_tokens)?;
        let around_text = engine.encode(FIELD, "a", add_special_tokens)?;
        let leading = std::iter::zip(around_nothing, around_text).take_while(|(a, b)| a == b);
        let before = leading.map(|(token, _)| token).chain([prefix_id]).collect();
        let suffix = engine.tokenize(FIELD, suffix, &context.encode_options(false, true))?;

        let ends = FimToken::ALL.into_iter().filter(|token| token.is_eog);
        let end_texts = ends.flat_map(|token| token.texts).copied().chain(END_TEXTS);
        Ok(Self {
            before,
            after: [&[suffix_id], &*suffix, &[middle_id]].concat(),
            stop_token_ids: end_texts.filter_map(id).map(i64::from).collect(),
        })
    }

    pub fn tokenize(&self, context: &RequestContext, prompt: PromptInput) -> Result<Vec<u32>> {
        let engine = context.engine;
        let prefix = match prompt {
            PromptInput::Text(text) => {
                engine.tokenize("prompt", &text, &context.encode_options(false, true))?
            }
            PromptInput::TokenIds(ids) => engine.token_ids("prompt", ids)?,
        };
        context.charge(FIELD, size_of_val(&*self.after))?;
        Ok([&*self.before, &prefix, &self.after].concat())
    }
}
