/// Rotary position embedding, with any scaling already worked into the frequencies.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians a position, for each rotated pair `(i, i + frequencies.len())` of a head.
    pub frequencies: Vec<f32>,
    /// Which of a token's three coordinates turns each pair. Where there is none, the first does.
    pub axes: Vec<u8>,
    /// Multiplies cosines and sines.
    pub magnitude: f32,
    pub rule: LengthRule,
}

/// How the frequencies change once a sequence is longer than `original`.
#[derive(Clone, Debug, PartialEq)]
pub enum LengthRule {
    Fixed,
    /// Dynamic NTK: the base grows with the length.
    Dynamic {
        original: usize,
        factor: f64,
    },
    /// Longrope: another set, at every position.
    Switch {
        original: usize,
        long: Vec<f32>,
    },
}

impl LengthRule {
    /// The length that sets a sequence's frequencies, or 0 where length plays no part. Cached keys
    /// can be shared, or kept, only while this is the same.
    pub fn rope_length(&self, prompt: usize, known: usize) -> usize {
        match *self {
            Self::Dynamic { original, .. } if prompt > original => prompt,
            Self::Switch { original, .. } if known > original => original + 1,
            _ => 0,
        }
    }
}

impl Rope {
    /// What dynamic scaling multiplies the longest wavelength by, if it does.
    pub fn stretch(&self, position: u32, rope_length: usize) -> Option<f64> {
        let length = rope_length.max(position as usize + 1);
        match self.rule {
            LengthRule::Dynamic { original, factor }
                if length > original && self.frequencies.len() > 1 =>
            {
                Some(factor * length as f64 / original as f64 - (factor - 1.0))
            }
            _ => None,
        }
    }

    /// Writes the cosines and then the sines for one token.
    pub fn cos_sin(&self, coordinates: [u32; 3], rope_length: usize, angles: &mut [f32]) {
        let pairs = self.frequencies.len();
        let stretch = self.stretch(coordinates[0], rope_length);
        for (pair, &plain) in self.frequencies.iter().enumerate() {
            let frequency = match (&self.rule, stretch) {
                (_, Some(stretch)) => {
                    (f64::from(plain) * stretch.powf(-(pair as f64) / (pairs - 1) as f64)) as f32
                }
                (LengthRule::Switch { long, .. }, _) if rope_length > 0 => long[pair],
                _ => plain,
            };
            let position = coordinates[self.axes.get(pair).map_or(0, |&axis| axis.into())];
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            angles[pair] = cos * self.magnitude;
            angles[pairs + pair] = sin * self.magnitude;
        }
    }
}
