//! The methods of quantizing on load, and which matrices each keeps wider.

use ops::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    Int8,
    Int6,
    Int5,
    Int4,
    Int3,
    Int2,
    Fp8,
    Nf4,
}

impl Quantization {
    const ALL: [(&str, Self); 8] = [
        ("int8", Self::Int8),
        ("int6", Self::Int6),
        ("int5", Self::Int5),
        ("int4", Self::Int4),
        ("int3", Self::Int3),
        ("int2", Self::Int2),
        ("fp8", Self::Fp8),
        ("bitsandbytes", Self::Nf4),
    ];

    pub fn names() -> impl Iterator<Item = &'static str> {
        Self::ALL.into_iter().map(|(name, _)| name)
    }

    /// The method that `--quantization` asks for, if it can be applied on load.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|(known, _)| *known == name)
            .map(|(_, method)| method)
    }

    /// The method for a matrix with this role, or `None` if it stays dense.
    pub(super) fn for_role(self, role: Role) -> Option<Self> {
        match (self, role) {
            (_, Role::Exact) | (Self::Fp8 | Self::Nf4, Role::Vocabulary) => None,
            (Self::Int4, Role::Sensitive { is_small: true } | Role::Vocabulary) => Some(Self::Int8),
            (Self::Int6 | Self::Int5, Role::Sensitive { is_small: true }) => Some(Self::Int8),
            (Self::Int5, Role::Vocabulary) => Some(Self::Int6),
            (Self::Int3 | Self::Int2, Role::Sensitive { is_small: true } | Role::Vocabulary) => {
                Some(Self::Int6)
            }
            (Self::Int2, Role::Sensitive { .. } | Role::Down) => Some(Self::Int3),
            _ => Some(self),
        }
    }
}
