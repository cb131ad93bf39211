use std::sync::Arc;

/// Positions in one block of the KV cache.
pub const BLOCK_TOKENS: usize = 32;

/// A token with this bit set has not been drawn yet. Its other bits say which of the last step's
/// picks will give it.
pub const PENDING: u32 = 1 << 31;

/// For each cache group, the block that holds each run of [`BLOCK_TOKENS`] positions. Entries that
/// have left a group's window are stale and must not be read.
pub type BlockTables = Arc<Vec<Vec<u32>>>;

/// The tokens of one step: the slices' tokens, one slice after another.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Batch {
    pub tokens: Vec<u32>,
    pub slices: Vec<Slice>,
    /// Each row's time, height and width for rope, or none where they are all its position.
    pub mrope_positions: Vec<[u32; 3]>,
    /// Rows that stand for part of an image: the row of the tower's features, and the batch's.
    pub mm_embedding_rows: Vec<(u32, u32)>,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Slice {
    /// The position of the first token.
    pub start: usize,
    pub len: usize,
    /// See [`crate::LengthRule::rope_length`].
    pub rope_length: usize,
    pub block_tables: BlockTables,
    /// In an encoder, how many positions every token sees. Otherwise each sees those up to its own.
    pub bidirectional_len: Option<usize>,
    /// Which of the model's adapters it runs with.
    pub adapter: Option<usize>,
    /// In a pair of texts, the position of the second's first token.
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
    /// Each after so many of the slice's tokens, in rising order. The last is after all of them,
    /// and any may be `before`.
    pub after: Vec<(usize, State)>,
}

impl Slice {
    /// A slice of a decoder whose rope does not depend on the length.
    pub fn causal(start: usize, len: usize, blocks: BlockTables) -> Self {
        Self {
            start,
            len,
            rope_length: 0,
            block_tables: blocks,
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

    /// Only some of its rows, given in rising order, for layers that keep nothing.
    pub fn narrowed(&self, rows: &[u32]) -> Self {
        let all: Vec<_> = self.rows().collect();
        let mut slices: Vec<Slice> = Vec::new();
        for run in
            rows.chunk_by(|&a, &b| a + 1 == b && std::ptr::eq(all[a as usize].0, all[b as usize].0))
        {
            let (slice, start) = all[run[0] as usize];
            slices.push(Slice {
                start,
                len: run.len(),
                ..slice.clone()
            });
        }
        let tokens = rows.iter().map(|&row| self.tokens[row as usize]).collect();
        let coordinates = rows
            .iter()
            .filter_map(|&row| self.mrope_positions.get(row as usize).copied())
            .collect();
        Self {
            tokens,
            slices,
            mrope_positions: coordinates,
            mm_embedding_rows: Vec::new(),
        }
    }

    /// Each row's slice and position.
    pub fn rows(&self) -> impl Iterator<Item = (&Slice, usize)> {
        self.slices
            .iter()
            .flat_map(|slice| (slice.start..slice.start + slice.len).map(move |at| (slice, at)))
    }
}
