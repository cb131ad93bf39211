//! Hashed n-gram embeddings (Cheng et al., arXiv:2601.07372).

/// Each head hashes the last few tokens to a row of its own part of one table. The first heads take
/// two tokens, the next three, and so on.
#[derive(Clone, Debug)]
pub struct NgramHash<V> {
    /// The layer of the cache that keeps the last tokens.
    pub cache_layer: usize,
    pub ngram_size: usize,
    /// The rows of each head's part of the table.
    pub head_sizes: Vec<u32>,
    /// For each token, from the latest, the four 16-bit words of what its id is multiplied by.
    pub multipliers: V,
    /// No n-gram reaches back past this token. It also stands for all that lie beyond.
    pub eos_token_id: u32,
}

impl<V> NgramHash<V> {
    /// Each head's row of the table. `tokens` are the last `ngram_size`, from the latest.
    pub fn rows(&self, multipliers: &[f32], tokens: impl Iterator<Item = u32>) -> Vec<u32> {
        let heads_per_ngram = self.head_sizes.len() / (self.ngram_size - 1);
        let mut head_sizes = self.head_sizes.iter();
        let mut rows = Vec::new();
        let mut first_row = 0;
        let mut hash = 0i64;
        let mut is_past_eos = false;
        for (age, (token, words)) in tokens.zip(multipliers.chunks(4)).enumerate() {
            is_past_eos |= age > 0 && token == self.eos_token_id;
            let token = if is_past_eos {
                self.eos_token_id
            } else {
                token
            };
            let multiplier = words
                .iter()
                .rfold(0i64, |high, &word| high << 16 | i64::from(word as u16));
            hash ^= multiplier.wrapping_mul(token.into());
            if age == 0 {
                continue;
            }
            for &size in head_sizes.by_ref().take(heads_per_ngram) {
                rows.push(first_row + hash.rem_euclid(size.into()) as u32);
                first_row += size;
            }
        }
        rows
    }
}
