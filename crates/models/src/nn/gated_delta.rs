//! Linear attention by the delta rule: Gated DeltaNet (Yang et al., arXiv:2412.06464), and Kimi
//! delta attention (KDA; arXiv:2510.26692).

use ops::{DeltaGates, GatedDeltaHeads, Result, Role};

use super::{check_state, conv1d_weight, decay_rate};
use crate::graph::{Builder, Gemm, HeadSplit, Input, Module, NormConfig, Recurrent, Value, Weight};

const SENSITIVE: Role = Role::Sensitive { is_small: false };

#[derive(Clone, Copy)]
pub struct DeltaConfig {
    pub heads: GatedDeltaHeads,
    pub gates: DeltaGates,
    pub epsilon: f32,
}

/// The projections of the input, as in [`ops::GatedDeltaColumns`].
pub struct DeltaWeights {
    q: Weight,
    k: Weight,
    v: Weight,
    z: Weight,
    b: Weight,
    a: Weight,
}

impl DeltaWeights {
    /// Qwen3.5's.
    pub fn fused(module: &Module, hidden_size: usize, heads: GatedDeltaHeads) -> Self {
        let weight = |name, outputs, role| {
            module
                .linear(name)
                .with_role(role)
                .weight(outputs, hidden_size)
        };
        let columns = heads.columns();
        let qkv = weight("in_proj_qkv", columns.z, SENSITIVE);
        Self {
            q: qkv.rows(0..columns.k),
            k: qkv.rows(columns.k..columns.v),
            v: qkv.rows(columns.v..columns.z),
            z: weight("in_proj_z", columns.b - columns.z, Role::Projection),
            b: weight("in_proj_b", heads.value, Role::Exact),
            a: weight("in_proj_a", heads.value, Role::Exact),
        }
    }

    /// Qwen3-Next's two modules, which have each key head's rows together.
    pub fn fused_by_heads(module: &Module, hidden_size: usize, heads: GatedDeltaHeads) -> Self {
        let weight = |name, outputs, role| {
            module
                .linear(name)
                .with_role(role)
                .weight(outputs, hidden_size)
        };
        let qkvz = weight("in_proj_qkvz", heads.columns().b, SENSITIVE);
        let ba = weight("in_proj_ba", 2 * heads.value, Role::Exact);
        let group = heads.grouping().queries_per_kv();
        let v = 2 * heads.key_dim;
        let z = v + group * heads.value_dim;
        Self {
            q: qkvz.rows_of_groups(heads.key, 0..heads.key_dim),
            k: qkvz.rows_of_groups(heads.key, heads.key_dim..v),
            v: qkvz.rows_of_groups(heads.key, v..z),
            z: qkvz.rows_of_groups(heads.key, z..z + group * heads.value_dim),
            b: ba.rows_of_groups(heads.key, 0..group),
            a: ba.rows_of_groups(heads.key, group..2 * group),
        }
    }

    /// A module each, as in flash-linear-attention. Families differ in their name for the decay's.
    pub fn separate(
        module: &Module,
        hidden_size: usize,
        heads: GatedDeltaHeads,
        decay_name: &str,
    ) -> Self {
        let weight = |name, outputs, role| {
            module
                .linear(name)
                .with_role(role)
                .weight(outputs, hidden_size)
        };
        let columns = heads.columns();
        let value_size = columns.z - columns.v;
        let decay_role = if heads.decays_by_channel {
            SENSITIVE
        } else {
            Role::Exact
        };
        Self {
            q: weight("q_proj", columns.k, SENSITIVE),
            k: weight("k_proj", columns.k, SENSITIVE),
            v: weight("v_proj", value_size, SENSITIVE),
            z: weight("g_proj", value_size, Role::Projection),
            b: weight("b_proj", heads.value, Role::Exact),
            a: weight(decay_name, columns.width - columns.a, decay_role),
        }
    }

    /// In the order of their columns.
    fn by_heads(self, heads: GatedDeltaHeads) -> [(Weight, HeadSplit); 6] {
        let grouping = heads.grouping();
        let by_key_head = HeadSplit::Kv {
            heads: grouping,
            rows: heads.key_dim,
        };
        let by_value_head = |rows| HeadSplit::Query {
            heads: grouping,
            rows,
        };
        [
            (self.q, by_key_head),
            (self.k, by_key_head),
            (self.v, by_value_head(heads.value_dim)),
            (self.z, by_value_head(heads.value_dim)),
            (self.b, by_value_head(1)),
            (self.a, by_value_head(heads.decays_per_head())),
        ]
    }
}

impl DeltaConfig {
    pub fn new(heads: GatedDeltaHeads, gates: DeltaGates, epsilon: f32) -> Result<Self> {
        check_state(
            heads.grouping(),
            heads.value_dim,
            "linear_num_value_heads",
            "linear_num_key_heads",
        )?;
        Ok(Self {
            heads,
            gates,
            epsilon,
        })
    }

    fn scan(&self, b: &mut Builder, module: &Module, projected: Value) -> Result<Value> {
        let heads = self.heads;
        let mixer = Recurrent::GatedDeltaNet {
            heads,
            conv_weight: conv1d_weight(
                &module.at("conv1d"),
                heads.columns().z,
                heads.conv_kernel_size,
            )?,
            decay_rate: decay_rate(module, heads.value),
            dt_bias: module.vector("dt_bias", heads.value * heads.decays_per_head()),
            norm: NormConfig::rms(self.epsilon)
                .at(module.at_any(&["norm", "o_norm"]), heads.value_dim),
            gates: self.gates,
        };
        Ok(b.recurrent(mixer, &[projected], heads.value * heads.value_dim))
    }
}

/// Up to the output projection.
pub fn gated_delta_net(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    weights: DeltaWeights,
    config: &DeltaConfig,
) -> Result<Value> {
    let projected = b.gemm(Gemm::by_heads(weights.by_heads(config.heads).into(), 0), x);
    config.scan(b, module, projected)
}

/// KDA whose decays and output gate each pass a bottleneck of one head. Up to `o_proj`.
pub fn kimi_delta_attention(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    config: &DeltaConfig,
) -> Result<Value> {
    let heads = config.heads;
    let columns = heads.columns();
    let rank = heads.key_dim;
    let low_rank = |name| {
        module
            .linear(name)
            .with_role(Role::Sensitive { is_small: true })
    };
    let weights = DeltaWeights {
        z: low_rank("g_b_proj").weight(columns.b - columns.z, rank),
        a: low_rank("f_b_proj").weight(columns.width - columns.a, rank),
        ..DeltaWeights::separate(module, x.width(), heads, "f_proj")
    };
    let [q, k, v, z, beta, a] = weights.by_heads(heads);
    let at = |column, weights| Gemm::by_heads(weights, column).with_width(columns.width);

    let projected = b.gemm(at(0, vec![q, k, v]), x);
    b.gemm_into(at(columns.b, vec![beta]), x, projected);
    let gate_input = b.linear(low_rank("g_a_proj"), x, rank);
    b.gemm_into(at(columns.z, vec![z]), gate_input, projected);
    let decay_input = b.linear(low_rank("f_a_proj"), x, rank);
    b.gemm_into(at(columns.a, vec![a]), decay_input, projected);
    config.scan(b, module, projected)
}
