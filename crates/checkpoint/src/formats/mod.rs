//! Stored formats. Each recognizes its own tensors in a module, and yields one of the forms without loss.

mod dense;

use ops::{Error, Result, Role, Stored, error};

use crate::Checkpoint;
use crate::tensor::Tensor;

/// Gives nothing if the module is not in this format.
type Format = fn(&Module) -> Result<Option<Stored>>;

const FORMATS: &[Format] = &[dense::read];

/// The tensors of one projection, and the shape that the config gives it.
pub struct Module<'a> {
    pub checkpoint: &'a Checkpoint,
    pub name: &'a str,
    pub outputs: usize,
    pub inputs: usize,
    pub role: Role,
}

pub fn read(module: &Module) -> Result<Stored> {
    FORMATS.iter().find_map(|format| format(module).transpose()).unwrap_or_else(|| Err(module.unknown()))
}

pub fn misshapen(tensor: &Tensor, expected: &[usize]) -> Error {
    error!(
        "misshapen-tensor",
        "{tensor} has the shape {:?}, but config.json calls for {expected:?}; use the config that came with these weights",
        tensor.shape
    )
}

impl Module<'_> {
    fn get(&self, suffix: &str) -> Option<Tensor> {
        self.checkpoint.tensor(&format!("{}.{suffix}", self.name)).cloned()
    }

    fn unknown(&self) -> Error {
        let describe =
            |tensor: &Tensor| format!("{} ({} {:?})", &tensor.name[self.name.len() + 1..], tensor.dtype, tensor.shape);
        let tensors = self.checkpoint.within(self.name).filter(|tensor| !tensor.name.ends_with(".bias"));
        let found: Vec<_> = tensors.take(8).map(describe).collect();
        if found.is_empty() {
            return self.checkpoint.missing(&format!("{}.weight", self.name));
        }
        let method = self.checkpoint.quantization.raw("quant_method");
        error!(
            "unknown-format",
            "{} is stored as {}, which is not a supported format{}. Use the unquantized model with --quantization int8 or int4",
            self.name,
            found.join(", "),
            method.map_or(String::new(), |method| format!(" (the config says {method})"))
        )
    }
}
