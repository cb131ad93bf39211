//! A mixture of experts, and the dense MLP that may run beside them.

use ops::{Activation, Backend, Device, Epilogue, Mlp, Norm, Result, Role, Scoring};

use super::{Dense, Scratch};
use crate::adapted::{Adapted, Adapting};
use crate::blocks::{Blocks, Experts, Routing, Up};
use crate::loader::{Affine, Loader, within};

pub struct Routed<D: Device> {
    pub norm: Norm<D>,
    pub experts: ops::Moe<D>,
    beside: Beside<D>,
    router_norm: Option<Norm<D>>,
}

enum Beside<D: Device> {
    Nothing,
    /// With a gate that scales its inner values, if it has one.
    Mlp(Dense<D>, Option<Adapted<D>>),
    /// The norms are before the experts, after them, and on the sum of both halves.
    NormedMlp(Dense<D>, [Norm<D>; 3]),
}

impl<D: Device> Routed<D> {
    /// `inner` is the dense MLP's.
    pub fn load(load: &mut Loader<D>, layer: &str, inner: usize, routing: Routing) -> Result<Self> {
        let Blocks { hidden, names, .. } = load.blocks;
        let Routing {
            count,
            active,
            normalize,
            kind,
            ..
        } = routing;
        let hidden = *hidden;
        let in_layer = |name: &str| within(layer, name);
        let (module, router) = match kind {
            Experts::WithNormedMlp => (layer.into(), "router.proj"),
            Experts::Interleaved => (in_layer(names.mlp), "router"),
            _ if load.source.contains(&in_layer("block_sparse_moe")) => {
                (in_layer("block_sparse_moe"), "gate")
            }
            _ => (in_layer(names.mlp), "gate"),
        };
        let norm = load.norm(&in_layer(names.mlp_norm), hidden)?;
        let named = |name: &str| within(&module, name);
        let router = load.find(
            &named(router),
            [count, hidden],
            Role::Exact,
            kind == Experts::Interleaved,
        )?;
        let mut experts = ops::Moe {
            router: load
                .device
                .load_linear(load.shared(&[router], Epilogue::Plain))?,
            scoring: Scoring::Softmax,
            experts: each_expert(load, &named("experts"), routing)?,
            top_k: active,
            norm_topk_prob: normalize,
            expert_scales: None,
        };
        let mut router_norm = None;
        let beside = match kind {
            Experts::Plain | Experts::Interleaved => Beside::Nothing,
            Experts::WithGatedMlp => {
                let mlp = Dense::load(load, &named("shared_expert"), inner, [None, None])?;
                let gate = load.find(
                    &named("shared_expert_gate"),
                    [1, hidden],
                    Role::Exact,
                    false,
                )?;
                let gate = gate.gather(std::iter::repeat_n(0, inner));
                Beside::Mlp(
                    mlp,
                    Some(load.adapted_whole(gate, Epilogue::Scale(Activation::Sigmoid))?),
                )
            }
            Experts::Grouped { groups, kept, gain } => {
                let bias = load.vector(&named("gate.e_score_correction_bias"), count)?;
                experts.scoring = Scoring::Sigmoid {
                    correction_bias: bias,
                    n_group: groups,
                    topk_group: kept,
                };
                experts.expert_scales = Some(load.constant(count, gain)?);
                match inner {
                    0 => Beside::Nothing,
                    _ => Beside::Mlp(
                        Dense::load(load, &named("shared_experts"), inner, [None, None])?,
                        None,
                    ),
                }
            }
            Experts::WithNormedMlp => {
                router_norm = Some(load.scaled_norm(
                    &named("router.scale"),
                    hidden,
                    (hidden as f32).sqrt().recip(),
                )?);
                experts.expert_scales =
                    Some(load.vector(&named("router.per_expert_scale"), count)?);
                let mlp = Dense::load(
                    load,
                    &named(names.mlp),
                    inner,
                    [Some(named("post_feedforward_layernorm_1")), None],
                )?;
                let names = [
                    "pre_feedforward_layernorm_2",
                    "post_feedforward_layernorm_2",
                    "post_feedforward_layernorm",
                ];
                let [before, after, on_sum] = names.map(|name| load.norm(&named(name), hidden));
                Beside::NormedMlp(mlp, [before?, after?, on_sum?])
            }
        };
        Ok(Self {
            norm,
            experts,
            beside,
            router_norm,
        })
    }
}

fn each_expert<D: Device>(
    load: &mut Loader<D>,
    module: &str,
    Routing {
        count, inner, kind, ..
    }: Routing,
) -> Result<Vec<Mlp<D>>> {
    let hidden = load.blocks.hidden;
    let names = &load.blocks.names;
    let stacks = load
        .source
        .contains(&within(module, "gate_up_proj"))
        .then(|| -> Result<_> {
            let mut find =
                |name, shape| load.find(&within(module, name), shape, Role::Projection, false);
            Ok([
                find("gate_up_proj", [count * 2 * inner, hidden])?,
                find("down_proj", [count * hidden, inner])?,
            ])
        });
    let stacks = stacks.transpose()?;
    let is_numbered = load.source.contains(&within(module, "0.w1"));
    let expert = |index: usize| {
        let module = format!("{module}.{index}");
        let (up, down) = match &stacks {
            Some([up, down]) => {
                // Each piece takes the name that it has in checkpoints with a tensor for each.
                let nth = |all: &Affine, index: usize, rows: usize, name: &str| {
                    let Affine { weight, bias } = all.rows(index * rows..(index + 1) * rows);
                    Affine {
                        weight: weight.named(&within(&module, name)),
                        bias,
                    }
                };
                let halves = vec![
                    nth(up, 2 * index, inner, "gate_proj"),
                    nth(up, 2 * index + 1, inner, "up_proj"),
                ];
                (halves, nth(down, index, hidden, "down_proj"))
            }
            None if kind == Experts::Interleaved => {
                let mut find =
                    |name, shape| load.find(&within(&module, name), shape, Role::Transposed, true);
                let up = find("gate_up_proj", [2 * inner, hidden])?;
                (
                    Vec::from([0, 1].map(|first| up.gather((first..2 * inner).step_by(2)))),
                    find("down_proj", [hidden, inner])?,
                )
            }
            None => {
                let (up, down) = if is_numbered {
                    (Up::Gated(["w1", "w3"]), "w2")
                } else {
                    (names.up, names.down)
                };
                (
                    load.up(&module, inner, up)?,
                    load.find(
                        &within(&module, down),
                        [hidden, inner],
                        Role::Projection,
                        false,
                    )?,
                )
            }
        };
        let up = load.activated(&up);
        let down = load.shared(&[down], Epilogue::Plain);
        Ok(Mlp {
            up: load.device.load_linear(up)?,
            down: load.device.load_linear(down)?,
            intermediate_size: inner,
        })
    };
    (0..count).map(expert).collect()
}

impl<B: Backend> Routed<B> {
    pub fn add(&self, run: &mut Adapting<B>, scratch: &mut Scratch<B>) {
        let Scratch {
            x,
            wide,
            mixed,
            update,
            ..
        } = scratch;
        let norm = if let Beside::NormedMlp(_, [own, ..]) = &self.beside {
            own
        } else {
            &self.norm
        };
        run.backend.moe(
            &self.experts,
            ops::LinearInput {
                x,
                norm: self.router_norm.as_ref().or(Some(norm)),
            },
            ops::LinearInput {
                x,
                norm: Some(norm),
            },
            ops::MoeWorkspace {
                intermediate: wide,
                expert_outputs: mixed,
            },
            update,
        );
        if let Beside::Mlp(mlp, _) | Beside::NormedMlp(mlp, _) = &self.beside {
            mlp.raise(run, scratch, Some(&self.norm));
        }
        let Scratch {
            x,
            wide,
            mixed,
            update,
            extra,
        } = scratch;
        match &self.beside {
            Beside::Nothing => run.backend.add(x, update, None),
            Beside::Mlp(mlp, gate) => {
                gate.iter()
                    .for_each(|gate| run.project(x, Some(&self.norm), gate, mlp.inner, wide));
                mlp.down.add(run, wide, x, mixed);
                run.backend.add(x, update, None);
            }
            Beside::NormedMlp(mlp, [_, after, on_sum]) => {
                run.backend.norm(update, after, 1, extra);
                mlp.down.add(run, wide, extra, update);
                run.backend.add(x, extra, Some(on_sum));
            }
        }
    }
}
