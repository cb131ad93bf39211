//! Stored formats. Each recognizes its own tensors in a module, and yields one of the forms without loss.

mod awq;
mod bitsandbytes;
mod compressed_tensors;
mod dense;
mod fp8;
mod gguf;
mod gptq;
mod module;
mod mxfp4;
mod quantized;
mod torch_cpu_int4;
mod torchao;

pub use bitsandbytes::NF4;
pub use compressed_tensors::config_group;
pub use gguf::BLOCK_TYPES;
pub use module::{Module, misshapen};
use ops::{Float, Form, Result, Stored};

use crate::Config;

pub struct Format {
    /// The values of `quant_method`, and of `--quantization`, that name it. The first is its name in messages.
    pub methods: &'static [&'static str],
    /// Gives nothing if the module is not in this format.
    read: fn(&Module) -> Result<Option<Stored>>,
    /// What a config with one of those methods says that a module looks like.
    pub declared: fn(&Config, &str) -> Result<Scheme>,
}

/// A format's part of a `WeightSpec`.
#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    pub form: Form,
    /// Absent for a whole row.
    pub group: Option<usize>,
    pub scale: Float,
    pub permuted: bool,
    pub input_scaled: bool,
}

impl Scheme {
    fn new(form: Form, group: Option<usize>, scale: Float) -> Self {
        Self { form, group, scale, permuted: false, input_scaled: false }
    }
}

const FORMATS: &[Format] = &[
    gguf::FORMAT,
    mxfp4::FORMAT,
    awq::FORMAT,
    gptq::FORMAT,
    bitsandbytes::FORMAT,
    torchao::FORMAT,
    fp8::FORMAT,
    compressed_tensors::FORMAT,
];

pub fn by_method(method: &str) -> Option<&'static Format> {
    FORMATS.iter().find(|format| format.methods.iter().any(|name| name.eq_ignore_ascii_case(method)))
}

pub fn methods() -> impl Iterator<Item = &'static str> {
    FORMATS.iter().flat_map(|format| format.methods).copied()
}

pub fn read(module: &Module) -> Result<Stored> {
    let mut readers = FORMATS.iter().map(|format| format.read).chain([dense::read as fn(&Module) -> _]);
    readers.find_map(|read| read(module).transpose()).unwrap_or_else(|| Err(module.unknown()))
}

/// A group size in a config, where a number below 1 means a whole row.
fn declared_group(config: &Config, key: &str) -> Result<Option<usize>> {
    Ok(config.get::<i64>(key)?.filter(|&size| size > 0).map(|size| size as usize))
}
