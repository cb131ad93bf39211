//! Loads the parameters of attention, recurrent layers and experts.

use ops::{Device, Epilogue, KeyPooling, KvScales, Mlp, Part, Projection, Result, Routing};

use super::Loader;
use crate::graph::run::Kernel;
use crate::graph::{Affine, Attention, Compressor, Module, Moe, Recurrent};

impl<D: Device> Loader<'_, D> {
    pub(super) fn attention(
        &mut self,
        attention: &Attention,
        cache_layer: usize,
    ) -> Result<ops::Attention<D>> {
        Ok(ops::Attention {
            cache_layer,
            heads: attention.heads,
            scale: attention.scale,
            soft_cap: attention.soft_cap,
            kv_source: attention.kv_source,
            q_norm: self.optional_norm(&attention.q_norm)?,
            k_norm: self.optional_norm(&attention.k_norm)?,
            v_norm: self.optional_norm(&attention.v_norm)?,
            kv_scales: match attention.kv_source {
                ops::KvSource::Mla => None,
                _ => self.kv_scales(&attention.module)?,
            },
            sinks: self.optional_vector(&attention.sinks)?,
            alibi_slopes: self.optional_vector(&attention.alibi_slopes)?,
            compressed_layer: attention
                .compressed_cache
                .map(|cache| self.cache_layer(cache)),
            options: attention.options,
        })
    }

    fn kv_scales(&mut self, module: &Module) -> Result<Option<KvScales<D>>> {
        const SPELLINGS: [(&str, &str); 3] = [
            ("k_scale", "v_scale"),
            ("k_proj.k_scale", "v_proj.v_scale"),
            ("kv_scale", "kv_scale"),
        ];
        for (k_name, v_name) in SPELLINGS {
            if self.finder.contains(&module.at(k_name)) && self.finder.contains(&module.at(v_name))
            {
                return Ok(Some(KvScales {
                    k_scale: self.vector(&module.vector(k_name, 1))?,
                    v_scale: self.vector(&module.vector(v_name, 1))?,
                }));
            }
        }
        Ok(None)
    }

    pub(super) fn compressor(&mut self, compressor: &Compressor) -> Result<ops::Compressor<D>> {
        let mut pooling = None;
        if let Some(stored) = &compressor.pooling {
            pooling = Some(KeyPooling {
                window_layer: self.cache_layer(stored.window_layer),
                position_bias: self.optional_vector(&stored.position_bias)?,
                overlaps: stored.overlaps,
            });
        }
        Ok(ops::Compressor {
            cache_layer: self.cache_layer(compressor.cache),
            pooling,
            norm: self.optional_norm(&compressor.norm)?,
            rope: compressor.rope.clone(),
            rope_style: compressor.rope_style,
        })
    }

    pub(super) fn recurrent(&mut self, mixer: &Recurrent, cache_layer: usize) -> Result<Kernel<D>> {
        Ok(match mixer {
            Recurrent::Mamba2 {
                heads,
                conv_weight,
                conv_bias,
                decay_rate,
                dt_bias,
                dt_limit,
                skip,
                is_gated,
            } => Kernel::Mamba2(ops::Mamba2 {
                cache_layer,
                heads: *heads,
                conv_weight: self.vector(conv_weight)?,
                conv_bias: self.optional_vector(conv_bias)?,
                decay_rate: self.vector(decay_rate)?,
                dt_bias: self.vector(dt_bias)?,
                dt_limit: dt_limit.clone(),
                skip: self.vector(skip)?,
                is_gated: *is_gated,
            }),
            Recurrent::Mamba {
                shape,
                decay_rate,
                skip,
            } => Kernel::Mamba(ops::Mamba {
                cache_layer,
                shape: *shape,
                decay_rate: self.vector(decay_rate)?,
                skip: self.vector(skip)?,
            }),
            Recurrent::CausalConv1d {
                shape,
                weight,
                bias,
            } => Kernel::CausalConv1d(ops::CausalConv1d {
                cache_layer,
                shape: *shape,
                weight: self.vector(weight)?,
                bias: self.optional_vector(bias)?,
            }),
            Recurrent::ShortConv {
                shape,
                conv_weight,
                conv_bias,
            } => Kernel::ShortConv(ops::ShortConv {
                cache_layer,
                shape: *shape,
                conv_weight: self.vector(conv_weight)?,
                conv_bias: self.optional_vector(conv_bias)?,
            }),
            Recurrent::GatedDeltaNet {
                heads,
                conv_weight,
                decay_rate,
                dt_bias,
                norm,
                gates,
            } => Kernel::GatedDeltaNet(ops::GatedDeltaNet {
                cache_layer,
                heads: *heads,
                conv_weight: self.vector(conv_weight)?,
                decay_rate: self.vector(decay_rate)?,
                dt_bias: self.vector(dt_bias)?,
                norm: self.norm(norm)?,
                gates: *gates,
            }),
        })
    }

    pub(super) fn moe(&mut self, moe: &Moe, max_rows: usize) -> Result<ops::Moe<D>> {
        let router = vec![self.finder.weight(&moe.router)?];
        let epilogue = moe
            .router_soft_cap
            .map_or(Epilogue::Plain, Epilogue::SoftCap);
        let router = Self::column_parallel(self.device, router, epilogue, max_rows)?;
        let module = self.finder.name(&moe.experts.module.at("experts"));
        let experts = self.device.load_experts(&module, max_rows, |device| {
            let mut load =
                |weights, epilogue| Self::column_parallel(device, weights, epilogue, max_rows);
            let mut experts = Vec::new();
            for expert in moe.experts.weights(self.finder)? {
                experts.push(Mlp {
                    up: load(expert.up, moe.experts.epilogue())?,
                    down: load(vec![expert.down], Epilogue::Plain)?,
                    intermediate_size: moe.experts.intermediate_size,
                });
            }
            Ok(experts)
        })?;
        let routing = Routing {
            scoring_func: moe.routing.scoring_func,
            correction_bias: self.optional_vector(&moe.routing.correction_bias)?,
            groups: moe.routing.groups,
            hash_table: self.optional_vector(&moe.routing.hash_table)?,
            weights_input: moe.routing.weights_input,
        };
        Ok(ops::Moe {
            router,
            routing,
            experts,
            top_k: moe.top_k,
            norm_topk_prob: moe.norm_topk_prob,
            expert_scales: self.optional_vector(&moe.expert_scales)?,
        })
    }

    fn column_parallel(
        device: &mut D,
        weights: Vec<Affine>,
        epilogue: Epilogue,
        max_rows: usize,
    ) -> Result<D::Linear> {
        let rows = device.rank().shard_outputs(weights[0].weight.spec.outputs);
        let mut parts = Vec::new();
        for affine in weights {
            let Affine { weight, bias } = affine.rows(rows.clone());
            parts.push(Part {
                weight,
                bias,
                column: rows.start,
                first_input: 0,
                scale: 1.0,
            });
        }
        device.load_linear(Projection {
            parts,
            epilogue,
            gather_output: true,
            max_rows,
        })
    }
}
