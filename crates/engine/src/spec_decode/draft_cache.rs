//! The draft model's KV cache. A sequence outlasts its request, for the next turn of its
//! conversation.

use std::sync::Arc;

use ops::{BLOCK_TOKENS, Batch, BlockTables, Slice};
use scheduler::RequestId;

use super::proposer::DraftRequest;

pub struct DraftKvCache {
    max_model_len: usize,
    num_groups: usize,
    free_blocks: Vec<u32>,
    /// The least recently acquired first.
    sequences: Vec<DraftSequence>,
}

pub struct DraftSequence {
    /// Absent once its request has ended. It may then be evicted.
    owner: Option<RequestId>,
    cache_salt: String,
    /// Those whose keys and values the draft model has computed.
    tokens: Vec<u32>,
    block_tables: BlockTables,
}

impl DraftSequence {
    fn common_prefix_len(&self, tokens: &[u32]) -> usize {
        std::iter::zip(&self.tokens, tokens)
            .take_while(|(a, b)| a == b)
            .count()
    }

    /// Those of its owner's tokens that the draft model has not computed.
    pub fn uncomputed<'a>(&self, tokens: &'a [u32]) -> &'a [u32] {
        tokens.get(self.tokens.len()..).unwrap_or_default()
    }

    /// Adds its next tokens to a batch. Any token will do for one that is outside the draft model's
    /// vocabulary.
    pub fn append(&mut self, tokens: &[u32], vocab_size: u32, batch: &mut Batch) {
        let slice = Slice::causal(self.tokens.len(), tokens.len(), self.block_tables.clone());
        batch.slices.push(slice);
        batch
            .tokens
            .extend(tokens.iter().map(|token| token % vocab_size));
        self.tokens.extend(tokens);
    }
}

impl DraftKvCache {
    /// It holds `max_model_len` tokens in all.
    pub fn new(max_model_len: usize, num_groups: usize) -> Self {
        let num_blocks = max_model_len.div_ceil(BLOCK_TOKENS) * num_groups;
        Self {
            max_model_len,
            num_groups,
            free_blocks: (0..num_blocks as u32).rev().collect(),
            sequences: Vec::new(),
        }
    }

    /// The request's sequence, cut back to the prefix that it shares with the request. Gives
    /// nothing if there is no room for the request's tokens and its draft.
    pub fn acquire(
        &mut self,
        request: &DraftRequest,
        num_draft_tokens: usize,
    ) -> Option<&mut DraftSequence> {
        let num_tokens = request.tokens.len() + num_draft_tokens;
        if num_tokens > self.max_model_len {
            self.release(request.id);
            return None;
        }
        let mut sequence = match self.find(request) {
            Some(index) => self.sequences.remove(index),
            None => DraftSequence {
                owner: None,
                cache_salt: request.cache_salt.into(),
                tokens: Vec::new(),
                block_tables: Arc::new(vec![Vec::new(); self.num_groups]),
            },
        };
        sequence.owner = Some(request.id);
        // The last token is always computed, for its logits.
        let reusable = &request.tokens[..request.tokens.len() - 1];
        sequence
            .tokens
            .truncate(sequence.common_prefix_len(reusable));
        let has_room = self.resize(&mut sequence, num_tokens);
        self.sequences.push(sequence);
        if has_room {
            self.sequences.last_mut()
        } else {
            None
        }
    }

    /// The index of the request's own sequence, or else of the conversation that it continues.
    fn find(&self, request: &DraftRequest) -> Option<usize> {
        // Half must match, since other conversations also begin with the same template.
        let is_continued = |sequence: &DraftSequence| {
            sequence.owner.is_none()
                && sequence.cache_salt == request.cache_salt
                && 2 * sequence.common_prefix_len(request.tokens) > sequence.tokens.len()
        };
        self.index_of(request.id)
            .or_else(|| self.sequences.iter().rposition(is_continued))
    }

    fn index_of(&self, id: RequestId) -> Option<usize> {
        self.sequences
            .iter()
            .position(|sequence| sequence.owner == Some(id))
    }

    /// The sequence that a request has acquired.
    pub fn get_mut(&mut self, id: RequestId) -> &mut DraftSequence {
        let index = self.index_of(id).expect("the sequence is acquired");
        &mut self.sequences[index]
    }

    pub fn release(&mut self, id: RequestId) {
        let Some(index) = self.index_of(id) else {
            return;
        };
        if self.sequences[index].block_tables[0].is_empty() {
            self.sequences.remove(index);
        } else {
            self.sequences[index].owner = None;
        }
    }

    /// Gives a sequence exactly the blocks for `num_tokens`, evicting sequences without an owner.
    /// Returns whether there were enough.
    fn resize(&mut self, sequence: &mut DraftSequence, num_tokens: usize) -> bool {
        let old_len = sequence.block_tables[0].len();
        let new_len = num_tokens.div_ceil(BLOCK_TOKENS);
        let growth = new_len.saturating_sub(old_len);
        while self.free_blocks.len() < growth * self.num_groups {
            let Some(index) = self
                .sequences
                .iter()
                .position(|other| other.owner.is_none())
            else {
                return false;
            };
            let evicted = self.sequences.remove(index);
            self.free_blocks.extend(evicted.block_tables.concat());
        }
        for table in Arc::make_mut(&mut sequence.block_tables) {
            self.free_blocks.extend(table.drain(new_len.min(old_len)..));
            let first = self.free_blocks.len() - growth;
            table.extend(self.free_blocks.drain(first..));
        }
        true
    }
}
