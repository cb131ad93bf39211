//! What a draft model's cache holds. A text outlasts its request, for the next turn of its
//! conversation.

use std::sync::Arc;

use ops::{BLOCK_TOKENS, Batch, BlockTables, Slice};
use scheduler::RequestId;

use super::Stream;

pub struct Texts {
    length: usize,
    groups: usize,
    free: Vec<u32>,
    /// The least recently claimed first.
    texts: Vec<Text>,
}

pub struct Text {
    owner: Option<RequestId>,
    salt: String,
    tokens: Vec<u32>,
    blocks: BlockTables,
}

impl Text {
    fn shared_with(&self, tokens: &[u32]) -> usize {
        self.tokens
            .iter()
            .zip(tokens)
            .take_while(|(a, b)| a == b)
            .count()
    }

    /// Of its owner's tokens.
    pub fn unread<'a>(&self, tokens: &'a [u32]) -> &'a [u32] {
        &tokens[self.tokens.len().min(tokens.len())..]
    }

    /// Adds its next tokens to a batch. Any token will do for one that is beyond the draft's
    /// `vocabulary`.
    pub fn append(&mut self, tokens: &[u32], vocabulary: u32, batch: &mut Batch) {
        batch
            .tokens
            .extend(tokens.iter().map(|token| token % vocabulary));
        batch.slices.push(Slice::causal(
            self.tokens.len(),
            tokens.len(),
            self.blocks.clone(),
        ));
        self.tokens.extend(tokens);
    }
}

impl Texts {
    pub fn new(length: usize, groups: usize) -> Self {
        Self {
            length,
            groups,
            free: (0..(length.div_ceil(BLOCK_TOKENS) * groups) as u32)
                .rev()
                .collect(),
            texts: Vec::new(),
        }
    }

    /// The stream's text, cut back to what it still shares with the stream, if there is room for
    /// `more` tokens after that.
    pub fn claim(
        &mut self,
        &Stream {
            id, tokens, salt, ..
        }: &Stream,
        more: usize,
    ) -> Option<&mut Text> {
        if tokens.len() + more > self.length {
            self.release(id);
            return None;
        }
        let own = self.texts.iter().position(|text| text.owner == Some(id));
        // Another conversation's is left alone, although it begins with the same template.
        let is_continued = |text: &Text| {
            text.owner.is_none()
                && text.salt == salt
                && 2 * text.shared_with(tokens) > text.tokens.len()
        };
        let mut text = match own.or_else(|| self.texts.iter().rposition(is_continued)) {
            Some(at) => Text {
                owner: Some(id),
                ..self.texts.remove(at)
            },
            None => Text {
                owner: Some(id),
                salt: salt.into(),
                tokens: Vec::new(),
                blocks: Arc::new(vec![Vec::new(); self.groups]),
            },
        };
        text.tokens
            .truncate(text.shared_with(&tokens[..tokens.len() - 1]));
        let has_room = self.reserve(&mut text, tokens.len() + more);
        self.texts.push(text);
        self.texts.last_mut().filter(|_| has_room)
    }

    /// A text that has been claimed.
    pub fn of(&mut self, id: RequestId) -> &mut Text {
        self.texts
            .iter_mut()
            .find(|text| text.owner == Some(id))
            .expect("the text is claimed")
    }

    pub fn release(&mut self, id: RequestId) {
        self.texts
            .iter_mut()
            .filter(|text| text.owner == Some(id))
            .for_each(|text| text.owner = None);
        self.texts
            .retain(|text| text.owner.is_some() || !text.blocks[0].is_empty());
    }

    /// Gives a text the blocks for `len` tokens, if idle texts can spare them.
    fn reserve(&mut self, text: &mut Text, len: usize) -> bool {
        let wanted = len.div_ceil(BLOCK_TOKENS);
        let held = text.blocks[0].len();
        while self.free.len() < wanted.saturating_sub(held) * self.groups {
            let Some(idle) = self.texts.iter().position(|text| text.owner.is_none()) else {
                return false;
            };
            self.free.extend(self.texts.remove(idle).blocks.concat());
        }
        for table in Arc::make_mut(&mut text.blocks) {
            self.free.extend(table.drain(wanted.min(held)..));
            table.extend(
                self.free
                    .drain(self.free.len() - wanted.saturating_sub(held)..),
            );
        }
        true
    }
}
