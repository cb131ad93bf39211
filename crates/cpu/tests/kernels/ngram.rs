//! Hashed n-gram embeddings.

use ops::{Backend, Epilogue, Float, KvCacheDtype, NgramHash, Stored, WeightSpec};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::Level;

use crate::gemm::load;
use crate::sequence::{Sequence, window_layer};
use crate::{cases, cpu, download, tensor};

const EOS: u32 = 2;
const HEADS_PER_NGRAM: usize = 2;

/// The table's row for each token and head.
fn expected_rows(tokens: &[u32], multipliers: &[i64], head_sizes: &[u32]) -> Vec<usize> {
    let mut rows = Vec::new();
    for (position, &token) in tokens.iter().enumerate() {
        let earlier = tokens[..position]
            .iter()
            .rev()
            .take_while(|&&token| token != EOS);
        let mut ngram = vec![token];
        ngram.extend(earlier);
        ngram.resize(multipliers.len(), EOS);
        for (head, &size) in head_sizes.iter().enumerate() {
            let hash = (0..2 + head / HEADS_PER_NGRAM).fold(0, |hash, age| {
                hash ^ multipliers[age].wrapping_mul(ngram[age].into())
            });
            let first_row: u32 = head_sizes[..head].iter().sum();
            rows.push(first_row as usize + hash.rem_euclid(size.into()) as usize);
        }
    }
    rows
}

fn check(tokens: &[u32], multipliers: &[i64], dim: usize, chunk_size: usize) {
    let ngram_size = multipliers.len();
    let head_sizes = &[11, 13, 17, 19, 23, 29][..HEADS_PER_NGRAM * (ngram_size - 1)];
    let words =
        |multiplier: &i64| [0, 16, 32, 48].map(|shift| f32::from((multiplier >> shift) as u16));
    let hash = NgramHash {
        cache_layer: 1,
        ngram_size,
        head_sizes: head_sizes.to_vec(),
        multipliers: multipliers.iter().flat_map(words).collect(),
        eos_token_id: EOS,
    };
    let num_rows = head_sizes.iter().sum::<u32>() as usize;
    let stored = Stored::random("test", WeightSpec::dense(num_rows, dim, Float::Bf16), 1);
    let values = stored.values().unwrap();
    let mut expected = Vec::new();
    for row in expected_rows(tokens, multipliers, head_sizes) {
        expected.extend_from_slice(&values[row * dim..][..dim]);
    }
    for level in Level::available() {
        let cpu = &mut cpu(level, 2);
        let table = load(cpu, &[&stored], Epilogue::Plain);
        let layers = [window_layer(1, ngram_size); 2];
        let mut sequence = Sequence::new(cpu, &layers, KvCacheDtype::Bf16, tokens.len());
        let mut out = tensor(cpu, head_sizes.len() * dim, &[]);
        let mut got = Vec::new();
        for (positions, mut batch) in sequence.chunks(chunk_size) {
            batch.tokens = tokens[positions].to_vec();
            cpu.embed_ngrams(&table, &hash, &batch, &mut sequence.cache, &mut out);
            got.extend(download(cpu, &out));
        }
        assert!(got == expected, "{level:?}");
    }
}

proptest! {
    #![proptest_config(cases(20))]

    #[test]
    fn each_head_gets_the_row_of_its_hash_in_any_chunks(
        tokens in prop::collection::vec(prop_oneof![1 => Just(EOS), 5 => 0..300_000u32], 1..100),
        multipliers in prop::collection::vec(any::<i64>(), 2..5),
        dim in 1..40usize,
        chunk_size in select(vec![1, 7, 33, 100]),
    ) {
        check(&tokens, &multipliers, dim, chunk_size);
    }
}
