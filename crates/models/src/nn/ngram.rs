//! Qwen4's per-layer embeddings (PLE): hashed n-grams, which enter each residual stream as far as
//! they agree with it (Cheng et al., arXiv:2601.07372).

use checkpoint::Config;
use ops::{Conv1dShape, Result, Role, RowwiseOp};

use super::{GatedResidual, conv1d_weight};
use crate::config_keys::count_or;
use crate::graph::{Builder, Mix, Module, Recurrent, Value, Vector};

const MAX_NGRAM_SIZE: usize = 8;
/// Of all layers together.
const MAX_HEADS: usize = 1024;
const MAX_TABLE_ROWS: u64 = 1 << 31;

pub struct NgramConfig {
    /// The layers that have them, from 0.
    layers: Vec<usize>,
    ngram_size: usize,
    /// The rows of each head of each layer, which all are different primes.
    head_sizes: Vec<u32>,
    multipliers: Option<Vec<i64>>,
    head_dim: usize,
    row_multiple: usize,
    num_shards: usize,
    conv_kernel_size: usize,
    eos_token_id: u32,
}

impl NgramConfig {
    /// Gives nothing if no layer has them.
    pub fn read(config: &Config, hidden_size: usize, num_layers: usize) -> Result<Option<Self>> {
        let mut layers: Vec<usize> = config.one_or_many("ple_layer_ids")?;
        layers.sort_unstable();
        layers.dedup();
        if layers.is_empty() {
            return Ok(None);
        }
        if layers.iter().any(|&layer| layer > num_layers) {
            return Err(config.invalid("ple_layer_ids", &format!("layers from 1 to {num_layers}")));
        }
        let ngram_size = config.or("ngram_size", 3)?;
        if !(2..=MAX_NGRAM_SIZE).contains(&ngram_size) {
            return Err(config.invalid("ngram_size", &format!("from 2 to {MAX_NGRAM_SIZE}")));
        }
        let num_heads = (ngram_size - 1) * config.or("heads_per_ngram", 8usize)?;
        let embed_dim = config.or("ple_embed_dim", hidden_size)?;
        if !embed_dim.is_multiple_of(num_heads) || num_heads * layers.len() > MAX_HEADS {
            let expected = format!(
                "such that a layer's heads divide ple_embed_dim, and all layers have at most \
                 {MAX_HEADS}"
            );
            return Err(config.invalid("heads_per_ngram", &expected));
        }
        let base = config.or("ngram_vocab_size_base", 20_000_000u32)?;
        if u64::from(base) * num_heads as u64 > MAX_TABLE_ROWS {
            let expected = format!("such that a layer's heads have at most {MAX_TABLE_ROWS} rows");
            return Err(config.invalid("ngram_vocab_size_base", &expected));
        }
        let Some(&eos_token_id) = config.one_or_many("eos_token_id")?.first() else {
            return Err(config.invalid("eos_token_id", "given, since it ends n-grams"));
        };
        let primes = (base..).filter(|&size| is_prime(size));
        let head_sizes = Vec::from_iter(primes.take(num_heads * layers.len()));
        // GGUF has these two in keys, not in tensors.
        config.expect("ngram_heads_vocab_sizes", head_sizes.clone())?;
        let multipliers = config.get::<Vec<i64>>("layer_multipliers")?;
        if multipliers
            .as_ref()
            .is_some_and(|all| all.len() != ngram_size)
        {
            return Err(config.invalid("layer_multipliers", "one for each token of an n-gram"));
        }
        // From GGUF it is the whole table's size.
        let row_multiple = config.or("make_ngram_vocab_size_divisible_by", 128u32)?;
        Ok(Some(Self {
            ngram_size,
            head_sizes,
            multipliers,
            layers: layers.into_iter().map(|id| id - 1).collect(),
            head_dim: embed_dim / num_heads,
            row_multiple: row_multiple.max(1) as usize,
            num_shards: count_or(config, "split_ngram_parts", 512)?.max(1),
            conv_kernel_size: config.or("ple_conv_kernel_size", 4)?,
            eos_token_id,
        }))
    }

    /// Adds a layer's embeddings, if it has any, to the streams `x`.
    pub fn add(
        &self,
        b: &mut Builder,
        ple: &Module,
        layer: usize,
        x: Value,
        residual: &GatedResidual,
    ) -> Result<()> {
        let Some(nth) = self.layers.iter().position(|&index| index == layer) else {
            return Ok(());
        };
        let streams = residual.streams;
        let width = x.width / streams;
        let embeddings = self.embed(b, &ple.at("ple_embedding"), nth);
        let keys = b.linear(ple.linear("key_proj"), embeddings, x.width);
        let gates = residual.norm_streams(b, &ple.at("norm_key"), keys);
        let queries = residual.norm_streams(b, &ple.at("norm_query"), x);
        b.rowwise(RowwiseOp::StreamAgreement { streams }, Some(queries), gates);
        let value = b.linear(ple.linear("value_proj"), embeddings, width);
        let gated = b.mix_streams(Mix::PerToken(gates, 0), value, width, streams);
        b.add(gated, x);

        let conv = Recurrent::CausalConv1d {
            shape: Conv1dShape {
                channels: x.width,
                kernel_size: self.conv_kernel_size,
                dilation: self.ngram_size,
            },
            weight: conv1d_weight(&ple.at("conv1d"), x.width, self.conv_kernel_size)?,
            bias: None,
        };
        let normed = residual.norm_streams(b, &ple.at("norm_conv"), gated);
        let convolved = b.recurrent(conv, &[normed], x.width);
        b.add(convolved, x);
        Ok(())
    }

    /// The tensors that only repeat what the config says, or were left by training.
    pub fn unused_tensors(&self) -> impl Iterator<Item = String> {
        self.layers.iter().flat_map(|layer| {
            ["ngram_heads_", "hashstats_", "token_lookup"]
                .map(|name| format!("layers.{layer}.ple.ple_embedding.{name}"))
        })
    }

    fn embed(&self, b: &mut Builder, module: &Module, nth: usize) -> Value {
        let num_heads = self.head_sizes.len() / self.layers.len();
        let head_sizes = self.head_sizes[nth * num_heads..][..num_heads].to_vec();
        let used_rows: usize = head_sizes.iter().map(|&size| size as usize).sum();
        let rows = used_rows.next_multiple_of(self.row_multiple);
        let shard_rows = rows.div_ceil(self.num_shards);
        let shards = (0..rows)
            .step_by(shard_rows)
            .enumerate()
            .map(|(index, first)| {
                let shard = module.linear(&format!("ngram_embedding.shard_{index}"));
                shard
                    .with_role(Role::Vocabulary)
                    .weight(shard_rows.min(rows - first), self.head_dim)
            });
        let multipliers = match &self.multipliers {
            Some(numbers) => Vector::Computed(numbers.iter().flat_map(in_words).collect()),
            None => module.vector("layer_multipliers", 4 * self.ngram_size),
        };
        b.embed_ngrams(
            shards.collect(),
            self.ngram_size,
            head_sizes,
            multipliers,
            self.eos_token_id,
        )
    }
}

/// As a checkpoint gives a vector of 64-bit integers.
fn in_words(number: &i64) -> [f32; 4] {
    std::array::from_fn(|word| f32::from((number >> (16 * word)) as u16))
}

fn is_prime(number: u32) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
