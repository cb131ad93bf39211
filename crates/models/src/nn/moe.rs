//! Mixture of experts (MoE), and the ways in which checkpoints store experts.

use checkpoint::Config;
use ops::{Activation, Result, Role};

use crate::config_keys::count;
use crate::graph::{
    Affine, ExpertWeights, Experts, Finder, Linear, Module, Moe, Opaque, Scoring, Vector,
};

const MAX_GROUPS: usize = 32;

#[derive(Clone, Copy)]
pub struct MoeConfig {
    pub num_experts: usize,
    pub top_k: usize,
    pub norm_topk_prob: bool,
    pub intermediate_size: usize,
    pub activation: Activation,
    /// Absent where the router is a softmax.
    pub grouped_topk: Option<GroupedTopk>,
}

/// DeepSeek-V3's routing.
#[derive(Clone, Copy)]
pub struct GroupedTopk {
    pub n_group: usize,
    pub topk_group: usize,
    pub routed_scaling_factor: f32,
}

/// What a family's config calls these settings.
pub struct MoeKeys {
    pub num_experts: &'static str,
    pub top_k: &'static str,
    pub intermediate_size: &'static str,
}

impl MoeConfig {
    pub fn read(config: &Config, keys: MoeKeys, activation: Activation) -> Result<Self> {
        let count_key = keys.num_experts;
        let num_experts = count(config, count_key)?;
        let top_k = config.require(keys.top_k)?;
        if top_k > num_experts {
            return Err(config.invalid(keys.top_k, &format!("at most {count_key} ({num_experts})")));
        }
        Ok(Self {
            num_experts,
            top_k,
            norm_topk_prob: true,
            intermediate_size: config.require(keys.intermediate_size)?,
            activation,
            grouped_topk: None,
        })
    }

    /// With the keys that DeepSeek-V3 brought in. The config must hold the family's defaults.
    pub fn read_grouped(config: &Config, activation: Activation) -> Result<Self> {
        let keys = MoeKeys {
            num_experts: "n_routed_experts",
            top_k: "num_experts_per_tok",
            intermediate_size: "moe_intermediate_size",
        };
        let mut moe = Self::read(config, keys, activation)?;
        moe.norm_topk_prob = config.or("norm_topk_prob", true)?;
        let n_group: usize = config.or("n_group", 1)?;
        let topk_group: usize = config.or("topk_group", 1)?;
        if n_group > MAX_GROUPS || moe.num_experts % n_group != 0 {
            let expected = format!("a divisor of n_routed_experts, and at most {MAX_GROUPS}");
            return Err(config.invalid("n_group", &expected));
        }
        if topk_group > n_group || topk_group * (moe.num_experts / n_group) < moe.top_k {
            return Err(config.invalid(
                "topk_group",
                "at most n_group, and enough to hold num_experts_per_tok",
            ));
        }
        let routed_scaling_factor = config.positive("routed_scaling_factor")?.unwrap_or(1.0) as f32;
        moe.grouped_topk = Some(GroupedTopk {
            n_group,
            topk_group,
            routed_scaling_factor,
        });
        Ok(moe)
    }

    /// A module with the router in `gate`, and gated MLPs in `experts`.
    pub fn op(&self, module: &Module, hidden_size: usize) -> Moe {
        let mut moe = Moe {
            router: module
                .linear("gate")
                .with_role(Role::Exact)
                .weight(self.num_experts, hidden_size),
            scoring: Scoring::Softmax,
            top_k: self.top_k,
            norm_topk_prob: self.norm_topk_prob,
            expert_scales: None,
            experts: Experts {
                module: module.at("experts"),
                count: self.num_experts,
                hidden_size,
                intermediate_size: self.intermediate_size,
                activation: self.activation,
                is_gated: true,
                find: Opaque(find_experts),
            },
        };
        if let Some(GroupedTopk {
            n_group,
            topk_group,
            routed_scaling_factor,
        }) = self.grouped_topk
        {
            let correction_bias = module.vector("gate.e_score_correction_bias", self.num_experts);
            moe.scoring = Scoring::Sigmoid {
                correction_bias,
                n_group,
                topk_group,
            };
            moe.expert_scales = Some(Vector::Constant {
                len: self.num_experts,
                value: routed_scaling_factor,
            });
        }
        moe
    }
}

fn find_experts(finder: &Finder, experts: &Experts) -> Result<Vec<ExpertWeights>> {
    let has = |name| finder.contains(&experts.module.at(name));
    let stacked = if experts.is_gated {
        "gate_up_proj"
    } else {
        "up_proj"
    };
    if has(stacked) {
        return find_stacked(finder, experts, stacked);
    }
    let (up_names, down_name) = if has("0.w1") {
        (["w1", "w3"], "w2")
    } else {
        (["gate_proj", "up_proj"], "down_proj")
    };
    let up_names = if experts.is_gated {
        &up_names[..]
    } else {
        &up_names[1..]
    };
    let Experts {
        hidden_size,
        intermediate_size,
        ..
    } = *experts;
    let mut found = Vec::new();
    for index in 0..experts.count {
        let expert = experts.module.at(index);
        let find =
            |name, outputs, inputs| finder.weight(&expert.linear(name).weight(outputs, inputs));
        let up = up_names
            .iter()
            .map(|name| find(name, intermediate_size, hidden_size));
        found.push(ExpertWeights {
            up: up.collect::<Result<_>>()?,
            down: find(down_name, hidden_size, intermediate_size)?,
        });
    }
    Ok(found)
}

/// transformers 5 keeps all experts in two tensors.
fn find_stacked(finder: &Finder, experts: &Experts, up_name: &str) -> Result<Vec<ExpertWeights>> {
    let Experts {
        count,
        hidden_size,
        intermediate_size,
        ..
    } = *experts;
    let up_names: &[&str] = if experts.is_gated {
        &["gate_proj", "up_proj"]
    } else {
        &["up_proj"]
    };
    let find = |name, outputs, inputs| {
        finder.weight(&Linear::from(experts.module.at(name)).weight(outputs, inputs))
    };
    let all_up = find(
        up_name,
        count * up_names.len() * intermediate_size,
        hidden_size,
    )?;
    let all_down = find("down_proj", count * hidden_size, intermediate_size)?;
    let module = finder.name(&experts.module);
    let mut found = Vec::new();
    for index in 0..count {
        // Each piece takes the name that it has in checkpoints with a tensor for each.
        let piece = |stack: &Affine, position: usize, rows: usize, name: &str| {
            let Affine { weight, bias } = stack.rows(position * rows..(position + 1) * rows);
            Affine {
                weight: weight.named(&format!("{module}.{index}.{name}")),
                bias,
            }
        };
        let up = up_names.iter().zip(index * up_names.len()..);
        found.push(ExpertWeights {
            up: up
                .map(|(name, position)| piece(&all_up, position, intermediate_size, name))
                .collect(),
            down: piece(&all_down, index, hidden_size, "down_proj"),
        });
    }
    Ok(found)
}
