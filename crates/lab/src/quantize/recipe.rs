//! Recipes, each a quantization scheme and an algorithm.

use std::fmt;
use std::str::FromStr;

use checkpoint::Scheme;
use ops::{Error, Result, bail, error};

const DEFAULT_GROUP_SIZE: usize = 128;

/// The names are torchao's, where it has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    pub name: &'static str,
    /// The group size of a 4-bit scheme is set for each model.
    scheme: Scheme,
    pub(super) method: Method,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Round to nearest.
    Rtn,
    SmoothQuant,
    Awq,
    Gptq,
}

impl Recipe {
    const INT4: Scheme = Scheme::W4A16 {
        group_size: DEFAULT_GROUP_SIZE,
        symmetric: false,
    };
    pub const ALL: [Self; 8] = [
        Self {
            name: "int8_rowwise",
            scheme: Scheme::W8A8,
            method: Method::Rtn,
        },
        Self {
            name: "int8_rowwise_weight_only",
            scheme: Scheme::W8A16,
            method: Method::Rtn,
        },
        Self {
            name: "smoothquant_int8",
            scheme: Scheme::W8A8,
            method: Method::SmoothQuant,
        },
        Self {
            name: "float8_rowwise",
            scheme: Scheme::Fp8,
            method: Method::Rtn,
        },
        Self {
            name: "int4_weight_only",
            scheme: Self::INT4,
            method: Method::Rtn,
        },
        Self {
            name: "awq_int4_weight_only",
            scheme: Self::INT4,
            method: Method::Awq,
        },
        Self {
            name: "gptq_int4",
            scheme: Self::INT4,
            method: Method::Gptq,
        },
        Self {
            name: "nvfp4",
            scheme: Scheme::Nvfp4,
            method: Method::Rtn,
        },
    ];

    pub fn is_calibrated(self) -> bool {
        self.method != Method::Rtn
    }

    pub fn takes_alpha(self) -> bool {
        self.method == Method::SmoothQuant
    }

    pub fn takes_group_size(self) -> bool {
        self.scheme == Self::INT4
    }

    /// `widths` are the input sizes of the model's projections. Other engines need whole
    /// groups in each.
    pub(super) fn scheme(self, group_size: Option<usize>, widths: &[usize]) -> Result<Scheme> {
        let common_divisor = widths
            .iter()
            .map(|width| 1 << width.trailing_zeros())
            .fold(DEFAULT_GROUP_SIZE, usize::min);
        let mut scheme = self.scheme;
        let group = match &mut scheme {
            Scheme::W4A16 {
                group_size: size, ..
            } => {
                *size = group_size.unwrap_or(common_divisor.max(8));
                *size
            }
            Scheme::Nvfp4 => 16,
            _ => 1,
        };
        if let Some(width) = widths.iter().find(|&width| width % group != 0) {
            let fix = match (common_divisor, scheme) {
                (..8, _) => "use an 8-bit recipe".into(),
                (_, Scheme::Nvfp4) => "use int4_weight_only".into(),
                _ => format!("pass --group-size {common_divisor}"),
            };
            bail!(
                "bad-group-size",
                "{self} has groups of {group}, which do not divide a projection's {width} inputs; \
                 {fix}"
            );
        }
        Ok(scheme)
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|recipe| recipe.name == name)
            .ok_or_else(|| {
                error!(
                    "bad-flag",
                    "{name:?} is not a recipe; choose from {}",
                    Self::ALL.map(|recipe| recipe.name).join(", ")
                )
            })
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}
