//! Latent attention. The cache keeps one short vector a token, which all heads' keys and values are
//! made from.
//!
//! They are never made. A head's key matrix is applied to its query instead, and its value matrix
//! to its result. So attention sees one KV head, whose keys are the numbers that rope turns and
//! then that vector, and are its values too.

use std::sync::OnceLock;

use ops::{
    Attention, Backend, Batch, Device, Epilogue, Float, Form, Heads, KvSource, Norm, Part,
    Projection, Result, Role, Stored,
};

use super::Scratch;
use crate::adapted::{Adapted, Adapting};
use crate::blocks::{Blocks, Latent, LayerShape};
use crate::loader::{Loader, within};

/// Of the two norms within, whatever the config says of the others.
const EPSILON: f32 = 1e-6;

pub struct LatentAttention<D: Device> {
    latent: Latent,
    narrowing: Option<(Adapted<D>, Norm<D>)>,
    queries: Adapted<D>,
    into_latent: D::Linear,
    keys: Adapted<D>,
    attention: Attention<D>,
    out_of_latent: D::Linear,
}

impl Latent {
    /// Of the wide, the mixed and the extra tensor.
    pub(super) fn widths(self, Heads { query, dim, .. }: Heads) -> [usize; 3] {
        let extra = self.query_rank.unwrap_or(0).max(query * self.value);
        [
            ((query + 1) * dim).max(query * self.value),
            query * dim.max(self.unturned + self.turned),
            extra,
        ]
    }

    /// Where a number that rope turns is stored, given its place with the two of each pair half the
    /// width apart.
    fn stored_place(self, at: usize) -> usize {
        let half = self.turned / 2;
        if self.is_interleaved {
            at % half * 2 + at / half
        } else {
            at
        }
    }

    /// From a head's query to one that suits the cache, given the matrix that would make its keys.
    fn absorbing(self, keys: Stored) -> Stored {
        let Self {
            rank,
            unturned,
            turned,
            ..
        } = self;
        let whole = OnceLock::new();
        let float = if let Form::Dense(float) = keys.spec.form {
            float
        } else {
            Float::Bf16
        };
        Stored::dense([turned + rank, unturned + turned], float, move |rows| {
            let keys = whole
                .get_or_init(|| keys.values())
                .as_ref()
                .map_err(Clone::clone)?;
            let value = |row: usize, input: usize| match row.checked_sub(turned) {
                None => f32::from(input == unturned + self.stored_place(row)),
                Some(column) if input < unturned => keys[input * rank + column],
                Some(_) => 0.0,
            };
            Ok(rows
                .flat_map(|row| (0..unturned + turned).map(move |input| value(row, input)))
                .collect())
        })
    }
}

impl<D: Device> LatentAttention<D> {
    pub fn load(load: &mut Loader<D>, module: &str, index: usize, latent: Latent) -> Result<Self> {
        let Blocks {
            hidden,
            biases,
            ref layers,
            ..
        } = *load.blocks;
        let Latent {
            query_rank,
            rank,
            unturned,
            turned,
            value,
            ..
        } = latent;
        let LayerShape {
            heads,
            attention_scale,
            ..
        } = layers[index];
        let named = |name: &str| within(module, name);
        let own = heads.shard(load.device.rank()).query;
        let width = unturned + turned;
        let role = Role::Sensitive { is_small: true };
        let norm = |load: &mut Loader<D>, name, len| {
            load.norm(&named(name), len).map(|norm| Norm {
                epsilon: EPSILON,
                ..norm
            })
        };

        let narrowing = query_rank.map(|narrow| -> Result<_> {
            let weight = load.find(&named("q_a_proj"), [narrow, hidden], role, biases[0])?;
            Ok((
                load.adapted_whole(weight, Epilogue::Plain)?,
                norm(load, "q_a_layernorm", narrow)?,
            ))
        });
        let narrowing = narrowing.transpose()?;
        let name = named(if query_rank.is_some() {
            "q_b_proj"
        } else {
            "q_proj"
        });
        let queries = load.find(
            &name,
            [heads.query * width, query_rank.unwrap_or(hidden)],
            Role::Projection,
            false,
        )?;
        let queries = load.adapted(
            load.own(vec![queries.heads(&own, width, 0)]),
            heads.query * width,
        )?;

        let both = load.find(
            &named("kv_b_proj"),
            [heads.query * (unturned + value), rank],
            Role::Exact,
            false,
        )?;
        let of_head = |head: usize, first: usize, len: usize| {
            both.rows(head * (unturned + value) + first..head * (unturned + value) + first + len)
        };
        let absorbing = own.map(|head| Part {
            weight: latent.absorbing(of_head(head, 0, unturned).weight),
            bias: None,
            column: head * heads.dim,
            first_input: head * width,
        });
        let into_latent = load.device.load_linear(load.own(absorbing.collect()))?;

        let keys = load.find(
            &named("kv_a_proj_with_mqa"),
            [rank + turned, hidden],
            role,
            biases[0],
        )?;
        let keys = keys.gather(
            (0..turned)
                .map(|at| rank + latent.stored_place(at))
                .chain(0..rank),
        );
        let keys = load.adapted(
            load.own(vec![keys.part(0..heads.dim, heads.key_column(0))]),
            heads.key_column(1),
        )?;
        let k_norm = Some(norm(load, "kv_a_layernorm", rank)?);

        // Ranks share the outputs as they do any projection's, which may cut through a head.
        let outputs = load.device.rank().shard_outputs(heads.query * value);
        let first_head = (outputs.start / value).min(heads.query - 1);
        let widening = (first_head..outputs.end.div_ceil(value).max(first_head + 1)).map(|head| {
            let [start, end] =
                [outputs.start, outputs.end].map(|row| row.saturating_sub(head * value).min(value));
            Part {
                first_input: head * heads.dim + turned,
                ..of_head(head, unturned, value).part(start..end, head * value)
            }
        });
        Ok(Self {
            latent,
            narrowing,
            queries,
            into_latent,
            keys,
            attention: Attention {
                kv_source: KvSource::Mla,
                k_norm,
                ..Attention::new(index, heads, attention_scale)
            },
            out_of_latent: load.device.load_linear(Projection {
                gather_output: true,
                ..load.own(widening.collect())
            })?,
        })
    }
}

impl<B: Backend> LatentAttention<B> {
    pub fn project(
        &self,
        run: &mut Adapting<B>,
        scratch: &mut Scratch<B>,
        norm: Option<&Norm<B>>,
    ) -> &Attention<B> {
        let Scratch {
            x,
            wide,
            mixed,
            extra,
            ..
        } = scratch;
        let heads = self.attention.heads;
        let latent = self.latent;
        let (from, own_norm) = match self.narrowing.as_ref().zip(latent.query_rank) {
            Some(((narrowing, own_norm), columns)) => {
                run.project(x, norm, narrowing, columns, extra);
                (&*extra, Some(own_norm))
            }
            None => (&*x, norm),
        };
        run.project(
            from,
            own_norm,
            &self.queries,
            heads.query * (latent.unturned + latent.turned),
            mixed,
        );
        run.backend
            .linear(mixed, None, &self.into_latent, heads.key_column(1), wide);
        run.project(x, norm, &self.keys, heads.key_column(1), wide);
        &self.attention
    }

    /// Leaves its result in the extra tensor.
    pub fn attend(
        &self,
        backend: &mut B,
        scratch: &mut Scratch<B>,
        batch: &Batch,
        cache: &B::Cache,
    ) {
        backend.attention(
            &self.attention,
            batch,
            &scratch.wide,
            cache,
            &mut scratch.mixed,
        );
        let columns = self.attention.heads.query * self.latent.value;
        backend.linear(
            &scratch.mixed,
            None,
            &self.out_of_latent,
            columns,
            &mut scratch.extra,
        );
    }
}
