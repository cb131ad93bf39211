//! Rotary position embedding (RoPE; Su et al., arXiv:2104.09864).

/// Any static scaling is already part of the frequencies.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// transformers' `inv_freq`: radians a position, for each rotated pair
    /// `(i, i + inv_freq.len())` of a head.
    pub inv_freq: Vec<f32>,
    /// For M-RoPE, which of a token's three positions rotates each pair. The default is the first.
    pub axes: Vec<u8>,
    /// transformers' `attention_factor`, which multiplies cosines and sines.
    pub attention_factor: f32,
    pub scaling: RopeScaling,
}

/// Which of a head's dimensions rotate together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RopeStyle {
    /// GPT-NeoX's, as in [`Rope::inv_freq`].
    #[default]
    Neox,
    /// DeepSeek-V4's: neighbours, at the end of the head.
    TrailingInterleaved,
}

/// RoPE by itself, on every head of a row.
#[derive(Clone, Copy, Debug)]
pub struct HeadRotation {
    pub head_dim: usize,
    pub style: RopeStyle,
    /// Whether it undoes a rotation.
    pub is_inverse: bool,
}

/// How the frequencies change once a sequence is longer than `original`, the config's
/// `original_max_position_embeddings`.
#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    Fixed,
    /// Dynamic NTK: the base grows with the length.
    Dynamic {
        original: usize,
        factor: f64,
    },
    /// LongRoPE: the `long` frequencies take over, at every position.
    Switch {
        original: usize,
        long: Vec<f32>,
    },
}

impl RopeScaling {
    /// The length that sets a sequence's frequencies, or 0 where length plays no part. Cached keys
    /// can be shared, or kept, only while this is the same.
    pub fn rope_length(&self, num_prompt_tokens: usize, num_tokens: usize) -> usize {
        match *self {
            Self::Dynamic { original, .. } if num_prompt_tokens > original => num_prompt_tokens,
            Self::Switch { original, .. } if num_tokens > original => original + 1,
            _ => 0,
        }
    }
}

impl Rope {
    /// What dynamic NTK scaling multiplies the longest wavelength by, if it does.
    pub fn stretch(&self, position: u32, rope_length: usize) -> Option<f64> {
        let length = rope_length.max(position as usize + 1);
        match self.scaling {
            RopeScaling::Dynamic { original, factor }
                if length > original && self.inv_freq.len() > 1 =>
            {
                Some(factor * length as f64 / original as f64 - (factor - 1.0))
            }
            _ => None,
        }
    }

    /// Writes the cosines and then the sines for one token.
    pub fn cos_sin(&self, positions: [u32; 3], rope_length: usize, out: &mut [f32]) {
        let pairs = self.inv_freq.len();
        let stretch = self.stretch(positions[0], rope_length);
        for (pair, &inv_freq) in self.inv_freq.iter().enumerate() {
            let frequency = match (&self.scaling, stretch) {
                (_, Some(stretch)) => {
                    (f64::from(inv_freq) * stretch.powf(-(pair as f64) / (pairs - 1) as f64)) as f32
                }
                (RopeScaling::Switch { long, .. }, _) if rope_length > 0 => long[pair],
                _ => inv_freq,
            };
            let position = positions[self.axes.get(pair).map_or(0, |&axis| axis.into())];
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            out[pair] = cos * self.attention_factor;
            out[pairs + pair] = sin * self.attention_factor;
        }
    }
}
