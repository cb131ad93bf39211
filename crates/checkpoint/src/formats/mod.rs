//! Quantization formats. Each recognizes its tensors in a module, and converts them losslessly to
//! one of the forms that kernels take.

mod auto_round;
mod awq;
mod bitsandbytes;
mod compressed_tensors;
mod dense;
mod fp8;
mod gguf;
mod gptq;
mod mlx;
mod modelopt;
mod module;
mod mxfp4;
mod nvfp4;
mod packing;
mod per_module;
mod quantized;
mod quark;
mod torch_cpu_int4;
mod torchao;
mod w4afp8;

pub use bitsandbytes::NF4;
pub use compressed_tensors::{NumberType, QuantizationArgs, config_group};
pub use gguf::{BLOCK_TYPES, BlockType};
pub use modelopt::algorithm as modelopt_algorithm;
pub use module::{ModuleTensors, misshapen};
use ops::{Float, Form, Result, Stored};
pub use per_module::{ModuleSettings, index as index_module_settings};
pub use quark::{layer_config as quark_layer_config, normalize as normalize_quark};

use crate::Config;
use crate::settings::Setting;

pub struct Format {
    /// The values of `quant_method`, and of `--quantization`, that name it. The first is its name
    /// in messages.
    pub methods: &'static [&'static str],
    /// The settings that its config may have. Any other is refused.
    pub settings: &'static [Setting],
    /// Returns `None` if the module is not in this format.
    read: fn(&ModuleTensors) -> Result<Option<Stored>>,
    /// How the config says that a module is quantized.
    pub declared: fn(&Config, &str) -> Result<QuantScheme>,
    /// A number that modules share only if `declared` says the same of them, so that it is asked
    /// once. With `None` it is asked for each.
    pub variant: fn(&Config, &str) -> Option<usize>,
}

impl Format {
    pub fn name(&self) -> &'static str {
        self.methods[0]
    }

    /// Whether the config quantizes an embedding or an LM head, which most libraries do only when
    /// they are told to.
    pub fn covers_vocabulary(&self, config: &Config, module: &str) -> Result<bool> {
        let is_head = module.ends_with("lm_head");
        Ok(match self.name() {
            "mlx" => true,
            "compressed-tensors" => compressed_tensors::names(config, module)?,
            "gptq" => is_head && config.is_on("lm_head"),
            _ => is_head && ModuleSettings::of(config, module)?.has_overrides(),
        })
    }

    fn is_declared(&self, config: &Config) -> bool {
        declared_format(config).is_some_and(|format| format.name() == self.name())
    }
}

/// A format's part of a `WeightSpec`.
#[derive(Clone, Copy, Debug)]
pub struct QuantScheme {
    pub form: Form,
    /// The group size, or `None` for per-channel scales.
    pub group: Option<usize>,
    pub scale: Float,
    pub permuted: bool,
    pub input_scaled: bool,
}

impl QuantScheme {
    /// For a module that is not quantized.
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
    mlx::FORMAT,
    awq::FORMAT,
    gptq::FORMAT,
    bitsandbytes::FORMAT,
    torchao::FORMAT,
    modelopt::FORMAT,
    fp8::FORMAT,
    w4afp8::FORMAT,
    compressed_tensors::FORMAT,
    auto_round::FORMAT,
    quark::FORMAT,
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

pub fn read(module: &ModuleTensors) -> Result<Stored> {
    for format in FORMATS {
        if let Some(stored) = (format.read)(module)? {
            return Ok(stored);
        }
    }
    dense::read(module)?.ok_or_else(|| module.unknown())
}

fn declared_group_size(config: &Config, key: &str) -> Result<Option<usize>> {
    Ok(config.get(key)?.and_then(positive_size))
}

/// Configs write a group size of -1 or 0 for per-channel scales.
fn positive_size(size: i64) -> Option<usize> {
    (size > 0).then_some(size as usize)
}
