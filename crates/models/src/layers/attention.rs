//! Attention with keys and values for each group of heads.

use ops::{Activation, Attention, Backend, Batch, Device, Epilogue, KvSource, Norm, Result, Role};

use super::Scratch;
use crate::adapted::{Adapted, Adapting};
use crate::blocks::{Blocks, LayerShape, Mixing};
use crate::loader::{Affine, Loader, within};

pub struct SelfAttention<D: Device> {
    pub qkv: Adapted<D>,
    attention: Attention<D>,
    gate: Option<Adapted<D>>,
}

impl<D: Device> SelfAttention<D> {
    pub fn load(load: &mut Loader<D>, module: &str, index: usize) -> Result<Self> {
        let LayerShape { heads, .. } = load.blocks.layers[index];
        let (weights, gate) = weights(load, module, index)?;
        let ops::HeadShard { query: queries, kv } = heads.shard(load.device.rank());
        let places = [
            (&queries, 0),
            (&kv, heads.key_column(0)),
            (&kv, heads.value_column(0)),
        ];
        let parts = weights
            .iter()
            .zip(places)
            .map(|(weight, (own, column))| weight.heads(own, heads.dim, column));
        Ok(Self {
            qkv: load.adapted(load.own(parts.collect()), heads.value_column(heads.kv))?,
            attention: attention(load, module, index)?,
            gate: gate
                .map(|gate| load.adapted_whole(gate, Epilogue::Scale(Activation::Sigmoid)))
                .transpose()?,
        })
    }
}

/// Those of the queries and of any keys and values, and that of any gate.
fn weights<D: Device>(
    load: &mut Loader<D>,
    module: &str,
    index: usize,
) -> Result<(Vec<Affine>, Option<Affine>)> {
    let Blocks {
        hidden,
        biases,
        gates_attention,
        ref names,
        ref layers,
        ..
    } = *load.blocks;
    let LayerShape { heads, mixing, .. } = layers[index];
    let [key_role, value_role] = load.blocks.kv_roles(index);
    let dim = heads.dim;
    let queries = heads.query * heads.dim;
    let keys = heads.kv * heads.dim;
    let mut find = |at: usize, outputs, role| {
        load.find(
            &within(module, names.qkv[at]),
            [outputs, hidden],
            role,
            biases[0],
        )
    };
    if names.qkv.len() == 1 {
        let fused = find(0, queries + 2 * keys, Role::Projection)?;
        let starts = [0, queries, queries + keys, queries + 2 * keys];
        return Ok((
            starts
                .windows(2)
                .map(|ends| fused.rows(ends[0]..ends[1]))
                .collect(),
            None,
        ));
    }
    let query = find(
        0,
        queries << u8::from(gates_attention),
        Role::Sensitive { is_small: false },
    )?;
    let half =
        |second: usize| query.gather((0..queries).map(move |row| row + (row / dim + second) * dim));
    let (mut weights, gate) = if gates_attention {
        (vec![half(0)], Some(half(1)))
    } else {
        (vec![query], None)
    };
    match mixing {
        Mixing::Shared(_) => {}
        Mixing::TiedValues => weights.extend(vec![find(1, keys, key_role)?; 2]),
        _ => weights.extend([find(1, keys, key_role)?, find(2, keys, value_role)?]),
    }
    Ok((weights, gate))
}

fn attention<D: Device>(load: &mut Loader<D>, module: &str, index: usize) -> Result<Attention<D>> {
    let Blocks {
        attention_cap,
        qk_norm,
        value_norm,
        has_sinks,
        ref layers,
        ..
    } = *load.blocks;
    let LayerShape {
        heads,
        mixing,
        attention_scale,
        ..
    } = layers[index];
    // The scales belong to the cache, and so to the layer that writes it.
    let (keys, writer) = match mixing {
        Mixing::Shared(source) => (
            KvSource::Shared,
            module.replace(&format!(".{index}."), &format!(".{source}.")),
        ),
        _ => (KvSource::Own, module.into()),
    };
    let mut norm = |name: &str, is_there: bool| {
        is_there
            .then(|| load.norm(&within(module, name), heads.dim))
            .transpose()
    };
    let [query_norm, key_norm] = [
        norm("q_norm", qk_norm)?,
        norm("k_norm", qk_norm && keys == KvSource::Own)?,
    ];
    let ones = (value_norm && keys == KvSource::Own)
        .then(|| load.constant(heads.dim, 1.0))
        .transpose()?;
    let spellings = [
        ["k_scale", "v_scale"],
        ["k_proj.k_scale", "v_proj.v_scale"],
        ["kv_scale", "kv_scale"],
    ];
    let mut spellings = spellings
        .into_iter()
        .map(|names| names.map(|name| within(&writer, name)));
    let kv_scales =
        match spellings.find(|names| names.iter().all(|name| load.source.contains(name))) {
            Some([key, value]) => Some(ops::KvScales {
                k_scale: load.vector(&key, 1)?,
                v_scale: load.vector(&value, 1)?,
            }),
            None => None,
        };
    Ok(Attention {
        soft_cap: attention_cap,
        kv_source: keys,
        q_norm: query_norm,
        k_norm: key_norm,
        v_norm: ones.map(|ones| load.rms_norm(ones)),
        kv_scales,
        sinks: has_sinks
            .then(|| load.vector(&within(module, "sinks"), heads.query))
            .transpose()?,
        ..Attention::new(load.cache_layer(index), heads, attention_scale)
    })
}

impl<B: Backend> SelfAttention<B> {
    pub fn project(
        &self,
        run: &mut Adapting<B>,
        scratch: &mut Scratch<B>,
        norm: Option<&Norm<B>>,
    ) -> &Attention<B> {
        let heads = self.attention.heads;
        run.project(
            &scratch.x,
            norm,
            &self.qkv,
            heads.value_column(heads.kv),
            &mut scratch.wide,
        );
        &self.attention
    }

    pub fn attend(
        &self,
        run: &mut Adapting<B>,
        scratch: &mut Scratch<B>,
        norm: Option<&Norm<B>>,
        batch: &Batch,
        cache: &B::Cache,
    ) {
        run.backend.attention(
            &self.attention,
            batch,
            &scratch.wide,
            cache,
            &mut scratch.mixed,
        );
        if let Some(gate) = &self.gate {
            run.project(
                &scratch.x,
                norm,
                gate,
                self.attention.heads.key_column(0),
                &mut scratch.mixed,
            );
        }
    }
}
