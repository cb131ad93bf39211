//! Stored formats. Each recognizes its own tensors in a module, and yields one of the forms without
//! loss.

mod auto_round;
mod awq;
mod bitsandbytes;
mod compressed_tensors;
mod dense;
mod fp8;
mod gguf;
mod gptq;
mod modelopt;
mod module;
mod mxfp4;
mod nvfp4;
mod per_module;
mod quantized;
mod torch_cpu_int4;
mod torchao;

pub use bitsandbytes::NF4;
pub use compressed_tensors::config_group;
pub use gguf::BLOCK_TYPES;
pub use modelopt::algorithm as modelopt_algorithm;
pub use module::{Module, misshapen};
use ops::{Float, Form, Result, Stored};
pub use per_module::{ModuleSettings, index as index_module_settings};

use crate::Config;
use crate::settings::Setting;

pub struct Format {
    /// The values of `quant_method`, and of `--quantization`, that name it. The first is its name
    /// in messages.
    pub methods: &'static [&'static str],
    /// What its config may say. Anything else stops the start.
    pub settings: &'static [Setting],
    /// Gives nothing if the module is not in this format.
    read: fn(&Module) -> Result<Option<Stored>>,
    /// What a config with one of those methods says that a module looks like.
    pub declared: fn(&Config, &str) -> Result<Scheme>,
}

impl Format {
    fn is_declared(&self, config: &Config) -> bool {
        declared_format(config).is_some_and(|format| format.methods[0] == self.methods[0])
    }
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
    /// For a module that is left as it is.
    const DENSE: Self = Self::new(Form::Dense(Float::Bf16), None, Float::F32);

    const fn new(form: Form, group: Option<usize>, scale: Float) -> Self {
        Self {
            form,
            group,
            scale,
            permuted: false,
            input_scaled: false,
        }
    }
}

const FORMATS: &[Format] = &[
    gguf::FORMAT,
    mxfp4::FORMAT,
    awq::FORMAT,
    gptq::FORMAT,
    bitsandbytes::FORMAT,
    torchao::FORMAT,
    modelopt::FORMAT,
    fp8::FORMAT,
    compressed_tensors::FORMAT,
    auto_round::FORMAT,
];

pub fn by_method(method: &str) -> Option<&'static Format> {
    FORMATS.iter().find(|format| {
        format
            .methods
            .iter()
            .any(|name| name.eq_ignore_ascii_case(method))
    })
}

pub fn declared_format(config: &Config) -> Option<&'static Format> {
    by_method(config.raw("quant_method")?.as_str()?)
}

pub fn methods() -> impl Iterator<Item = &'static str> {
    FORMATS.iter().flat_map(|format| format.methods).copied()
}

pub fn read(module: &Module) -> Result<Stored> {
    let mut readers = FORMATS
        .iter()
        .map(|format| format.read)
        .chain([dense::read as fn(&Module) -> _]);
    readers
        .find_map(|read| read(module).transpose())
        .unwrap_or_else(|| Err(module.unknown()))
}

/// A group size in a config, where a number below 1 means a whole row.
fn declared_group(config: &Config, key: &str) -> Result<Option<usize>> {
    Ok(config
        .get::<i64>(key)?
        .filter(|&size| size > 0)
        .map(|size| size as usize))
}
