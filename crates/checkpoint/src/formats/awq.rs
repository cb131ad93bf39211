//! AutoAWQ's GEMM layout: four-bit codes packed along the outputs, in an interleaved order.

use ops::{Float, Form, Result, Stored};

use super::per_module::ModuleSettings;
use super::quantized::{Quantized, Rows, Scales};
use super::{Format, Module, Scheme, declared_group, gptq};
use crate::Config;
use crate::settings::Setting::{self, AllOf, Any, OneOf};
use crate::tensor::{Dtype, Tensor};

pub const FORMAT: Format = Format {
    methods: &["awq", "awq_marlin", "auto_awq"],
    settings: SETTINGS,
    read,
    declared,
};

const SETTINGS: &[Setting] = &[
    OneOf("bits w_bit", "4"),
    // ExLlama's and IPEX's kernels pack the GEMM layout again as they load it.
    OneOf("version format checkpoint_format", "gemm exllama ipex"),
    OneOf(
        "backend",
        "auto autoawq auto_trainable auto_awq awq gemm gemm_triton marlin machete exllama_v1 \
         exllama_v2 torch_awq torch_fused_awq",
    ),
    Any("zero_point q_group_size do_fuse fuse_max_seq_len modules_to_fuse"),
    AllOf(gptq::SETTINGS),
];

/// The nibble that holds each of eight outputs.
const NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

fn declared(config: &Config, module: &str) -> Result<Scheme> {
    let settings = ModuleSettings::of(config, module)?;
    match settings.or("bits", 4usize)? {
        4 => {}
        16.. => return Ok(Scheme::DENSE),
        _ => {
            return Err(settings
                .holding("bits")
                .invalid("bits", "4, in AWQ's layout"));
        }
    }
    let key = if config.mentions("q_group_size") && !config.mentions("group_size") {
        "q_group_size"
    } else {
        "group_size"
    };
    let holder = settings.holding(key);
    let group = if holder.mentions(key) {
        declared_group(holder, key)?
    } else {
        Some(128)
    };
    Ok(Scheme::new(Form::with_zeros(4), group, Float::F16))
}

fn read(module: &Module) -> Result<Option<Stored>> {
    // GPTQ's tensors have the same names, a column for each output, and often `g_idx`.
    let is_own = |codes: &Tensor| {
        codes.shape.last() != Some(&module.outputs) && module.get("g_idx").is_none()
    };
    let Some(codes) = module.get("qweight").filter(is_own) else {
        return Ok(None);
    };
    let words = module.outputs.div_ceil(8);
    let codes = module.expect(codes, Dtype::I32, &[module.inputs, words])?;
    let scales = Scales::by_column(module, module.require("scales")?)?;
    let is_symmetric = !module.checkpoint.quantization.or("zero_point", true)?;
    let zeros = if is_symmetric {
        module.get("qzeros")
    } else {
        Some(module.require("qzeros")?)
    };
    let zeros = zeros
        .map(|zeros| {
            module.expect(
                zeros,
                Dtype::I32,
                &[module.inputs.div_ceil(scales.group), words],
            )
        })
        .transpose()?;
    Quantized::integers(4, across(codes), scales, zeros.map(across)).into_stored(module, "awq")
}

/// Turns `[n, outputs / 8]` words into `n` codes for each output.
fn across(tensor: Tensor) -> Rows<u8> {
    Box::new(move |rows| {
        let mut codes = Vec::new();
        let mut words = (usize::MAX, Vec::new());
        for row in rows.clone() {
            if words.0 != row / 8 {
                words = (row / 8, tensor.word_column(row / 8)?);
            }
            codes.extend(
                words
                    .1
                    .iter()
                    .map(|word| (word >> (4 * NIBBLES[row % 8]) & 15) as u8),
            );
        }
        Ok(codes)
    })
}
