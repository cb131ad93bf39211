//! From one text or a pair to a model's input: tokenized, truncated, and with its special tokens.

use budget::Budget;
use ops::Result;
use tokenizers::{Encoding, Token};

use crate::Tokenizer;
use crate::windows::{self, cannot_encode};

/// These stand for whole texts while the post-processor adds its tokens, since an `Encoding` takes
/// 100 bytes a token.
const TEXT_IDS: [u32; 2] = [u32::MAX, u32::MAX - 1];

/// The tokens of a text, or of a pair that a model reads together.
#[derive(Clone, Debug, Default)]
pub struct Passage {
    pub tokens: Vec<u32>,
    /// Where the second text begins, if the tokenizer marks that.
    pub second_text: Option<usize>,
}

/// How a long passage is shortened. It keeps the special tokens, and takes from the longer text
/// first.
#[derive(Clone, Copy)]
pub struct Cut {
    pub keep: usize,
    pub from_start: bool,
}

#[derive(Clone, Default)]
pub struct EncodeOptions {
    pub add_special_tokens: bool,
    pub cut: Option<Cut>,
    /// A text with more tokens fails with `too-many-tokens`, as soon as that is plain.
    pub max_tokens: Option<usize>,
    /// The tokens stay charged to it.
    pub budget: Budget,
}

impl Tokenizer {
    /// As a passage, except that a text that already begins with BOS gets no second one.
    pub fn prompt(&self, text: &str, options: &EncodeOptions) -> Result<Passage> {
        let own = windows::tokenize(&self.inner, text, options.max_tokens, &options.budget)?;
        let first_own = own.first().copied();
        let layout = self.layout(1, options.add_special_tokens)?;
        let is_doubled = matches!(layout.get_ids(), &[added, text, ..] if Some(added) == first_own && text == TEXT_IDS[0]);
        let mut prompt = assemble(&layout, vec![own], options)?;
        if is_doubled {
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
        let mut texts = Vec::new();
        for text in [Some(text), second].into_iter().flatten() {
            texts.push(windows::tokenize(
                &self.inner,
                text,
                options.max_tokens,
                &options.budget,
            )?);
        }
        assemble(
            &self.layout(texts.len(), options.add_special_tokens)?,
            texts,
            options,
        )
    }

    /// The special tokens, and where each text goes among them.
    fn layout(&self, texts: usize, add_special_tokens: bool) -> Result<Encoding> {
        let stand_in = |index: usize| {
            Encoding::from_tokens(
                vec![Token::new(TEXT_IDS[index], String::new(), (0, 0))],
                index as u32,
            )
        };
        let second = (texts > 1).then(|| stand_in(1));
        self.inner
            .post_process(stand_in(0), second, add_special_tokens)
            .map_err(cannot_encode)
    }
}

fn assemble(
    layout: &Encoding,
    mut texts: Vec<Vec<u32>>,
    options: &EncodeOptions,
) -> Result<Passage> {
    if let Some(cut) = options.cut {
        let special_tokens = layout
            .get_ids()
            .iter()
            .filter(|id| !TEXT_IDS.contains(id))
            .count();
        truncate(
            &mut texts,
            cut.keep.saturating_sub(special_tokens),
            cut.from_start,
        );
    }
    let len = layout.len() + texts.iter().map(Vec::len).sum::<usize>();
    options.budget.charge(len * size_of::<u32>())?;
    let mut passage = Passage {
        tokens: Vec::with_capacity(len),
        second_text: None,
    };
    for (id, &type_id) in layout.get_ids().iter().zip(layout.get_type_ids()) {
        let tokens = match TEXT_IDS.iter().position(|text_id| text_id == id) {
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

/// transformers' `longest_first`: the shorter text may have half of the room, and the longer has
/// the rest.
fn truncate(texts: &mut [Vec<u32>], mut room: usize, from_start: bool) {
    let mut shortest_first: Vec<_> = texts.iter_mut().collect();
    shortest_first.sort_by_key(|tokens| tokens.len());
    let count = shortest_first.len();
    for (index, tokens) in shortest_first.into_iter().enumerate() {
        let kept = tokens.len().min(room / (count - index));
        if from_start {
            tokens.drain(..tokens.len() - kept);
        }
        tokens.truncate(kept);
        room -= kept;
    }
}
