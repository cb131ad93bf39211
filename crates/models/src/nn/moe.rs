//! Mixture of experts (MoE).

use checkpoint::Config;
use ops::{Activation, ExpertGroups, Result, Role, Routing, ScoringFunc};

use super::MlpConfig;
use super::experts::find_experts;
use crate::config_keys::{count, count_or, factor, spelling};
use crate::graph::{Builder, Experts, Input, Linear, Module, Moe, Opaque, Value, Vector};

const MAX_GROUPS: usize = 32;

/// Spellings of one module or key. For a module the usual one is first, and for a key last.
type Spellings = &'static [&'static str];

#[derive(Clone, Copy)]
pub struct MoeConfig {
    pub num_experts: usize,
    pub top_k: usize,
    pub intermediate_size: usize,
    pub activation: Activation,
    pub router: Spellings,
    pub router_soft_cap: Option<f32>,
    pub scoring_func: ScoringFunc,
    pub correction_bias: Option<Spellings>,
    pub groups: Option<ExpertGroups>,
    pub norm_topk_prob: bool,
    pub routed_scaling_factor: f32,
    pub shared: Option<SharedExpert>,
}

/// An MLP that every token passes.
#[derive(Clone, Copy)]
pub struct SharedExpert {
    pub module: Spellings,
    pub mlp: MlpConfig,
    /// Whether the sigmoid of `shared_expert_gate`, one number a token, multiplies it.
    pub is_gated: bool,
}

impl SharedExpert {
    /// Gives nothing for a size of 0.
    pub fn new(module: Spellings, mlp: MlpConfig, size: usize) -> Option<Self> {
        (size > 0).then(|| Self {
            module,
            mlp: mlp.with_size(size),
            is_gated: false,
        })
    }
}

/// What a family's config calls these settings.
pub struct MoeKeys {
    pub num_experts: Spellings,
    pub top_k: Spellings,
    pub intermediate_size: &'static str,
}

impl MoeKeys {
    pub const DEEPSEEK: Self = Self {
        num_experts: &["num_experts", "num_local_experts", "n_routed_experts"],
        ..Self::QWEN
    };
    pub const QWEN: Self = Self {
        num_experts: &["num_local_experts", "num_experts"],
        top_k: &["num_experts_per_token", "num_experts_per_tok"],
        intermediate_size: "moe_intermediate_size",
    };
    pub const MIXTRAL: Self = Self {
        num_experts: &["num_experts", "num_local_experts"],
        intermediate_size: "intermediate_size",
        ..Self::QWEN
    };
}

impl MoeConfig {
    /// Mixtral's routing: the best of a softmax, scaled to sum to one.
    pub fn read(config: &Config, keys: MoeKeys, activation: Activation) -> Result<Self> {
        let count_key = spelling(config, keys.num_experts);
        let top_k_key = spelling(config, keys.top_k);
        let num_experts = count(config, count_key)?;
        let top_k = config.require(top_k_key)?;
        if top_k > num_experts {
            return Err(config.invalid(top_k_key, &format!("at most {count_key} ({num_experts})")));
        }
        Ok(Self {
            num_experts,
            top_k,
            intermediate_size: config.require(keys.intermediate_size)?,
            activation,
            router: &["gate"],
            router_soft_cap: None,
            scoring_func: ScoringFunc::Softmax,
            correction_bias: None,
            groups: None,
            norm_topk_prob: true,
            routed_scaling_factor: 1.0,
            shared: None,
        })
    }

    /// With the keys that DeepSeek-V3 brought in, and its routing. The config must hold the
    /// family's defaults.
    pub fn read_grouped(config: &Config, keys: MoeKeys, mlp: MlpConfig) -> Result<Self> {
        let mut moe = Self::read(config, keys, mlp.activation)?
            .with_sigmoid(&["gate.e_score_correction_bias"]);
        moe.norm_topk_prob = config.or(
            spelling(config, &["moe_renormalize", "norm_topk_prob"]),
            true,
        )?;
        moe.routed_scaling_factor = factor(config, "routed_scaling_factor", 1.0)?;
        moe.read_groups(config)?;
        moe.read_shared_experts(config, &["shared_experts"], mlp)?;
        Ok(moe)
    }

    /// Routes by sigmoids, with this correction bias.
    pub fn with_sigmoid(self, correction_bias: Spellings) -> Self {
        Self {
            scoring_func: ScoringFunc::Sigmoid,
            correction_bias: Some(correction_bias),
            ..self
        }
    }

    /// Of the routed experts and of the shared one.
    pub fn with_activation(mut self, activation: Activation) -> Self {
        self.activation = activation;
        if let Some(shared) = &mut self.shared {
            shared.mlp.activation = activation;
        }
        self
    }

    /// The config counts them in experts, which run as one MLP.
    pub fn read_shared_experts(
        &mut self,
        config: &Config,
        module: Spellings,
        mlp: MlpConfig,
    ) -> Result<()> {
        let key = spelling(
            config,
            &[
                "moe_num_shared_experts",
                "num_shared_experts",
                "n_shared_experts",
            ],
        );
        self.shared = SharedExpert::new(
            module,
            mlp,
            count_or(config, key, 0)? * self.intermediate_size,
        );
        Ok(())
    }

    fn read_groups(&mut self, config: &Config) -> Result<()> {
        let key = spelling(config, &["num_expert_group", "n_group"]);
        let n_group: usize = config.or(key, 1)?;
        let topk_group: usize = config.or("topk_group", 1)?;
        if n_group > MAX_GROUPS || !self.num_experts.is_multiple_of(n_group) {
            let expected = format!("a divisor of the number of experts, and at most {MAX_GROUPS}");
            return Err(config.invalid(key, &expected));
        }
        if topk_group > n_group || topk_group * (self.num_experts / n_group) < self.top_k {
            let expected = format!("at most {key}, and enough to hold num_experts_per_tok");
            return Err(config.invalid("topk_group", &expected));
        }
        self.groups = (topk_group < n_group).then_some(ExpertGroups {
            n_group,
            topk_group,
            scored_experts: 2,
        });
        Ok(())
    }

    /// The routed experts of a module.
    pub fn op(&self, module: &Module, hidden_size: usize) -> Moe {
        let router = Linear::from(module.at_any(self.router)).with_role(Role::Exact);
        let correction_bias = self.correction_bias.map(|names| module.at_any(names));
        let scales = Vector::Constant {
            len: self.num_experts,
            value: self.routed_scaling_factor,
        };
        Moe {
            router: router.weight(self.num_experts, hidden_size),
            router_soft_cap: self.router_soft_cap,
            routing: Routing {
                correction_bias: correction_bias.map(|bias| bias.into_vector(self.num_experts)),
                groups: self.groups,
                ..Routing::new(self.scoring_func)
            },
            top_k: self.top_k,
            norm_topk_prob: self.norm_topk_prob,
            expert_scales: (self.routed_scaling_factor != 1.0).then_some(scales),
            experts: Experts {
                module: module.clone(),
                count: self.num_experts,
                hidden_size,
                intermediate_size: self.intermediate_size,
                activation: self.activation,
                is_gated: true,
                find: Opaque(find_experts),
            },
        }
    }

    /// The routed experts and the shared one.
    pub fn forward(&self, b: &mut Builder, module: &Module, x: &Input) -> Value {
        let routed = b.moe(self.op(module, x.width()), x, x);
        self.add_shared(b, module, x, routed)
    }

    /// `sum += shared(x)`.
    pub fn add_shared(&self, b: &mut Builder, module: &Module, x: &Input, sum: Value) -> Value {
        let Some(shared) = &self.shared else {
            return sum;
        };
        let mlp = module.at_any(shared.module);
        let h = shared.mlp.up(b, &mlp, x);
        if shared.is_gated {
            // The gate goes on the intermediate values, so that `down_proj` can add to the sum.
            let gate = module.linear("shared_expert_gate").with_role(Role::Exact);
            b.gate_heads(gate.weight(1, x.width()), Activation::Sigmoid, x, h);
        }
        b.linear_add(shared.mlp.down_proj(&mlp), h, sum)
    }
}
