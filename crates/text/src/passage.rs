//! Encodes a text or a pair: tokenizes, truncates, and adds special tokens.

use budget::Budget;
use ops::Result;
use tokenizers::{Encoding, Token};

use crate::Tokenizer;
use crate::windows::{self, cannot_encode};

/// Placeholders for whole texts while the post-processor adds special tokens, since an `Encoding`
/// takes 100 bytes a token.
const PLACEHOLDER_IDS: [u32; 2] = [u32::MAX, u32::MAX - 1];

/// The tokens of a text, or of a pair that a model reads together.
#[derive(Clone, Debug, Default)]
pub struct Passage {
    pub tokens: Vec<u32>,
    /// Where the second text begins, if the tokenizer marks that.
    pub second_text: Option<usize>,
}

/// Truncation to `keep` tokens. It keeps the special tokens, and shortens the longer text first.
#[derive(Clone, Copy)]
pub struct Truncation {
    pub keep: usize,
    pub from_start: bool,
}

#[derive(Clone, Default)]
pub struct EncodeOptions {
    pub add_special_tokens: bool,
    pub cut: Option<Truncation>,
    /// A text with more tokens fails with `too-many-tokens`, without being tokenized to its end.
    pub max_tokens: Option<usize>,
    /// The tokens stay charged to it.
    pub budget: Budget,
}

impl Tokenizer {
    /// Like [`Self::passage`], but a text that already begins with BOS gets no second one.
    pub fn prompt(&self, text: &str, options: &EncodeOptions) -> Result<Passage> {
        let tokens = windows::tokenize(&self.inner, text, options.max_tokens, &options.budget)?;
        let first_token = tokens.first().copied();
        let template = self.template(1, options.add_special_tokens)?;
        let has_double_bos = match *template.get_ids() {
            [added, next, ..] => Some(added) == first_token && next == PLACEHOLDER_IDS[0],
            _ => false,
        };
        let mut prompt = assemble(&template, vec![tokens], options)?;
        if has_double_bos {
            prompt.tokens.remove(0);
        }
        Ok(prompt)
    }

    pub fn passage(
        &self,
        text: &str,
        second: Option<&str>,
        options: &EncodeOptions,
    ) -> Result<Passage> {
        let tokenize =
            |text| windows::tokenize(&self.inner, text, options.max_tokens, &options.budget);
        let mut texts = vec![tokenize(text)?];
        if let Some(second) = second {
            texts.push(tokenize(second)?);
        }
        assemble(
            &self.template(texts.len(), options.add_special_tokens)?,
            texts,
            options,
        )
    }

    /// The start of a text that has at most `max_tokens`, not counting special ones.
    pub fn truncate_text<'a>(
        &self,
        text: &'a str,
        max_tokens: usize,
        budget: &Budget,
    ) -> Result<&'a str> {
        windows::truncate(&self.inner, text, max_tokens, budget)
    }

    /// The special tokens, and where each text goes among them.
    fn template(&self, num_texts: usize, add_special_tokens: bool) -> Result<Encoding> {
        let placeholder = |index: usize| {
            Encoding::from_tokens(
                vec![Token::new(PLACEHOLDER_IDS[index], String::new(), (0, 0))],
                index as u32,
            )
        };
        let second = (num_texts > 1).then(|| placeholder(1));
        self.inner
            .post_process(placeholder(0), second, add_special_tokens)
            .map_err(cannot_encode)
    }
}

fn assemble(
    template: &Encoding,
    mut texts: Vec<Vec<u32>>,
    options: &EncodeOptions,
) -> Result<Passage> {
    if let Some(cut) = options.cut {
        let special_tokens = template
            .get_ids()
            .iter()
            .filter(|id| !PLACEHOLDER_IDS.contains(id))
            .count();
        truncate(
            &mut texts,
            cut.keep.saturating_sub(special_tokens),
            cut.from_start,
        );
    }
    let len = template.len() + texts.iter().map(Vec::len).sum::<usize>();
    options.budget.charge(len * size_of::<u32>())?;
    let mut passage = Passage {
        tokens: Vec::with_capacity(len),
        second_text: None,
    };
    for (id, &type_id) in template.get_ids().iter().zip(template.get_type_ids()) {
        let tokens = match PLACEHOLDER_IDS.iter().position(|text_id| text_id == id) {
            Some(index) => texts.get(index).map_or(&[][..], Vec::as_slice),
            None => std::slice::from_ref(id),
        };
        if type_id > 0 && !tokens.is_empty() {
            passage.second_text.get_or_insert(passage.tokens.len());
        }
        passage.tokens.extend(tokens);
    }
    Ok(passage)
}

/// transformers' `longest_first`: the shorter text gets up to half of the tokens, and the longer
/// the rest.
fn truncate(texts: &mut [Vec<u32>], mut remaining: usize, from_start: bool) {
    let mut shortest_first: Vec<_> = texts.iter_mut().collect();
    shortest_first.sort_by_key(|tokens| tokens.len());
    let count = shortest_first.len();
    for (index, tokens) in shortest_first.into_iter().enumerate() {
        let len = tokens.len().min(remaining / (count - index));
        if from_start {
            tokens.drain(..tokens.len() - len);
        }
        tokens.truncate(len);
        remaining -= len;
    }
}
