//! The sizes that an embedding may be truncated to (Matryoshka Representation Learning, Kusupati et
//! al., 2022).

use checkpoint::Config;
use config::Invalid;
use ops::Result;

#[derive(Clone, Default)]
pub enum Matryoshka {
    #[default]
    No,
    Any,
    Only(Vec<usize>),
}

impl Matryoshka {
    pub fn read(config: &Config) -> Result<Self> {
        let is_declared = config.or("is_matryoshka", false)?;
        let dimensions = config.or::<Vec<usize>>("matryoshka_dimensions", Vec::new())?;
        if !dimensions.is_empty() {
            Ok(Self::Only(dimensions))
        } else if is_declared {
            Ok(Self::Any)
        } else {
            Ok(Self::No)
        }
    }

    /// Checks `dimensions`, for embeddings of this full width.
    pub fn check(&self, dimensions: i64, width: usize) -> std::result::Result<usize, Invalid> {
        let field = "dimensions";
        match self {
            Self::No => Err(Invalid::new(
                field,
                "this model does not support Matryoshka embeddings, so dimensions must be unset. \
                 If it was trained for them, start it with --hf-overrides '{\"is_matryoshka\": \
                 true}'",
            )),
            _ if !(1..=width as i64).contains(&dimensions) => Err(Invalid::value(
                field,
                format_args!("from 1 to {width}"),
                dimensions,
            )),
            Self::Only(listed) if !listed.contains(&(dimensions as usize)) => Err(Invalid::value(
                field,
                format_args!("one of the Matryoshka dimensions {listed:?}"),
                dimensions,
            )),
            _ => Ok(dimensions as usize),
        }
    }
}
