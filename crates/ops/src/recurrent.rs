//! Layers with a recurrent state: Gated DeltaNet, Mamba, Mamba2 and causal convolutions.
//!
//! A state is made of *cells*, one for each head, so that it shards as the heads do.

use crate::{Activation, Device, Heads, Norm};

/// States are padded to whole vectors of this many `f32`.
const LANES: usize = 16;

/// The longest causal convolution that back ends are asked to run.
pub const MAX_CONV_KERNEL_SIZE: usize = 8;

/// The widest head, and the largest state dimension, of a recurrent layer.
pub const MAX_STATE_DIM: usize = 256;

/// A layer's recurrent state, like vLLM's `MambaSpec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateSpec {
    GatedDeltaNet(GatedDeltaHeads),
    Mamba2(Mamba2Heads),
    Mamba(MambaShape),
    ShortConv(ShortConvShape),
    CausalConv1d(Conv1dShape),
}

impl StateSpec {
    /// The heads that tensor-parallel ranks share out.
    pub fn grouping(&self) -> Heads {
        match self {
            Self::GatedDeltaNet(heads) => heads.grouping(),
            Self::Mamba2(heads) => heads.grouping(),
            Self::Mamba(shape) => channel_heads(shape.channels),
            Self::ShortConv(shape) => shape.grouping(),
            Self::CausalConv1d(shape) => channel_heads(shape.channels),
        }
    }

    pub fn cells(&self) -> usize {
        self.grouping().query
    }

    pub fn cell_bytes(&self) -> usize {
        match self {
            Self::GatedDeltaNet(heads) => heads.cell_bytes(),
            Self::Mamba2(heads) => heads.cell_bytes(),
            Self::Mamba(shape) => size_of::<f32>() * LANES * shape.state_size,
            Self::ShortConv(shape) => shape.cell_bytes(),
            Self::CausalConv1d(shape) => size_of::<f32>() * LANES * shape.history(),
        }
    }
}

/// Channels are sharded and cached in heads of one vector. The last head may be partly empty.
fn channel_heads(channels: usize) -> Heads {
    let heads = channels.div_ceil(LANES);
    Heads {
        query: heads,
        kv: heads,
        dim: LANES,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatedDeltaHeads {
    /// The number of query heads, and of key heads.
    pub key: usize,
    pub value: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub conv_kernel_size: usize,
    /// Kimi delta attention (KDA; arXiv:2510.26692): each key dimension has a decay of its own.
    pub decays_by_channel: bool,
}

/// Where each part begins in a row of Gated DeltaNet's input. The queries come first.
pub struct GatedDeltaColumns {
    pub k: usize,
    pub v: usize,
    /// The output gate. All before it passes through the convolution.
    pub z: usize,
    /// For each value head, the logit of `beta`, the strength of its update.
    pub b: usize,
    /// For each value head, the inputs of its decays.
    pub a: usize,
    pub width: usize,
}

impl GatedDeltaHeads {
    /// Value heads share key heads as GQA's queries share KV heads.
    pub fn grouping(&self) -> Heads {
        Heads {
            query: self.value,
            kv: self.key,
            dim: self.key_dim,
        }
    }

    pub fn decays_per_head(&self) -> usize {
        if self.decays_by_channel {
            self.key_dim
        } else {
            1
        }
    }

    pub fn columns(&self) -> GatedDeltaColumns {
        let k = self.key * self.key_dim;
        let v = 2 * k;
        let z = v + self.value * self.value_dim;
        let b = z + self.value * self.value_dim;
        let a = b + self.value;
        GatedDeltaColumns {
            k,
            v,
            z,
            b,
            a,
            width: a + self.value * self.decays_per_head(),
        }
    }

    /// One value head's matrix, and the convolution state of its query, key and value.
    pub fn cell_bytes(&self) -> usize {
        let key_dim = self.key_dim.next_multiple_of(LANES);
        let value_dim = self.value_dim.next_multiple_of(LANES);
        let conv_state = (self.conv_kernel_size - 1) * (2 * key_dim + value_dim);
        size_of::<f32>() * (self.key_dim * value_dim + conv_state)
    }
}

/// Gated DeltaNet (Yang et al., arXiv:2412.06464).
///
/// Queries, keys and values pass a causal convolution and SiLU, and queries and keys are
/// L2-normalized. Each token decays its head's matrix, applies the delta rule, and reads the matrix
/// with its query.
pub struct GatedDeltaNet<D: Device> {
    /// Its index among the layers of the cache.
    pub cache_layer: usize,
    pub heads: GatedDeltaHeads,
    /// `[conv_kernel_size, channels]`, from the oldest position.
    pub conv_weight: D::Vector,
    /// `exp(A_log)`. A value head decays by `exp(-decay_rate * softplus(a + dt_bias))`.
    pub decay_rate: D::Vector,
    /// One for each decay.
    pub dt_bias: D::Vector,
    /// On each head's output, which the output gate then multiplies.
    pub norm: Norm<D>,
    pub gates: DeltaGates,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaGates {
    /// What `z` passes to become the output gate: SiLU or a sigmoid.
    pub output: Activation,
    /// What the sigmoid of `b` is multiplied by. 2 allows negative eigenvalues.
    pub max_beta: f32,
    /// For KDA only. With it, a decay is `exp(lower_bound * sigmoid(decay_rate * (a + dt_bias)))`.
    pub lower_bound: Option<f32>,
}

impl Default for DeltaGates {
    fn default() -> Self {
        Self {
            output: Activation::Silu,
            max_beta: 1.0,
            lower_bound: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mamba2Heads {
    pub num_heads: usize,
    pub head_dim: usize,
    /// The number of `B` and `C` vectors, each shared by as many heads.
    pub n_groups: usize,
    pub state_size: usize,
    pub conv_kernel_size: usize,
}

/// Where each part begins in a row of Mamba2's input. The output gate `z` comes first, and `x`, `b`
/// and `c` pass through the convolution.
pub struct Mamba2Columns {
    pub x: usize,
    pub b: usize,
    pub c: usize,
    pub dt: usize,
    pub width: usize,
}

impl Mamba2Heads {
    /// Heads share groups as GQA's queries share KV heads.
    pub fn grouping(&self) -> Heads {
        Heads {
            query: self.num_heads,
            kv: self.n_groups,
            dim: self.head_dim,
        }
    }

    pub fn columns(&self) -> Mamba2Columns {
        let x = self.num_heads * self.head_dim;
        let b = 2 * x;
        let c = b + self.n_groups * self.state_size;
        let dt = c + self.n_groups * self.state_size;
        Mamba2Columns {
            x,
            b,
            c,
            dt,
            width: dt + self.num_heads,
        }
    }

    /// One head's SSM state, and the convolution state of its `x`, `B` and `C`.
    pub fn cell_bytes(&self) -> usize {
        let head_dim = self.head_dim.next_multiple_of(LANES);
        let state_size = self.state_size.next_multiple_of(LANES);
        let conv_state = (self.conv_kernel_size - 1) * (head_dim + 2 * state_size);
        size_of::<f32>() * (self.state_size * head_dim + conv_state)
    }
}

/// Mamba2's selective scan (Dao and Gu, arXiv:2405.21060).
///
/// `x`, `B` and `C` pass a causal convolution and SiLU. With `dt = softplus(dt + dt_bias)`, a
/// head's state becomes `exp(-decay_rate * dt) * state + dt * B ⊗ x`, and its output is
/// `(C · state + skip * x) * silu(z)`.
pub struct Mamba2<D: Device> {
    /// Its index among the layers of the cache.
    pub cache_layer: usize,
    pub heads: Mamba2Heads,
    /// `[conv_kernel_size, channels]`, from the oldest position.
    pub conv_weight: D::Vector,
    pub conv_bias: Option<D::Vector>,
    /// `exp(A_log)`.
    pub decay_rate: D::Vector,
    pub dt_bias: D::Vector,
    /// What `dt` is clamped to.
    pub dt_limit: std::ops::RangeInclusive<f32>,
    /// The checkpoint's `D`.
    pub skip: D::Vector,
    /// If not, `z` is not read, and the caller applies it later.
    pub is_gated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MambaShape {
    pub channels: usize,
    pub state_size: usize,
}

/// Mamba's selective scan (Gu and Dao, arXiv:2312.00752).
///
/// With `dt = softplus(dt)`, a channel's state becomes `exp(-decay_rate * dt) * state + dt * x * B`,
/// and its output is `C · state + skip * x`.
pub struct Mamba<D: Device> {
    /// Its index among the layers of the cache.
    pub cache_layer: usize,
    pub shape: MambaShape,
    /// `exp(A_log)`, transposed to `[state_size, channels]`.
    pub decay_rate: D::Vector,
    /// The checkpoint's `D`.
    pub skip: D::Vector,
}

pub struct MambaInputs<'a, T> {
    pub x: &'a T,
    pub dt: &'a T,
    /// Its rows end in `B` and `C`.
    pub bc: &'a T,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv1dShape {
    pub channels: usize,
    pub kernel_size: usize,
    pub dilation: usize,
}

impl Conv1dShape {
    /// How many positions back it reaches.
    pub fn history(&self) -> usize {
        (self.kernel_size - 1) * self.dilation
    }
}

/// A depthwise causal convolution, and then SiLU.
pub struct CausalConv1d<D: Device> {
    /// Its index among the layers of the cache.
    pub cache_layer: usize,
    pub shape: Conv1dShape,
    /// `[kernel_size, channels]`, from the oldest position.
    pub weight: D::Vector,
    pub bias: Option<D::Vector>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShortConvShape {
    pub channels: usize,
    pub conv_kernel_size: usize,
}

impl ShortConvShape {
    pub fn grouping(&self) -> Heads {
        channel_heads(self.channels)
    }

    pub fn cell_bytes(&self) -> usize {
        size_of::<f32>() * LANES * (self.conv_kernel_size - 1)
    }
}

/// LFM2's gated short convolution. A row of its input is `B`, `C` and `x`, and its output is
/// `C * causal_conv1d(B * x)`.
pub struct ShortConv<D: Device> {
    /// Its index among the layers of the cache.
    pub cache_layer: usize,
    pub shape: ShortConvShape,
    /// `[conv_kernel_size, channels]`, from the oldest position.
    pub conv_weight: D::Vector,
    pub conv_bias: Option<D::Vector>,
}
