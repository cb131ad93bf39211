//! One layer on a device: a mixer, through which tokens learn of each other, and then a
//! feed-forward part.

mod attention;
mod delta;
mod experts;
mod latent;
mod mlp;
mod per_layer;

pub use attention::SelfAttention;
use delta::Recurrent;
pub use experts::Routed;
use latent::LatentAttention;
pub use mlp::Dense;
use ops::{Backend, Batch, Device, Epilogue, Norm, Result, Role};
use per_layer::PerLayerGate;
pub use per_layer::PerLayerInputs;

use crate::adapted::{Adapted, Adapting};
use crate::blocks::{Blocks, Experts, LayerShape, Mixing};
use crate::loader::{Loader, within};

/// The tensors that all layers work in.
pub struct Scratch<D: Device> {
    /// The residual stream.
    pub x: D::Tensor,
    /// Queries, keys and values, and then the inside of the MLP.
    wide: D::Tensor,
    mixed: D::Tensor,
    /// As wide as `x`, and free between layers.
    pub update: D::Tensor,
    /// Empty, unless a layer needs a fifth.
    extra: D::Tensor,
}

pub struct Layer<D: Device> {
    pub mixer_norm: Option<Norm<D>>,
    pub mixer: Mixer<D>,
    pub mixer_out: Residual<D>,
    pub feed_forward: FeedForward<D>,
    per_layer: Option<PerLayerGate<D>>,
    factor: Option<D::Vector>,
}

pub enum Mixer<D: Device> {
    Attention(SelfAttention<D>),
    Latent(LatentAttention<D>),
    GatedDeltaNet(Recurrent<D>),
}

pub enum FeedForward<D: Device> {
    Dense(Option<Norm<D>>, Dense<D>),
    Routed(Routed<D>),
}

/// A projection whose result is added to the residual stream. Where no norm lies between, it does
/// the adding itself.
pub struct Residual<D: Device> {
    pub linear: Adapted<D>,
    hidden: usize,
    norm: Option<Norm<D>>,
    /// An encoder's, on the sum.
    sum_norm: Option<Norm<D>>,
}

impl<D: Device> Scratch<D> {
    pub fn new(device: &mut D, blocks: &Blocks, rows: usize) -> Result<Self> {
        let hidden = blocks.hidden;
        let per_layer = blocks.per_layer.unwrap_or(0);
        let widths = blocks.layers.iter().flat_map(|layer| {
            let mixer = match layer.mixing {
                Mixing::Latent(latent) => latent.widths(layer.heads),
                Mixing::GatedDeltaNet(heads) => {
                    [heads.columns().width, heads.value * heads.value_dim, 0]
                }
                _ => [
                    layer.heads.value_column(layer.heads.kv),
                    layer.heads.query * layer.heads.dim,
                    0,
                ],
            };
            let experts = layer.experts.map_or([0; 3], |routing| {
                [
                    routing.inner.max(routing.count),
                    0,
                    if routing.kind == Experts::WithNormedMlp {
                        hidden
                    } else {
                        0
                    },
                ]
            });
            // With only some rows wanted, those of the mixer's result move into the wide tensor.
            [mixer, experts, [layer.inner.max(mixer[1]), 0, 0]]
        });
        let [wide, mixed, extra] = widths
            .fold([per_layer, hidden.max(per_layer), 0], |most, own| {
                [0, 1, 2].map(|at| most[at].max(own[at]))
            });
        Ok(Self {
            x: device.alloc_tensor(rows, hidden)?,
            wide: device.alloc_tensor(rows, wide)?,
            mixed: device.alloc_tensor(rows, mixed)?,
            update: device.alloc_tensor(rows, hidden)?,
            extra: device.alloc_tensor(if extra > 0 { rows } else { 0 }, extra)?,
        })
    }
}

impl<D: Device> Residual<D> {
    /// `norms` are the modules of the one between and the one on the sum.
    fn load(
        load: &mut Loader<D>,
        module: &str,
        inputs: usize,
        needs_bias: bool,
        norms: [Option<String>; 2],
    ) -> Result<Self> {
        let hidden = load.blocks.hidden;
        let [norm, sum_norm] =
            norms.map(|name| name.map(|name| load.norm(&name, hidden)).transpose());
        let norm = norm?;
        let sum_norm = sum_norm?;
        let weight = load.find(module, [hidden, inputs], Role::Projection, needs_bias)?;
        let linear = load.adapted_whole(
            weight,
            if norm.is_some() {
                Epilogue::Plain
            } else {
                Epilogue::Add
            },
        )?;
        Ok(Self {
            linear,
            hidden,
            norm,
            sum_norm,
        })
    }
}

impl<D: Device> Layer<D> {
    pub fn load(load: &mut Loader<D>, index: usize) -> Result<Self> {
        let Blocks {
            hidden,
            biases,
            encoder,
            ref names,
            ref layers,
            ..
        } = *load.blocks;
        let layer = load.named(&format!("{}.{}", names.layers, load.first_layer + index));
        let LayerShape {
            mixing,
            heads,
            inner,
            experts,
            ..
        } = layers[index];
        let named = |name: &str| within(&layer, name);
        let own_norms = [names.attention_norm, names.mlp_norm].map(named);
        let before = |load: &mut Loader<D>, half: usize| {
            encoder
                .is_none()
                .then(|| load.norm(&own_norms[half], hidden))
                .transpose()
        };
        let after = |half: usize| {
            [
                names.output_norms.map(|norms| named(norms[half])),
                encoder.map(|_| own_norms[half].clone()),
            ]
        };

        let mixer_norm = before(load, 0)?;
        let module = named(names.attention);
        let attention_out = within(&module, names.attention_out);
        let (mixer, out, mixed) = match mixing {
            Mixing::GatedDeltaNet(heads) => {
                let mixer = Recurrent::load(load, &named("linear_attn"), index, heads)?;
                (
                    Mixer::GatedDeltaNet(mixer),
                    named("linear_attn.out_proj"),
                    heads.value * heads.value_dim,
                )
            }
            Mixing::Latent(latent) => (
                Mixer::Latent(LatentAttention::load(load, &module, index, latent)?),
                attention_out,
                heads.query * latent.value,
            ),
            _ => (
                Mixer::Attention(SelfAttention::load(load, &module, index)?),
                attention_out,
                heads.query * heads.dim,
            ),
        };
        let needs_bias = biases[1] && !matches!(mixing, Mixing::GatedDeltaNet(_));
        Ok(Self {
            mixer_norm,
            mixer,
            mixer_out: Residual::load(load, &out, mixed, needs_bias, after(0))?,
            feed_forward: match experts {
                Some(routing) => FeedForward::Routed(Routed::load(load, &layer, inner, routing)?),
                None => FeedForward::Dense(
                    before(load, 1)?,
                    Dense::load(load, &named(names.mlp), inner, after(1))?,
                ),
            },
            per_layer: load
                .blocks
                .per_layer
                .map(|width| PerLayerGate::load(load, &layer, index, width))
                .transpose()?,
            factor: load
                .blocks
                .scales_layers
                .then(|| load.vector(&named("layer_scalar"), 1))
                .transpose()?,
        })
    }
}

impl<B: Backend> Layer<B> {
    /// As far as caching keys and values.
    pub fn remember(
        &self,
        run: &mut Adapting<B>,
        scratch: &mut Scratch<B>,
        batch: &Batch,
        angles: Option<&B::Tensor>,
        cache: &mut B::Cache,
    ) {
        let norm = self.mixer_norm.as_ref();
        let attention = match &self.mixer {
            Mixer::Attention(mixer) => mixer.project(run, scratch, norm),
            Mixer::Latent(mixer) => mixer.project(run, scratch, norm),
            Mixer::GatedDeltaNet(mixer) => return mixer.mix(run, scratch, norm, batch, cache),
        };
        run.backend
            .rope_and_cache_kv(attention, batch, angles, &mut scratch.wide, cache);
    }

    /// The rest of the mixer. Given `wanted` rows, in rising order, only those come out.
    pub fn mix(
        &self,
        run: &mut Adapting<B>,
        scratch: &mut Scratch<B>,
        batch: &Batch,
        cache: &B::Cache,
        wanted: Option<&[u32]>,
    ) {
        match &self.mixer {
            Mixer::Attention(mixer) => {
                mixer.attend(run, scratch, self.mixer_norm.as_ref(), batch, cache)
            }
            Mixer::Latent(mixer) => mixer.attend(run.backend, scratch, batch, cache),
            Mixer::GatedDeltaNet(_) => {}
        }
        let Scratch {
            x,
            wide,
            mixed,
            update,
            extra,
        } = scratch;
        let (mut from, mut free) = if let Mixer::Latent(_) = self.mixer {
            (extra, wide)
        } else {
            (mixed, wide)
        };
        if let Some(rows) = wanted {
            run.backend.select_rows(from, rows, free);
            run.backend.select_rows(x, rows, update);
            std::mem::swap(&mut from, &mut free);
            std::mem::swap(x, update);
            run.keep_rows(rows);
        }
        self.mixer_out.add(run, from, x, update);
    }

    /// `kept` has the step's rows that are left, unless all are.
    pub fn feed(
        &self,
        run: &mut Adapting<B>,
        scratch: &mut Scratch<B>,
        inputs: Option<&PerLayerInputs<B>>,
        kept: Option<&[u32]>,
    ) {
        match &self.feed_forward {
            FeedForward::Dense(norm, mlp) => {
                mlp.raise(run, scratch, norm.as_ref());
                mlp.down
                    .add(run, &scratch.wide, &mut scratch.x, &mut scratch.update);
            }
            FeedForward::Routed(routed) => routed.add(run, scratch),
        }
        if let Some((gate, inputs)) = self.per_layer.as_ref().zip(inputs) {
            gate.add(run, scratch, inputs, kept);
        }
        self.factor
            .iter()
            .for_each(|factor| run.backend.scale(&mut scratch.x, factor));
    }
}

impl<B: Backend> Residual<B> {
    fn add(
        &self,
        run: &mut Adapting<B>,
        from: &B::Tensor,
        x: &mut B::Tensor,
        spare: &mut B::Tensor,
    ) {
        run.project(
            from,
            None,
            &self.linear,
            self.hidden,
            if self.norm.is_some() { spare } else { x },
        );
        self.norm
            .iter()
            .for_each(|norm| run.backend.add(x, spare, Some(norm)));
        if let Some(norm) = &self.sum_norm {
            run.backend.norm(x, norm, 1, spare);
            std::mem::swap(x, spare);
        }
    }
}
