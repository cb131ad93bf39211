//! One step's input under continuous batching, like vLLM's attention metadata.

use std::sync::Arc;

/// Positions in one block of the KV cache.
pub const BLOCK_TOKENS: usize = 32;

/// With async scheduling, a token with this bit set is a placeholder. Its other bits say which of
/// the last step's sampled rows will give it.
pub const PENDING: u32 = 1 << 31;

/// For each cache group, the block that holds each run of [`BLOCK_TOKENS`] positions. Entries that
/// have left a group's window are stale and must not be read.
pub type BlockTables = Arc<Vec<Vec<u32>>>;

/// The tokens of one step: the slices' tokens, one slice after another.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub slices: Vec<Slice>,
    /// Each row's time, height and width for M-RoPE. Empty where all three are the row's position.
    pub mrope_positions: Vec<[u32; 3]>,
    /// For each image placeholder token, its row of the encoder's output and its row of the batch.
    pub mm_embedding_rows: Vec<(u32, u32)>,
}

/// Consecutive tokens of one sequence: a chunk of a prefill, or a decode.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Slice {
    /// The position of the first token.
    pub start: usize,
    pub len: usize,
    /// See [`crate::RopeScaling::rope_length`].
    pub rope_length: usize,
    pub block_tables: BlockTables,
    /// In an encoder, how many positions every token sees. Otherwise each sees those up to its own.
    pub bidirectional_len: Option<usize>,
    /// Which of the model's LoRA adapters it runs with.
    pub adapter: Option<usize>,
    /// For a cross-encoder's pair of texts, the position at which token type 1 begins.
    pub second_text: Option<usize>,
    pub states: States,
}

/// The blocks that hold the state of all recurrent layers at one position.
pub type State = Arc<[u32]>;

/// Where recurrent layers find a slice's state, and where they leave it.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct States {
    /// Absent at the start of a sequence.
    pub before: Option<State>,
    /// State checkpoints, each with the number of the slice's tokens that come before it, in rising
    /// order. The last follows all of them. Any may use the blocks of `before`.
    pub after: Vec<(usize, State)>,
}

impl Slice {
    /// A slice of a decoder whose RoPE does not depend on the length.
    pub fn causal(start: usize, len: usize, block_tables: BlockTables) -> Self {
        Self {
            start,
            len,
            rope_length: 0,
            block_tables,
            bidirectional_len: None,
            adapter: None,
            second_text: None,
            states: States::default(),
        }
    }
}

impl Batch {
    pub fn row_count(&self) -> usize {
        self.slices.iter().map(|slice| slice.len).sum()
    }

    /// Only some of its rows, given in rising order, for layers that write nothing to the cache.
    pub fn select_rows(&self, rows: &[u32]) -> Self {
        let all_rows: Vec<_> = self.rows().collect();
        let slice_of = |row: u32| all_rows[row as usize].0;
        let are_consecutive =
            |&a: &u32, &b: &u32| a + 1 == b && std::ptr::eq(slice_of(a), slice_of(b));
        let mut slices = Vec::new();
        for run in rows.chunk_by(are_consecutive) {
            let (slice, start) = all_rows[run[0] as usize];
            slices.push(Slice {
                start,
                len: run.len(),
                ..slice.clone()
            });
        }
        let tokens = rows.iter().map(|&row| self.tokens[row as usize]).collect();
        let mrope_positions = rows
            .iter()
            .filter_map(|&row| self.mrope_positions.get(row as usize).copied())
            .collect();
        Self {
            tokens,
            slices,
            mrope_positions,
            mm_embedding_rows: Vec::new(),
        }
    }

    /// Each row's slice and position.
    pub fn rows(&self) -> impl Iterator<Item = (&Slice, usize)> {
        self.slices.iter().flat_map(|slice| {
            (slice.start..slice.start + slice.len).map(move |position| (slice, position))
        })
    }
}
